"""`Run`: the public face of one measurement. Heavy parts are imported when first used."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nbgpudiag.record.model import Record
from nbgpudiag.record.ranks import throughput
from nbgpudiag.record.results import Experiment, Finding, Offer, Report

if TYPE_CHECKING:
    from collections.abc import Iterable
    from os import PathLike
    from pathlib import Path

    import pandas as pd

    from nbgpudiag.sandbox.deadline import Watcher
    from nbgpudiag.whatif.start import Start


class Run:
    """One profiled cell, block or script."""

    def __init__(self, record: Record, start: Start | None = None) -> None:
        self.record = record
        self.start = start  # None where there is no cell to rerun
        self.watcher: Watcher | None = None
        self.experiments: list[Experiment] = []
        self._trace: bytes | None = None  # gzipped

    @property
    def wall_s(self) -> float:
        """Seconds of the cell's own code, until the GPU had drained."""
        return self.record.wall_s

    @property
    def throughput(self) -> float | None:
        """Training samples per second at steady state; evaluation samples if the cell only evaluates."""
        return throughput(self.record)

    @property
    def gpu_utilization(self) -> float | None:
        """Share of the cell's time in which a kernel ran, or None if unknown."""
        return self.record.gpu_utilization

    @cached_property
    def findings(self) -> list[Finding]:
        """Most important first, never empty."""
        from nbgpudiag.diagnose.engine import diagnose

        return diagnose(self.record)

    @property
    def report(self) -> Report:
        return Report(self.record, tuple(self.findings), tuple(self.experiments))

    @property
    def phases(self) -> pd.DataFrame:
        """`seconds` and `share` by phase; sums to `wall_s`."""
        from nbgpudiag.record import dataframes

        return dataframes.phases(self.record)

    @property
    def steps(self) -> pd.DataFrame:
        """A row a step; the phase columns are NaN unless `timed`."""
        from nbgpudiag.record import dataframes

        return dataframes.steps(self.record)

    @property
    def gpu(self) -> pd.DataFrame:
        """Readings over time, a row for each card and moment."""
        from nbgpudiag.record import dataframes

        return dataframes.gpu(self.record)

    @property
    def lines(self) -> pd.DataFrame:
        """Time by source line."""
        from nbgpudiag.record import dataframes

        return dataframes.lines(self.record)

    def offers(self) -> list[Offer]:
        """The what-ifs that suit this run, sized to the machine, with their predicted gains."""
        from nbgpudiag.whatif.offers import offers

        return offers(self.report, self.start)

    def what_if(self, *, seconds: float | None = None, **changes: Any) -> Experiment:
        """Rerun a few steps on a copy, with and without `changes`, and compare samples per second.

        `seconds` is a hard limit. Without it, the limit is 25 s, or more where the cell needs that.
        """
        from nbgpudiag.whatif.experiment import what_if

        return self._keep(what_if(self.report, self.start, changes, seconds, self._watcher()))

    def tune(self, seconds: float = 60, allow: str | Iterable[str] = ()) -> Experiment:
        """Search for the fastest combination. `allow` adds "batch_size" or "precision", which change the results."""
        from nbgpudiag.whatif.tuning import tune

        return self._keep(tune(self.report, self.start, seconds, allow, self._watcher()))

    def _watcher(self) -> Watcher:
        from nbgpudiag.sandbox.deadline import Unwatched

        return self.watcher or Unwatched()

    def _keep(self, experiment: Experiment) -> Experiment:
        self.experiments.append(experiment)
        if self.watcher:
            self.watcher.done()
        return experiment

    @property
    def kernels(self) -> pd.DataFrame:
        """Time by kernel and launching operator. Empty until `trace()`, or if `attrs["note"]` says why."""
        from nbgpudiag.record import dataframes

        return dataframes.kernels(self.record)

    @property
    def ranks(self) -> pd.DataFrame:
        """A row for each rank of a `torch.distributed` job, with its seconds a step by phase. Empty for one process."""
        from nbgpudiag.record import dataframes

        return dataframes.ranks(self.record)

    def trace(self, steps: int = 5) -> pd.DataFrame:
        """Rerun a few steps under `torch.profiler`, isolated like a what-if, and return the filled `kernels`."""
        from nbgpudiag.whatif import tracing

        watcher = self._watcher()
        kernels, self._trace = tracing.trace(self.record, self.start, watcher, steps)
        self.record = replace(self.record, kernels=kernels)
        watcher.done()
        return self.kernels

    def save_trace(self, path: str | PathLike[str]) -> Path:
        """Write the last `trace()` for Perfetto. A name ending in .gz is gzipped."""
        import gzip

        from nbgpudiag.record import files

        if self._trace is None:
            raise LookupError("There is no trace to save: call run.trace() first.")
        return files.write(path, gzip.decompress(self._trace))

    def save(self, path: str | PathLike[str]) -> Path:
        """Write the run, with its findings and experiments, as JSON for `nbgpudiag.load`. All or nothing."""
        from nbgpudiag.record import storage

        return storage.save(self.report, path)

    def to_html(self) -> str:
        """The report as one self-contained page."""
        from nbgpudiag.present import html

        return html.page(self.report)

    def to_markdown(self) -> str:
        """A short summary to paste into a forum post or a ticket."""
        from nbgpudiag.present import text

        return text.markdown(self.report)

    def __repr__(self) -> str:
        return f"<Run of {self.wall_s:.1f} s: {self.findings[0].title}>"


_last: Run | None = None


def remember(run: Run) -> Run:
    global _last
    _last = run
    return run


def last_run() -> Run:
    """The most recent run in this process."""
    if _last is None:
        raise LookupError("Nothing has been profiled yet: put %%gpudiag above a training cell and run it.")
    return _last
