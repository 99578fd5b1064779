"""`profile()`: the measurement as a context manager."""

from __future__ import annotations

from types import TracebackType

from nbgpudiag.run import Run, remember


class Session:
    """A context manager that measures its block. Afterwards `run` holds the result, also if the block failed."""

    run: Run

    def __init__(self, steps: int | None, seconds: float | None, sampler: str | None) -> None:
        # Imported here, so that `import nbgpudiag` does not import PyTorch.
        from nbgpudiag.distributed.distributed_recorder import DistributedRecorder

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
            self.run = Run(self._recorder.record)
            remember(self.run)


def profile(*, steps: int | None = None, seconds: float | None = None, sampler: str | None = None) -> Session:
    """Return a context manager that measures its block.

    `steps` and `seconds` end the block early, at whichever comes first. `sampler` says how lines are sampled:
    "timer" or "thread".
    """
    return Session(steps, seconds, sampler)
