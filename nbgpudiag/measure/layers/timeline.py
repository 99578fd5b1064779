"""One step as a sequence of marks, each of which says whose time begins there."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch

Part = Literal["forward", "backward", "recompute", "loss", "optimizer", "other", "measuring"]


class Owner(NamedTuple):
    """What is running: one pass of a module, without the modules that it calls, or a part of the step outside them."""

    part: Part
    module_id: int | None = None


LOSS = Owner("loss")
OPTIMIZER = Owner("optimizer")
OTHER = Owner("other")
MEASURING = Owner("measuring")  # our own work, which is no part of the step


class Stopwatch:
    """Tells the time on one device: by CUDA events on a GPU, and by the host's clock otherwise."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def stamp(self) -> Any:
        """Note the moment at which the device has done all that is queued so far. It does not wait for that."""
        if self._stream is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def is_idle_gpu(self) -> bool:
        """Whether the device is a GPU with nothing queued."""
        return self._stream is not None and bool(self._stream.query())

    def between_s(self, first: Any, second: Any) -> float:
        """Return the seconds from one stamp to a later one. This waits for the GPU."""
        if self._stream is None:
            return float(second - first)
        second.synchronize()
        return float(first.elapsed_time(second)) / 1000


@dataclass(frozen=True)
class StepTimes:
    """One step's seconds by owner, and the number of marks whose cost is in each."""

    seconds: dict[Owner, float]
    marks: Counter[Owner]

    @property
    def total_s(self) -> float:
        return sum(self.seconds.values())


class Timeline:
    """The marks of one step. It begins when it is made, and ends with `close`."""

    def __init__(self, stopwatch: Stopwatch, owner: Owner) -> None:
        self._stopwatch = stopwatch
        self._owners = [owner]
        self._stamps = [stopwatch.stamp()]

    def mark(self, owner: Owner) -> None:
        """The time from now on is `owner`'s."""
        self._owners.append(owner)
        self._stamps.append(self._stopwatch.stamp())

    def close(self) -> None:
        self.mark(MEASURING)

    def read(self) -> StepTimes:
        """Add the intervals up by owner. This waits for the GPU."""
        seconds: dict[Owner, float] = defaultdict(float)
        marks: Counter[Owner] = Counter()
        for owner, (began, ended) in zip(self._owners, pairwise(self._stamps), strict=False):
            if owner != MEASURING:
                seconds[owner] += self._stopwatch.between_s(began, ended)
                marks[owner] += 1
        return StepTimes(dict(seconds), marks)
