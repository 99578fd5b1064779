"""What a source of measurements may do at each point of a run."""

from __future__ import annotations

from dataclasses import replace
from types import FrameType
from typing import Any, ClassVar

from nbgpudiag.errors import describe_error
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.record.model import Record


class Collector:
    """A source of measurements. The recorder calls the methods from `prepare` on, in this order; each is optional.

    An error in one of them becomes a note, and never reaches the user's code. One that escapes from `inspect` also
    ends the counting of steps. `stop` and `finish` are called even if `start` was not, and again if interrupted.
    """

    loss: ClassVar[str]  # what the report loses if this source fails, as the start of a note

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement

    def note_failure(self, error: Exception) -> None:
        """Tell the user of an error that the collector has caught itself."""
        self.measurement.note(f"{self.loss} ({describe_error(error)}).")

    def prepare(self) -> None:
        """Set up, before the run's time starts. If this fails, `start` is left out."""

    def start(self) -> None:
        """The user's code is about to run."""

    def inspect(self, subject: Any, frame: FrameType) -> None:
        """Every few seconds, on the training thread. `subject` is a module about to run, or a tuple of losses."""

    def request_stop(self) -> None:
        """The user wants the run to end. From any thread."""

    def stop(self) -> None:
        """The user's code has ended: take off every patch. The run's time ends when all collectors have stopped."""

    def finish(self) -> None:
        """Join threads, read what is left and release resources."""

    def after_fork(self) -> None:
        """Instead of `stop` and `finish`, in a forked child: go silent, and leave the parent's resources alone."""

    def contribute(self, record: Record) -> Record:
        """`record` with this source's results. Also during the run, from any thread, so its cost must be bounded."""
        return record

    def conclude(self, record: Record, error: BaseException | None) -> Record:
        """Once, with every source's results. `error` is the exception of a failed run, and must not be kept."""
        return record


def add_overhead(record: Record, seconds: float) -> Record:
    """`record` with `seconds` more in its estimate of what measuring cost."""
    return replace(record, overhead_s=(record.overhead_s or 0.0) + seconds)
