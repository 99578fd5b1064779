"""The events of a trace, in a form that is the same for every version of PyTorch.

All times are seconds from an arbitrary origin. Events are tuples, since a trace may have millions, and sort by start.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nbgpudiag.record.model import Gpu, RankId

GpuEventKind = Literal["kernel", "copy", "fill"]
CopyDirection = Literal["HtoD", "DtoH"]  # host to device and back, as CUDA spells them in a copy's name


class HostEvent(NamedTuple):
    """An operator, annotation, CUDA call or Python call on one of the host's threads."""

    start_s: float
    end_s: float
    name: str
    thread: str
    is_annotation: bool = False  # a label around other work, from `record_function`
    correlation: int | None = None  # set only for CUDA calls: the id that a launch shares with its `GpuEvent`
    batch_size: int | None = None  # set only for layers, in a trace with shapes
    # An operator's stack is "file(line): function;…", innermost first. A Python call's is its caller's "file:line".
    stack: str | None = None

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s


class GpuEvent(NamedTuple):
    """A kernel, copy or fill on a GPU. A copy's name is like "Memcpy HtoD (Pageable -> Device)"."""

    start_s: float
    end_s: float
    name: str
    kind: GpuEventKind
    gpu_index: int
    stream: str
    correlation: int | None
    bytes: int

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s

    @property
    def is_pinned(self) -> bool:
        """Whether the host's side of this copy is pinned memory."""
        return "Pinned" in self.name


@dataclass
class Trace:
    """The parts of one trace file that a record needs. The lists are in the file's order, not in order of time."""

    operators: list[HostEvent] = field(default_factory=list)  # with the annotations
    cuda_calls: list[HostEvent] = field(default_factory=list)  # only those that queue GPU work or wait for it
    python_calls: list[HostEvent] = field(default_factory=list)
    gpu_events: list[GpuEvent] = field(default_factory=list)
    gpus: dict[int, Gpu] = field(default_factory=dict)  # every GPU of the host, by index
    capabilities: dict[int, int] = field(default_factory=dict)  # each GPU's major compute capability
    rank: RankId | None = None
    # When the profiler stopped. An annotation that was still open then has a later, false end.
    stopped_s: float = math.inf
    unreadable_count: int = 0  # events that lack a usable name or time
