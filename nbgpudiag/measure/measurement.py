"""What the collectors of one run share: its notes, its time, and the parts that follow the user's loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from nbgpudiag.errors import describe_error
from nbgpudiag.measure.data.loaders import LoaderTracker
from nbgpudiag.measure.data.thread_time import scheduled
from nbgpudiag.measure.hooks.install import Probes
from nbgpudiag.measure.hooks.stop_fallback import StopFallback
from nbgpudiag.measure.model.inspector import ModelInspector
from nbgpudiag.measure.recorder_options import RecorderOptions
from nbgpudiag.measure.sampling.data_files import FileFinder
from nbgpudiag.measure.sampling.lines import LineProfiler
from nbgpudiag.measure.steps.counter import StepCounter
from nbgpudiag.measure.steps.dispatch import Dispatcher
from nbgpudiag.measure.timing.bursts import Bursts
from nbgpudiag.measure.timing.clock import Clock
from nbgpudiag.measure.timing.phase_tracker import PhaseTracker
from nbgpudiag.measure.timing.window import Memory
from nbgpudiag.runtime import guard


class Measurement:
    """Wires the parts together, and starts none of them: that is the collectors' job."""

    def __init__(self, options: RecorderOptions, clock: Clock, inspect: Callable[[Any, FrameType], None]) -> None:
        self.options = options
        self.clock = clock
        self.ended_at: float | None = None
        self.inspecting_s = 0.0  # the CPU time of the collectors' looks at the model
        self.between_steps: list[Callable[[], object]] = []  # called on the training thread, as each window ends
        self._notes: dict[str, None] = {}  # an ordered set

        self.tracker = PhaseTracker(clock)
        self.bursts = Bursts(self.tracker, self._read_memory, scheduled, self._switch_detail)
        self.inspector = ModelInspector()
        self.files = FileFinder()
        self.loaders = LoaderTracker(
            self.files, self.origin, options.sampler == "timer", self.note, clock.now, clock.thread_cpu
        )
        self.lines = LineProfiler(self.tracker, self.files, self.note)
        self.lines.has_loader = self.loaders.any_seen
        self.counter = StepCounter(clock, self.bursts, self.lines, options.steps, options.seconds, options.on_step)
        self.dispatcher = Dispatcher(
            self.tracker, self.bursts, self.counter, self.loaders, self.lines, inspect, self._probe_failed
        )
        self.probes = Probes(self.dispatcher, self._probe_failed)
        self.before_update = [self.inspector.inspect_update]  # given the frame of an optimizer's step, in timed steps
        self.probes.on_update = self._on_update
        self.stop_fallback = StopFallback(self.counter)

    @property
    def origin(self) -> float:
        """When the run began, by `clock`."""
        return self.bursts.aggregator.origin

    @property
    def wall_s(self) -> float:
        """How long the run lasted, or has lasted so far."""
        return (self.ended_at or self.clock.now()) - self.origin

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self._notes.copy())

    def note(self, sentence: str) -> None:
        """Tell the user what could not be measured. From any thread; a repeated sentence counts once."""
        self._notes[sentence] = None

    def attempt(self, loss: str, task: Callable[[], object]) -> bool:
        """Run `task`, and return whether it succeeded. Its error becomes a note that begins with `loss`."""
        try:
            task()
        except Exception as error:
            if guard.from_signal_handler(error):
                raise
            self.note(f"{loss} ({describe_error(error)}).")
            return False
        return True

    def _read_memory(self) -> Memory:
        for listener in self.between_steps:
            listener()
        return self.inspector.memory(self.tracker.gpu_index, self.wall_s)

    def _on_update(self, frame: FrameType) -> None:
        for listener in self.before_update:
            listener(frame)

    def _switch_detail(self, wanted: bool) -> bool:
        return self.probes.switch_detail(wanted)

    def _probe_failed(self, error: Exception) -> None:
        """The probes come off, and the user's code goes on."""
        dispatcher = self.dispatcher
        if not dispatcher.armed:  # this probe was under way at the first failure
            return
        dispatcher.armed = False
        with suppress(Exception):
            dispatcher.fast_path.exit()
        self.note(f"Measuring stopped after {self.counter.steps} steps: a probe failed ({describe_error(error)}).")
        self.loaders.launch_patches.undo()
        self.files.stop_counting()
        self.probes.remove()
        self.stop_fallback.install(dispatcher.thread, self.loaders.any_seen())
