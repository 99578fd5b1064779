"""Keeping a warning at the line that it would have without the probes. Owns the private API of `warnings`.

Python finds a warning's line by counting frames, and a probe adds one. So a warning that is about to be shown for a
probe's line is issued again, for the frame that the count would have reached. This costs nothing until one is shown.
"""

from __future__ import annotations

import sys
import warnings
from types import FrameType

from nbgpudiag.runtime import user_code
from nbgpudiag.runtime.guard import guarded, skipped
from nbgpudiag.runtime.patches import Patches

_SHOW = "_showwarnmsg"  # every warning that passes the filters goes through it, also under `catch_warnings`
_REGISTRY = "__warningregistry__"  # where a module's globals note the warnings that were shown for its lines
_PROBES = (
    "measure/hooks/",
    "measure/steps/fast_path.py",
    "measure/model/",
    "measure/data/",
    "measure/frozen/",
    "distributed/",
)
_MODE_CALLER = "handle_torch_function"  # through it, a function in Python calls a mode, which calls the function again


def keep_warnings_lines(patches: Patches) -> None:
    """Correct warnings' lines, until `patches` are undone."""
    original = getattr(warnings, _SHOW)
    true_frame = guarded(_true_frame, lambda _: None)  # if that fails, the warning is shown as it is

    @skipped
    def show(warning: warnings.WarningMessage) -> None:
        caller = sys._getframe().f_back  # None on a thread that runs no Python code
        frame = None if caller is None or caller.f_code is show.__code__ else true_frame(warning, caller)
        if frame is None:
            original(warning)
            return
        warnings.warn_explicit(
            warning.message,
            warning.category,
            frame.f_code.co_filename,
            frame.f_lineno,
            module=frame.f_globals.get("__name__", "<string>"),
            registry=frame.f_globals.setdefault(_REGISTRY, {}),
            source=warning.source,
        )

    patches.set(warnings, _SHOW, show)


def _true_frame(warning: warnings.WarningMessage, innermost: FrameType) -> FrameType | None:
    """The frame that a warning was meant for, or None if it has that one already."""
    frames = list(user_code.stack(innermost))
    places = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
    if (warning.filename, warning.lineno) not in places:
        return None
    level = places.index((warning.filename, warning.lineno))
    unprobed = _without_probes(frames)
    if level >= len(unprobed) or unprobed[level] is frames[level]:
        return None
    if user_code.is_users_file(warning.filename):  # a library may have searched for that frame, and not counted
        return None
    if frames[level] not in unprobed:
        frames[level].f_globals.pop(_REGISTRY, None)  # or else the same warning for another line would be dropped
    return unprobed[level]


def _without_probes(frames: list[FrameType]) -> list[FrameType]:
    added = set()
    for frame in frames:
        if not user_code.is_our_file(frame.f_code.co_filename, *_PROBES):
            continue
        added.add(frame)
        caller = frame.f_back
        if caller and caller.f_back and caller.f_code.co_name == _MODE_CALLER:
            added |= {caller, caller.f_back}
    return [frame for frame in frames if frame not in added]
