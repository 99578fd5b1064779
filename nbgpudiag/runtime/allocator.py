"""Reading PyTorch's CUDA allocator without changing its statistics, and setting it in reruns. Owns its private API."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, NamedTuple

import torch

_native: Any = torch._C

RESET_PEAK = (_native, "_cuda_resetPeakMemoryStats")  # every way of resetting the peaks goes through it
# The calls through which a program records the allocator's history itself.
RECORD_HISTORY = ((_native, "_cuda_record_memory_history"), (_native, "_cuda_record_memory_history_legacy"))
SET_SHARE = (_native, "_cuda_setMemoryFraction")  # what `set_per_process_memory_fraction` calls
_SETTINGS_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the first that is set counts
_SETTERS = ("_accelerator_setAllocatorSettings", "_cuda_cudaCachingAllocator_set_allocator_settings")  # newer, older
HISTORY_EVENTS = 30_000  # three to an allocation, which covers a step of a large transformer


class Stats(NamedTuple):
    """The peaks are the process's, since its start or since someone reset them."""

    allocated_bytes: int
    allocated_peak_bytes: int
    reserved_bytes: int
    reserved_peak_bytes: int
    blocks: int


def read_stats(index: int) -> Stats | None:
    """The figures of one GPU. None before CUDA is set up, and for a pluggable allocator, which keeps none."""
    try:
        stats = torch.cuda.memory_stats_as_nested_dict(index)
        allocated = stats["allocated_bytes"]["all"]
        reserved = stats["reserved_bytes"]["all"]
        blocks = stats["allocation"]["all"]["current"]
    except (RuntimeError, KeyError):
        return None
    return Stats(allocated["current"], allocated["peak"], reserved["current"], reserved["peak"], blocks)


def allowed_share(index: int) -> float:
    """The share of the GPU that `set_per_process_memory_fraction` allows; 1 where PyTorch does not say."""
    with suppress(AttributeError, RuntimeError):
        return float(torch.cuda.get_per_process_memory_fraction(index))
    return 1.0


def free_workspaces() -> None:
    """Let go of cuBLAS's workspaces, each of which may pin a large segment. Not while a CUDA graph uses them."""
    with suppress(AttributeError):
        _native._cuda_clearCublasWorkspaces()


def is_expandable() -> bool:
    """Whether new segments are expandable ones."""
    snapshot: Any = torch.cuda.memory._snapshot()
    return bool(snapshot.get("allocator_settings", {}).get("expandable_segments"))


def set_expandable(enabled: bool) -> None:
    """Choose the kind of the segments to come."""
    getattr(_native, _setter())(_settings_with_expandable(enabled))


def code_for_expandable(enabled: bool) -> str:
    """Return a statement that does what `set_expandable` does."""
    return f'torch._C.{_setter()}("{_settings_with_expandable(enabled)}")'


def _setter() -> str:
    return next((name for name in _SETTERS if hasattr(_native, name)), _SETTERS[0])


def _settings_with_expandable(enabled: bool) -> str:
    """The user's other settings are repeated, since those that are left out go back to their defaults."""
    configured = next(filter(None, map(os.environ.get, _SETTINGS_VARIABLES)), "")
    others = [part for part in configured.split(",") if part and "expandable_segments" not in part]
    return ",".join([*others, f"expandable_segments:{enabled}"])


def start_history() -> bool:
    """Record allocations, without their stacks. Returns False if that is impossible, or someone else does so."""
    try:
        if _native._cuda_isHistoryEnabled():
            return False
        torch.cuda.memory._record_memory_history("all", context=None, stacks="python", max_entries=HISTORY_EVENTS)
    except (AttributeError, RuntimeError):  # an older PyTorch, or another allocator
        return False
    return True


def stop_history() -> None:
    """Stop recording, and discard the history."""
    torch.cuda.memory._record_memory_history(None)


def height_of_history(index: int) -> int:
    """How far above its present level the allocated memory has been, within the recorded history."""
    snapshot: Any = torch.cuda.memory._snapshot()
    level = 0
    highest = 0
    for event in reversed(snapshot["device_traces"][index]):
        if event["action"] == "alloc":
            level -= event["size"]
        elif event["action"] == "free_requested":
            level += event["size"]
            highest = max(highest, level)
    return highest
