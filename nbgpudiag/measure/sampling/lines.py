"""The training thread's line profiler: it classifies stack samples, and sums them by line, stage and phase."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from types import CodeType, FrameType

from nbgpudiag.errors import describe_error
from nbgpudiag.measure.sampling import activity, framework_parts, timer
from nbgpudiag.measure.sampling.autograd_hooks import HookGlances, autograd_frame, hook_spot, is_in_backward
from nbgpudiag.measure.sampling.call_time import attribute_to_calls
from nbgpudiag.measure.sampling.data_files import FileFinder
from nbgpudiag.measure.sampling.deferred_ticks import DeferredTicks
from nbgpudiag.measure.sampling.line_work import is_our_work, ticked_frame, with_work
from nbgpudiag.measure.sampling.reading_lines import ReadingLines
from nbgpudiag.measure.sampling.sampler import SampledTime, Sampler, Spot, Tally, add_tally, interval_s
from nbgpudiag.measure.sampling.thread_frames import current_frames
from nbgpudiag.measure.timing.phase_tracker import (
    AFTER_BACKWARD,
    AFTER_FORWARD,
    BACKWARD,
    DATA,
    FAST_PATH,
    FORWARD,
    INFERRED,
    OPTIMIZER,
    OTHER,
    SYNC,
    TRANSFER,
    PhaseTracker,
)
from nbgpudiag.record.model import Call, LineSample, Stage
from nbgpudiag.record.vocabulary import Activity
from nbgpudiag.runtime import user_code

# How often the watching thread looks at the training thread, in multiples of the timer's interval. Each look takes
# the GIL from the training thread, so these trade precision against overhead.
THREAD_SAMPLING_INTERVALS = 2  # when its looks are the stack samples
GLANCE_INTERVALS = 6  # when they only correct the timer's
HOOK_GLANCE_INTERVALS = 1  # once a hook has been seen to wait or to work on the CPU, which only glances can time

# In these states no probe says what the thread is doing, so the stack decides.
_UNPROBED_STATES = (OTHER, AFTER_FORWARD, AFTER_BACKWARD, INFERRED, FAST_PATH)
# The state to record in place of one of those, where the stack shows neither a forward pass nor an optimizer.
_STATE_WITHOUT_ROLE = {INFERRED: AFTER_FORWARD, FAST_PATH: OTHER}
# The states in which a loop without a DataLoader may be reading its next batch.
_READING_STATES = (OTHER, FAST_PATH)
# The states in which the user's own line may have been running, so that its tick may have been deferred.
_DEFERRABLE_STATES = (OTHER, FORWARD, AFTER_FORWARD, AFTER_BACKWARD, DATA)

_WORKER_ACTIVITIES = (Activity.START_WORKERS, Activity.WAIT_FOR_WORKERS)  # these wait for processes, not files


class LineProfiler:
    """Samples the training thread's stack, by a timer's signal or else from the recorder's watching thread.

    The owner fills in `loop_code` and `has_loader`, calls `glance` from the watching thread, and calls `file_under`
    when it learns which stage the latest stack samples belong to. `note` adds a remark to the report.
    """

    def __init__(self, phase_tracker: PhaseTracker, files: FileFinder, note: Callable[[str], None]) -> None:
        clock = phase_tracker.clock
        self.sampler = Sampler(self._classify, self._on_error, clock=clock.now, cpu_clock=clock.thread_cpu)
        self.loop_code: set[CodeType] = set()  # the functions that run the training loop
        self.has_loader: Callable[[], bool] = lambda: False  # whether a DataLoader has been used
        self.on_stack: Callable[[FrameType | None, str], None] | None = None  # is shown each sampled stack and state
        self._phase_tracker = phase_tracker
        self._files = files
        self._note = note
        self._tallies: dict[Stage, Tally] = {}
        self._acting_lines: set[user_code.Line | None] = set()
        self._training_thread = threading.get_ident()
        self._sampling_from_thread = False
        self._reading_lines = ReadingLines()
        self._deferred_ticks = DeferredTicks()
        self._hook_glances = HookGlances()
        self._glance_due_at = math.inf

    def start(self, method: str) -> None:
        """Begin sampling by `method`, "timer" or "thread". Where there can be no timer, the thread is used."""
        obstacle = "that was asked for" if method == "thread" else timer.obstacle()
        self.sampler.resume()
        if not obstacle:
            try:
                self.sampler.ticker.start()
                self.sampler.resume()  # again, since there was no timer to take the first request for a tick
            except OSError as error:
                obstacle = str(error)
        if obstacle:
            self.follow(self._training_thread, obstacle)

    def follow(self, thread: int, reason: str) -> None:
        """From here on, sample `thread` from the watching thread. `reason` completes the report's note."""
        self._training_thread = thread
        self.sampler.resting = True
        self._sampling_from_thread = True
        self._note(f"Lines were sampled from a thread, as {reason}. That understates time in pure Python code.")

    def glance(self) -> float:
        """Look at the training thread from the watching thread. Returns the seconds until the next call is due."""
        now = self._phase_tracker.clock.now()
        frames = current_frames()
        frame = frames.get(self._training_thread)
        if self._phase_tracker.events:
            self._glance_at_autograd(frames, frame, late_s=now - self._glance_due_at)
        if self._sampling_from_thread:
            self.sampler.take(frame)
            intervals = THREAD_SAMPLING_INTERVALS
        else:
            self._deferred_ticks.observe(frame)
            intervals = HOOK_GLANCE_INTERVALS if self._hook_glances.any_notable else GLANCE_INTERVALS
        wait_s = intervals * interval_s(now - self.sampler.origin)
        self._glance_due_at = self._phase_tracker.clock.now() + wait_s
        return wait_s

    def _glance_at_autograd(
        self, frames: dict[int, FrameType], training_frame: FrameType | None, late_s: float
    ) -> None:
        state = self._phase_tracker.state
        leaf = autograd_frame(frames)
        is_hooks_call = leaf is not None and state in (SYNC, TRANSFER) and is_in_backward(training_frame)
        if state == BACKWARD or is_hooks_call:
            self._hook_glances.observe(hook_spot(leaf, training_frame, state), late_s)

    def file_under(self, stage: Stage) -> None:
        """Assign the stack samples since the last call to `stage`."""
        recent = self.sampler.tally
        self.sampler.tally = {}
        add_tally(self._tallies.setdefault(stage, {}), recent)
        self._hook_glances.file_under(stage)

    def note_acting(self) -> None:
        """The stack samples that have no stage yet were taken during an agent's acting."""
        self._acting_lines.update(spot.line for spot in self.sampler.tally.copy())

    def refile(self, old: Stage, new: Stage) -> None:
        """Move the stack samples that were assigned to the stage `old`."""
        add_tally(self._tallies.setdefault(new, {}), self._tallies.pop(old, {}))

    def note_late_ticks(self) -> None:
        """Tell the user if an interruptible mount made the timer less exact."""
        if self.sampler.ticker.ticks_were_late and not self._sampling_from_thread:
            self._note(
                "A FUSE, SMB or similar drive is mounted, so lines were sampled without interrupting any call. "
                "That understates short stretches of pure Python code."
            )

    def samples(self, phase_of_state: dict[str, str], calls: tuple[Call, ...]) -> list[LineSample]:
        """The time by line so far. Any thread may ask, while sampling goes on.

        `phase_of_state` gives the phase of each finer state of the phase tracker. `calls` are the measured copies
        and synchronizing calls. Stack samples that have no stage yet count as outside the loop.
        """
        tallies = {stage: tally.copy() for stage, tally in self._tallies.copy().items()}
        add_tally(tallies.setdefault("outside", {}), self.sampler.tally)
        cpu_known = not self._sampling_from_thread
        entries = []
        for stage, tally in tallies.items():
            with_hooks = self._hook_glances.split(tally, stage)
            for spot, time in self._by_true_line_and_phase(with_hooks, phase_of_state).items():
                entry = as_sample(spot, time, stage, cpu_known=cpu_known and not spot.in_hook)
                if spot.line and spot.line in self._acting_lines:
                    entry = replace(entry, in_acting=True)
                entries.append(entry)
        return attribute_to_calls(entries, calls)

    def _classify(self, leaf: FrameType | None, waited: bool) -> Spot:
        """The spot of one stack sample. Runs in the signal handler, or else on the watching thread."""
        state = self._phase_tracker.state
        if self.on_stack:
            self.on_stack(leaf, state)
        leaf = ticked_frame(leaf)
        user = user_code.user_frame(leaf)
        if is_our_work(leaf, user):
            return Spot(None, _STATE_WITHOUT_ROLE.get(state, state), Activity.PROFILER, loading=False)
        line = user_code.user_line(user)

        is_loading = state == DATA
        if state in _UNPROBED_STATES:
            role = activity.role(leaf, self.loop_code)
            if self.loop_code:  # until a loop is seen, nothing counts as loading its data
                waited_for_data = waited and activity.may_wait_for_data(leaf, user)
                is_loading = role == activity.LOADING_ROLE or self._is_reading(line, state, waited_for_data)
            state = role if role in (FORWARD, OPTIMIZER) else _STATE_WITHOUT_ROLE.get(state, state)

        if is_loading:
            doing = activity.loading(leaf, user)
            if waited and doing not in _WORKER_ACTIVITIES:
                self._files.look_at(leaf)
        else:
            doing = activity.library(leaf, user)
        spot = Spot(line, state, doing, is_loading, framework_parts.find_part(leaf))
        if is_loading:
            return spot
        uses_gpu = self._phase_tracker.events is not None
        in_long_call = self._sampling_from_thread or self.sampler.tick_was_held_up
        return with_work(spot, leaf, user, uses_gpu=uses_gpu, in_long_call=in_long_call)

    def _is_reading(self, line: user_code.Line | None, state: str, waited: bool) -> bool:
        """Whether `line` is how a loop without a DataLoader gets its data."""
        # The watching thread cannot tell whether the training thread waited, and would count its own bytes.
        may_be_reading = waited and state in _READING_STATES and not self._sampling_from_thread
        return self._reading_lines.observe(line, may_be_reading and not self.has_loader())

    def _by_true_line_and_phase(self, tally: Tally, phase_of_state: dict[str, str]) -> Tally:
        """The tally with deferred ticks given back to their lines, and with phases in place of finer states."""
        corrected: Tally = {}
        for spot, time in tally.items():
            phase = phase_of_state.get(spot.state, spot.state)
            shares = {spot.line: 1.0}
            if spot.state in _DEFERRABLE_STATES:
                shares = self._deferred_ticks.true_lines(spot.line)
            for line, share in shares.items():
                callee = spot.callee if line == spot.line else None  # a line with deferred ticks calls nothing
                true_spot = spot._replace(line=line, state=phase, callee=callee)
                add_tally(corrected, {true_spot: time.scaled(share)})
        return corrected

    def _on_error(self, error: Exception) -> None:
        """End the sampling, and say so in the report."""
        self.sampler.resting = True
        self._sampling_from_thread = False
        self._note(f"Time by line is incomplete: sampling failed ({describe_error(error)}).")


def as_sample(spot: Spot, time: SampledTime, stage: Stage, cpu_known: bool = True, worker: bool = False) -> LineSample:
    """The record's entry for one spot of a tally, whose state must be a phase."""
    return LineSample(
        location=user_code.location(spot.line),
        stage=stage,
        phase=spot.state,
        activity=str(spot.activity),  # a plain string, as in a record that is read from a file
        seconds=time.seconds,
        cpu_s=time.cpu_s if cpu_known else None,
        mean_time_s=time.mean_time_s,
        loading=spot.loading,
        worker=worker,
        part=spot.part,
        callee=spot.callee,
        operands=str(spot.operands) if spot.operands else None,
        in_hook=spot.in_hook,
        cpu_speed=time.cpu_work / time.cpu_s if cpu_known and time.cpu_s else None,
    )
