"""The words for when a run will end, and for a Slurm job that ends sooner."""

from __future__ import annotations

from nbgpudiag.diagnose.memory_forecast import job_left_s
from nbgpudiag.diagnose.time_forecast import forecast
from nbgpudiag.present.what_ifs import describe_changes
from nbgpudiag.record.model import Record
from nbgpudiag.record.plan import Forecast
from nbgpudiag.record.results import Experiment, Report
from nbgpudiag.record.speedups import times
from nbgpudiag.record.units import duration


def describe_forecast(record: Record) -> str | None:
    """Such as "An epoch takes 38 s, the whole run 12 min to 14 min". None for a run that has finished or failed."""
    if record.outcome in ("finished", "failed"):
        return None
    expected = forecast(record)
    total = describe_total(expected)
    if expected.epoch_s and total:
        return f"An epoch takes {duration(expected.epoch_s)}, the whole run {total}"
    if expected.epoch_s:
        return f"An epoch takes {duration(expected.epoch_s)}"
    return f"The whole run takes {total}" if total else None


def describe_total(expected: Forecast) -> str | None:
    """The whole run's time, such as "12 min to 14 min"; None if it is unknown."""
    if expected.total_s is None:
        return None
    low = duration(expected.low_s)
    high = duration(expected.high_s)
    if expected.may_stop_early:
        return f"up to {high}"
    return high if low == high else f"{low} to {high}"


def warn_of_job(report: Report) -> str | None:
    """Say so if the job ends before the training would, and which measured change would make it fit."""
    record = report.record
    expected = forecast(record)
    if expected.needed_speedup is None or expected.total_s is None:
        return None
    is_running = record.outcome == "running"
    needs = f"{duration(expected.total_s - record.wall_s)} more" if is_running else duration(expected.total_s)
    unless = ", unless it stops early" if expected.may_stop_early else ""
    warning = f"Your job ends in {duration(job_left_s(record))}, but training needs about {needs}{unless}."
    return f"{warning} {_advise_on_job(report, expected.needed_speedup)}"


def _advise_on_job(report: Report, needed_speedup: float) -> str:
    """Name a measured change that would make the run fit, even at the low end of its interval, or say what would."""
    faster = [experiment for experiment in report.experiments if experiment.verdict == "faster"]
    faster = [experiment for experiment in faster if not _is_upper_bound(experiment)]
    enough = [experiment for experiment in faster if (experiment.low or 0.0) >= needed_speedup]
    if enough:
        best = max(enough, key=lambda experiment: (experiment.same_results is not False, experiment.speedup))
        assert best.speedup  # as it has an interval
        return f"It would fit with {describe_changes(best)}, which was measured {times(best.speedup)} as fast."
    tried = ", and no what-if has surely gained that" if faster else ""
    return f"It must get {times(needed_speedup)} as fast{tried}. Or save checkpoints, or ask for more time."


def _is_upper_bound(experiment: Experiment) -> bool:
    """Whether the whole run may gain less than was measured: a ceiling is no fix, and recompiles stop at a limit."""
    changes = experiment.changes
    return "ceiling" in changes or bool(changes.get("cached_batch")) or changes.get("compile") is False
