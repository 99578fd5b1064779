"""Finding the part of a training framework's loop that a stack is in, such as a callback or its checkpoints."""

from __future__ import annotations

import re
import sys
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from nbgpudiag import frameworks
from nbgpudiag.frameworks.framework import Framework
from nbgpudiag.frameworks.parts import STEPS, Part
from nbgpudiag.record.model import FrameworkPart
from nbgpudiag.runtime.user_code import OURS, local_variables, package_of, stack

# The packages of most frames, None being the user's. A loop with no framework is spared compiling the patterns.
_NO_FRAMEWORKS = {None, OURS, "torch", "IPython", "ipykernel", "tornado", "traitlets", *sys.stdlib_module_names}


class _Sign(NamedTuple):
    """What one function means to one framework."""

    framework: Framework
    fits: bool  # it runs the loop
    part: Part | None  # it belongs to this part
    part_of_callee: Part | None  # a plain function of the user's that it calls belongs to this part
    variable: str | None  # holds the callback, logger or metric that it calls


class _Seen(NamedTuple):
    """A frame of the sampled stack that means something to a framework."""

    sign: _Sign
    frame: FrameType
    callee: FrameType | None
    below_line: bool  # no code of the user's runs inside it


def find_part(leaf: FrameType | None) -> FrameworkPart | None:
    """The outermost part on this stack, or None outside any framework. Runs for every stack sample."""
    outermost_first = _frameworks_frames(leaf)[::-1]
    fit = next((seen for seen in outermost_first if seen.sign.fits), None)
    if fit:
        own = [seen for seen in outermost_first if seen.sign.framework is fit.sign.framework]
    else:  # the user's loop may call a library that runs no loop itself
        own = [seen for seen in outermost_first if seen.sign.framework.fit_frames is None]

    for depth, seen in enumerate(own):
        part, owner = _part_at(seen)
        if part is None:
            continue
        interval = part.read_interval(owner) if part.read_interval else None
        argument, every = interval or (None, None)
        name = _first_class_name(own[depth:])
        return FrameworkPart(seen.sign.framework.name, part.kind, name, seen.below_line, argument, every)
    if fit:
        return FrameworkPart(fit.sign.framework.name, STEPS, below_line=fit.below_line)
    return None


def _frameworks_frames(leaf: FrameType | None) -> list[_Seen]:
    """The frames that mean something to a framework, innermost first."""
    found = []
    callee = None
    below_line = True
    for frame in stack(leaf):
        code = frame.f_code
        if package_of(code.co_filename) is None:
            below_line = False
        for sign in _signs(code.co_filename, code.co_name):
            found.append(_Seen(sign, frame, callee, below_line))
        callee = frame
    return found


def _part_at(seen: _Seen) -> tuple[Part | None, Any]:
    """The part that begins at a frame, if one does, and the object that holds its settings."""
    sign = seen.sign
    if sign.part:
        return sign.part, local_variables(seen.frame).get("self")
    if sign.part_of_callee and _is_users_plain_function(seen.callee):
        return sign.part_of_callee, None
    dispatched = _dispatched(seen)
    for base in type(dispatched).__mro__:
        if base.__name__ in sign.framework.essential_classes:
            break
        for part in sign.framework.parts:
            if base.__name__ in part.classes:
                return part, dispatched
    return None, None


def _dispatched(seen: _Seen) -> Any:
    """The callback, logger or metric that a frame is calling, or None."""
    if seen.sign.variable is None:
        return None
    return local_variables(seen.frame).get(seen.sign.variable)


def _first_class_name(outermost_first: list[_Seen]) -> str | None:
    for seen in outermost_first:
        dispatched = _dispatched(seen)
        name = type(dispatched).__name__
        if dispatched is not None and name not in seen.sign.framework.essential_classes:
            return name
    return None


def _is_users_plain_function(frame: FrameType | None) -> bool:
    if frame is None or package_of(frame.f_code.co_filename) is not None:
        return False
    return frame.f_code.co_varnames[:1] != ("self",)


@lru_cache(maxsize=4096)
def _signs(filename: str, function: str) -> tuple[_Sign, ...]:
    if package_of(filename) in _NO_FRAMEWORKS:
        return ()
    path = filename.replace("\\", "/")

    def matches(pattern: str | None) -> bool:
        return pattern is not None and re.search(f"/{pattern}$", f"{path}:{function}") is not None

    signs = []
    for framework in frameworks.FRAMEWORKS:
        sign = _Sign(
            framework,
            fits=matches(framework.fit_frames),
            part=next((part for part in framework.parts if matches(part.frames)), None),
            part_of_callee=next((part for part in framework.parts if matches(part.calls_users_function)), None),
            variable=next((name for pattern, name in framework.dispatchers.items() if matches(pattern)), None),
        )
        if sign.fits or sign.part or sign.part_of_callee or sign.variable:
            signs.append(sign)
    return tuple(signs)
