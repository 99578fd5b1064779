"""Timed reruns of one cell with different changes, made so that they can be compared."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from time import perf_counter
from typing import Any

from nbgpudiag.diagnose.predict import main_loader
from nbgpudiag.measure.recorder import Halt
from nbgpudiag.record.model import Location, Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.totals import main_stage, stage_totals, steady
from nbgpudiag.whatif import obstacles
from nbgpudiag.whatif.changes import Changes, needs_loader, timed_card
from nbgpudiag.whatif.containment import callers
from nbgpudiag.whatif.loaders import Loaders, Reading
from nbgpudiag.whatif.progress import Refused, Watcher
from nbgpudiag.whatif.rerun import Sandbox, sandbox
from nbgpudiag.whatif.scope import outside
from nbgpudiag.whatif.start import Start
from nbgpudiag.whatif.timing import Block, Pace, Stopwatch

SHORT_EPOCH_S, SHORT_EPOCH_STEPS = 0.8, 4  # up to either, epochs are timed whole
STALLS = 0.1  # with this share of the loop in rare pauses, reruns are made longer, to meet them
COPYING_S = 1.5  # spent on filling the local copy


class Failed(Exception):
    """The cell could not run with these changes."""


class Stopped(Exception):
    """The user pressed Stop."""


@dataclass(frozen=True)
class Trial:
    throughput: float  # samples per second
    error: float  # its relative standard error, from the spread of the steps
    batch: float  # samples a step
    record: Record
    seconds: float  # all that it took
    preamble_s: float  # of that, before the first step
    cached: bool  # it had to read files that were read before


@contextmanager
def bench(report: Report, start: Start | None, watcher: Watcher, variables: Any = None) -> Iterator[Bench]:
    with sandbox(start, watcher.should_stop, variables, to_host=not report.record.on_gpu) as box:
        made = Bench(report, box, watcher)
        try:
            yield made
        finally:
            if made.mirror:
                shutil.rmtree(made.mirror, ignore_errors=True)


class Bench:
    def __init__(self, report: Report, box: Sandbox, watcher: Watcher) -> None:
        self.findings = report.findings
        self.record, self.box, self._watcher = report.record, box, watcher
        record, self.loader = report.record, main_loader(report.record)
        self.loop, loader = steady(record), self.loader
        self.training = main_stage(record) != "evaluation" and any(record.steps.training)
        passes = loader.passes if loader else 0
        looping_s = sum(stage_totals(record, stage).seconds for stage in ("training", "evaluation"))
        self.whole_passes = bool(
            loader
            and passes >= 3
            and (looping_s / passes <= SHORT_EPOCH_S or loader.batches / passes <= SHORT_EPOCH_STEPS)
        )
        self.waits_for_files = any(finding.id == "slow-storage" for finding in report.findings)
        unread = loader and passes == 1 and loader.batches < (loader.length or 0)
        self._reading = Reading(loader.samples) if loader and unread and self.waits_for_files else None
        stalled_s = sum(sum(span.stalls.values()) for span in record.spans if span.stage == main_stage(record))
        self._stalls = stalled_s > STALLS * self.loop.seconds
        self._turnovers: dict[str, list[float]] = {}
        self._copied: dict[Any, tuple[list[Any], int]] = {}  # by batch size: the batches in the local copy
        self.mirror: str | None = None
        self.across_epochs = passes > 1
        self.counts_samples, self._proven = True, False
        self.packages: set[str] = set()  # those that the loop runs in
        self.loader_names: list[str] = []
        self.made_at: Location | None = None
        self.status = ""
        self.share: Callable[[], float] = float

    def trial(self, changes: Changes, window_s: float, most_s: float) -> Trial:
        """Raises Refused, Failed or Stopped."""
        window_s *= 4 if self._stalls else 1
        began, pace = perf_counter(), Pace(window_s, most_s, self.loop.step_s or 0.0, self.training, self.whole_passes)
        replay: list[Any] = []
        if changes.get("local_data"):
            replay, steps = self._copy_files(changes, pace)
            began, pace = perf_counter(), pace if replay else replace(pace, most_steps=steps)
        loaders, watch, record, extra_s = self._run(changes, pace, replay)
        blocks = watch.steady()
        if not blocks:
            raise Failed(
                f"The rerun made {watch.steps} training steps, too few to time. Give the cell more data or epochs."
            )
        seconds, samples = sum(block.seconds for block in blocks), sum(block.samples for block in blocks)
        steps = sum(block.steps for block in blocks)
        self.counts_samples &= watch.counts_samples
        if extra_s and self.loader:
            # The first batch's own loading is in the steps already, as far as they wait for data.
            waited_s = (
                seconds / steps * changes.get("num_workers", self.loader.num_workers) * steady(record).share("data")
            )
            seconds += max(0.0, extra_s - waited_s) * samples / (self.epoch_samples or math.inf)
        cached = bool(loaders.reading and loaders.reading.ran_out)
        preamble_s = watch.first_s - watch.began_s - seconds / steps
        # Warm-up, and the batches that were thrown away, are no part of the breakdown.
        spans = tuple(span for span in record.spans if span.start_s >= watch.warm_s - watch.began_s)
        record = replace(record, spans=spans) if any(span.steps for span in spans) else record
        return Trial(
            samples / seconds, _error(blocks), samples / steps, record, perf_counter() - began, preamble_s, cached
        )

    @property
    def epoch_samples(self) -> float | None:
        loader = self.loader
        if not loader or not loader.batches or not loader.samples:
            return None
        if loader.passes > 1 and loader.batches < (loader.length or math.inf) * (loader.passes - 1):
            return loader.samples / loader.passes  # the loop leaves each pass early
        if loader.length:
            return loader.length * loader.samples / loader.batches
        return loader.samples if self.record.outcome == "finished" else None

    def _run(self, changes: Changes, pace: Pace, replay: list[Any]) -> tuple[Loaders, Stopwatch, Record, float]:
        loaders, watch, record = self._once(changes, pace, replay)
        if not (self._proven or watch.steps > 1 or "OutOfMemory" in (record.error or "")):
            self.box.hide_after = self.box.start.time  # it may have resumed from the run's own last checkpoint
            if (again := self._once(changes, pace, replay))[1].steps > 1:
                loaders, watch, record = again
            else:
                self.box.hide_after = None
        self._proven |= watch.steps > 1
        if record.outcome == "failed":
            raise _explained(record, changes)
        if loaders.fed_id is None and needs_loader(changes):
            raise Refused(obstacles.UNCHANGEABLE)
        self.made_at = self.made_at or loaders.made_at
        self.loader_names = [name for name, loader in self.box.snapshot.loaders if id(loader) == loaders.fed_id]
        return loaders, watch, record, min(self._turnovers.get(repr(changes), [0.0]))

    def _once(self, changes: Changes, pace: Pace, replay: list[Any]) -> tuple[Loaders, Stopwatch, Record]:
        storage = self.record.storage
        local = {"mirror": self.mirror, "mirror_of": (storage and storage.mount) or "/"}
        view = self.box.view(**local if changes.get("local_data") else {})
        loaders = Loaders(self.record, self.whole_passes)
        loaders.replay = replay
        loaders.reading = None if replay else self._reading
        shown_at, checked = 0.0, False

        def on_block(steps: int) -> None:
            nonlocal shown_at, checked
            if steps and not checked:
                checked = True
                self.packages = {caller.partition(".")[0] for caller in callers()}
                for callback in self.box.after_first_step:
                    callback()
            if perf_counter() - shown_at > 0.25:
                shown_at = perf_counter()
                with outside():
                    self._watcher.progress(self.status, self.share())
            if self._watcher.should_stop():
                raise Halt

        def cross_an_epoch() -> None:
            times = self._turnovers.setdefault(repr(changes), []) if loaders.workers else [0.0] * 2
            if len(times) < 2 and self.across_epochs and not self.whole_passes and not self._watcher.should_stop():
                times.append(loaders.time_turnover())
            if not times:
                times.append(0.0)

        self._watcher.progress(self.status, self.share())
        watch = Stopwatch(pace, loaders, timed_card(self.record, changes), on_block)
        record = self.box.rerun(self.record, changes, view, loaders, watch, cross_an_epoch)
        if self._watcher.should_stop():
            raise Stopped
        return loaders, watch, record

    def _copy_files(self, changes: Changes, pace: Pace) -> tuple[list[Any], int]:
        """An untimed rerun copies what it reads. The timed ones then draw the same batches, again and again."""
        if (key := changes.get("batch_size")) not in self._copied:
            self.mirror = self.mirror or tempfile.mkdtemp(prefix="nbgpudiag-", dir=self.record.machine.local_folder)
            status, self.status = self.status, "Copying the files that the rerun needs"
            loaders, watch, _, _ = self._run(changes, replace(pace, window_s=COPYING_S, most_s=2 * COPYING_S), [])
            self._turnovers.pop(repr(changes), None)
            if not any(Path(self.mirror).iterdir()):
                raise Refused(
                    "The loop opened no data file that could be copied: its data is in memory, was opened before the "
                    "cell, or is read by a library that cannot be followed. Copy the data by hand and change its path."
                )
            several = sum(one.training for one in self.record.loaders) > 1  # their batches would be mixed up
            self.status, self._copied[key] = status, ([] if several else loaders.drawn[: watch.steps], watch.steps)
        return self._copied[key]


def _error(blocks: list[Block]) -> float:
    count = min(4, len(blocks))
    parts = [blocks[n * len(blocks) // count : (n + 1) * len(blocks) // count] for n in range(count)]
    logs = [math.log(max(1, sum(b.samples for b in part)) / max(1e-9, sum(b.seconds for b in part))) for part in parts]
    return stdev(logs) / math.sqrt(count) if count > 1 else 0.1


def _explained(record: Record, changes: Changes) -> Exception:
    error = record.error or "an error"
    if (
        "re-initialize CUDA" in error
        or "cannot pin 'torch.cuda" in error
        or ("worker" in error and "initialization error" in error)
    ):
        return Refused(obstacles.ON_CARD)
    kind, _, message = error.partition(": ")
    lines = message.strip().splitlines() or [""]
    if "OutOfMemory" in kind or "out of memory" in message:
        advice = (
            "Try a smaller batch."
            if "batch_size" in changes
            else "Your own tensors stay on the card meanwhile: free some."
        )
        return Failed(f"The GPU ran out of memory. {advice}")
    if "shared memory" in message or "Bus error" in message:
        return Failed(
            "A worker ran out of /dev/shm. Use fewer workers or a smaller batch, or ask for a larger /dev/shm."
        )
    told = lines[-1] if message.startswith("Caught ") else f"{kind}: {lines[0]}".removesuffix(": ")
    advice = (
        " If the batch size is also in a variable, add variables={'NAME': value}." if "batch_size" in changes else ""
    )
    return Failed(f"The rerun {'with the change ' if changes else ''}raised {told[:300].rstrip('.')}.{advice}")


def mean_throughput(trials: list[Trial]) -> float:
    return math.exp(fmean(math.log(trial.throughput) for trial in trials))
