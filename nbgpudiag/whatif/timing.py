"""Timing one rerun at steady state, and deciding when it has run long enough."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from nbgpudiag.measure.model import dynamo
from nbgpudiag.runtime.halt import Halt
from nbgpudiag.whatif import reuse
from nbgpudiag.whatif.loader_overrides import Loaders

BLOCK_S = 0.005  # steps are timed in blocks at least this long, so that a CUDA event costs under 0.5 %
SHORTEST_STEP_S = 1e-5  # no step is really shorter; it bounds a block's size
POLL_S = 2e-4  # between looks at a CUDA event: short against a block
WARM_UP_STEPS = 3  # the first steps make the optimizer's state, choose algorithms and grow the allocator
STEPS_OF_A_COMPILE = 2  # the step that compiles, and the next, which may still tune or record kernels
LONG_STEP_S = 0.4  # after a step this long, one more is all the warm-up that can be afforded
LEAST_STEPS = 8  # in a window, while there is time: two for each of the parts that give its error
FEWEST_STEPS = 2  # that give a spread at all
# How many times `Pace.most_s` a rerun may take that has nothing to show yet. Stopping it sooner would waste it.
OVERRUN_WARMING_UP = 3
OVERRUN_MEASURING = 2
NO_LONGER_DUE = 1.5  # times the steps before an evaluation: a second one at the same interval would have come by then


@dataclass(frozen=True)
class Pace:
    """How long to run. Past `most_s` from the first step it ends as soon as anything has been measured."""

    window_s: float
    most_s: float
    step_s: float  # as recorded
    warm_up_s: float
    training: bool = True  # false for a cell that only evaluates
    whole_passes: bool = False  # epochs are so short that they are timed whole, with their ends
    evaluation_ends_pass: bool = False  # those passes reach from one evaluation to the next, whatever the loader does
    most_steps: float = math.inf
    times_compiles: bool = False  # the loop keeps compiling, so that is part of its steady state
    period_steps: int = 1  # the loop does something every so many steps, so only whole periods give a fair rate


@dataclass
class Block:
    """Neighbouring steps. A block is `clean` if they are all steady training steps."""

    steps: int = 0
    samples: int = 0
    clean: bool = True
    compiled: bool = False  # it ends with a step that is left out for a compile
    opens_pass: bool = False  # it ends with the first step of an epoch
    host_s: float = 0.0  # when it ended
    event: Any = None
    seconds: float = 0.0


class StepTimer:
    """A recorder's `on_step` that times the steps, and raises `Halt` when it has enough.

    `card` is the index of the model's GPU, or None on the CPU. On a GPU, blocks end at CUDA events, since the host
    may be many steps ahead. `on_block` is called with the count of steps after each block.
    """

    def __init__(self, pace: Pace, loaders: Loaders, card: int | None, on_block: Callable[[int], None]) -> None:
        self.began_s = perf_counter()
        self.first_s = math.inf  # when the first step ended, put off by the later steps that compiled
        self.warm_s = 0.0  # when warm-up ended
        self.steps = 0
        self.counts_samples = True  # false once a step's samples could not be counted

        self._pace = pace
        self._loaders = loaders
        self._card = card
        self._on_block = on_block
        self._blocks: list[Block] = []
        self._open = Block()
        self._block_steps = 1
        self._passes = 0
        self._began_pass = False
        self._backlog_dropped = False
        self._warm_from: int | None = None  # the index of the first block after warm-up
        self._pass_starts: list[int] = []  # the index of the block after each epoch's first step
        self._window_s = 0.0
        self._window_steps = 0
        self._latest_compile = dynamo.latest_compile()
        self._steps_to_skip = 0
        self._reuses_result = False
        self._compiled_steps = 0  # those by which `first_s` was put off

    def __call__(self, training: bool, samples: int) -> None:
        block = self._open
        wanted = training == self._pace.training
        # A step is reported just before the next one's forward pass, so after the next fetch.
        block.opens_pass = wanted and self._began_pass
        self._began_pass = self._loaders.passes != self._passes
        if self._pace.evaluation_ends_pass:
            self._began_pass = not wanted
        self._passes = self._loaders.passes
        if not self._reuses_result and reuse.has_first_result():  # a ceiling's statement ran in the pass so far
            self._reuses_result = True
            self._pass_starts.clear()
        block.compiled = self._skips_for_a_compile()
        block.clean = wanted and not self._began_pass and not block.compiled
        if wanted:
            self.steps += 1
            block.steps += 1
            block.samples += max(1, samples)
            if samples <= 0:
                self.counts_samples = False
        if self._is_complete(block):
            self._close(block)
            self._on_block(self.steps)
            if self.steps and self._has_enough(block):
                raise Halt

    def _skips_for_a_compile(self) -> bool:
        """Whether to leave this step out. A one-time compile, as for a last batch, would outweigh the timed steps."""
        if self._pace.times_compiles:
            return False
        latest = dynamo.latest_compile()
        if latest is not self._latest_compile:
            self._latest_compile = latest
            self._steps_to_skip = STEPS_OF_A_COMPILE
            self._pass_starts.clear()
        if not self._steps_to_skip:
            return False
        self._steps_to_skip -= 1
        return True

    def _is_complete(self, block: Block) -> bool:
        if block.steps >= self._block_steps or not block.clean or self.steps >= self._pace.most_steps:
            return True
        return self._pace.whole_passes and block.opens_pass

    def _close(self, block: Block) -> None:
        if self._card is not None and not torch.cuda.is_current_stream_capturing():
            block.event = torch.cuda.Event(enable_timing=True)
            # Without a stream it would go to the current device, and make a context there.
            block.event.record(torch.cuda.current_stream(self._card))
            self._wait_for_gpu()
        block.host_s = perf_counter()
        self._blocks.append(block)
        self._open = Block()

    def _wait_for_gpu(self) -> None:
        """Leave two blocks queued, so that the GPU never runs dry. With more, stopping would take too long."""
        event = self._blocks[-2].event if len(self._blocks) > 1 else None
        while event and not event.query():
            time.sleep(POLL_S)

    @property
    def _wave(self) -> int:
        """How many batches arrive together: one from each worker. Only whole waves give a fair rate."""
        return max(1, self._loaders.workers)

    def _has_enough(self, block: Block) -> bool:
        """Take in the block that has just ended, and decide whether to stop."""
        pace = self._pace
        if block.compiled and self.first_s < math.inf:  # compiling uses up neither the warm-up nor the time to measure
            self.first_s += block.host_s - self._blocks[-2].host_s
            self._compiled_steps += block.steps
        self.first_s = min(self.first_s, block.host_s)
        elapsed_s = block.host_s - self.first_s
        late = elapsed_s > pace.most_s
        if self.steps >= pace.most_steps:
            return True
        if block.compiled:
            return False
        if pace.whole_passes and block.opens_pass and self.steps > 1:
            self._pass_starts.append(len(self._blocks))
            passes_s = block.host_s - self._blocks[self._pass_starts[0] - 1].host_s
            if len(self._pass_starts) > 1 and (late or passes_s >= pace.window_s):
                return True
        if self._warm_from is None:
            self._warm_up(elapsed_s)
            return elapsed_s > OVERRUN_WARMING_UP * pace.most_s and self.steps > FEWEST_STEPS
        if block.clean:
            self._window_s += block.host_s - self._blocks[-2].host_s
            self._window_steps += block.steps
        if pace.whole_passes or (late and self._window_steps < FEWEST_STEPS):
            return elapsed_s > OVERRUN_MEASURING * pace.most_s and self.steps > FEWEST_STEPS + WARM_UP_STEPS
        window_is_full = self._window_s >= pace.window_s and self._window_steps >= max(LEAST_STEPS, pace.period_steps)
        return late or (window_is_full and self._window_steps % self._wave == 0)

    def _warm_up(self, elapsed_s: float) -> None:
        """End warm-up if it is due: drop the workers' backlog, and start measuring after one more step."""
        elapsed_steps = self.steps - 1 - self._compiled_steps
        step_s = elapsed_s / elapsed_steps if elapsed_steps > 0 else self._pace.step_s
        if not self._backlog_dropped:
            slow = step_s > LONG_STEP_S
            warm = self.steps >= WARM_UP_STEPS - 1 and elapsed_s >= self._pace.warm_up_s
            if not slow and not warm:
                return
            self._backlog_dropped = True
            if not self._pace.whole_passes:
                self._loaders.drop_backlog(step_s)
            if self._loaders.workers or not slow:
                return
        self._warm_from = len(self._blocks)
        self.warm_s = self._blocks[-1].host_s
        if step_s < BLOCK_S and self._pace.period_steps == 1:
            waves = math.ceil(BLOCK_S / max(step_s, SHORTEST_STEP_S) / self._wave)
            self._block_steps = waves * self._wave

    def steady(self) -> list[Block]:
        """Return the blocks to judge by, with their `seconds`. Call it once the GPU has finished its work.

        Of a cell that ended early these are the best that it has, and there may be none.
        """
        for before, block in itertools.pairwise(self._blocks):
            if before.event and block.event:
                block.seconds = before.event.elapsed_time(block.event) / 1e3
            else:
                block.seconds = block.host_s - before.host_s
        if len(self._pass_starts) > 1:
            warm_up_passes = (len(self._pass_starts) - 1) // 4  # the first quarter, as with steps
            return self._blocks[self._pass_starts[warm_up_passes] : self._pass_starts[-1]]
        after_first = [block for block in self._blocks if block.steps][1:]
        if self._pace.evaluation_ends_pass and self._pass_starts:
            return self._around_only_evaluation()
        clean = [block for block in after_first if block.clean]
        warm: list[Block] = []
        if self._warm_from is not None:
            warm = [block for block in self._blocks[self._warm_from :] if block.clean]
        period = self._pace.period_steps
        if 1 < period <= len(clean):  # each block is one step
            whole_periods = max(1, len(warm) // period)
            return clean[-period * whole_periods :]
        # A few warm blocks are too noisy to prefer if warm-up took over two thirds of the cell.
        if len(warm) >= LEAST_STEPS or len(warm) >= max(FEWEST_STEPS, len(clean) / 3):
            return self._whole_waves(warm)
        # The first quarter stands in for warm-up.
        return clean[len(clean) // 4 :] or [block for block in after_first if not block.compiled]

    def _around_only_evaluation(self) -> list[Block]:
        """Return the pass that the evaluation ended, or the steps after it if they show that it does not recur."""
        first = next(index for index, block in enumerate(self._blocks) if block.steps)
        before = self._blocks[first + 1 : self._pass_starts[0]]
        after = self._blocks[self._pass_starts[0] :]
        is_over = sum(block.steps for block in after) > NO_LONGER_DUE * sum(block.steps for block in before)
        return after if is_over else before

    def _whole_waves(self, blocks: list[Block]) -> list[Block]:
        """Drop the steps of an incomplete last wave, if that leaves most of the blocks."""
        spare = sum(block.steps for block in blocks) % self._wave
        if self._block_steps == 1 and 0 < spare < len(blocks) / 2:
            return blocks[:-spare]
        return blocks
