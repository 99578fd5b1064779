"""Finding where each step of a trace starts and ends."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nbgpudiag.traces.event_index import EventIndex
from nbgpudiag.traces.events import HostEvent
from nbgpudiag.traces.interval_set import Indices, Mask, Times

# With this many inferred steps to a "ProfilerStep" mark, the marks are taken to span several batches each.
_FETCHES_PER_COARSE_MARK = 2
_UPDATES_PER_COARSE_MARK = 3  # higher than for fetches, since one batch may have two updates, as in a GAN


@dataclass(frozen=True)
class TracedSteps:
    """The steps of a trace, by the host's clock. Step n lasts from `edges_s[n]` to `edges_s[n + 1]`."""

    edges_s: Times
    is_training: Mask  # for each step, whether it has a backward pass or an optimizer's update
    may_start_job: bool  # the first step may be the job's first, and so may include its warm-up

    @property
    def count(self) -> int:
        return len(self.is_training)

    def index_at(self, times_s: ArrayLike) -> Indices:
        """Return the step at each time: -1 before the first step, and `count` after the last."""
        edges_passed = np.searchsorted(self.edges_s, times_s, "right")
        return np.minimum(edges_passed - 1, self.count)


def find_steps(index: EventIndex, max_steps: int | None = None) -> TracedSteps:
    """Return the steps of a trace, or only the first `max_steps`.

    The steps are the profiler's "ProfilerStep" marks. Where there are none, or where each mark spans several
    batches, they are inferred from the loader's fetches, or else from the optimizer's updates.
    """
    marks = sorted(index.on_any_thread("step_mark"))
    edges_s = _choose_edges(index, marks)
    if max_steps is not None:
        edges_s = edges_s[: max_steps + 1]
    # A schedule that skips the job's first steps numbers its first mark above 0. Without marks, nothing tells.
    may_start_job = not marks or marks[0].name.endswith("#0")
    is_training = _any_starts_between(index.on_any_thread("backward", "update"), edges_s)
    return TracedSteps(edges_s, is_training, may_start_job)


def _choose_edges(index: EventIndex, marks: list[HostEvent]) -> Times:
    if index.fetches:
        inferred_s = _edges_from_fetches(index)
        steps_per_coarse_mark = _FETCHES_PER_COARSE_MARK
    else:
        inferred_s = _edges_from_updates(index)
        steps_per_coarse_mark = _UPDATES_PER_COARSE_MARK
    if not marks:
        return inferred_s

    marked_s = _edges_from_marks(index, marks)
    inferred_count = len(inferred_s) - 1
    marked_count = len(marked_s) - 1
    if inferred_count >= steps_per_coarse_mark * marked_count:
        return inferred_s
    return marked_s


def _edges_from_marks(index: EventIndex, marks: list[HostEvent]) -> Times:
    """Each mark is a step, except for those after the last in which the model ran."""
    last_mark = marks[-1]
    end_s = last_mark.end_s
    if last_mark.start_s < index.trace.stopped_s < last_mark.end_s:
        end_s = index.trace.stopped_s
    starts_s = [mark.start_s for mark in marks]
    edges_s = np.append(starts_s, end_s)

    steps_with_model = np.flatnonzero(_model_ran_between(index, edges_s))
    if len(steps_with_model) == 0:
        return edges_s
    step_count = steps_with_model[-1] + 1
    return edges_s[: step_count + 1]


def _edges_from_fetches(index: EventIndex) -> Times:
    """Each fetch starts a step, and the last step ends with the loop's last work."""
    work = index.on_training_thread("other", "layer", "fetch", "update", "backward")
    end_s = max(event.end_s for event in work)
    end_s = index.backward_passes.ends_s.max(initial=end_s)
    starts_s = [fetch.start_s for fetch in index.fetches]
    return _merge_steps_without_model(index, np.append(starts_s, end_s))


def _edges_from_updates(index: EventIndex) -> Times:
    """Each update of the optimizer ends a step. With no optimizer, each backward pass does."""
    updates = index.on_training_thread("update")
    ends_s = index.backward_passes.ends_s
    if updates:
        ends_s = np.array([update.end_s for update in updates])
    if len(ends_s) == 0 or not index.outermost_operators:
        return np.empty(0)
    start_s = index.outermost_operators[0].start_s
    return _merge_steps_without_model(index, np.append(start_s, ends_s))


def _merge_steps_without_model(index: EventIndex, edges_s: Times) -> Times:
    """Join each step in which no model ran, such as the fetch that ends an epoch, to the next. Drop any at the end."""
    model_ran = _model_ran_between(index, edges_s)
    if not model_ran.any():
        return np.empty(0)
    ends_s = edges_s[1:]
    return np.append(edges_s[0], ends_s[model_ran])


def _model_ran_between(index: EventIndex, edges_s: Times) -> Mask:
    return _any_starts_between(index.on_any_thread("layer", "backward"), edges_s)


def _any_starts_between(events: list[HostEvent], edges_s: Times) -> Mask:
    """Return, for each edge and the next, whether one of the events starts between them."""
    starts_s = np.sort([event.start_s for event in events])
    started = np.searchsorted(starts_s, edges_s)
    return np.diff(started) > 0
