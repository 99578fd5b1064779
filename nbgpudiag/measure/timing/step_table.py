"""Filling the record's table of steps, a window at a time."""

from __future__ import annotations

from array import array

from nbgpudiag.measure.timing.timed_window import TimedWindow
from nbgpudiag.record.model import PHASES, Steps
from nbgpudiag.record.totals import add_up


class StepTable:
    """Makes a row for each step, which includes any acting that came before it."""

    def __init__(self) -> None:
        self.steps = _no_steps()
        self._acting_s = 0.0  # since the last step
        self._acting_phases: dict[str, float] | None = {}  # None unless all of that acting was timed

    def add(self, timed_window: TimedWindow) -> None:
        window = timed_window.window
        seconds = timed_window.seconds
        steps = self.steps
        for row, stage in enumerate(window.stages):
            if stage == "outside":
                continue
            row_phases = timed_window.seconds_by_phase(row)
            if self._acting_phases is None:
                row_phases = None
            elif self._acting_phases and row_phases is not None:
                row_phases = add_up((self._acting_phases, row_phases))
            if stage == "acting":
                self._acting_s += seconds[row]
                self._acting_phases = row_phases
                continue

            if row_phases is not None:
                steps.timed.append(len(steps.seconds))
                for phase in PHASES:
                    steps.phases[phase].append(row_phases.get(phase, 0.0))
            steps.training.append(window.training[row])
            steps.samples.append(window.samples[row])
            steps.seconds.append(self._acting_s + seconds[row])
            self._acting_s = 0.0
            self._acting_phases = {}

    def recount_as_acting(self) -> None:
        """Take all steps so far back, and add their time to the next one."""
        self._acting_s += sum(self.steps.seconds)
        self._acting_phases = None
        self.steps = _no_steps()


def _no_steps() -> Steps:
    return Steps(phases={phase: array("f") for phase in PHASES})
