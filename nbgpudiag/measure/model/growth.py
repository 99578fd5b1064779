"""Finding the variables of the user's loop that hold more memory with each step."""

from __future__ import annotations

import re
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.record.model import Location, Observation
from nbgpudiag.runtime import passive, user_code

# A dict with fewer keys is taken for a group of variables, as in `history["loss"]`. A larger one is more likely data,
# and costs more to look through.
MAX_GROUP_KEYS = 32


class GrowthDetector:
    """Finds containers that have gained arrays since the last call, and tensors that accumulate an autograd graph."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}  # by variable, at the last call

    def find_growing(self, frame: FrameType | None) -> list[Observation]:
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
                    containers.append(Observation("grows", name, _find_appending_line(name, filenames)))
                self._sizes[name] = size
        return [*reversed(containers), *tensors]


def find_growing_line(name: str, filenames: list[str]) -> Location | None:
    """Find the line that adds to a variable. An attribute such as `model.outputs` may be `self.outputs` there."""
    spellings = [name]
    if "." in name:
        spellings.append("self." + name.rpartition(".")[2])
    for spelling in spellings:
        if location := _find_appending_line(spelling, filenames) or _find_accumulating_line(spelling, filenames):
            return location
    return None


def find_carrying_line(name: str, filenames: list[str]) -> Location | None:
    """Find a line that computes a variable from its old value, such as `output, hidden = rnn(x, hidden)`."""
    variable = _pattern_for(name)
    return user_code.search(rf"^[\w\s,.()]*{variable}\b[\w\s,.()]*=(?!=).*{variable}\b", filenames)


def _user_filenames(frame: FrameType | None) -> list[str]:
    filenames = (user_frame.f_code.co_filename for user_frame in user_code.user_frames(frame))
    return list(dict.fromkeys(filenames))


def _variables_to_check(frame: FrameType | None) -> dict[str, Any]:
    """The variables in use, the items of small dicts and the attributes of `self`, each under its source text."""
    variables = user_code.variables_in_use(frame)
    for name, value in list(variables.items()):
        if type(value) is dict and len(value) < MAX_GROUP_KEYS:
            for key, item in value.items():
                if type(key) is str:
                    variables[f"{name}[{key!r}]"] = item
        elif name == "self":
            for key, item in passive.attributes(value).items():
                variables[f"self.{key}"] = item
    return variables


def _has_graph(tensor: torch.Tensor) -> bool:
    with batches.without_subclass_code():
        return passive.attribute(tensor, "grad_fn") is not None


def _holds_arrays(value: Any) -> bool:
    """Whether this is a standard list or dict whose last item holds a tensor or an array."""
    if not passive.is_a(value, list | dict):
        return False
    if type(value).__module__ not in ("builtins", "collections"):  # the `__len__` of any other may be the user's code
        return False
    if not value:
        return False
    last_item = value[-1] if type(value) is list else next(reversed(dict.values(value)))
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


def _pattern_for(name: str) -> str:
    """A regular expression for a variable, with either kind of quote, that is not the end of a longer name."""
    either_quote = re.escape(name).replace("'", "['\"]")
    return r"(?<![\w.])" + either_quote
