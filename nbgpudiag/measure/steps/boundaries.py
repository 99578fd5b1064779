"""Where one step ends and the next begins.

A step opens at the first computation on a new batch, and is then dated back to the fetch that preceded it. So
fetching ahead, or from two loaders, opens nothing. Without a loader a step opens when a call site comes round again.
"""

from __future__ import annotations

import dis
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any

from nbgpudiag.measure.data.batch_queue import BatchQueue
from nbgpudiag.measure.data.batches import sample_count

Site = tuple[int, int, int]  # the ids of the module and of the calling code, and the offset in that code
# One batch may serve several updates, as for a GAN's critic. After this many, the loader is not what drives the loop.
MAX_UPDATES = 32


class Step:
    def __init__(self, opener: Site, code: CodeType, feeds: list[BatchQueue], samples: int, train_mode: bool) -> None:
        self.opener, self.code, self.feeds, self.samples = opener, code, feeds, samples
        self.train_mode = train_mode
        self.sites = {opener: 0}  # and how many backward passes came before each
        self.backwards = self.updates = 0
        self.grad = False  # some forward pass built a graph
        self.unspent = False  # and no backward pass has followed
        self.updated = False  # the latest computation was the optimizer's


class StepBoundaries:
    def __init__(self, on_open: Callable[[Step | None, float | None], None]) -> None:
        """`on_open` is given the step that has ended, if any, and when, if that is earlier than now."""
        self._on_open = on_open
        self.step: Step | None = None
        self.fresh: list[BatchQueue] = []  # fetched from since the step opened
        self.cut: float | None = None  # where the step ends if nothing more is computed in it
        self._cut_at_fetch = False
        self.optimizer_call = 0  # non-zero within optimizer.step(), which may run a closure many times
        self._opened_in = 0

    def fetching(self, now: float) -> None:
        if not self._cut_at_fetch:
            self.cut, self._cut_at_fetch = now, True

    def fetched(self, feed: BatchQueue) -> None:
        if feed.pending and feed not in self.fresh:
            self.fresh = [*(other for other in self.fresh if other.alive), feed]

    def computed(self, now: float | None) -> None:
        self.cut, self._cut_at_fetch = now, False

    def updated(self, now: float) -> None:
        if step := self.step:
            step.updated = True
            step.updates += 1
            self.computed(now)

    def backward(self) -> None:
        if step := self.step:
            step.backwards += 1
            step.unspent = step.updated = False
            for feed in step.feeds:
                feed.trained = True

    def complete(self) -> bool:
        """Whether the loop can be left here without losing part of a step."""
        return self.step is None or self.step.updated or not (self.step.grad or self.step.backwards)

    def settled(self) -> bool:
        """Whether a fetch or a backward pass must come before the next step can open."""
        step = self.step
        return step is not None and (step.unspent or any(feed.alive and not feed.pending for feed in step.feeds))

    def forward(self, site: Site, code: CodeType, grad: bool, training: bool, inputs: Any) -> None:
        """A computation begins. `training` is the module's mode."""
        step = self.step
        if step is None or self._opens(step, site, code, grad, training, inputs):
            feeds = self._take_feeds(step)
            sizes = [feed.pending.popleft() for feed in feeds]
            self._on_open(step, self.cut)
            step = self.step = Step(site, code, feeds, sizes[0] if sizes else sample_count(inputs), training)
            self._opened_in = self.optimizer_call
        elif len(step.sites) < 1000:
            step.sites[site] = step.backwards
        if grad:
            step.grad, step.unspent, step.updated = True, training, False
        self.cut, self._cut_at_fetch = None, False

    def _take_feeds(self, step: Step | None) -> list[BatchQueue]:
        fresh, self.fresh = self.fresh, []
        if len(fresh) > 1:
            fresh = [feed for feed in fresh if feed.alive] or fresh[-1:]
        return [feed for feed in fresh or (step.feeds if step else ()) if feed.pending]

    def _opens(self, step: Step, site: Site, code: CodeType, grad: bool, training: bool, inputs: Any) -> bool:
        if self.fresh:
            if not step.unspent or not any(feed.alive and feed not in self.fresh for feed in step.feeds):
                return True
            for feed in self._take_feeds(None):  # a second loader's batch, for the same loss
                feed.pending.popleft()
                step.feeds.append(feed)
            return False
        if self.optimizer_call and self.optimizer_call == self._opened_in:
            return False
        same_model = site[0] == step.opener[0]
        fed = step.updates < MAX_UPDATES and any(feed.alive and not feed.pending for feed in step.feeds)
        if step.backwards and not grad and same_model and step.updated and not (fed and training):
            return True  # evaluation between two training steps
        if fed:
            return False
        if site in step.sites:
            inferring = not step.backwards and (not training or not (grad or step.grad))
            return step.sites[site] < step.backwards or (inferring and same_model)
        if not step.backwards:  # training after an evaluation, unless that call only made this step's targets
            if not (same_model and grad and not step.grad):
                return False
            return not (step.train_mode and sample_count(inputs) == step.samples and _in_one_loop(step, site, code))
        return same_model and step.updated and code is step.code and not _in_one_loop(step, site, code)


def _in_one_loop(step: Step, site: Site, code: CodeType) -> bool:
    return code is step.code and site[2] in _loop_around(code, step.opener[2])


@lru_cache(maxsize=16)
def _loop_around(code: CodeType, offset: int) -> range:
    """The offsets of the innermost loop around `offset`, or of all the code if there is none."""
    jumps = [(op.argval, op.offset) for op in dis.get_instructions(code) if op.opcode in dis.hasjrel + dis.hasjabs]
    start, end = max((jump for jump in jumps if jump[0] <= offset <= jump[1]), default=(0, len(code.co_code)))
    return range(start, end + 1)
