"""Runs `torch.profiler` over a few steps of a loop. The only file that starts the profiler for a run."""

from __future__ import annotations

import gzip
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from nbgpudiag.record.kernels import Kernels
from nbgpudiag.traces import events, kernels
from nbgpudiag.traces.loop import ON_CPU
from nbgpudiag.traces.timeline import Timeline


def profiler_is_on() -> bool:
    """A second profiler would silently empty the first."""
    return bool(torch.autograd._profiler_enabled())  # type: ignore[attr-defined]


class Capture:
    """Call `turn` between steps, on the training thread. The first step after the start is CUPTI's warm-up."""

    def __init__(self, on_gpu: bool) -> None:
        self.steps = 0  # traced to their end
        self._on_gpu = on_gpu
        self._activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
        self._profiler: profile | None = None
        self._mark: record_function | None = None
        self._running = False
        self._exits = ExitStack()

    def __enter__(self) -> Capture:
        self._log: IO[bytes] = self._exits.enter_context(tempfile.TemporaryFile(buffering=0))
        # The first start imports much of PyTorch's compiler, which must not happen in the middle of a step.
        with self._logging(), profile(activities=self._activities):
            pass
        return self

    def __exit__(self, *_: object) -> None:
        with self._exits:
            self.stop()

    def turn(self) -> None:
        if self._profiler is None:
            self._profiler = profile(activities=self._activities)
            with self._logging():
                self._profiler.start()
                self._running = True
            return
        if self._mark:
            self._end_mark()
            self.steps += 1
        self._mark = record_function(f"ProfilerStep#{self.steps + 1}")
        self._mark.__enter__()

    def stop(self) -> None:
        self._end_mark()
        if self._profiler and self._running:
            self._running = False
            with self._logging():
                self._profiler.stop()

    def finish(self) -> tuple[Kernels, bytes]:
        """The summary of the traced steps, and the gzipped trace."""
        assert self._profiler
        self.stop()
        with tempfile.TemporaryDirectory(prefix="nbgpudiag-") as folder:
            path = Path(folder, "trace.json")
            with self._logging():
                self._profiler.export_chrome_trace(str(path))
            timeline = Timeline(events.read(path), self.steps)
            return kernels.summarize(timeline, self._why_no_kernels()), gzip.compress(path.read_bytes(), 3)

    def _end_mark(self) -> None:
        if self._mark:
            mark, self._mark = self._mark, None
            mark.__exit__(None, None, None)

    def _why_no_kernels(self) -> str:
        if not self._on_gpu:
            return ON_CPU
        self._log.seek(0)
        error = re.search(r"CUPTI_ERROR_\w+", self._log.read().decode(errors="replace"))
        return (
            f"CUPTI, NVIDIA's tracing library, recorded no kernels{f' ({error[0]})' if error else ''}. That does not "
            "mean that the GPU was idle: some clusters and virtual GPUs forbid tracing, and Nsight blocks it."
        )

    @contextmanager
    def _logging(self) -> Iterator[None]:
        """Keeps what the profiler's C++ code prints to standard error, for the reason that it may give."""
        original = os.dup(2)
        try:
            os.dup2(self._log.fileno(), 2)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            os.dup2(original, 2)
            os.close(original)
