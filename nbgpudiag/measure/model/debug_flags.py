"""Debugging flags that slow training down, and the lines of the user's code that set them."""

from __future__ import annotations

import os
import tracemalloc
from types import FrameType
from typing import NamedTuple

import torch

from nbgpudiag.record.model import Observation
from nbgpudiag.runtime import user_code


class DebugFlag(NamedTuple):
    """A setting that is meant for debugging."""

    name: str  # as the record and the rules call it
    line_pattern: str  # a regular expression for a line of source that may have turned it on


CUDA_VARIABLES = ("CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING")
_ANOMALY_DETECTION = DebugFlag("anomaly detection", r"detect_anomaly(?!\W*False)")
_TRACEMALLOC = DebugFlag("tracemalloc", r"tracemalloc\.start")


def find_enabled(on_gpu: bool) -> list[DebugFlag]:
    """List the flags that are on. CUDA's environment variables count only for a model that is on a GPU."""
    flags = []
    if on_gpu:
        for name in CUDA_VARIABLES:
            if os.environ.get(name, "") not in ("", "0"):
                flags.append(DebugFlag(name, line_pattern=name))
    if torch.is_anomaly_enabled():
        flags.append(_ANOMALY_DETECTION)
    if tracemalloc.is_tracing():
        flags.append(_TRACEMALLOC)
    return flags


def observe(flag: DebugFlag, frame: FrameType | None) -> Observation:
    """Describe `flag` for the record. Its line is sought in the user's files on the stack, and then in the cells."""
    filenames = [user_frame.f_code.co_filename for user_frame in user_code.user_frames(frame)]
    location = user_code.search(flag.line_pattern, filenames)
    return Observation("debug", flag.name, location)
