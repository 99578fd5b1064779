"""The peak of one GPU's memory within one run, found without resetting PyTorch's own peak.

PyTorch keeps one peak for the process. If the run raises it, that is the run's peak too. Otherwise an earlier cell's
peak hides it, and the allocator's history is recorded for a few steps instead.
"""

from __future__ import annotations

from nbgpudiag.runtime import allocator

MAX_RECORDINGS = 5  # the first steps, the first update after accumulated gradients, and an evaluation
MAX_BLOCKS = 20_000  # reading the history also lists every block, at about a microsecond each
NEW_LEVEL = 1.05  # times the level before the last recorded step; a smaller rise hardly moves the peak


class PeakTracker:
    """Follows the peak on one GPU. `at_start` is None if the process had not used that GPU when the run began."""

    def __init__(self, index: int, at_start: allocator.Stats | None) -> None:
        self.start_bytes = at_start.allocated_bytes if at_start else 0
        self.peak_bytes: int | None = None  # held by tensors
        self.is_exact = False
        self.most_reserved_bytes = 0
        self._index = index
        self._start_reserved_bytes = at_start.reserved_bytes if at_start else 0
        self._earlier_peak_bytes = at_start.allocated_peak_bytes if at_start else 0
        self._is_recording = False
        self._recordings_left = MAX_RECORDINGS
        self._recorded_level_bytes = 0

    @property
    def with_cache_bytes(self) -> int | None:
        """The peak, with the cache that this run added beyond it. An earlier cell's cache is left out."""
        if self.peak_bytes is None:
            return None
        covered_bytes = max(self.peak_bytes, self._start_reserved_bytes)
        return self.peak_bytes + max(0, self.most_reserved_bytes - covered_bytes)

    def read(self) -> allocator.Stats | None:
        """Read the allocator. This ends a recording."""
        stats = allocator.read_stats(self._index)
        if stats is None:
            return None
        self.include(stats.allocated_bytes)
        if stats.allocated_peak_bytes > self._earlier_peak_bytes:
            self.is_exact = True
            self._earlier_peak_bytes = 0
            self.include(stats.allocated_peak_bytes)
        elif self._is_recording and stats.blocks <= MAX_BLOCKS:
            self.include(stats.allocated_bytes + allocator.height_of_history(self._index))
        self.stop_recording()
        self.most_reserved_bytes = max(self.most_reserved_bytes, stats.reserved_bytes)
        return stats

    def include(self, allocated_bytes: int) -> None:
        """Take a level that the run is known to have reached."""
        self.peak_bytes = max(self.peak_bytes or 0, allocated_bytes)

    def record_if_risen(self, level_bytes: int) -> None:
        """Record the next step if it starts from a higher level than the last one that was recorded."""
        if level_bytes > NEW_LEVEL * self._recorded_level_bytes:
            self._recorded_level_bytes = level_bytes
            self.record()

    def record(self) -> None:
        """Record the allocator's history until the next `read`, if an earlier peak hides this run's."""
        if self._earlier_peak_bytes and self._recordings_left and not self._is_recording:
            self._recordings_left -= 1
            self._is_recording = allocator.start_history()

    def stop_recording(self) -> None:
        """End the recording of the allocator's history, if it is ours. Safe to repeat."""
        if not self._is_recording:
            return
        try:
            self._is_recording = False  # first, since the probe on the next call comes back here
            allocator.stop_history()
        except KeyboardInterrupt:
            self._is_recording = True
            raise

    def before_reset(self) -> None:
        """The user's code is about to reset PyTorch's peak, which from then on is this run's."""
        self.read()
        self._earlier_peak_bytes = 0
