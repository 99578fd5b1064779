"""The summary of a `torch.profiler` trace: the GPU's kernels, copies and idle gaps."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    """All launches of one kernel by one operator."""

    name: str
    operator: str | None  # None where the trace lacks the launch
    count: int
    seconds: float
    median_s: float


@dataclass(frozen=True)
class Operator:
    """All outermost calls of one operator, by the host's clock."""

    name: str
    count: int
    seconds: float


@dataclass(frozen=True)
class Copies:
    """All copies of one kind between the host and the GPU."""

    to_card: bool
    pinned: bool
    count: int
    seconds: float
    bytes: int


@dataclass(frozen=True)
class Gap:
    """An interval in which the GPU ran no kernel, and what the host mostly did in it."""

    start_s: float
    seconds: float
    phase: str
    operator: str | None  # the operator that took most of it, if one did


@dataclass(frozen=True)
class Kernels:
    """The traced steps. Where the trace has no kernels, `missing` says why, and the GPU's figures are unknown."""

    window_s: float
    steps: int
    missing: str | None = None
    busy_s: float | None = None  # a kernel ran; overlapping streams count once, and GPUs are averaged
    count: int | None = None  # of kernel launches
    median_s: float | None = None  # a kernel's length
    by_name: tuple[Kernel, ...] = ()  # most time first
    operators: tuple[Operator, ...] = ()  # most time first
    copies: tuple[Copies, ...] = ()
    gaps: tuple[Gap, ...] = ()  # longest first
    single_s: float = 0.0  # matrix products and convolutions in single precision, TF32 included
    half_s: float = 0.0  # the same in half precision
    tensor_cores: bool | None = None  # the GPU has them

    @property
    def utilization(self) -> float | None:
        """The share of the traced window in which a kernel ran, or None if that is unknown."""
        if self.busy_s is None or not self.window_s:
            return None
        return self.busy_s / self.window_s

    @property
    def kernel_s(self) -> float:
        """All kernels' lengths added up; more than `busy_s` where they overlap."""
        return sum(kernel.seconds for kernel in self.by_name)
