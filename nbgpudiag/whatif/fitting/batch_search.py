"""Choosing the batch sizes to try, from the peaks of those that have been tried."""

from __future__ import annotations

import math

FIRST_DIVISOR = 16  # the first size is this part of the user's, so that it is quick and very likely fits
SMALLEST_FIRST = 2  # batch normalization cannot train on one sample
RETREAT = 4  # the divisor for the next size, while none has fitted
MOST_GROWTH = 8  # from one size to the next; a line through two small sizes says little about a far larger one
LAST_GROWTH = 2.5  # from further below, half the limit is tried first: a small batch peaks elsewhere in the step
USED_SHARE = 0.92  # of the predicted limit; the rest is for the gaps between tensors, which grow over an epoch
MOST_SHARE = 0.98  # a small limit is rounded up as far as this, since one sample is then a large part of it
CLOSE = 1.04  # a size that is not this many times the best so far is not worth a rerun
STEP_BACK = 0.92  # after a predicted size has run out, which the gaps between tensors cause
NEAR_MISS = 1.15  # a prediction that is further above a size that ran out is ignored
ROUND_FROM = 256  # from here, rounding down to a multiple of `MULTIPLE` costs 3 % at most
MULTIPLE = 8  # tensor cores work on such sizes


class BatchSearch:
    """The peak is taken to be a straight line in the batch size, through the two largest sizes that have fitted."""

    def __init__(self, users_size: int) -> None:
        self.peaks: dict[int, int] = {}  # bytes, by the sizes that have fitted
        self.too_large: float = math.inf  # the smallest size that has not
        self.most: float = math.inf  # the largest that the data allows
        self._users_size = users_size

    @property
    def best(self) -> int | None:
        """The largest size that has fitted."""
        return max(self.peaks, default=None)

    def predict_peak(self, size: int) -> int | None:
        """Return the bytes that a size needs. None until two sizes have shown a rise."""
        sample_bytes = self._sample_bytes()
        if sample_bytes is None or self.best is None:
            return None
        return round(self.peaks[self.best] + (size - self.best) * sample_bytes)

    def predict_limit(self, room_bytes: float) -> float | None:
        """Return the size whose peak would be `room_bytes`. None until two sizes have shown a rise."""
        sample_bytes = self._sample_bytes()
        if sample_bytes is None or self.best is None:
            return None
        return self.best + (room_bytes - self.peaks[self.best]) / sample_bytes

    def _sample_bytes(self) -> float | None:
        if len(self.peaks) < 2:
            return None
        smaller, larger = sorted(self.peaks)[-2:]
        rise_bytes = self.peaks[larger] - self.peaks[smaller]
        return rise_bytes / (larger - smaller) if rise_bytes > 0 else None

    def next_size(self, room_bytes: float) -> int | None:
        """Return the size to try next, or None if the search is over."""
        best = self.best
        if best is None:
            return self._small_size()
        if CLOSE * best >= STEP_BACK * self.too_large:
            return None
        size = self._wanted(best, room_bytes)
        is_guess = self._sample_bytes() is None
        if size >= NEAR_MISS * self.too_large or (is_guess and size >= self.too_large):
            size = round(math.sqrt(best * self.too_large))
        elif size >= self.too_large:
            size = math.floor(STEP_BACK * self.too_large)
        if size >= self.most:
            size = int(self.most)
        elif size >= ROUND_FROM:
            size -= size % MULTIPLE
        return size if CLOSE * best < size < self.too_large else None

    def _small_size(self) -> int | None:
        """Return the size to try while none has fitted."""
        if self.too_large <= 1:
            return None
        if self.too_large <= SMALLEST_FIRST:
            return int(self.too_large) - 1
        size = min(self._users_size / FIRST_DIVISOR, self.too_large / RETREAT)
        return max(SMALLEST_FIRST, int(size))

    def _wanted(self, best: int, room_bytes: float) -> int:
        if len(self.peaks) == 1:
            return 2 * best
        limit = self.predict_limit(room_bytes)
        if limit is None:  # the peak is still that of the optimizer's step, or of evaluation
            return MOST_GROWTH * best
        size = min(math.ceil(USED_SHARE * limit), math.floor(MOST_SHARE * limit))
        return size if size <= LAST_GROWTH * best else min(MOST_GROWTH * best, size // 2)
