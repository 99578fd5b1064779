"""`profile()`: the measurement as a context manager."""

from __future__ import annotations

from types import TracebackType

from nbgpudiag.run import Run, remember


class Session:
    """Measures the block that it encloses; afterwards `run` holds the result, also if the block failed."""

    run: Run

    def __init__(self, steps: int | None, seconds: float | None, sampler: str | None) -> None:
        from nbgpudiag.distributed.recorder import DistributedRecorder

        self._recorder = DistributedRecorder(steps=steps, seconds=seconds, sampler=sampler)

    def __enter__(self) -> Session:
        self._recorder.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        try:
            return self._recorder.__exit__(kind, error, traceback)
        finally:
            self.run = remember(Run(self._recorder.record))


def profile(*, steps: int | None = None, seconds: float | None = None, sampler: str | None = None) -> Session:
    """Measure a `with` block. `steps` and `seconds` end it early; `sampler` is "timer" or "thread"."""
    return Session(steps, seconds, sampler)
