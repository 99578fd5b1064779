"""The fast path between bursts, for a loop that repeats one simple pattern.

Python that runs between PyTorch's operations finds the CPU's caches cold, so following a step in full costs about
100 µs. Here each step only notes its time and size, and checks that it is like the last. Anything out of pattern
exits to the full path, which is handed the notes, so the counts are the same either way.

A call through `guard.guarded` would cost as much as the notes do. So each function that the user's loop calls
has a `try` of its own, and is `skipped` to keep `torch.compile` from tracing it. For the same reason the usual case is
written out in those functions, and not split into smaller ones.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from nbgpudiag.measure.data.batches import UNKNOWN_SIZE, sample_count
from nbgpudiag.measure.data.loaders import Pass
from nbgpudiag.measure.sampling.lines import LineProfiler
from nbgpudiag.measure.steps.boundaries import MAX_UPDATES, MIN_REPEATS, StepBoundaries
from nbgpudiag.measure.steps.counter import StepCounter
from nbgpudiag.measure.steps.module_call import CALL_WRAPPERS, Args, Kwargs, gate
from nbgpudiag.measure.timing.bursts import Bursts
from nbgpudiag.measure.timing.phase_tracker import BACKWARD, DATA, FAST_PATH, OTHER, Pause, PhaseTracker
from nbgpudiag.measure.timing.window import RowStage
from nbgpudiag.runtime.guard import guarded, skipped
from nbgpudiag.runtime.halt import Halt, unwind

MIN_STEPS = 2  # entering and exiting cost more than a single step saves

_grad_enabled = torch.is_grad_enabled


class FastPath:
    """Counts steps of three patterns: one fetch a step; or with no loader, one backward pass or one inference."""

    def __init__(
        self,
        tracker: PhaseTracker,
        boundaries: StepBoundaries,
        counter: StepCounter,
        bursts: Bursts,
        lines: LineProfiler,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._tracker = tracker
        self._boundaries = boundaries
        self._counter = counter
        self._bursts = bursts
        self._sampler = lines.sampler
        self._now = tracker.clock.now
        self._fail = guarded(_raise, on_error)
        self._guarded_exit = guarded(self.exit, on_error)
        self._sample_count = guarded(sample_count, on_error)
        self._file_stack_samples = guarded(lines.file_under, on_error)
        self._note_acting = guarded(lines.note_acting, on_error)
        self.active = False
        self.steps = 0  # counted here in the whole run
        self._iterator_id: int | None = None
        self._module_id: int | None = None

    def enter(self, batches: Pass | None, training: bool) -> None:
        """Take over from the full path, when the step under way has computed all that its pattern asks for."""
        step = self._boundaries.step
        if not step:
            return
        self._stage: RowStage = self._counter.stage_of(step)
        self._max_steps, self._deadline = self._counter.until_next_check(self._stage)
        first = step.size.first
        self._infers_alone = not batches and not training
        if self._max_steps < MIN_STEPS or not (first if self._infers_alone else step.size.is_plain):
            return

        # The pattern
        self._shape = first.shape if first else ()  # of the latest step's input, where it infers with no loader
        self._shape_may_change = self._stage != "acting" and step.size.is_plain
        self._batches = batches
        self._iterator_id = batches.key if batches else None
        self._training = training
        self._opener = step.opener
        self._module_id = step.opener.module_id
        self._thread = get_ident()

        # The step under way
        self._backwards = step.backwards
        self._further_calls = 0
        self._further_inferences = 0
        self._fetched_at: float | None = None  # when the fetch of the next step's batch began

        # The notes
        self._ends: list[float] = []
        self._samples = [step.samples]  # one more than `_ends`: the last is the step under way
        self._fetch_s: list[float] = []
        self._fetched_samples = 0

        if batches:
            batches.on_dropped = self._reopen_gate
        self._full_begin = gate.begin
        self._full_end = gate.end
        self.active = True
        gate.begin = self._begin_forward
        gate.end = self._end_forward
        self._tracker.state = FAST_PATH

    def exit(self) -> None:
        """Return to the full path: count the steps that have ended here, and hand over the one under way."""
        if not self.active:
            return
        self.active = False
        self._iterator_id = None
        if self._batches:
            self._batches.on_dropped = None
        if self._further_inferences >= MIN_REPEATS and not gate.open:  # the calls since then went unseen
            self._tracker.since = self._now()
        self.steps += len(self._ends)
        gate.begin = self._full_begin
        gate.end = self._full_end
        gate.open = True
        self._tracker.state = OTHER

        *ended_samples, open_samples = self._samples
        pauses = self._pauses()
        step = self._boundaries.step
        if step and self._infers_alone:
            step.size.restart_with_input(self._shape)
        elif step:
            step.size.restart(open_samples)
        if step and self._ends:
            self._boundaries.loops.came_round(step)
        self._counter.steps_ended(step, self._stage, ended_samples, self._ends, pauses[: len(self._ends)])
        for unfinished_step in pauses[len(self._ends) :]:
            self._tracker.pauses += unfinished_step
        self._boundaries.advance(
            training=self._training,
            backwards=self._backwards,
            further_calls=self._further_calls,
            computed_at=self._tracker.since,
        )
        batches = self._batches
        if batches and batches.totals:
            batches.totals.add_batches(self._fetch_s, self._fetched_samples)
            if self._fetched_at:
                self._boundaries.fetching(self._fetched_at)
                self._boundaries.fetched(batches)

    @skipped
    def forget_module(self, module_id: int) -> None:
        """A module has been freed. The next one at its address is another, which the full path must see."""
        if module_id == self._module_id:
            self._module_id = None

    @skipped
    def _reopen_gate(self) -> None:
        """The loop has left its loader, so the next module call may begin a step again."""
        if self.active and self._further_inferences >= MIN_REPEATS:
            self._end_forward()

    def wrap_fetch(
        self, original: Any, full_path: Any, on_failed_fetch: Callable[[Any, Pass, float], None]
    ) -> Callable[[Any], Any]:
        """A `__next__` for DataLoader iterators. `on_failed_fetch` hears of one that raised, as at an epoch's end."""
        tracker = self._tracker
        counter = self._counter

        @skipped
        def __next__(iterator: Any) -> Any:
            __tracebackhide__ = True
            if id(iterator) != self._iterator_id or not self._batches:
                return full_path(iterator)
            batches = self._batches
            try:
                began = self._now()
                check_due = began > self._deadline or len(self._ends) >= self._max_steps or counter.stop_reason
            except Exception as error:
                self._fail(error)
                check_due = True
            if check_due or self._fetched_at:  # a second fetch in one step is out of pattern
                return full_path(iterator)

            tracker.state = DATA
            gate.open = False
            try:
                batch = original(iterator)
            except BaseException:
                on_failed_fetch(iterator, batches, began)
                raise
            try:
                size = batches.sizes.popleft() if batches.sizes else UNKNOWN_SIZE
                if size < 0 or not batches.exact:
                    is_whole_batch = not batches.batch_size and type(batch) is torch.Tensor
                    if is_whole_batch and not batch.is_nested and batch.dim():
                        size = batch.shape[0] or UNKNOWN_SIZE
                    else:
                        size = self._sample_count(batch, batches.batch_size) or UNKNOWN_SIZE
                batches.pending.append(size)
                if size > 0:
                    self._fetched_samples += size
                tracker.since = self._now()
                self._fetch_s.append(tracker.since - began)
                self._fetched_at = began
                tracker.state = FAST_PATH
                gate.open = True
            except Exception as error:
                self._fail(error)
            return batch

        return __next__

    def wrap_backward(self, original: Any, full_path: Any) -> Callable[..., Any]:
        """A replacement for the function through which every backward pass goes."""
        tracker = self._tracker

        @skipped
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            follows_forward = self.active and self._training and tracker.state == FAST_PATH and not gate.open
            if not follows_forward or get_ident() != self._thread:
                return full_path(*args, **kwargs)
            tracker.state = BACKWARD
            try:
                return original(*args, **kwargs)
            finally:
                try:
                    self._backwards += 1
                    tracker.since = self._now()
                    tracker.state = FAST_PATH
                    gate.open = True
                except Exception as error:
                    self._fail(error)

        return run_backward

    @skipped
    def _begin_forward(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> bool | None:
        """The gate's `begin`. In training the gate stays closed until the backward pass, so `end` is not asked for."""
        try:
            if get_ident() != self._thread:
                return self._full_begin(module, args, kwargs)
            training = self._training
            if _grad_enabled() == training:
                step_is_complete = (self._backwards > 0) == training
                may_open_step = step_is_complete and id(module) == self._module_id
                if may_open_step and self._fetched_at and self._batches:
                    self._open_step(self._fetched_at, self._batches.pending.popleft())
                    return not training
                if self._note_call_without_fetch(module, args, may_open_step):
                    gate.open = False
                    # When a batch is used for many tokens, only the next fetch or the loader's end is of interest.
                    return not training and self._further_inferences < MIN_REPEATS
        except Exception as error:
            self._fail(error)
            return False
        self._guarded_exit()
        return gate.begin(module, args, kwargs)

    @skipped
    def _note_call_without_fetch(self, module: torch.nn.Module, args: Args, may_open_step: bool) -> bool:
        """Note a call of the outermost module that no fetch came before. Returns whether it fits the pattern."""
        batches = self._batches
        if batches:  # a further call on the same batch
            if self._fetched_at or not batches.alive or self._further_calls >= MAX_UPDATES:
                return False
            if self._training:
                self._further_calls += 1
            else:
                self._further_inferences += 1
            return True

        caller = sys._getframe(3)  # above `_begin_forward` and the module's call
        while caller.f_code.co_name in CALL_WRAPPERS and caller.f_back:
            caller = caller.f_back
        site = (id(module), id(caller.f_code), caller.f_lasti)
        if self._infers_alone and id(module) != self._opener.module_id:  # such as a critic, after the actor
            return self._module_id is not None and site in self._boundaries.loops.usual_sites
        if not may_open_step or site != self._opener or not args or not _is_plain_batch(args[0]):
            return False
        now = self._now()
        if now > self._deadline or len(self._ends) >= self._max_steps or self._counter.stop_reason:
            return False
        shape = args[0].shape
        if self._infers_alone and shape == self._shape:
            self._open_step(now, self._samples[-1])
            return True
        if self._infers_alone and not (self._shape_may_change and len(shape) == len(self._shape)):
            return False
        self._shape = shape
        self._open_step(now, shape[0])
        return True

    @skipped
    def _open_step(self, at: float, samples: int) -> None:
        self._ends.append(at)
        self._samples.append(samples)
        self._fetched_at = None
        self._backwards = 0
        self._further_calls = 0
        self._further_inferences = 0
        gate.open = False  # `on_step` may call modules of its own
        if self._stage == "acting":
            if self._sampler.tally:
                self._note_acting()
            return
        if self._sampler.tally:
            self._file_stack_samples(self._stage)
        if self._counter.on_step:
            ended_samples = self._samples[-2]
            try:
                self._counter.on_step(self._training, ended_samples)
            except Halt as halt:
                unwind(halt)

    @skipped
    def _end_forward(self) -> None:
        try:
            gate.open = True
            self._tracker.since = self._now()
        except Exception as error:
            self._fail(error)

    def _pauses(self) -> list[list[Pause]]:
        """The pauses of each step that was seen here, those still under way included. Empty if none had any.

        Only a long fetch can be told from the rest of a long step here.
        """
        pause_s = self._tracker.pause_s
        ends = list(self._ends)
        if self._fetched_at:  # the next step has begun too
            ends.append(self._fetched_at)
        ends.append(self._tracker.since)
        starts = [self._bursts.step_start, *ends]
        lengths = [end - start for start, end in zip(starts, ends)]
        if max(lengths) <= pause_s:
            return []
        usual_s = sorted(lengths)[(len(lengths) - 1) // 2]
        # The first step's fetch came before the fast path was entered.
        fetches_s = [0.0, *self._fetch_s] if self._batches else [0.0] * len(lengths)

        pauses = []
        for end, step_s, fetch_s in zip(ends, lengths, fetches_s):
            step_pauses = []
            if fetch_s > pause_s:
                step_pauses.append(Pause(end, DATA, fetch_s))
            excess_s = step_s - fetch_s - usual_s
            if excess_s > pause_s:
                step_pauses.append(Pause(end, OTHER, excess_s))
            pauses.append(step_pauses)
        if not self._ends:
            pauses[0] = []  # the tracker has followed this step itself
        return pauses


@skipped
def _is_plain_batch(value: Any) -> bool:
    """Whether this is a tensor whose first dimension is its number of samples."""
    return type(value) is torch.Tensor and not value.is_nested and value.dim() > 0


def _raise(error: Exception) -> None:
    raise error
