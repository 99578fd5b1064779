"""Following the user's loop: what each probe means for the clock and the count of steps. All of this is hot."""

from __future__ import annotations

import sys
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.data.loader_internals import has_running_workers
from nbgpudiag.measure.data.loaders import LoaderTracker, Pass
from nbgpudiag.measure.data.unused_batches import UnusedBatchTracker
from nbgpudiag.measure.sampling.activity import TRANSFORM_PACKAGES
from nbgpudiag.measure.steps.boundaries import Step, StepBoundaries
from nbgpudiag.measure.steps.counter import StepCounter
from nbgpudiag.measure.steps.fast_path import FastPath
from nbgpudiag.measure.steps.module_call import gate
from nbgpudiag.measure.timing import phase_tracker as states
from nbgpudiag.measure.timing.phase_tracker import Invocation, PhaseTracker
from nbgpudiag.runtime import user_code

ENDED: Any = object()  # in place of the result of a call that raised
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_NOT_MODELS = (*TRANSFORM_PACKAGES, "torchmetrics")
_tracing = torch._C._is_tracing
MAX_CHILD_MARKS = 32  # with forward() called directly, later children are not marked one by one
HANDOVER_S = 1.0  # another thread that computes takes over once this one has been silent for so long


class Dispatcher:
    def __init__(
        self,
        clock: PhaseTracker,
        loaders: LoaderTracker,
        course: StepCounter,
        inspect: Callable[[Any, FrameType], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.clock, self.loaders, self._course, self._inspect = clock, loaders, course, inspect
        self.stepper = StepBoundaries(self._step_opens)
        self.cruise = FastPath(clock, self.stepper, course, on_error)
        self._fetches = self._regular = 0  # in this step; and steps in a row that fit a pattern for cruising
        self.armed = False
        self.thread = get_ident()
        self.tracker: UnusedBatchTracker | None = None
        self._tracked = False
        self._is_model: dict[type, bool] = {}
        self._inside = False  # the training thread is within a fetch, a module or a backward pass
        self._direct = False
        self._optimizers = self._optimizer_calls = 0
        self._closure = False  # the optimizer runs the forward and backward passes itself
        self._before_zero_grad = states.OTHER

    def _step_opens(self, ended: Step | None, at: float | None) -> None:
        if self.tracker and ended:
            self.tracker.after_step(ended.backwards > 0)
        fits = ended is not None and (self._fetches == 1 if ended.feeds else ended.backwards == 1 and not self._fetches)
        self._fetches, self._regular = 0, self._regular + 1 if fits else 0
        if at is None:
            self.clock.enter(self.clock.state)
        self.stepper.step = None
        self._course.step_ended(ended, at or self.clock.since)

    def _may_cruise(self, training: bool) -> None:
        step = self.stepper.step
        if self._regular < 2 or not step or not step.opener[0] or self.stepper.fresh or self.tracker:
            return
        feed = step.feeds[0] if len(step.feeds) == 1 else None
        if isinstance(feed, Pass) and feed.alive:
            self.cruise.engage(feed, training)
        elif training and not step.feeds and not self._closure:
            self.cruise.engage(None, training)

    def _go_in(self, state: str) -> str:
        self._inside, gate.open = True, False
        return self.clock.enter(state)

    def _go_out(self, state: str) -> None:
        self._inside, gate.open = False, self.armed
        self.clock.enter(state)

    def _takes_over(self) -> bool:
        active = self.stepper.step and perf_counter() - self.clock.since < HANDOVER_S
        if self._inside or self.clock.state == states.BACKWARD or (active and self.thread in sys._current_frames()):
            return False
        self.cruise.land()
        self.thread = get_ident()
        self._course.lines.follow(self.thread, "the loop does not run on the main thread")
        return True

    # Loading. A loader that another thread reads ahead still supplies the batches, but holds nothing up.

    def _begin_loading(self) -> tuple[bool, float]:
        own = get_ident() == self.thread
        if own:
            self.cruise.land()
            if self.stepper.complete():
                self._course.may_halt(self.stepper.step is not None)
            self._go_in(states.DATA)
            self.stepper.fetching(self.clock.since)
        return own, perf_counter()

    def before_pass(self, worker_module: str, args: Args, _: Kwargs) -> tuple[bool, float] | None:
        if (self._inside or self.clock.state == states.DATA) and get_ident() == self.thread:
            return None
        token = self._begin_loading()
        self.loaders.before_pass(args[0], worker_module)
        return token

    def after_pass(self, token: tuple[bool, float], iterator: Any) -> None:
        self.loaders.after_pass_began(iterator, perf_counter() - token[1])
        if token[0]:
            self._go_out(states.OTHER)

    def before_fetch(self, args: Args, _: Kwargs) -> tuple[bool, float, Any, Pass] | None:
        if (self._inside or self.clock.state == states.DATA) and get_ident() == self.thread:
            return None
        return *self._begin_loading(), args[0], self.loaders.before_fetch(args[0], self.clock.marks is not None)

    def after_fetch(self, token: tuple[bool, float, Any, Pass], batch: Any) -> None:
        own, began, iterator, current = token
        self.loaders.after_fetch(iterator, current, batch, batch is ENDED, perf_counter() - began)
        self.stepper.fetched(current)
        if own:
            self._fetches += batch is not ENDED
            if self.tracker or not self._tracked:
                self._track(current, batch)
            self._go_out(states.OTHER)

    def cruise_fetch_failed(self, iterator: Any, current: Pass, began: float) -> None:
        self.cruise.land()
        self.stepper.fetching(began)
        self.clock.state, self.clock.since = states.DATA, began
        self.after_fetch((True, began, iterator, current), ENDED)

    def _track(self, current: Pass, batch: Any) -> None:
        """Once training has settled, follow a few batches, unless the loop fetches ahead or from several loaders."""
        step, log = self.stepper.step, current.totals
        plain = batch is not ENDED and len(current.pending) == 1 and step is not None and step.feeds == [current]
        if not self.tracker and plain and step and step.backwards and log and log.batches > 2:
            self.tracker, self._tracked = UnusedBatchTracker(lambda: self.clock.state == states.DATA), True
        if tracker := self.tracker:
            if plain:
                tracker.follow(batch)
            else:
                tracker.finish()
            if tracker.gone and log:
                log.unused, self.tracker = tracker.unused, None

    def before_swap(self, *_: Any) -> None:
        if self.tracker:
            self.tracker.finish()

    def before_stop(self, args: Args, _: Kwargs) -> tuple[str, float] | None:
        if self._inside or self.clock.state == states.DATA or get_ident() != self.thread:
            return None
        if not has_running_workers(args[0]):
            return None
        self.cruise.land()
        return self.clock.enter(states.DATA), perf_counter()

    def after_stop(self, token: tuple[str, float], _: Any) -> None:
        self.loaders.after_shutdown(perf_counter() - token[1])
        self.clock.enter(token[0])

    # Computing

    def before_forward(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> bool:
        if (is_model := self._is_model.get(kind := type(module))) is None:
            is_model = self._is_model[kind] = not kind.__module__.startswith(_NOT_MODELS)
        if not is_model or _tracing() or (get_ident() != self.thread and not self._takes_over()):
            return False
        caller = sys._getframe(3)
        while caller.f_code.co_name in ("__call__", "_wrapped_call_impl") and caller.f_back:
            caller = caller.f_back
        code = caller.f_code
        self._direct = code.co_name == "forward"
        self._closure = self._optimizers > 0
        if self.tracker:
            self.tracker.before_forward(module, (args, kwargs))
        site = id(module), id(code), caller.f_lasti
        self.stepper.forward(site, code, torch.is_grad_enabled(), module.training, args or kwargs)
        if self._course.curious:
            self._inspect(module, caller)
        self._go_in(states.FORWARD)
        return True

    def after_forward(self) -> None:
        marks = self.clock.marks
        if self._direct and (marks is None or len(marks) > MAX_CHILD_MARKS) and self.stepper.settled():
            self._inside = False  # the gate stays shut, so the model's other children cost nothing
            self.clock.enter(states.INFERRED)
        else:
            self._go_out(states.AFTER_FORWARD)
            self.stepper.computed(self.clock.since)
            if self._course.bursts.light and not self._direct and self.stepper.step and not self.stepper.step.grad:
                self._may_cruise(training=False)

    def before_backward(self, args: Args, kwargs: Kwargs) -> bool | None:
        if get_ident() != self.thread and not self._takes_over():
            return None
        if self.clock.state == states.BACKWARD:
            return None
        self.cruise.land()
        if self._inside:
            if self.clock.state == states.FORWARD and kwargs.get("accumulate_grad"):  # a module that trains itself
                self.stepper.backward()
            return None
        step = self.stepper.step
        if not (step and step.grad and (step.unspent or not self.stepper.fresh) and step.opener[0]):
            # No module was seen: the model is plain tensors, or sits inside a compiled function.
            caller = user_code.user_frame(sys._getframe()) or sys._getframe()
            self.stepper.forward((0, id(caller.f_code), caller.f_lasti), caller.f_code, True, True, None)
        if self.tracker:
            self.tracker.before_backward(args[0])
        if self._course.curious:
            self._inspect(args[0], sys._getframe())
        self._closure = self._optimizers > 0
        self.stepper.backward()
        self._go_in(states.BACKWARD)
        return True

    def after_backward(self, *_: Any) -> None:
        self._go_out(states.OPTIMIZER if self._optimizers else states.AFTER_BACKWARD)
        self.stepper.computed(self.clock.since)
        if self._course.bursts.light:  # the optimizer is not watched, so it is taken to follow
            self.stepper.updated(self.clock.since)
            self._may_cruise(training=True)

    def optimizer_begins(self, step: bool) -> None:
        if self._inside or get_ident() != self.thread:
            return
        if not step:
            if (previous := self.clock.enter(states.ZERO_GRAD)) != states.ZERO_GRAD:
                self._before_zero_grad = previous
            return
        if not self._optimizers:
            self._optimizer_calls += 1
            self.stepper.optimizer_call = self._optimizer_calls
        self._optimizers += 1
        if not self._closure:
            self.clock.enter(states.OPTIMIZER)

    def optimizer_ends(self, step: bool) -> None:
        if self._inside or get_ident() != self.thread:
            return
        if not step:
            self.clock.enter(self._before_zero_grad)
            return
        self._optimizers = max(0, self._optimizers - 1)
        if not self._optimizers:
            self.stepper.optimizer_call = 0
        if not self._optimizers and not self.cruise.on:
            self._go_out(states.OTHER)
            self.stepper.updated(self.clock.since)

    @property
    def needs_detail(self) -> bool:
        """Without a loader, only the optimizer's probe tells a closure's many passes from many steps."""
        return self._closure and not self.loaders.any_seen()

    # Copies and synchronizing calls

    def _begin_call(self, state: str, describe: Callable[[], Invocation]) -> str | None:
        clock = self.clock
        if get_ident() != self.thread or self.cruise.on or clock.state in (states.SYNC, states.TRANSFER):
            return None
        return clock.enter(state, None if clock.marks is None else describe())

    def before_sync(self, name: str, *_: Any) -> str | None:
        return self._begin_call(states.SYNC, lambda: Invocation(user_code.user_line(sys._getframe()), name))

    def before_copy(self, name: str, args: Args, kwargs: Kwargs) -> str | None:
        tensor, target = args[0], args[1] if len(args) > 1 else kwargs.get("device")
        if name == "copy_":
            tensor, target = target, tensor
        if type(tensor) is not torch.Tensor or (target is None and name != "cuda"):
            return None
        kind = "cuda" if name == "cuda" else _device_type(target)
        if tensor.is_cuda:
            return self.before_sync(name) if kind == "cpu" else None
        if kind != "cuda":
            return None

        def describe() -> Invocation:
            size = tensor.numel() * tensor.element_size()
            pageable = size > 1 << 16 and tensor.layout == torch.strided and not tensor.is_pinned()
            return Invocation(user_code.user_line(sys._getframe()), name, size, pageable)

        return self._begin_call(states.TRANSFER, describe)

    def after_call(self, previous: str, _: Any) -> None:
        self.clock.enter(previous)


def _device_type(target: Any) -> str | None:
    if isinstance(target, str):
        return target.partition(":")[0]
    if isinstance(target, torch.Tensor):
        target = target.device
    return target.type if isinstance(target, torch.device) else "cuda" if isinstance(target, int) else None
