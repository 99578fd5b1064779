"""Measuring how many bytes a thread reads from files to make one batch."""

from __future__ import annotations

from statistics import median_low

from nbgpudiag.measure.sampling.reading_lines import bytes_moved

MEASURED_BATCHES = 5  # each costs four reads of /proc; the median of five leaves out a batch that imports modules


class ReadMeter:
    """Measures the first few batches that are made between `start` and `stop`, on the calling thread."""

    def __init__(self) -> None:
        self._read_before: int | None = None
        self._batches_bytes: list[int] = []

    def start(self) -> None:
        """Begin a batch, unless enough have been measured."""
        if len(self._batches_bytes) < MEASURED_BATCHES and (moved := bytes_moved()):
            self._read_before = moved.read

    def stop(self) -> None:
        """End the batch, if one was begun."""
        if self._read_before is not None and (moved := bytes_moved()):
            self._batches_bytes.append(moved.read - self._read_before)
        self._read_before = None

    @property
    def batch_bytes(self) -> int | None:
        """The bytes read for a typical batch, or None if none was measured."""
        return median_low(self._batches_bytes) if self._batches_bytes else None
