"""`Run`, the public interface to one measurement, and the latest run of this process.

Each method imports what it needs, so that `import nbgpudiag` loads neither PyTorch, pandas nor Bokeh.
"""

from __future__ import annotations

import gzip
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nbgpudiag.comparison import Comparison
from nbgpudiag.record.comparison import PastRun
from nbgpudiag.record.model import Record
from nbgpudiag.record.plan import Forecast
from nbgpudiag.record.ranks import throughput
from nbgpudiag.record.results import Experiment, Finding, Offer, Report
from nbgpudiag.record.token_rates import token_rates

if TYPE_CHECKING:
    from collections.abc import Iterable
    from os import PathLike
    from pathlib import Path

    import pandas as pd

    from nbgpudiag.sandbox.deadline import Watcher
    from nbgpudiag.whatif.start import Start


class Run:
    """One profiled cell, block or script: its figures, its findings, and the what-ifs that rerun it."""

    def __init__(self, record: Record, start: Start | None = None) -> None:
        self.record = record
        self.start = start  # the cell and its initial state; None where there is no cell to rerun
        self.watcher: Watcher | None = None  # is told of a rerun's progress, and can stop it
        self.experiments: list[Experiment] = []
        self.since_last: Comparison | None = None  # with the cell's previous run, or the one that `--against` named
        self.history: tuple[PastRun, ...] = ()  # the cell's latest runs, up to this one
        self._gzipped_trace: bytes | None = None

    @property
    def wall_s(self) -> float:
        """Seconds of the cell's own code, until the GPU had drained."""
        return self.record.wall_s

    @property
    def throughput(self) -> float | None:
        """Training samples per second at steady state; evaluation samples if the cell only evaluates."""
        return throughput(self.record)

    @property
    def tokens_per_s(self) -> float | None:
        """A sequence model's real tokens per second at steady state, or None if its padding is unknown."""
        return token_rates(self.record).real

    @property
    def padded_tokens_per_s(self) -> float | None:
        """The same with the padding, or None unless the model works on sequences."""
        return token_rates(self.record).padded

    @property
    def gpu_utilization(self) -> float | None:
        """Share of the cell's time in which a kernel ran, or None if unknown."""
        return self.record.gpu_utilization

    @cached_property
    def findings(self) -> list[Finding]:
        """The diagnosis of the loop, most important finding first. Never empty."""
        from nbgpudiag.diagnose.engine import diagnose

        return diagnose(self.record)

    @property
    def forecast(self) -> Forecast:
        """The time of an epoch and of the whole run, also if this one was cut short, and whether it fits the job."""
        from nbgpudiag.diagnose.time_forecast import forecast

        return forecast(self.record)

    @property
    def report(self) -> Report:
        """The record, findings and experiments as one immutable value, as shown: a failed run's error leads."""
        from nbgpudiag.diagnose.error_verdict import lead_with_error

        findings = lead_with_error(self.record, self.findings)
        change = self.since_last.change if self.since_last else None
        return Report(self.record, findings, tuple(self.experiments), change, self.history)

    @property
    def phases(self) -> pd.DataFrame:
        """A row for each phase, with its `seconds` and `share`. The seconds add up to `wall_s`."""
        from nbgpudiag.record import dataframes

        return dataframes.phases(self.record)

    @property
    def steps(self) -> pd.DataFrame:
        """A row for each step. The phase columns are NaN unless `timed`."""
        from nbgpudiag.record import dataframes

        return dataframes.steps(self.record)

    @property
    def gpu(self) -> pd.DataFrame:
        """Readings over time, with a row for each GPU and moment."""
        from nbgpudiag.record import dataframes

        return dataframes.gpu(self.record)

    @property
    def lines(self) -> pd.DataFrame:
        """A row for each line of the user's code, with its time."""
        from nbgpudiag.record import dataframes

        return dataframes.lines(self.record)

    @property
    def memory(self) -> pd.DataFrame:
        """A row for each owner of GPU memory, with its `bytes` at the peak, or when memory ran out."""
        from nbgpudiag.record import dataframes

        return dataframes.memory(self.record)

    @property
    def kernels(self) -> pd.DataFrame:
        """Time by kernel and launching operator. Empty until `trace()`, or if `attrs["note"]` says why."""
        from nbgpudiag.record import dataframes

        return dataframes.kernels(self.record)

    @property
    def layers(self) -> pd.DataFrame:
        """A row for each module, with its time, arithmetic and memory in a step. Empty until `profile_layers()`."""
        from nbgpudiag.record import dataframes

        return dataframes.layers(self.record)

    @property
    def ranks(self) -> pd.DataFrame:
        """A row for each rank of a `torch.distributed` job, with its seconds a step by phase. Empty for one process."""
        from nbgpudiag.record import dataframes

        return dataframes.ranks(self.record)

    @property
    def models(self) -> pd.DataFrame:
        """A row for each model that was trained: several in a sweep or k-fold, and one for a GAN."""
        from nbgpudiag.record import dataframes

        return dataframes.models(self.record)

    def offers(self, *, edits: bool = False) -> list[Offer]:
        """Return the what-ifs that suit this run, sized to the machine, with their predicted gains.

        `edits` adds those that edit a line of yours or measure its ceiling, as the panel does.
        """
        from nbgpudiag.diagnose.memory_cause import ran_out
        from nbgpudiag.whatif.fitting.remedy import offer_remedies
        from nbgpudiag.whatif.offers import offers

        if ran_out(self.record):
            return offer_remedies(self.report, self.start, edits=edits)
        return offers(self.report, self.start, edits=edits)

    def what_if(self, *, seconds: float | None = None, **changes: Any) -> Experiment:
        """Rerun a few steps on a copy, with and without `changes`, and compare samples per second.

        `seconds` is a hard limit. Without it, the limit is 25 s, or more where the cell needs that.
        After the cell ran out of GPU memory, the question is whether it fits with the changes, as in `fit_batch`.
        `leftovers=False` then leaves out what earlier cells left. `measure="memory"` compares the growth of memory.
        """
        from nbgpudiag.whatif.experiment import what_if

        experiment = what_if(self.report, self.start, changes, seconds, self._watcher())
        self._add_experiment(experiment)
        return experiment

    def fit_batch(self, *, seconds: float | None = None) -> Experiment:
        """Find the largest batch that fits the GPU, with a margin. It is the result's `changes["batch_size"]`.

        After the cell ran out of memory, this frees the failed step's tensors first, which ends `%debug`.
        `seconds` is a hard limit. Without it, the limit is 60 s, or more where the cell needs that.
        """
        from nbgpudiag.whatif.fitting.largest_batch import fit_batch

        experiment = fit_batch(self.report, self.start, seconds, self._watcher())
        self._add_experiment(experiment)
        return experiment

    def tune(self, seconds: float = 60, allow: str | Iterable[str] = ()) -> Experiment:
        """Search for the fastest combination. `allow` adds "batch_size" or "precision", which change the results."""
        from nbgpudiag.whatif.tuning import tune

        experiment = tune(self.report, self.start, seconds, allow, self._watcher())
        self._add_experiment(experiment)
        return experiment

    def trace(self, steps: int = 5) -> pd.DataFrame:
        """Rerun a few steps under `torch.profiler`, isolated like a what-if, and return the filled `kernels`."""
        from nbgpudiag.whatif import tracing

        watcher = self._watcher()
        kernels, self._gzipped_trace = tracing.trace(self.record, self.start, watcher, steps)
        self.record = replace(self.record, kernels=kernels)
        watcher.done()
        return self.kernels

    def profile_layers(self) -> pd.DataFrame:
        """Rerun a few steps, isolated like a what-if, measure each module in them, and return the filled `layers`."""
        from nbgpudiag.whatif import layer_profiling

        watcher = self._watcher()
        profile = layer_profiling.profile_layers(self.record, self.start, watcher)
        self.record = replace(self.record, layers=profile)
        watcher.done()
        return self.layers

    def save_trace(self, path: str | PathLike[str]) -> Path:
        """Write the last `trace()` for Perfetto, and return its path. A name ending in .gz is gzipped."""
        from nbgpudiag.record import files

        if self._gzipped_trace is None:
            raise LookupError("There is no trace to save: call run.trace() first.")
        return files.write(path, gzip.decompress(self._gzipped_trace))

    def save(self, path: str | PathLike[str]) -> Path:
        """Write the run, with its findings and experiments, as JSON for `nbgpudiag.load`. The write is atomic."""
        from nbgpudiag.record import storage

        return storage.save(replace(self.report, findings=tuple(self.findings)), path)

    def to_html(self) -> str:
        """Return the report as one self-contained page."""
        from nbgpudiag.present import html

        return html.page(self.report)

    def to_markdown(self) -> str:
        """Return a short summary to paste into a forum post or a ticket."""
        from nbgpudiag.present import markdown

        return markdown.render(self.report)

    def __repr__(self) -> str:
        return f"<Run of {self.wall_s:.1f} s: {self.report.findings[0].title}>"

    def _watcher(self) -> Watcher:
        from nbgpudiag.sandbox.deadline import Unwatched

        return self.watcher or Unwatched()

    def _add_experiment(self, experiment: Experiment) -> None:
        self.experiments.append(experiment)
        if self.watcher:
            self.watcher.done()


_last_run: Run | None = None


def remember(run: Run) -> Run:
    """Make `run` the one that `last_run` returns, and return it."""
    global _last_run
    _last_run = run
    return run


def last_run() -> Run:
    """Return the most recent run in this process. Raises LookupError if there is none."""
    if _last_run is None:
        raise LookupError("Nothing has been profiled yet: put %%gpudiag above a training cell and run it.")
    return _last_run
