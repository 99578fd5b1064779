"""What is noted about memory while the loop runs, in a few steps only, for the conclusion to build on."""

from __future__ import annotations

import math
from collections.abc import Iterable
from types import FrameType

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.failure import is_module_call
from nbgpudiag.measure.memory.cell_variables import CellVariables
from nbgpudiag.measure.memory.census import IN_LOOP_BUDGET, Census
from nbgpudiag.measure.memory.rise import Baseline, Levels
from nbgpudiag.record.memory import OwnerKind
from nbgpudiag.runtime import passive, user_code

FIRST_COUNTS = 2  # the first step may be the last, and the optimizer's state is there from the second
MAX_COUNTS = 3  # with accumulated gradients that state comes later


class LoopNotes:
    """The loop's memory levels, early counts and largest input. Make it as measuring starts. It keeps no tensor."""

    def __init__(self, frame: FrameType) -> None:
        self.variables = CellVariables(frame)
        self.levels = Levels()
        self.baseline = Baseline(None, self.variables.start_lengths)
        self.census: Census | None = None  # the latest
        self.trains_in_train_mode = False
        self.largest_shape: tuple[int, ...] = ()
        self._counted_steps: list[int] = []

    def count_if_due(self, gpu: int, steps: int, frame: FrameType) -> None:
        """Count what the loop holds after `steps` steps, since the model may be gone by the run's end."""
        counts = len(self._counted_steps)
        has_optimizer_state = self.census is not None and self.census.bytes_of(OwnerKind.OPTIMIZER) > 0
        is_wanted = steps < FIRST_COUNTS or (steps > FIRST_COUNTS and counts < MAX_COUNTS and not has_optimizer_state)
        if not is_wanted or steps in self._counted_steps:
            return
        self._counted_steps.append(steps)
        census = Census(gpu, IN_LOOP_BUDGET, self.variables.namespace)
        census.count_in_use(self.variables, _from_users_code(frame), in_first_step=not steps)
        census.close()
        self.census = census
        if steps < FIRST_COUNTS:
            self.baseline = self.baseline._replace(census=census)

    def note_batch(self, frame: FrameType) -> None:
        """Note the shape of the input, if a module is being called on this stack."""
        self.note_input(user_code.stack(frame))

    def note_input(self, frames: Iterable[FrameType]) -> tuple[int, ...]:
        """Note and return the shape of the largest input to the first module call among these frames, if any."""
        call = next(filter(is_module_call, frames), None)
        if call is None:
            return ()
        variables = user_code.local_variables(call)
        shapes: list[tuple[int, ...]] = [()]
        with batches.without_subclass_code():
            for tensor in batches.tensors((variables.get("args"), variables.get("kwargs"))):
                if not passive.attribute(tensor, "is_nested"):
                    shapes.append(tuple(passive.attribute(tensor, "shape") or ()))
        shape = max(shapes, key=math.prod)
        self.largest_shape = max(self.largest_shape, shape, key=math.prod)
        return shape


def _from_users_code(frame: FrameType) -> list[FrameType]:
    """The stack from its outermost frame of the user's, but without the shell and the magic that run the cell."""
    frames = []
    for caller in user_code.stack(frame):
        frames.append(caller)
        if caller.f_code.co_name == "<module>" and user_code.is_users_file(caller.f_code.co_filename):
            break
    while frames and not user_code.is_users_file(frames[-1].f_code.co_filename):
        frames.pop()
    return frames[::-1]
