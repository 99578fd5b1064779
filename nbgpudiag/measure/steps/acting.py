"""Telling an agent's acting, in reinforcement learning, from evaluation.

Both are calls of the model that lead to no backward pass. Acting has no loader, and is done on far fewer samples than
an update. It also makes the data, so it comes before the first update or between nearly all of them.
"""

from __future__ import annotations

from dataclasses import dataclass

from nbgpudiag.measure.steps.step import MAX_SITES, Place, Step
from nbgpudiag.measure.steps.step_size import ModuleInput

MIN_ROLLOUT_CALLS = 4  # before the first update; fewer may be a look at a validation set
# Acting between updates: this many calls at most, after this many updates at most. DQN's usual ratio is 4 to 1, and
# an evaluation that goes sample by sample is both longer and rarer.
MAX_INTERLEAVED = 16
MIN_INTERLEAVED_RATIO = 16  # of an update's samples to a call's; a validation set that is run whole is larger


@dataclass
class _Calls:
    """The steps that one place has opened since the last update."""

    input: ModuleInput
    train_mode: bool
    places: set[Place]  # of all their calls. A later rollout's steps may open at any, such as the critic's
    count: int = 0


class ActingDetector:
    """Learns, at each update, which places in the user's code act. Not which modules: each agent of a sweep is new."""

    def __init__(self) -> None:
        self._batches: dict[Place, ModuleInput] = {}  # for each place that acts, the update that showed it
        self._undecided: dict[Place, _Calls] = {}
        self._last_called: dict[Place, int] = {}  # the number of updates before each other place's latest calls

    def is_acting(self, step: Step) -> bool:
        """Whether a step that does not train is known to be acting."""
        given = step.size.first
        batch = self._batches.get(step.opener.place)
        return not step.queues and given is not None and batch is not None and batch.is_batch_of(given)

    def add_undecided(self, step: Step, count: int) -> None:
        """Take `count` ended steps like `step`, which neither trained nor are known to be acting."""
        given = step.size.first
        if step.queues or not given:
            return
        place = step.opener.place
        if place not in self._undecided and len(self._undecided) < MAX_SITES:
            self._undecided[place] = _Calls(given, step.train_mode, places={site.place for site in step.sites})
        if calls := self._undecided.get(place):
            calls.count += count

    def learn_from(self, update: Step, earlier_updates: int) -> int:
        """Take an ended training step. Returns how many steps since the previous one have turned out to be acting."""
        if not self._undecided:
            return 0
        undecided = self._undecided
        self._undecided = {}
        batch = update.size.batch
        if not batch:
            return 0

        acted = 0
        for place, calls in undecided.items():
            updates_between = earlier_updates - self._last_called.get(place, 0)
            self._last_called[place] = earlier_updates
            is_rollout = not earlier_updates and _is_rollout(calls, update)
            is_interleaved = updates_between <= MAX_INTERLEAVED and _is_brief(calls, update, batch)
            if batch.is_batch_of(calls.input) and (is_rollout or is_interleaved):
                self._batches.update(dict.fromkeys(calls.places, batch))
                acted += calls.count
        return acted


def _is_rollout(calls: _Calls, update: Step) -> bool:
    """Some libraries act in evaluation mode too. But in that mode, data that was there beforehand means evaluation."""
    has_stored_data = bool(update.queues) or calls.input.is_slice
    return calls.count >= MIN_ROLLOUT_CALLS and (calls.train_mode or not has_stored_data)


def _is_brief(calls: _Calls, update: Step, batch: ModuleInput) -> bool:
    is_tiny = calls.input.samples == 1 or batch.is_batch_of(calls.input, MIN_INTERLEAVED_RATIO)
    return is_tiny and calls.count <= MAX_INTERLEAVED and not update.queues
