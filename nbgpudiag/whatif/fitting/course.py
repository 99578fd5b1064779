"""Following a rerun through all that needs memory, and ending it once it has been there."""

from __future__ import annotations

import math
from dataclasses import dataclass
from time import perf_counter

from nbgpudiag.runtime.halt import Halt
from nbgpudiag.whatif.growth_levels import rise_a_step

SHORT_PASS = 4  # batches: an update, `STEPS_FROM_UPDATE`, and one to spare
# The step that makes the optimizer's state, one that runs beside it, and one that also has accumulated gradients.
STEPS_FROM_UPDATE = 3
EVALUATION_S = 1.5  # its batches are much alike, so a long evaluation is not followed to its end
UPDATE_S = 10.0  # the longest wait for the first update
RISE_S = 10.0  # how long memory that still rises is followed


@dataclass(frozen=True)
class Course:
    """How far a rerun goes."""

    pass_batches: int | None = SHORT_PASS  # None leaves the epochs whole
    awaits_update: bool = True
    evaluation_wait_s: float = 2.0  # how long training goes on in the hope of an evaluation
    least_samples: int = 0
    settled_bytes: float = math.inf  # it goes on while a step adds more than this to the GPU's memory


class Progress:
    """A recorder's `on_step`, which raises `Halt` at the end of the course. Tell it of each update, too."""

    def __init__(self, course: Course) -> None:
        self.steps = 0  # of training
        self.largest_step = 0  # in samples
        self.first_update: int | None = None  # the number of the step that made it
        self.has_evaluated = False  # after training had begun
        self.samples = 0  # of training and evaluation
        self.levels: list[int] = []  # of the GPU's memory, between steps
        self._course = course
        self._began_s: float | None = None
        self._evaluating_s = 0.0
        self._latest_s = 0.0
        self._has_resumed = False  # training went on after an evaluation

    @property
    def has_trained(self) -> bool:
        """Whether training has gone on beside the optimizer's state, and so needed all the memory that it will."""
        return self.first_update is not None and self.steps - self.first_update + 1 >= STEPS_FROM_UPDATE

    def on_update(self, *_: object) -> None:
        self.first_update = self.first_update or self.steps + 1

    def __call__(self, training: bool, samples: int) -> None:
        now_s = perf_counter()
        self._began_s = self._began_s or now_s
        self.samples += max(1, samples)
        if training:
            self.steps += 1
            self.largest_step = max(self.largest_step, samples)
            self._has_resumed = self.has_evaluated
        else:
            self.has_evaluated = self.steps > 0
            self._evaluating_s += now_s - (self._latest_s or now_s)
        self._latest_s = now_s
        elapsed_s = now_s - self._began_s
        has_come_through = self.samples >= self._course.least_samples and self._is_complete(elapsed_s)
        if has_come_through and (elapsed_s > RISE_S or not self.still_rises):
            raise Halt

    @property
    def still_rises(self) -> bool:
        return (rise_a_step(self.levels) or 0) > self._course.settled_bytes

    def _is_complete(self, elapsed_s: float) -> bool:
        if not self.steps:  # it only evaluates, or does that first
            return elapsed_s > (UPDATE_S if self._course.awaits_update else EVALUATION_S)
        if not self._has_settled(elapsed_s):
            return False
        if self.has_evaluated:
            return self._has_resumed or self._evaluating_s > EVALUATION_S
        wait_s = self._course.evaluation_wait_s
        return not wait_s or (elapsed_s > wait_s and self.steps > (self._course.pass_batches or 0))

    def _has_settled(self, elapsed_s: float) -> bool:
        """Whether it `has_trained`, or no update is to be expected any more."""
        if self.first_update:
            return self.has_trained
        if not self._course.awaits_update:
            return self.steps >= STEPS_FROM_UPDATE
        batches = self._course.pass_batches
        return elapsed_s > UPDATE_S or (batches is not None and self.steps > 2 * batches)
