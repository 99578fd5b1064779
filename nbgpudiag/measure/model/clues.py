"""Things in the user's program that timing alone cannot name: debugging switches, and variables that grow."""

from __future__ import annotations

import os
import re
import tracemalloc
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.record.model import Observation
from nbgpudiag.runtime import passive, user_code

_VARIABLES = ("CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING")


def switches(on_gpu: bool) -> list[tuple[str, str]]:
    """The debugging switches that are on: each one's name, and a pattern for the line that may have set it."""
    found = [(name, name) for name in _VARIABLES if on_gpu and os.environ.get(name, "0") not in ("", "0")]
    if torch.is_anomaly_enabled():
        found.append(("anomaly detection", r"detect_anomaly(?!\W*False)"))
    if tracemalloc.is_tracing():
        found.append(("tracemalloc", r"tracemalloc\.start"))
    return found


def switch_clue(name: str, pattern: str, frame: FrameType | None) -> Observation:
    return Observation(
        "debug", name, user_code.search(pattern, [frame.f_code.co_filename for frame in user_code.user_frames(frame)])
    )


def _holdings(value: Any) -> int | None:
    """How many arrays a container holds, judged by its last item; 1 for a tensor that carries a graph."""
    if passive.is_a(value, torch.Tensor):
        with batches.without_subclass_code():
            return 1 if passive.attribute(value, "grad_fn") is not None else None
    if passive.is_a(value, list | dict) and type(value).__module__ in ("builtins", "collections") and value:
        last = value[-1] if type(value) is list else next(reversed(dict.values(value)))
        shapes = (passive.class_attribute(type(leaf), "shape") for leaf in batches.leaves(last))
        return len(value) if any(shape is not None for shape in shapes) else None
    return None


class Growth:
    """Compares the loop's variables between looks."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}

    def look(self, frame: FrameType | None) -> list[Observation]:
        files = list(dict.fromkeys(user.f_code.co_filename for user in user_code.user_frames(frame)))
        variables = user_code.variables_in_use(frame)
        for name, value in list(variables.items()):
            if type(value) is dict and len(value) < 32:  # such as history["loss"]
                variables |= {f"{name}[{key!r}]": item for key, item in value.items() if type(key) is str}
            elif name == "self":
                variables |= {f"self.{key}": item for key, item in passive.attributes(value).items()}
        found = []
        for name, value in variables.items():
            if (size := _holdings(value)) is None:
                continue
            text = r"(?<![\w.])" + re.escape(name).replace("'", "['\"]")
            if passive.is_a(value, torch.Tensor):
                if where := user_code.search(rf"^\s*{text}\s*(\+=|=.*{text}\s*[+*]|=.*cat\(.*{text})", files):
                    found.append(Observation("grows", name, where))
            elif size > self._sizes.get(name, size):
                found.insert(
                    0,
                    Observation(
                        "grows", name, user_code.search(rf"{text}(\.(append|extend)\(|\s*\+=|\[.*\]\s*=)", files)
                    ),
                )
            self._sizes[name] = size
        return found
