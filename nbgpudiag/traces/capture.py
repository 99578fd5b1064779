"""Running `torch.profiler` over a few steps of a loop. The only file that starts the profiler for a run."""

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
from nbgpudiag.traces.chrome_format import read_trace
from nbgpudiag.traces.kernel_summary import RAN_ON_CPU, summarize_kernels
from nbgpudiag.traces.traced_loop import find_loop

_STDERR_DESCRIPTOR = 2
_GZIP_LEVEL = 3  # the user waits for the compression, so speed matters more than size


def profiler_is_on() -> bool:
    """Return whether `torch.profiler` is running. Starting a second profiler would silently empty the first."""
    return bool(torch.autograd._profiler_enabled())  # type: ignore[attr-defined]


class Capture:
    """A context manager that traces steps. Inside it, call `turn` between steps and then `finish`."""

    def __init__(self, on_gpu: bool) -> None:
        self.steps = 0  # traced to their end
        self._on_gpu = on_gpu
        self._activities = [ProfilerActivity.CPU]
        if on_gpu:
            self._activities.append(ProfilerActivity.CUDA)
        self._profiler: profile | None = None
        self._is_running = False
        self._step_mark: record_function | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Capture:
        self._log: IO[bytes] = self._cleanup.enter_context(tempfile.TemporaryFile(buffering=0))
        # The first start imports much of PyTorch's compiler, which must not happen in the middle of a step.
        with self._stderr_to_log(), profile(activities=self._activities):
            pass
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.stop()

    def turn(self) -> None:
        """End one step and begin the next. Call it on the training thread.

        The first call only starts the profiler. The step after it is CUPTI's warm-up, and gets no mark.
        """
        if self._profiler is None:
            self._start()
            return
        if self._step_mark:
            self._end_step_mark()
            self.steps += 1
        self._step_mark = record_function(f"ProfilerStep#{self.steps + 1}")
        self._step_mark.__enter__()

    def stop(self) -> None:
        """Stop the profiler if it is running. A step that has begun is not counted."""
        self._end_step_mark()
        if self._profiler and self._is_running:
            self._is_running = False
            with self._stderr_to_log():
                self._profiler.stop()

    def finish(self) -> tuple[Kernels, bytes]:
        """Stop the profiler, and return the summary of the traced steps and the gzipped trace."""
        assert self._profiler
        self.stop()
        with tempfile.TemporaryDirectory(prefix="nbgpudiag-") as folder:
            path = Path(folder, "trace.json")
            with self._stderr_to_log():
                self._profiler.export_chrome_trace(str(path))
            loop = find_loop(read_trace(path), max_steps=self.steps)
            kernels = summarize_kernels(loop, self._reason_for_no_kernels())
            return kernels, gzip.compress(path.read_bytes(), _GZIP_LEVEL)

    def _start(self) -> None:
        self._profiler = profile(activities=self._activities)
        with self._stderr_to_log():
            self._profiler.start()
            self._is_running = True

    def _end_step_mark(self) -> None:
        mark = self._step_mark
        if mark:
            self._step_mark = None
            mark.__exit__(None, None, None)

    def _reason_for_no_kernels(self) -> str:
        if not self._on_gpu:
            return RAN_ON_CPU
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")
        error = re.search(r"CUPTI_ERROR_\w+", log)
        cause = f" ({error.group()})" if error else ""
        return (
            f"CUPTI, NVIDIA's tracing library, recorded no kernels{cause}. That does not "
            "mean that the GPU was idle: some clusters and virtual GPUs forbid tracing, and Nsight blocks it."
        )

    @contextmanager
    def _stderr_to_log(self) -> Iterator[None]:
        """Hide the profiler's warnings, and log what its C++ code prints, which may say why there are no kernels."""
        original = os.dup(_STDERR_DESCRIPTOR)
        try:
            os.dup2(self._log.fileno(), _STDERR_DESCRIPTOR)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            os.dup2(original, _STDERR_DESCRIPTOR)
            os.close(original)
