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
        from nbgpudiag.present.live_warnings import MemoryWarner

        self._recorder = DistributedRecorder(steps=steps, seconds=seconds, sampler=sampler)
        self._warner = MemoryWarner(self._recorder.snapshot)

    def __enter__(self) -> Session:
        self._warner.start()
        try:
            self._recorder.__enter__()
        except BaseException:
            self._warner.stop()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        try:
            return self._recorder.__exit__(kind, error, traceback)
        finally:
            try:
                self.run = Run(self._recorder.record)
                remember(self.run)
                self._warner.stop()
            except BaseException:  # an interrupt must leave no thread behind
                self._warner.stop()
                raise


def profile(*, steps: int | None = None, seconds: float | None = None, sampler: str | None = None) -> Session:
    """Return a context manager that measures its block.

    `steps` and `seconds` end the block early, at whichever comes first. `sampler` says how lines are sampled:
    "timer" or "thread".
    """
    return Session(steps, seconds, sampler)
