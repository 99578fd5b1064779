"""Completing a stack sample's spot with what its line was doing: the callee, the operands, and any wait for the GPU."""

from __future__ import annotations

from functools import lru_cache
from types import FrameType

from nbgpudiag.measure.sampling.call_sites import has_just_begun
from nbgpudiag.measure.sampling.operands import SampledWork, is_cpu_only_function
from nbgpudiag.measure.sampling.sampler import Spot
from nbgpudiag.measure.timing.phase_tracker import SYNC, TRANSFER
from nbgpudiag.record.vocabulary import CPU_ONLY_PACKAGES, MASK_INDEXING, Activity, Operands
from nbgpudiag.runtime import user_code

# What runs below these is our own work. The probes' other frames only pass the user's calls through.
_OUR_WORK = ("notebook/", "present/", "runtime/guard.py", "measure/recorder.py")


def ticked_frame(leaf: FrameType | None) -> FrameType | None:
    """The frame in which a tick fell, given the one that handles it."""
    return leaf.f_back if leaf is not None and has_just_begun(leaf) else leaf


def is_our_work(leaf: FrameType | None, user: FrameType | None) -> bool:
    """Whether the stack below the user's line is measuring or drawing, through whichever libraries."""
    for frame in user_code.stack(leaf):
        if frame is user:
            break
        if _does_our_work(frame.f_code.co_filename):
            return True
    return False


def with_work(
    spot: Spot, leaf: FrameType | None, user: FrameType | None, *, uses_gpu: bool, in_long_call: bool
) -> Spot:
    """The spot with its callee and operands. A wait for the GPU that no probe has seen moves it to `sync`.

    `in_long_call` says that the stack sample fell in the frame's own instruction, and not in an operator before it.
    """
    if spot.activity in CPU_ONLY_PACKAGES or _library_works_on_cpu(leaf, in_long_call):
        spot = spot._replace(operands=Operands.HOST)
    if user is None or spot.line is None:
        return spot
    work = SampledWork(user, uses_gpu)
    callee = work.callee or _called_function(leaf, user)
    spot = spot._replace(callee=callee, operands=spot.operands or work.operands(in_long_call or leaf is not user))
    if not uses_gpu or spot.state == TRANSFER or spot.activity not in (Activity.OWN_WORK, "torch"):
        return spot

    if leaf is user and (number := work.masking_line()):
        return spot._replace(line=_other_line(user, number), state=SYNC, callee=MASK_INDEXING)
    if leaf is user and (number := work.launching_line()):
        return spot._replace(line=_other_line(user, number))
    name = work.waiting_function()
    if name and spot.operands in (Operands.GPU, Operands.TRAINING):
        return spot._replace(state=SYNC, callee=f"torch.{name}")
    return spot


def _library_works_on_cpu(leaf: FrameType | None, in_long_call: bool) -> bool:
    """Whether a library's innermost frame is in NumPy or the like, as in a logger's hook or a detector's matcher."""
    package = user_code.package_of(leaf.f_code.co_filename) if leaf else None
    if leaf is None or package in (None, "torch", user_code.OURS):
        return False
    if package in CPU_ONLY_PACKAGES:
        return True
    return in_long_call and is_cpu_only_function(SampledWork(leaf, uses_gpu=True).callee)


def _other_line(user: FrameType, number: int) -> user_code.Line:
    """Another line of a frame's function, shifted as the frame's own is where %autoreload has moved the function."""
    filename, own_number = user_code.user_line(user) or ("", 0)
    return filename, number + own_number - (user.f_lineno or own_number)


def _called_function(leaf: FrameType | None, user: FrameType) -> str | None:
    """The dotted name of the outermost library function below the user's line, if that has a frame."""
    name = None
    for frame in user_code.stack(leaf):
        if frame is user:
            break
        code = frame.f_code
        if user_code.package_of(code.co_filename) != user_code.OURS:
            name = f"{frame.f_globals.get('__name__')}.{code.co_name}"
    return name


@lru_cache(maxsize=4096)
def _does_our_work(filename: str) -> bool:
    return user_code.is_our_file(filename, *_OUR_WORK)
