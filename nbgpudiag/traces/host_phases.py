"""Finding the phase that the training thread was in at each moment of a trace, by the host's clock."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nbgpudiag.record.model import PHASES
from nbgpudiag.traces.event_index import EventIndex
from nbgpudiag.traces.interval_set import Indices, IntervalSet, Mask, Times
from nbgpudiag.traces.step_edges import TracedSteps

# Python takes tens of microseconds between a model's operators. A longer pause is the user's own code.
_MAX_DISPATCH_GAP_S = 1e-3
_FORWARD = PHASES.index("forward")
_OPTIMIZER = PHASES.index("optimizer")
_OTHER = PHASES.index("other")


@dataclass(frozen=True)
class HostPhases:
    """A trace's time, cut into segments that each lie in one phase and in at most one step.

    Segment n lasts from `edges_s[n]` to `edges_s[n + 1]`, and its phase is `PHASES[indices[n]]`.
    """

    edges_s: Times
    indices: Indices

    def index_at(self, times_s: ArrayLike) -> Indices:
        """Return the index in `PHASES` at each time. A time outside all segments gets the nearest one's."""
        segments = np.searchsorted(self.edges_s, times_s, "right") - 1
        return self.indices.take(segments, mode="clip")

    def longest_between(self, start_s: float, end_s: float) -> str:
        """Return the phase that took most of the time between two moments."""
        overlaps_s = np.diff(np.clip(self.edges_s, start_s, end_s))
        seconds_by_phase = np.bincount(self.indices, overlaps_s)
        return PHASES[seconds_by_phase.argmax()]


class _PhaseIntervals(NamedTuple):
    phase: str
    intervals: IntervalSet


def find_phases(index: EventIndex, steps: TracedSteps, start_s: float, end_s: float) -> HostPhases:
    """Return the phases from `start_s` to `end_s`. Time that no event accounts for is "other"."""
    candidates = _candidates_by_priority(index)
    changes_s = [steps.edges_s, np.array([start_s, end_s])]
    for _, intervals in candidates:
        changes_s += [intervals.starts_s, intervals.ends_s]
    edges_s = np.unique(np.concatenate(changes_s).clip(start_s, end_s))

    middles_s = midpoints(edges_s)
    indices = np.full(len(middles_s), _OTHER)
    for phase, intervals in candidates:
        indices[intervals.contains(middles_s)] = PHASES.index(phase)
    is_forward = indices == _FORWARD
    indices[is_forward] = _refine_forward(index, steps, middles_s[is_forward])
    return HostPhases(edges_s, indices)


def midpoints(edges_s: Times) -> Times:
    """Return the time halfway between each edge and the next."""
    return (edges_s[:-1] + edges_s[1:]) / 2


def _candidates_by_priority(index: EventIndex) -> list[_PhaseIntervals]:
    """Return when each phase's events ran. A later entry wins: a copy inside the optimizer is the optimizer's time."""
    # Gloo runs its collectives on threads of its own, so they count only while the training thread has no event.
    gloo_collectives = [event for event in index.on_any_thread("collective") if event.name.startswith("gloo")]
    collectives = index.on_training_thread("collective")
    transfers = [copy.made_by for copy in index.copies("HtoD")]
    optimizer_calls = index.on_training_thread("update", "zero_grad")
    return [
        _PhaseIntervals("communication", IntervalSet.of(gloo_collectives)),
        _PhaseIntervals("forward", _computing(index)),
        _PhaseIntervals("sync", _synchronizing(index)),
        _PhaseIntervals("transfer", IntervalSet.of(transfers)),
        _PhaseIntervals("communication", IntervalSet.of(collectives)),
        _PhaseIntervals("backward", index.backward_passes),
        _PhaseIntervals("optimizer", IntervalSet.of(optimizer_calls)),
        _PhaseIntervals("data", IntervalSet.of(index.fetches)),
    ]


def _computing(index: EventIndex) -> IntervalSet:
    """Return when operators ran, with the short pauses between them. No event marks the forward pass itself."""
    events = index.on_training_thread("other", "layer", "item")
    operators = [event for event in events if not event.is_annotation]
    # Updates and backward passes are included so that the pauses next to them are filled too.
    computing = IntervalSet.of(operators + index.on_training_thread("update"))
    passes = index.backward_passes
    computing = computing.with_intervals(passes.starts_s, passes.ends_s)
    return computing.with_short_gaps_filled(_MAX_DISPATCH_GAP_S)


def _synchronizing(index: EventIndex) -> IntervalSet:
    events = index.waits()
    events += [copy.made_by for copy in index.copies("DtoH")]
    if index.used_gpu():
        events += index.on_training_thread("item")
    return IntervalSet.of(events)


def _refine_forward(index: EventIndex, steps: TracedSteps, times_s: Times) -> Indices:
    """Return the phase at each of these times, at which an operator ran that no other phase claims.

    Operators outside the steps are the user's own. So are those after a step's last backward pass, unless the
    step's update is still to come: then they prepare it, as clipping and unscaling do.
    """
    phases = np.full(len(times_s), _OTHER)
    step_indices = steps.index_at(times_s)
    in_step = (step_indices >= 0) & (step_indices < steps.count)
    step_indices = step_indices[in_step]
    times_s = times_s[in_step]

    step_ends_s = steps.edges_s[step_indices + 1]
    update_starts_s = np.array([update.start_s for update in index.on_training_thread("update")])
    backward_to_come = _any_between(index.backward_passes.starts_s, times_s, step_ends_s)
    update_to_come = _any_between(update_starts_s, times_s, step_ends_s)
    is_evaluation = ~steps.is_training[step_indices]
    phases[in_step] = np.select(
        [is_evaluation | backward_to_come, update_to_come],
        [_FORWARD, _OPTIMIZER],
        default=_OTHER,
    )
    return phases


def _any_between(sorted_times_s: Times, starts_s: Times, ends_s: Times) -> Mask:
    """Return, for each start and end, whether one of `sorted_times_s` lies between them."""
    return np.searchsorted(sorted_times_s, starts_s) < np.searchsorted(sorted_times_s, ends_s)
