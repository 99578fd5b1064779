"""The fast path between bursts, for a loop that repeats one simple pattern.

Python that runs between PyTorch's operations finds the CPU's caches cold, so following a step in full costs about
100 µs. Here each step only notes its time and size, and checks that it is like the last. The first thing out of
pattern hands the notes over and goes the full way, so the counts are the same either way.

A call through `dynamo.shielded` would cost as much as the notes do, so each piece here has a `try` of its own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any

import torch

from nbgpudiag.measure.data.batches import sample_count
from nbgpudiag.measure.data.loaders import Pass
from nbgpudiag.measure.steps.boundaries import MAX_UPDATES, StepBoundaries
from nbgpudiag.measure.steps.counter import StepCounter
from nbgpudiag.measure.steps.module_call import gate
from nbgpudiag.measure.timing.phase_tracker import BACKWARD, CRUISING, DATA, OTHER, Pause, PhaseTracker
from nbgpudiag.runtime.guard import guarded, skipped
from nbgpudiag.runtime.halt import Halt, unwind

_grad_enabled = torch.is_grad_enabled


def _raise(error: Exception) -> None:
    raise error


class FastPath:
    """The patterns: one fetch a step, training or evaluating; or no loader, and one backward pass a step."""

    def __init__(
        self, clock: PhaseTracker, stepper: StepBoundaries, course: StepCounter, on_error: Callable[[Exception], None]
    ) -> None:
        self._clock, self._stepper, self._course = clock, stepper, course
        self.on, self.steps = False, 0
        self._fail = guarded(_raise, on_error)
        self._land = guarded(self.land, on_error)
        self._size = guarded(sample_count, on_error)
        self._file_samples = guarded(course.lines.file_under, on_error)
        self._sampler = course.lines.sampler
        self._key: int | None = None

    def engage(self, feed: Pass | None, training: bool) -> None:
        """Called when the open step has computed all that the pattern asks for."""
        self._limit, self._deadline = self._course.leeway(training)
        if self._limit < 2 or not (step := self._stepper.step):
            return
        self._feed, self._key, self._training, self._site = feed, feed.key if feed else None, training, step.opener
        self._thread, self._backwards, self._calls = get_ident(), step.backwards, 0
        self._fetched_at: float | None = None
        self._samples, self._ends, self._waits = [step.samples], list[float](), list[float]()
        self._fetched_samples = 0
        self._full = gate.begin, gate.end
        gate.begin, gate.end, self._clock.state, self.on = self._begin, self._end, CRUISING, True

    def fetching(self, original: Any, full: Any, failed: Callable[[Any, Pass, float], None]) -> Callable[[Any], Any]:
        clock, course = self._clock, self._course

        @skipped
        def __next__(iterator: Any) -> Any:
            __tracebackhide__ = True
            if id(iterator) != self._key or not (feed := self._feed):
                return full(iterator)
            try:
                now = perf_counter()
                due = self._fetched_at or now > self._deadline or len(self._ends) >= self._limit or course.stop_reason
            except Exception as error:
                self._fail(error)
                due = True
            if due:
                return full(iterator)
            clock.state, gate.open = DATA, False
            try:
                batch = original(iterator)
            except BaseException:
                failed(iterator, feed, now)
                raise
            try:
                size = feed.sizes.popleft() if feed.sizes else -1
                if size < 0 or not feed.exact:
                    plain = type(batch) is torch.Tensor and not feed.batch_size and not batch.is_nested and batch.dim()
                    size = (batch.shape[0] if plain else self._size(batch, feed.batch_size)) or -1
                feed.pending.append(size)
                self._fetched_samples += size if size > 0 else 0
                clock.since = done = perf_counter()
                self._waits.append(done - now)
                self._fetched_at, clock.state, gate.open = now, CRUISING, True
            except Exception as error:
                self._fail(error)
            return batch

        return __next__

    @skipped
    def _begin(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
        try:
            training, feed = self._training, self._feed
            if get_ident() != self._thread:
                return self._full[0](module, args, kwargs)
            usual = _grad_enabled() == training
            if feed and not self._fetched_at and usual and feed.alive and self._calls < MAX_UPDATES:
                self._calls += training  # a further call in the same step
                gate.open = False
                return not training
            if usual and id(module) == self._site[0] and (self._backwards > 0) == training:
                if feed and self._fetched_at:
                    return self._open(self._fetched_at, feed.pending.popleft())
                if not feed and args and type(args[0]) is torch.Tensor and args[0].dim() and not args[0].is_nested:
                    now, caller = perf_counter(), sys._getframe(2)
                    while caller.f_code.co_name == "__call__" and caller.f_back:
                        caller = caller.f_back
                    due = now > self._deadline or len(self._ends) >= self._limit or self._course.stop_reason
                    if not due and self._site == (id(module), id(caller.f_code), caller.f_lasti):
                        return self._open(now, args[0].shape[0])
        except Exception as error:
            self._fail(error)
            return False
        self._land()
        return gate.begin(module, args, kwargs)

    @skipped
    def _open(self, at: float, samples: int) -> bool:
        self._ends.append(at)
        self._samples.append(samples)
        self._fetched_at, self._backwards, self._calls, gate.open = None, 0, 0, False
        if self._sampler.tally:
            self._file_samples("training" if self._training else "evaluation")
        if self._course.on_step:
            try:
                self._course.on_step(self._training, self._samples[-2])
            except Halt as halt:
                unwind(halt)
        return not self._training  # in training the gate stays shut until the backward pass

    @skipped
    def _end(self) -> None:
        try:
            gate.open = True
            self._clock.since = perf_counter()
        except Exception as error:
            self._fail(error)

    def backward(self, original: Any, full: Any) -> Callable[..., Any]:
        clock = self._clock

        @skipped
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not self.on or not self._training or clock.state != CRUISING or gate.open or get_ident() != self._thread:
                return full(*args, **kwargs)
            clock.state = BACKWARD
            try:
                return original(*args, **kwargs)
            finally:
                try:
                    self._backwards += 1
                    clock.state, clock.since, gate.open = CRUISING, perf_counter(), True
                except Exception as error:
                    self._fail(error)

        return run_backward

    def land(self) -> None:
        """Book the steps that have ended, and leave the open one as the full way would have."""
        if not self.on:
            return
        self.on, self._key, self.steps = False, None, self.steps + len(self._ends)
        (gate.begin, gate.end), gate.open = self._full, True
        clock, stepper, feed = self._clock, self._stepper, self._feed
        clock.state = OTHER
        self._course.steps_ended(self._training, self._samples[:-1], self._ends, self._pauses())
        if step := stepper.step:
            step.samples, step.backwards, step.sites = self._samples[-1], self._backwards, dict.fromkeys(step.sites, 0)
            step.updated, step.unspent = self._backwards > 0, self._training and not self._backwards
            step.updates = self._calls + step.updated
        stepper.computed(clock.since if self._backwards or not self._training else None)
        if feed and feed.totals:
            feed.totals.add_batches(self._waits, self._fetched_samples)
            if self._fetched_at:
                stepper.fetching(self._fetched_at)
                stepper.fetched(feed)

    def _pauses(self) -> list[list[Pause]]:
        """For each step that has ended. Only a long fetch can be told from the rest of a long step."""
        ends, limit = self._ends, self._clock.pause_s
        waits = [0.0, *self._waits] if self._feed else [0.0] * len(ends)
        lengths = [end - start for start, end in zip([self._course.bursts.step_start, *ends], ends)]
        if not lengths or max(lengths) <= limit:
            return []
        usual = sorted(lengths)[len(lengths) // 2]
        return [
            [Pause(end, state, s) for state, s in ((DATA, wait), (OTHER, length - wait - usual)) if s > limit]
            for end, length, wait in zip(ends, lengths, waits)
        ]
