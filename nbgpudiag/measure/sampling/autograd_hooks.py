"""Giving hooks and custom functions their part of a backward pass's time.

On a GPU they run on a thread of autograd's, while the training thread waits in `backward()` and handles no tick. So
the watching thread glances at autograd's threads, and the backward pass's time is split in proportion.
"""

from __future__ import annotations

import threading
from collections import Counter
from types import FrameType

from nbgpudiag.measure.sampling import activity
from nbgpudiag.measure.sampling.line_work import ticked_frame, with_work
from nbgpudiag.measure.sampling.sampler import Spot, Tally, add_tally
from nbgpudiag.measure.timing.phase_tracker import BACKWARD, SYNC
from nbgpudiag.record.model import Stage
from nbgpudiag.record.vocabulary import Activity, Operands
from nbgpudiag.runtime import user_code

MIN_GLANCES = 2  # at hooks; a single one may have caught something that happened once
GIL_WAIT_S = 0.0005  # a thread wakes sooner than this, unless Python code holds the GIL

_RUN_BACKWARD = "_engine_run_backward"  # PyTorch's function in which the training thread waits for autograd's


def autograd_frame(frames: dict[int, FrameType]) -> FrameType | None:
    """The innermost frame of a thread that Python did not start, as autograd's are. None if none runs Python code."""
    # `threading` makes a dummy for such a thread if its code asks, as `logging` does.
    started = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    return next((frame for thread, frame in frames.items() if thread not in started), None)


def is_in_backward(frame: FrameType | None) -> bool:
    """Whether the thread with this innermost frame is waiting for autograd's threads."""
    return frame is not None and frame.f_code.co_name == _RUN_BACKWARD


def hook_spot(leaf: FrameType | None, training_frame: FrameType | None, state: str) -> Spot | None:
    """The spot of an autograd thread's stack, or None if only PyTorch runs there.

    A library's hook has no line of the user's, and is given the one that started the backward pass.
    """
    leaf = ticked_frame(leaf)
    user = user_code.user_frame(leaf)
    doing = activity.library(leaf, user)
    if user is None and doing in (Activity.OWN_WORK, "torch"):
        return None
    line = user_code.user_line(user or training_frame)
    spot = Spot(line, state, doing, loading=False, in_hook=True)
    return with_work(spot, leaf, user, uses_gpu=True, in_long_call=True)  # a glance sees the very instruction


class HookGlances:
    """What the glances during backward passes found: a hook's spot, or None for autograd's own work."""

    def __init__(self) -> None:
        self.any_notable = False  # a hook has waited for the GPU, or worked on the CPU
        self._python_hook: Spot | None = None  # the latest that was found in pure Python
        self._recent: Counter[Spot | None] = Counter()
        self._by_stage: dict[Stage, Counter[Spot | None]] = {}

    def observe(self, spot: Spot | None, late_s: float = 0.0) -> None:
        """Count one glance, which came `late_s` after it was due.

        A hook in pure Python holds the GIL, so a glance that is due within it often comes only as it ends.
        """
        if late_s > GIL_WAIT_S:
            if spot is None:
                spot = self._python_hook
            elif spot.operands == Operands.HOST and spot.activity == Activity.OWN_WORK:
                self._python_hook = spot
        self._recent[spot] += 1
        if spot and (spot.state == SYNC or spot.operands == Operands.HOST):
            self.any_notable = True

    def file_under(self, stage: Stage) -> None:
        """Assign the glances since the last call to `stage`."""
        if self._recent:
            recent = self._recent
            self._recent = Counter()
            self._by_stage.setdefault(stage, Counter()).update(dict(recent))

    def split(self, tally: Tally, stage: Stage) -> Tally:
        """One stage's tally, with the hooks' share of its backward passes moved to their spots."""
        glances = dict(self._by_stage.get(stage, {}))  # copied, since the training thread may add to it meanwhile
        total = sum(glances.values())
        if total - glances.get(None, 0) < MIN_GLANCES:
            return tally
        result: Tally = {}
        for spot, time in tally.items():
            if spot.state != BACKWARD:
                add_tally(result, {spot: time})
                continue
            for found, count in glances.items():
                add_tally(result, {found or spot: time.scaled(count / total)})
        return result
