"""Where the training thread spends its time, by line, stage and phase."""

from __future__ import annotations

import dis
import linecache
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from time import perf_counter
from types import CodeType, FrameType

from nbgpudiag.measure.data import thread_time
from nbgpudiag.measure.sampling import activity, timer
from nbgpudiag.measure.sampling.data_files import FileFinder
from nbgpudiag.measure.sampling.sampler import SampledTime, Sampler, Spot, Tally, add_tally, interval_s
from nbgpudiag.measure.timing.phase_tracker import (
    AFTER_BACKWARD,
    AFTER_FORWARD,
    CRUISING,
    DATA,
    FORWARD,
    INFERRED,
    OPTIMIZER,
    OTHER,
    PhaseTracker,
)
from nbgpudiag.record.model import Call, LineSample, Stage
from nbgpudiag.runtime import user_code

READ_BYTES, READING_WAITS = 4000, 3  # more than our own reads of /proc, and more often than a cold library's
_BETWEEN = {INFERRED: AFTER_FORWARD, CRUISING: OTHER}
MOSTLY_THE_CALL = 0.7  # beyond this, the rest of a line is within the noise of sampling
WRITES = re.compile(r"save|write|dump|log|print|sleep")


@lru_cache(maxsize=256)
def _line_of_next_call(code: CodeType, line: int) -> int | None:
    """For a line that calls nothing, the line at which Python next looks for signals."""
    current = None
    seen = False
    starts = dict(dis.findlinestarts(code))
    for op in dis.get_instructions(code):
        current = starts.get(op.offset, current)
        seen = seen or current == line
        if seen and op.opname.startswith(("CALL", "FOR_ITER", "JUMP_BACKWARD", "RETURN", "YIELD")):
            return None if current == line else current
    return None


