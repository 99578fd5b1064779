"""The full path: what each observed call means for the phase tracker and the step boundaries.

All of this runs inside the user's loop. A `before_` method returns None to say that the call is of no interest;
otherwise the matching `after_` method is given what it returned.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple

import torch

from nbgpudiag.measure.data.loader_internals import has_running_workers
from nbgpudiag.measure.data.loaders import LoaderTracker, Pass
from nbgpudiag.measure.sampling.activity import TRANSFORM_PACKAGES
from nbgpudiag.measure.sampling.lines import LineProfiler
from nbgpudiag.measure.steps.boundaries import StepBoundaries
from nbgpudiag.measure.steps.called_modules import CalledModules, is_time_first_layer
from nbgpudiag.measure.steps.counter import StepCounter
from nbgpudiag.measure.steps.fast_path import FastPath
from nbgpudiag.measure.steps.module_call import CALL_WRAPPERS, Args, Kwargs, gate
from nbgpudiag.measure.steps.regularity import Regularity, pass_of
from nbgpudiag.measure.steps.repeated_forward import RepeatedForward
from nbgpudiag.measure.steps.resets import WeightResets
from nbgpudiag.measure.steps.sequence_watch import SequenceWatch
from nbgpudiag.measure.steps.step import NO_MODULE, Site, Step
from nbgpudiag.measure.steps.unused_check import UnusedBatchCheck
from nbgpudiag.measure.timing import phase_tracker as states
from nbgpudiag.measure.timing.bursts import Bursts
from nbgpudiag.measure.timing.phase_tracker import PhaseTracker
from nbgpudiag.runtime import guard, user_code

RAISED: Any = object()  # stands for the result of a call that raised
MAX_CHILD_MARKS = 32  # with forward() called directly, marking each of many children would slow the step down
HANDOVER_S = 1.0  # a shorter silence of the training thread may be an ordinary wait, while a helper thread computes
INSPECTED_CALLS = 3  # of one module in a step: with and without gradients, and on real and generated data

_NOT_MODELS = (*TRANSFORM_PACKAGES, "torchmetrics")  # their classes are modules too
_is_jit_tracing = torch._C._is_tracing


class _Loading(NamedTuple):
    """A fetch, or the start of a pass over a loader, that is under way."""

    began: float
    on_training_thread: bool


class _Fetch(NamedTuple):
    loading: _Loading
    iterator: Any
    batches: Pass


class _Shutdown(NamedTuple):
    began: float
    previous_state: str


class Dispatcher:
    """Hears from the probes, and enters the fast path when the loop has become regular."""

    def __init__(
        self,
        tracker: PhaseTracker,
        bursts: Bursts,
        counter: StepCounter,
        loaders: LoaderTracker,
        lines: LineProfiler,
        inspect: Callable[[Any, FrameType], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """`inspect` is given a module about to run, or the tensors of a backward pass, every few seconds."""
        self.tracker = tracker
        self.loaders = loaders
        self._bursts = bursts
        self._counter = counter
        self._lines = lines
        self._inspect = inspect
        self._now = tracker.clock.now
        self.boundaries = StepBoundaries(self._step_opens)
        self.fast_path = FastPath(tracker, self.boundaries, counter, bursts, lines, on_error)
        self.modules = CalledModules(self.fast_path.forget_module)
        self.resets = WeightResets(self.modules, self._leave_fast_path_between_steps)
        self.unused_check = UnusedBatchCheck(tracker, on_error)
        self.sequence_watch = SequenceWatch()
        self._regularity = Regularity()
        self._repeated_forward = RepeatedForward(tracker, self.boundaries)

        self.armed = False  # the probes call this object only while it is
        self.thread = get_ident()  # the training thread
        self._inside = False  # that thread is within a fetch, a module or a backward pass
        self._is_model: dict[type, bool] = {}
        self._direct_forward = False  # the model's forward() was called directly, so its children are outermost
        self._looks_for_layout = False  # among the layers of the module call under way
        self._optimizer_depth = 0  # one optimizer may wrap another
        self._optimizer_calls = 0
        self._in_closure = False  # the optimizer runs the forward and backward passes itself
        self._state_before_zero_grad = states.OTHER

    @property
    def needs_detail(self) -> bool:
        """Without a loader, only the optimizer's probe tells a closure's many passes from many steps."""
        return self._in_closure and not self.loaders.any_seen()

    # Loading. A loader that another thread reads ahead still supplies the batches, but holds nothing up.

    def before_pass(self, worker_module: str, args: Args, _: Kwargs) -> _Loading | None:
        if self._is_nested_call():
            return None
        loading = self._begin_loading()
        if loading.on_training_thread:
            self._mark_possible_stage_end()
        self.loaders.before_pass(args[0], worker_module)
        return loading

    def after_pass(self, loading: _Loading, iterator: Any) -> None:
        self.loaders.after_pass_began(iterator, self._now() - loading.began)
        if loading.on_training_thread:
            self._leave_call(states.OTHER)

    def before_fetch(self, args: Args, _: Kwargs) -> _Fetch | None:
        if self._is_nested_call():
            return None
        iterator = args[0]
        loading = self._begin_loading()
        batches = self.loaders.before_fetch(iterator, self.tracker.marks is not None)
        return _Fetch(loading, iterator, batches)

    def after_fetch(self, fetch: _Fetch, batch: Any) -> None:
        loading, iterator, batches = fetch
        ended = batch is RAISED
        self.loaders.after_fetch(iterator, batches, batch, ended, self._now() - loading.began)
        self.boundaries.fetched(batches)
        if self.sequence_watch.active and not ended:
            self.sequence_watch.after_fetch(batch)
        if not loading.on_training_thread:
            return
        if ended:
            self._mark_possible_stage_end()
        else:
            self._regularity.fetches += 1
        if not self.unused_check.done:
            self.unused_check.after_fetch(batches, batch, ended, self.boundaries.step)
        self._leave_call(states.OTHER)

    def after_failed_fast_fetch(self, iterator: Any, batches: Pass, began: float) -> None:
        """A fetch on the fast path has raised. It is treated as if it had begun on the full path."""
        self.fast_path.exit()
        self.boundaries.fetching(began)
        self.tracker.state = states.DATA
        self.tracker.since = began
        loading = _Loading(began, on_training_thread=True)
        self.after_fetch(_Fetch(loading, iterator, batches), RAISED)

    def before_shutdown(self, args: Args, _: Kwargs) -> _Shutdown | None:
        """An iterator that was dropped halfway stops its workers."""
        if get_ident() != self.thread or self._is_nested_call():
            return None
        if not has_running_workers(args[0]):
            return None
        self.fast_path.exit()
        previous_state = self.tracker.enter(states.DATA)
        return _Shutdown(self._now(), previous_state)

    def after_shutdown(self, shutdown: _Shutdown, _: Any) -> None:
        self.loaders.after_shutdown(self._now() - shutdown.began)
        self.tracker.enter(shutdown.previous_state)

    def _is_nested_call(self) -> bool:
        return (self._inside or self.tracker.state == states.DATA) and get_ident() == self.thread

    def _begin_loading(self) -> _Loading:
        on_training_thread = get_ident() == self.thread
        if on_training_thread:
            self.fast_path.exit()
            if self.boundaries.is_complete():
                self._counter.halt_if_due(uncounted_steps=1 if self.boundaries.step else 0)
            self._enter_call(states.DATA)
            self.boundaries.fetching(self.tracker.since)
        return _Loading(self._now(), on_training_thread)

    # The forward and backward passes

    def before_forward(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> bool:
        """The gate's `begin`."""
        kind = type(module)
        if kind not in self._is_model:
            self._is_model[kind] = not kind.__module__.startswith(_NOT_MODELS)
        if not self._is_model[kind] or _is_jit_tracing() or guard.is_tracing():
            return False
        if get_ident() != self.thread and not self._take_over():
            return False
        if self._inside:
            self._see_layer(module, args or kwargs)
            return False
        if self._repeated_forward.try_begin(module, args or kwargs):
            self._enter_repeat(module, args or kwargs)
            return True

        caller = sys._getframe(3)  # above the guard and the module's call
        while caller.f_code.co_name in CALL_WRAPPERS and caller.f_back:
            caller = caller.f_back
        self._direct_forward = caller.f_code.co_name == "forward"
        self._in_closure = self._optimizer_depth > 0
        if self.unused_check.follower:
            self.unused_check.follower.before_forward(module, (args, kwargs))
        grad = torch.is_grad_enabled()
        look_inside = self._add_forward(module, args or kwargs, caller, grad)
        if self._wants_inspection(module, grad):
            self._inspect(module, caller)
        if self.sequence_watch.active:
            self.sequence_watch.before_forward(module, (args, kwargs))
        self._enter_call(states.FORWARD)
        self._looks_for_layout = look_inside
        gate.open = look_inside or self.sequence_watch.wants_layers
        return True

    def _see_layer(self, module: torch.nn.Module, inputs: Any) -> None:
        """The gate was left open within a module's call, to see how the model lays its sequences out."""
        wants_layers = self.sequence_watch.wants_layers
        if wants_layers:
            self.sequence_watch.before_layer(module, inputs)
        if self._looks_for_layout and is_time_first_layer(module) and self.boundaries.step:
            self._looks_for_layout = False
            gate.open = wants_layers
            self.boundaries.step.size.see_time_first_layer(inputs)

    def _enter_repeat(self, module: torch.nn.Module, inputs: Any) -> None:
        self._inside = True
        gate.open = self.sequence_watch.wants_layers
        if gate.open:
            self.sequence_watch.before_layer(module, inputs)

    def _wants_inspection(self, module: torch.nn.Module, grad: bool) -> bool:
        step = self.boundaries.step
        is_early_call = step is None or step.calls.get(id(module), 0) <= INSPECTED_CALLS
        return self._counter.inspection_due and is_early_call and (grad or not self._counter.is_acting)

    def _add_forward(self, module: torch.nn.Module, inputs: Any, caller: FrameType, grad: bool) -> bool:
        """Add an outermost call to its step. Returns whether the step wants to see the calls inside it."""
        called = self.modules.find(module)
        is_new = grad and called.is_new
        if is_new:
            self._mark_possible_stage_end()
        site = Site(id(module), id(caller.f_code), caller.f_lasti)
        step = self.boundaries.forward(site, caller.f_code, grad, module.training, called, inputs)
        if is_new:
            called.is_new = False
            self._regularity.start_again()  # only the full path can tell whether a new model has begun
        if grad and called.trainable and not step.trained_module:
            self.resets.before_training()
            step.trained_module = called
            if called.turn is None:
                self._regularity.start_again()
                called.describe(module, caller)

        if not called.has_time_first_layer:
            return False
        if is_time_first_layer(module):
            step.size.see_time_first_layer(inputs)
            return False
        return step.size.begin_look()

    def after_forward(self) -> None:
        """The gate's `end`."""
        if self._repeated_forward.is_under_way:
            self._repeated_forward.end()
            self._inside = False
            gate.open = self.armed
            return
        if self._direct_forward and self._may_skip_children():
            self._inside = False  # the gate stays closed, so the model's other children cost nothing
            self.tracker.enter(states.INFERRED)
            return
        self._leave_call(states.AFTER_FORWARD)
        self.boundaries.computed(self.tracker.since)
        if self._bursts.detail_off and not self._direct_forward:
            step = self.boundaries.step
            if step and not step.built_graph:
                self._try_fast_path(training=False)

    def before_backward(self, args: Args, kwargs: Kwargs) -> bool | None:
        if get_ident() != self.thread and not self._take_over():
            return None
        if self.tracker.state == states.BACKWARD or guard.is_tracing():
            return None
        self.fast_path.exit()
        if self._inside:
            if self.tracker.state == states.FORWARD and kwargs.get("accumulate_grad"):  # a module that trains itself
                self.boundaries.backward()
            return None

        if not self._forward_was_seen():  # the model is plain tensors, or sits inside a compiled function
            caller = user_code.user_frame(sys._getframe()) or sys._getframe()
            site = Site(NO_MODULE, id(caller.f_code), caller.f_lasti)
            self.boundaries.forward(site, caller.f_code, grad=True, train_mode=True, module=None, inputs=None)
        losses = args[0]
        if self.unused_check.follower:
            self.unused_check.follower.before_backward(losses)
        if self._counter.inspection_due:
            self._inspect(losses, sys._getframe())
        self._in_closure = self._optimizer_depth > 0
        self.boundaries.backward()
        self._enter_call(states.BACKWARD)
        return True

    def after_backward(self, *_: Any) -> None:
        self._leave_call(states.OPTIMIZER if self._optimizer_depth else states.AFTER_BACKWARD)
        self.boundaries.computed(self.tracker.since)
        if self._bursts.detail_off:  # the optimizer is not observed, so its step is taken to follow
            self.boundaries.updated(self.tracker.since)
            self._try_fast_path(training=True)

    def _may_skip_children(self) -> bool:
        marks = self.tracker.marks
        marks_wanted = marks is not None and len(marks) <= MAX_CHILD_MARKS
        step = self.boundaries.step
        if step and step.trained_module and step.trained_module.turn is None:  # a later layer may show the layout
            return False
        return not marks_wanted and self.boundaries.forward_cannot_open()

    def _forward_was_seen(self) -> bool:
        """Whether a module built the graph that a backward pass is about to use."""
        step = self.boundaries.step
        if not step or not step.built_graph or step.opener.module_id == NO_MODULE:
            return False
        return step.awaits_backward or not self.boundaries.fetched_from

    # The optimizer

    def before_optimizer_step(self) -> None:
        if self._inside or get_ident() != self.thread:
            return
        if not self._optimizer_depth:
            self._optimizer_calls += 1
            self.boundaries.optimizer_call = self._optimizer_calls
        self._optimizer_depth += 1
        if not self._in_closure:
            self.tracker.enter(states.OPTIMIZER)

    def after_optimizer_step(self) -> None:
        if self._inside or get_ident() != self.thread:
            return
        self._optimizer_depth = max(0, self._optimizer_depth - 1)
        if self._optimizer_depth:
            return
        self.boundaries.optimizer_call = 0
        if not self.fast_path.active:
            self._leave_call(states.OTHER)
            self.boundaries.updated(self.tracker.since)

    def before_zero_grad(self) -> None:
        if self._inside or get_ident() != self.thread:
            return
        previous = self.tracker.enter(states.ZERO_GRAD)
        if previous != states.ZERO_GRAD:
            self._state_before_zero_grad = previous

    def after_zero_grad(self) -> None:
        if not self._inside and get_ident() == self.thread:
            self.tracker.enter(self._state_before_zero_grad)

    # Steps and threads

    def _enter_call(self, state: str) -> None:
        self._inside = True
        gate.open = False
        self.tracker.enter(state)

    def _leave_call(self, state: str) -> None:
        self._inside = False
        gate.open = self.armed
        self.tracker.enter(state)

    def _step_opens(self, ended: Step | None, at: float | None) -> None:
        if ended and self.unused_check.follower:
            self.unused_check.follower.after_step(ended.training)
        self.sequence_watch.after_step(ended)
        self._regularity.step_ended(ended)
        self.tracker.step += 1
        if at is None:
            self.tracker.enter(self.tracker.state)  # leaves a mark on the boundary
            at = self.tracker.since
        if ended and ended.training != torch.is_grad_enabled():
            self._mark_possible_stage_end()
        self._counter.step_ended(ended, at)

    def _mark_possible_stage_end(self) -> None:
        """Python may be many steps ahead of the GPU. Without an event here, the next stage would get their time."""
        mark = self.tracker.lone_mark
        step_end = self.boundaries.ends_at
        is_marked = mark is not None and step_end is not None and mark.host >= step_end
        if not is_marked:
            self.tracker.mark_once()

    def _try_fast_path(self, training: bool) -> None:
        step = self.boundaries.step
        if not step or self.boundaries.fetched_from or self.unused_check.follower:
            return
        if self._regularity.allows_fast_path(step, training, self._in_closure):
            self.fast_path.enter(pass_of(step), training)

    def _leave_fast_path_between_steps(self) -> None:
        if gate.open and get_ident() == self.thread:
            self.fast_path.exit()

    def _take_over(self) -> bool:
        """Make the calling thread the training thread, if the present one has fallen silent or ended."""
        if self._inside or self.tracker.state == states.BACKWARD:
            return False
        recently_active = self.boundaries.step is not None and self._now() - self.tracker.since < HANDOVER_S
        if recently_active and self.thread in sys._current_frames():
            return False
        self.fast_path.exit()
        self.thread = get_ident()
        self._lines.follow(self.thread, "the loop does not run on the main thread")
        return True
