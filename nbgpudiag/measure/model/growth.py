"""Finding the variables of the user's loop that hold more memory with each step."""

from __future__ import annotations

import re
from collections import deque
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.record.model import Location, Observation
from nbgpudiag.runtime import passive, user_code

# A dict with fewer keys is taken for a group of variables, as in `history["loss"]`. A larger one is more likely data,
# and costs more to look through.
MAX_GROUP_KEYS = 32
MAX_ATTRIBUTES = 128  # of one object. A trainer has dozens; more are a library's namespace
_CONTAINERS = (list, dict, deque)


class GrowthDetector:
    """Finds containers that have gained arrays since the last call, and tensors that accumulate an autograd graph."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}  # by variable, at the last call
        self._looked_at_s = 0.0

    def find_growing(self, frame: FrameType | None, age_s: float) -> list[Observation]:
        """Look at the variables in use on the stack of `frame`. Containers come first, as they are seen to grow."""
        filenames = _user_filenames(frame)
        containers = []
        tensors = []
        for name, value in _variables_to_check(frame).items():
            if passive.is_a(value, torch.Tensor):
                if not _has_graph(value):
                    continue
                self._sizes[name] = 1
                # A graph's size cannot be seen, so the evidence is a line that adds the tensor to itself.
                location = _find_accumulating_line(name, filenames)
                if location:
                    tensors.append(Observation("grows", name, location))
            elif _holds_arrays(value):
                size = len(value)
                if size > self._sizes.get(name, size):
                    location = find_growing_line(name, filenames)
                    stops_at_s = self._find_end(name, value, size, filenames, age_s)
                    if location or "." not in name or name.startswith("self."):  # or else it is a library's own
                        containers.append(Observation("grows", name, location, stops_at_s))
                self._sizes[name] = size
        self._looked_at_s = age_s
        return [*reversed(containers), *tensors]

    def _find_end(self, name: str, container: Any, size: int, filenames: list[str], age_s: float) -> float | None:
        """When a container that has grown will reach its bound. If the code limits it, that may be at any moment."""
        if type(container) is deque and container.maxlen is not None:
            item_s = (age_s - self._looked_at_s) / (size - self._sizes[name])
            return age_s + item_s * (container.maxlen - size)
        is_limited = any(_find_limiting_line(spelling, filenames) for spelling in _spellings(name))
        return age_s if is_limited else None


def find_growing_line(name: str, filenames: list[str]) -> Location | None:
    """Find the line that adds to a variable."""
    for spelling in _spellings(name):
        if location := _find_appending_line(spelling, filenames) or _find_accumulating_line(spelling, filenames):
            return location
    return None


def find_carrying_line(name: str, filenames: list[str]) -> Location | None:
    """Find a line that computes a variable from its old value, such as `output, hidden = rnn(x, hidden)`."""
    variable = _pattern_for(name)
    return user_code.search(rf"^[\w\s,.()]*{variable}\b[\w\s,.()]*=(?!=).*{variable}\b", filenames)


def _spellings(name: str) -> list[str]:
    """An attribute such as `model.outputs` may be `self.outputs` in the source."""
    if "." not in name:
        return [name]
    return [name, "self." + name.rpartition(".")[2]]


def _user_filenames(frame: FrameType | None) -> list[str]:
    filenames = (user_frame.f_code.co_filename for user_frame in user_code.user_frames(frame))
    return list(dict.fromkeys(filenames))


def _variables_to_check(frame: FrameType | None) -> dict[str, Any]:
    """The variables in use, the items of small dicts and the attributes of objects, each under its source text."""
    variables = user_code.variables_in_use(frame)
    for name, value in list(variables.items()):
        if type(value) is dict and len(value) < MAX_GROUP_KEYS:
            for key, item in value.items():
                if type(key) is str:
                    variables[f"{name}[{key!r}]"] = item
        elif name == "self":
            for key, item in passive.attributes(value).items():
                variables[f"self.{key}"] = item
        elif not passive.is_a(value, ModuleType):
            for key, item in list(islice(passive.attributes(value).items(), MAX_ATTRIBUTES)):
                if type(key) is str and passive.is_a(item, _CONTAINERS):
                    variables[f"{name}.{key}"] = item
    return variables


def _has_graph(tensor: torch.Tensor) -> bool:
    with batches.without_subclass_code():
        return passive.attribute(tensor, "grad_fn") is not None


def _holds_arrays(value: Any) -> bool:
    """Whether this is a standard list, dict or deque whose last item holds a tensor or an array."""
    if not passive.is_a(value, _CONTAINERS):
        return False
    if type(value).__module__ not in ("builtins", "collections"):  # the `__len__` of any other may be the user's code
        return False
    try:
        last_item = next(reversed(dict.values(value) if passive.is_a(value, dict) else value), None)
    except RuntimeError:  # another thread has changed it, as it may a queue
        return False
    return any(_is_array(leaf) for leaf in batches.leaves(last_item))


def _is_array(value: object) -> bool:
    return passive.class_attribute(type(value), "shape") is not None


def _find_accumulating_line(name: str, filenames: list[str]) -> Location | None:
    """Find a line such as `total += loss`, `total = total + loss` or `total = torch.cat([total, output])`."""
    variable = _pattern_for(name)
    assignments = (r"\+=", rf"=.*{variable}\s*[+*]", rf"=.*(cat|stack)\(.*{variable}\b")
    return user_code.search(rf"^\s*{variable}\s*({'|'.join(assignments)})", filenames)


def _find_appending_line(name: str, filenames: list[str]) -> Location | None:
    """Find a line such as `outputs.append(output)`, `outputs += [output]` or `outputs[step] = output`."""
    additions = (r"(\[.*\])?\.(append|extend|add|update|setdefault)\(", r"\s*\+=", r"\[.*\]\s*\+?=(?!=)")
    return user_code.search(rf"{_pattern_for(name)}({'|'.join(additions)})", filenames)


def _find_limiting_line(name: str, filenames: list[str]) -> Location | None:
    """Find a line such as `buffer.pop(0)`, `del buffer[0]`, `buffer = buffer[-n:]` or `if len(buffer) < n`."""
    variable = _pattern_for(name)
    limits = (
        rf"{variable}\.pop(left|item)?\(",
        rf"\bdel\s+{variable}\[",
        rf"{variable}\s*=\s*{variable}\[.*:",
        rf"\bif\s+len\({variable}\)\s*<",
    )
    return user_code.search("|".join(limits), filenames)


def _pattern_for(name: str) -> str:
    """A regular expression for a variable, with either kind of quote, that is not the end of a longer name."""
    either_quote = re.escape(name).replace("'", "['\"]")
    return r"(?<![\w.])" + either_quote
