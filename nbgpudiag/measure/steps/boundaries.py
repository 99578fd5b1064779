"""Deciding where one step ends and the next begins.

A step opens at the first computation on a new batch, and is then dated back to the fetch that preceded it. So
fetching ahead, or from two loaders, opens nothing. Without a loader, a step opens when a call site comes round again.
"""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any

from nbgpudiag.measure.data.batch_queue import BatchQueue
from nbgpudiag.measure.data.batches import UNKNOWN_SIZE, sample_count
from nbgpudiag.measure.data.loaders import Pass
from nbgpudiag.measure.steps.called_modules import CalledModule
from nbgpudiag.measure.steps.loop_changes import LoopChanges
from nbgpudiag.measure.steps.step import MAX_SITES, Site, Step
from nbgpudiag.measure.steps.step_size import ModuleInput, StepSize
from nbgpudiag.runtime import bytecode_loops

# One batch may serve several updates, as for a GAN's critic. After this many, the loader is not what drives the loop.
MAX_UPDATES = 32
MIN_REPEATS = 16  # calls of one module in a step, after which further ones show nothing new


class StepBoundaries:
    """Hears of fetches and computations, and opens a new `Step` when they show that one has begun."""

    def __init__(self, on_open: Callable[[Step | None, float | None], None]) -> None:
        """`on_open` is given the step that has ended, if any, and when it ended, if that is earlier than now."""
        self._on_open = on_open
        self.step: Step | None = None
        self.fetched_from: list[BatchQueue] = []  # since the step opened
        self.ends_at: float | None = None  # where the step ends if nothing more is computed in it
        self.optimizer_call = 0  # numbers the calls of optimizer.step(), which may run a closure many times; 0 outside
        self.loops = LoopChanges()
        self._ends_at_fetch = False
        self._opened_in_call = 0

    def fetching(self, now: float) -> None:
        """A fetch begins. The first one since the last computation is where the step may end."""
        if not self._ends_at_fetch:
            self.ends_at = now
            self._ends_at_fetch = True

    def fetched(self, queue: BatchQueue) -> None:
        """A fetch has ended, with or without a batch."""
        if queue.pending and queue not in self.fetched_from:
            self.fetched_from = [other for other in self.fetched_from if other.alive]
            self.fetched_from.append(queue)

    def forward(
        self, site: Site, code: CodeType, grad: bool, train_mode: bool, module: CalledModule | None, inputs: Any
    ) -> Step:
        """A forward pass begins, with gradients enabled or not. Returns the step that it belongs to."""
        step = self.step
        if step is None or self._opens_step(step, site, code, grad, train_mode, module, inputs):
            step = self._open(site, code, train_mode, _describe(module, inputs))
        else:
            if module and not step.backwards:
                step.size.add_call(module, inputs, extends_graph=grad and step.built_graph and site == step.opener)
            if len(step.sites) < MAX_SITES:
                step.sites[site] = step.backwards
                step.calls[site.module_id] = step.calls.get(site.module_id, 0) + 1
        if grad:
            step.built_graph = True
            step.awaits_backward = train_mode
            step.updated = False
        self.ends_at = None
        self._ends_at_fetch = False
        return step

    def backward(self) -> None:
        """A backward pass begins."""
        if step := self.step:
            step.backwards += 1
            step.awaits_backward = False
            step.updated = False
            for queue in step.queues:
                queue.trained = True

    def computed(self, now: float | None) -> None:
        """A computation ended at `now`; with None, the step cannot end yet."""
        self.ends_at = now
        self._ends_at_fetch = False

    def updated(self, now: float) -> None:
        """The optimizer has updated the weights."""
        if step := self.step:
            step.updated = True
            step.updates += 1
            self.computed(now)

    def advance(self, training: bool, backwards: int, further_calls: int, computed_at: float) -> None:
        """Catch up after the fast path. The step under way is like the one that it began in, but for these figures."""
        if step := self.step:
            step.backwards = backwards
            step.sites = dict.fromkeys(step.sites, 0)
            step.updated = backwards > 0
            step.awaits_backward = training and not backwards
            step.updates = further_calls + 1 if step.updated else further_calls
        self.computed(computed_at if backwards or not training else None)

    def is_complete(self) -> bool:
        """Whether the loop can be left here without losing part of a step."""
        step = self.step
        if step is None or step.updated:
            return True
        return not step.built_graph and not step.backwards

    def forward_cannot_open(self) -> bool:
        """Whether a fetch or a backward pass must come before a forward pass can open a step, or change its size."""
        step = self.step
        if step is None or step.size.began_with_one_sample:
            return False
        return step.awaits_backward or step.awaits_fetch()

    def is_repeat(self, module_id: int, grad: bool, inputs: Any) -> bool:
        """Whether a forward pass is only one more of many in its step, as for each token of a sequence."""
        step = self.step
        if step is None or step.calls.get(module_id, 0) < MIN_REPEATS:
            return False
        if not step.queues:  # a larger input may be the step's batch
            rows = sample_count(inputs)
            is_alike = step.repeated_rows.get(module_id) == rows
            step.repeated_rows[module_id] = rows
            if not is_alike:
                return False
        is_like_earlier = grad == step.built_graph and not step.backwards and not self.fetched_from
        return is_like_earlier and self.forward_cannot_open()

    def _open(self, site: Site, code: CodeType, train_mode: bool, given: ModuleInput | None) -> Step:
        ended = self.step
        if ended:
            self.loops.step_opens(ended, site)
        queues = self._take_fetched() or (ended.queues if ended else [])  # or else batches were fetched ahead
        queues = [queue for queue in queues if queue.pending]
        sizes = [queue.pending.popleft() for queue in queues]
        self.step = None  # `on_open` may end the run, and the ended step must not be counted twice
        self._on_open(ended, self.ends_at)
        batch_size = queues[0].batch_size if queues and isinstance(queues[0], Pass) else None
        size = StepSize(given, sizes[0] if sizes else None, batch_size)
        self.step = Step(site, code, queues, size, train_mode)
        self._opened_in_call = self.optimizer_call
        return self.step

    def _take_fetched(self) -> list[BatchQueue]:
        """The queues fetched from since the step opened. Of several, exhausted ones are left out."""
        queues = self.fetched_from
        self.fetched_from = []
        if len(queues) <= 1:
            return queues
        return [queue for queue in queues if queue.alive] or queues[-1:]

    def _opens_step(
        self,
        step: Step,
        site: Site,
        code: CodeType,
        grad: bool,
        train_mode: bool,
        module: CalledModule | None,
        inputs: Any,
    ) -> bool:
        if self.fetched_from:
            return not self._absorb_second_loader(step)
        if self.optimizer_call and self.optimizer_call == self._opened_in_call:
            return False  # the optimizer runs its closure again

        same_model = site.module_id == step.opener.module_id
        driven_by_loader = step.updates < MAX_UPDATES and step.awaits_fetch()
        evaluates_after_update = step.training and step.updated and same_model and not grad
        if evaluates_after_update and not (driven_by_loader and train_mode):
            return True
        if driven_by_loader:
            return False

        if grad and module and module.is_new and _gives_way_to_new_model(step, site):
            return True
        if site in self.loops.interrupted_openers:
            return True
        if site in step.sites:
            if not grad and self._begins_other_loop(step, site, module, inputs):
                return True
            backward_since_last_visit = step.sites[site] < step.backwards
            infers = not step.training and not (train_mode and (grad or step.built_graph))
            return backward_since_last_visit or (infers and same_model)
        if step.training and module and module.is_compiled_graph:
            return _is_openers_call(step, site)
        if step.training:  # a second loop in the same function trains the same model
            return same_model and step.updated and code is step.code and not _in_opener_loop(step, site, code)

        trains_after_inference = same_model and grad and not step.built_graph
        if not trains_after_inference:
            return False
        given = _describe(module, inputs)
        same_size = (given.samples if given else UNKNOWN_SIZE) == step.samples
        made_targets = step.train_mode and same_size and _in_opener_loop(step, site, code)
        return not made_targets

    def _begins_other_loop(self, step: Step, site: Site, module: CalledModule | None, inputs: Any) -> bool:
        """Whether a call without gradients, which `step` has made before, is a second model's own loop."""
        if site.module_id == step.opener.module_id or not self.loops.is_unusual(site):
            return False
        has_batches = any(queue.alive or queue.pending for queue in step.queues)
        return not has_batches and self.is_complete() and self.loops.give_way_to(_describe(module, inputs))

    def _absorb_second_loader(self, step: Step) -> bool:
        """If the new batches come from another loader and feed the loss that is being built, add them to `step`."""
        if not step.awaits_backward:
            return False
        own_loader_waits = any(queue.alive and queue not in self.fetched_from for queue in step.queues)
        if not own_loader_waits:
            return False
        for queue in self._take_fetched():
            if queue.pending:
                queue.pending.popleft()
                step.queues.append(queue)
        return True


def _describe(module: CalledModule | None, inputs: Any) -> ModuleInput | None:
    return ModuleInput.of(module, inputs) if module else None


def _gives_way_to_new_model(step: Step, site: Site) -> bool:
    """Whether `step` was the last of a sweep's previous model, given that a new module is about to train at `site`."""
    if step.updated:
        return _is_openers_call(step, site)
    first = step.size.first
    return not step.built_graph and first is not None and first.module.turn is not None


def _is_openers_call(step: Step, site: Site) -> bool:
    """Whether `site` is the call that opened `step`, of whichever module."""
    return site.place == step.opener.place


def _in_opener_loop(step: Step, site: Site, code: CodeType) -> bool:
    """Whether `site` lies in the innermost Python loop around the call that opened `step`, or else its code."""
    if code is not step.code:
        return False
    loop = bytecode_loops.innermost_loop(code, step.opener.offset)
    return loop is None or site.offset in loop
