"""The user's lines in a trace that was taken `with_stack`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from nbgpudiag.record.model import Location
from nbgpudiag.traces.timeline import Timeline, nested

# The profiler cuts `sys.path` off a file's name, so a library is known by its first folder only.
_LIBRARIES = sys.stdlib_module_names | set(
    "torch torchvision torchaudio torchmetrics torchdata triton numpy scipy pandas sklearn PIL cv2 h5py pyarrow "  # noqa: SIM905
    "lightning pytorch_lightning lightning_fabric lightning_utilities transformers accelerate datasets tokenizers "
    "timm albumentations matplotlib tqdm wandb mlflow tensorboard fsspec IPython ipykernel ipykernel_launcher "
    "traitlets tornado zmq typing_extensions nbgpudiag".split()
)
_FRAME = re.compile(r"(?P<file>[^<].{0,1000}?|<ipython.{0,100}?)(\((?P<line>\d{1,9})\): .*|:(?P<call>\d{1,9}))")
_ACTIVITIES = {
    "wait for workers": r"dataloader\.py\(\d+\): _get_data",
    "start workers": r"multiprocessing/process\.py\(\d+\): start",
    "collate": r"_utils/collate\.py",
    "pin": r"_utils/pin_memory\.py",
    "sampler": r"data/sampler\.py",
    "transforms": r"torchvision/transforms/|albumentations/",
    "decode": r"PIL/|torchvision/io/|built-in function imread",
    "read": r"built-in (function open|method read)",
}


class Stretch(NamedTuple):
    start: float
    end: float
    location: Location | None
    activity: str


def stretches(timeline: Timeline) -> Iterator[Stretch]:
    """The training thread's time, by the innermost line of the user's. Empty if the trace has no stacks."""
    return _from_calls(timeline) if timeline.trace.python_calls else _from_operators(timeline)


def _from_calls(timeline: Timeline) -> Iterator[Stretch]:
    """Each Python call is an event. Where its caller's line is not recorded, the line of the `def` stands in."""
    now = timeline.start
    running: list[tuple[Stretch, bool]] = []  # and whether the call is the user's

    def unwind(depth: int) -> Iterator[Stretch]:
        nonlocal now
        while len(running) > depth:
            ended = running.pop()[0]
            yield ended._replace(start=now)
            now = max(now, ended.end)

    for call, callers in nested(call for call in timeline.trace.python_calls if call.thread == timeline.thread):
        yield from unwind(len(callers))
        caller, users = running[-1] if running else (Stretch(now, now, None, ""), False)
        yield caller._replace(start=now, end=call.start)
        now = max(now, call.start)
        own = _own_line(call.name)
        location = own or (users and _own_line(call.stack or "")) or caller.location
        activity = "" if own else caller.activity or _activity(call.name)
        running.append((Stretch(call.start, call.end, location, activity), own is not None))
    yield from unwind(0)


def _from_operators(timeline: Timeline) -> Iterator[Stretch]:
    """Older traces give each operator's stack. The pause before an operator goes to its line, within one phase."""
    operators = [op for op in timeline.operators if op.thread == timeline.thread and op.stack]
    phases = timeline.phase_at([(op.start + op.end) / 2 for op in operators])
    for row, op in enumerate(operators):
        frames = (op.stack or "").split(";")
        location = next(filter(None, map(_own_line, frames)), None)
        if row and phases[row - 1] == phases[row] == timeline.phase_at((operators[row - 1].end + op.start) / 2):
            yield Stretch(operators[row - 1].end, op.start, location, "")
        yield Stretch(op.start, op.end, location, next(filter(None, map(_activity, reversed(frames))), ""))


@lru_cache(maxsize=8192)
def _own_line(frame: str) -> Location | None:
    if not (match := _FRAME.fullmatch(frame)):
        return None
    path = match["file"].replace("\\", "/")
    if re.search(r"-packages/|/lib/python\d", path) or path.split("/")[0].removesuffix(".py") in _LIBRARIES:
        return None
    return Location(match["file"], int(match["line"] or match["call"]), "")


@lru_cache(maxsize=8192)
def _activity(frame: str) -> str:
    return next((name for name, pattern in _ACTIVITIES.items() if re.search(pattern, frame.replace("\\", "/"))), "")
