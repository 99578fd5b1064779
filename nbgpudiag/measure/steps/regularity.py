"""Telling when a loop's steps have become regular enough for the fast path."""

from __future__ import annotations

from nbgpudiag.measure.data.loaders import Pass
from nbgpudiag.measure.steps.step import NO_MODULE, Step

REGULAR_STEPS = 2  # in a row make a pattern; one may be chance
REGULAR_INFERENCES = 8  # with no loader. An agent that updates more often would keep entering and leaving the fast path


class Regularity:
    """Counts the steps in a row that fit one of the fast path's patterns."""

    def __init__(self) -> None:
        self.fetches = 0  # in the step under way
        self._steps = 0  # with one fetch, or with no loader and one backward pass
        self._inferences = 0  # with neither a loader nor a graph

    def start_again(self) -> None:
        self._steps = 0
        self._inferences = 0

    def step_ended(self, step: Step | None) -> None:
        fetches = self.fetches
        self.fetches = 0
        if step is None:
            return
        is_regular = fetches == 1 if step.queues else step.backwards == 1 and not fetches
        is_inference = not (step.queues or step.built_graph or fetches)
        self._steps = self._steps + 1 if is_regular else 0
        self._inferences = self._inferences + 1 if is_inference else 0

    def allows_fast_path(self, step: Step, training: bool, in_closure: bool) -> bool:
        """Whether `step`, which is under way, goes on with a pattern."""
        if step.opener.module_id == NO_MODULE:
            return False
        if step.queues:
            return self._steps >= REGULAR_STEPS and pass_of(step) is not None
        if training:
            return self._steps >= REGULAR_STEPS and not in_closure
        return self._inferences >= REGULAR_INFERENCES


def pass_of(step: Step) -> Pass | None:
    """The DataLoader's pass that alone feeds this step and has not ended, if there is one."""
    match step.queues:
        case [Pass(alive=True) as batches]:
            return batches
    return None