class LineProfiler:
    def __init__(self, clock: PhaseTracker, files: FileFinder, note: Callable[[str], None]) -> None:
        self._clock, self._files, self._note = clock, files, note
        self.sampler = Sampler(self._classify, self._fail)
        self.loop_code: set[CodeType] = set()  # the functions that run the loop
        self._tallies: dict[Stage, Tally] = {}
        self._thread = threading.get_ident()
        self._by_thread = False
        self._glimpses: Counter[user_code.Line | None] = Counter()
        self.has_loader: Callable[[], bool] = bool
        self._waits: Counter[user_code.Line | None] = Counter()
        self._bytes_read = 0
        self._late: dict[user_code.Line, user_code.Line] = {}

    def start(self, method: str) -> None:
        reason = "that was asked for" if method == "thread" else timer.obstacle()
        self.sampler.resume()
        try:
            if not reason:
                self.sampler.ticker.start()
                self.sampler.resume()
        except OSError as error:
            reason = str(error)
        if reason:
            self.follow(self._thread, reason)

    def follow(self, thread: int, reason: str) -> None:
        """Sample from another thread from now on."""
        self._thread, self._by_thread, self.sampler.resting = thread, True, True
        self._note(f"Lines were sampled from a thread, as {reason}. That understates time in pure Python code.")

    def note_late_ticks(self) -> None:
        if self.sampler.ticker.ticks_were_late and not self._by_thread:
            self._note(
                "A FUSE, SMB or similar drive is mounted, so lines were sampled without interrupting any call. "
                "That understates short stretches of pure Python code."
            )

    def _fail(self, error: Exception) -> None:
        self.sampler.resting, self._by_thread = True, False
        self._note(f"Time by line is incomplete: sampling failed ({type(error).__name__}: {error}).")

    def _classify(self, leaf: FrameType | None, waited: bool) -> Spot:
        state, user = self._clock.state, user_code.user_frame(leaf)
        loading = state == DATA
        if state in (OTHER, AFTER_FORWARD, AFTER_BACKWARD, INFERRED, CRUISING):
            role = activity.role(leaf, self.loop_code)
            loading = bool(self.loop_code) and (
                role == "loading" or self._reads(user, waited and state in (OTHER, CRUISING))
            )
            state = role if role in (FORWARD, OPTIMIZER) else _BETWEEN.get(state, state)
        doing = activity.loading(leaf, user) if loading else activity.library(leaf, user)
        if loading and waited and not doing.endswith("workers"):
            self._files.look_at(leaf)
        return Spot(user_code.user_line(user), state, doing, loading)

    def _reads(self, user: FrameType | None, waited: bool) -> bool:
        """Whether this line is how a loop without a DataLoader gets its data: it keeps waiting while bytes come in."""
        line = user_code.user_line(user)
        if waited and not self.has_loader() and not self._by_thread and self._waits[line] < READING_WAITS:
            before, self._bytes_read = self._bytes_read, thread_time.bytes_read()
            if (
                before
                and self._bytes_read - before > READ_BYTES
                and not WRITES.search(linecache.getline(*line) if line else "")
            ):
                self._waits[line] += 1
        return self._waits[line] >= READING_WAITS

    def glance(self) -> float:
        """Called from the watching thread. Returns how soon to call again."""
        frame, age_s = sys._current_frames().get(self._thread), perf_counter() - self.sampler.origin
        if self._by_thread:
            self.sampler.take(frame)
            return 2 * interval_s(age_s)
        # Python handles a signal at the next call, so the timer blames `batch = table[rows]` on the line after it.
        # This thread runs during such an operation, and sees the true line.
        line = user_code.user_line(frame)
        self._glimpses[line] += 1
        if frame and line and user_code.user_frame(frame) is frame:
            later = _line_of_next_call(frame.f_code, line[1])
            if later is not None:
                self._late[line] = line[0], later
        return 6 * interval_s(age_s)

    def file_under(self, stage: Stage) -> None:
        """The samples since the last call belong to `stage`."""
        recent, self.sampler.tally = self.sampler.tally, {}
        add_tally(self._tallies.setdefault(stage, {}), recent)

    def samples(self, phase_of_state: dict[str, str], calls: tuple[Call, ...]) -> list[LineSample]:
        tallies = {stage: tally.copy() for stage, tally in self._tallies.copy().items()}
        add_tally(tallies.setdefault("outside", {}), self.sampler.tally)
        merged: dict[tuple[Stage, Spot], LineSample] = {}
        for stage, tally in tallies.items():
            settled: Tally = {}
            for spot, figures in tally.items():
                for line, part in self._culprits(spot):
                    true = spot._replace(line=line, state=phase_of_state.get(spot.state, spot.state))
                    add_tally(settled, {true: figures.scaled(part)})
            for spot, figures in settled.items():
                merged[stage, spot] = as_sample(spot, figures, stage, cpu_known=not self._by_thread)
        return _with_calls(list(merged.values()), calls)

    def _culprits(self, spot: Spot) -> list[tuple[user_code.Line | None, float]]:
        """The lines that a tick at `spot` may have been meant for, and the share of each."""
        lines = [spot.line, *(line for line, later in self._late.copy().items() if later == spot.line)]
        if len(lines) == 1 or spot.state not in (OTHER, AFTER_FORWARD, AFTER_BACKWARD, DATA):
            return [(spot.line, 1.0)]
        seen = sum(self._glimpses[line] for line in lines)
        return [(line, self._glimpses[line] / seen) for line in lines if self._glimpses[line]]


def _with_calls(samples: list[LineSample], calls: tuple[Call, ...]) -> list[LineSample]:
    """Between bursts no probe tells a copy or a wait from the rest of its line, but the timed steps give its part."""
    for call in calls:
        here = [
            i for i, s in enumerate(samples) if s.location == call.location and s.stage in ("training", "evaluation")
        ]
        loose = [i for i in here if samples[i].phase in (OTHER, FORWARD) and not samples[i].activity]
        untold_s = call.host_s - sum(samples[i].seconds for i in here if samples[i].phase == call.phase)
        if untold_s > 0 and (loose_s := sum(samples[i].seconds for i in loose)):
            part = 1.0 if untold_s > MOSTLY_THE_CALL * loose_s else untold_s / loose_s
            for index in loose:
                sample = samples[index]
                samples[index] = _scaled(sample, 1 - part)
                samples.append(replace(_scaled(sample, part), phase=call.phase))
    return [sample for sample in samples if sample.seconds]


def _scaled(sample: LineSample, part: float) -> LineSample:
    return replace(sample, seconds=sample.seconds * part, cpu_s=sample.cpu_s and sample.cpu_s * part)


def as_sample(
    spot: Spot, figures: SampledTime, stage: Stage, cpu_known: bool = True, worker: bool = False
) -> LineSample:
    seconds, cpu_s, moment = figures.seconds, figures.cpu_s, figures.weighted_at
    where, when = user_code.location(spot.line), moment / seconds if seconds else 0.0
    return LineSample(
        where, stage, spot.state, spot.activity, seconds, cpu_s if cpu_known else None, when, spot.loading, worker
    )
