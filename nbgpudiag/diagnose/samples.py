"""Adding up stack samples, in total and by line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from nbgpudiag.record.model import LineSample, Location


class LineSeconds(NamedTuple):
    """The sampled time of one line. `location` is None for samples with no line of the user's on the stack."""

    location: Location | None
    seconds: float


def total_s(samples: Iterable[LineSample]) -> float:
    """Return the seconds that the samples stand for."""
    return sum(sample.seconds for sample in samples)


def scaled(samples: Iterable[LineSample], scale: float) -> list[LineSample]:
    """Return the samples with their seconds multiplied by `scale`."""
    return [replace(sample, seconds=sample.seconds * scale) for sample in samples]


def sum_by_line(samples: Iterable[LineSample]) -> list[LineSeconds]:
    """Return each line's seconds, most first."""
    seconds_by_line: dict[Location | None, float] = defaultdict(float)
    for sample in samples:
        seconds_by_line[sample.location] += sample.seconds
    lines = [LineSeconds(location, seconds) for location, seconds in seconds_by_line.items()]
    return sorted(lines, key=lambda line: -line.seconds)


def top_line(samples: Iterable[LineSample]) -> Location | None:
    """Return the user's line with the most time, or None if no sample has a line."""
    for line in sum_by_line(samples):
        if line.location:
            return line.location
    return None
