"""The words, bars and tables for a comparison of two runs, and for a cell's history."""

from __future__ import annotations

from collections.abc import Sequence

from nbgpudiag.present.table import Table
from nbgpudiag.present.what_ifs import ArmBar
from nbgpudiag.record.comparison import BATCH_SIZE, EVALUATION, ONCE, SET_UP, PastRun, RunChange
from nbgpudiag.record.speedups import COMPARED_DIGITS, compare_rates, times, with_interval
from nbgpudiag.record.units import duration, number

LEAST_PART_OF_CHANGE = 0.4  # a phase is named as the cause only if it holds this much of the change
LEAST_SHOWN_SHARE = 0.005  # of the slower run's time
# Words that can be the subject of "fell".
_SUBJECTS = {
    "data": "loading",
    "transfer": "copying",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
    "sync": "reading results back",
    "other": "your other code",
    "communication": "communication",
    EVALUATION: "evaluation",
    ONCE: "one-off work",
}


def describe(change: RunChange) -> str:
    """One line, such as "2.1× faster than the last run; loading fell from 91 to 12 ms"."""
    if not change.speedup:
        return f"Not compared with {change.baseline}"
    if change.verdict == "no-difference":
        for row in change.differences:
            if row.what == SET_UP:  # the user has seen the cell take another time
                return f"The loop is as fast as {change.baseline}; set-up went from {row.before} to {row.after}"
        return f"No measurable change from {change.baseline}"
    if change.verdict == "undecided" and change.doubt:
        return f"Undecided: {times(change.speedup)} the speed of {change.baseline}, maybe from {change.doubt}"
    if change.verdict == "undecided":
        return f"Undecided: too noisy to tell it from {change.baseline}"
    speed = f"{_describe_speedup(change.speedup)} than {change.baseline}"
    cause = _describe_main_cause(change)
    return f"{speed}; {cause}" if cause else speed


def _describe_speedup(speedup: float) -> str:
    return f"{times(speedup)} faster" if speedup > 1 else f"{times(1 / speedup)} slower"


def _phase_times(change: RunChange) -> tuple[str, dict[str, tuple[float, float]]]:
    """Return a unit, and each phase's seconds for it before and after. It is a step unless the batches differ."""
    before = change.before
    after = change.after
    if not before or not after:
        return change.unit, {}
    unit = change.unit
    scale = 1
    if unit == "sample" and before.batch_size and not any(row.what == BATCH_SIZE for row in change.differences):
        unit = "step"
        scale = before.batch_size
    return unit, {name: (scale * old, scale * after.phases.get(name, 0.0)) for name, old in before.phases.items()}


def _slower_run_s(by_phase: dict[str, tuple[float, float]]) -> float:
    before_s = sum(old_s for old_s, _ in by_phase.values())
    after_s = sum(new_s for _, new_s in by_phase.values())
    return max(before_s, after_s)


def _describe_main_cause(change: RunChange) -> str | None:
    """Such as "loading fell from 91 to 12 ms a step"; None if no phase holds enough of the change."""
    unit, by_phase = _phase_times(change)
    saved_s = sum(old_s - new_s for old_s, new_s in by_phase.values())
    if not saved_s:
        return None
    part_of_change = {name: (old_s - new_s) / saved_s for name, (old_s, new_s) in by_phase.items()}
    name = max(part_of_change, key=lambda name: part_of_change[name])
    if part_of_change[name] < LEAST_PART_OF_CHANGE:
        return None
    old_s, new_s = by_phase[name]
    old = duration(old_s)
    new = duration(new_s)
    old_figure, old_unit = old.split()
    if new.endswith(f" {old_unit}"):
        old = old_figure
    verb = "fell" if saved_s > 0 else "rose"
    return f"{_SUBJECTS.get(name, name)} {verb} from {old} to {new} a {unit}"


def explain(change: RunChange) -> list[str]:
    """The sentences below the line: the interval, and what to know."""
    before = change.before
    after = change.after
    if not before or not after or not before.unit_s or not after.unit_s or not change.low or not change.high:
        return list(change.remarks)
    rates = compare_rates(1 / before.unit_s, 1 / after.unit_s, change.unit)
    extras = [_SUBJECTS[name] for name, *_ in list_phases(change) if name in (EVALUATION, ONCE)]
    if extras:
        rates += f", counting {' and '.join(extras)}"
    speedup = with_interval(before.unit_s / after.unit_s, change.low, change.high)
    return [f"Speed-up {speedup}: {rates}.", *change.remarks]


def build_bars(change: RunChange) -> list[ArmBar]:
    """The bars for before and after, as shares of the slower run's time; none if the comparison was refused."""
    unit, by_phase = _phase_times(change)
    longest_s = _slower_run_s(by_phase)
    if not longest_s:
        return []
    before = {name: old_s for name, (old_s, _) in by_phase.items()}
    after = {name: new_s for name, (_, new_s) in by_phase.items()}
    bars = []
    for label, side in ("before", before), ("after", after):
        shares = {name: seconds / longest_s for name, seconds in side.items()}
        bars.append(ArmBar(label, shares, f"{duration(sum(side.values()), COMPARED_DIGITS)} a {unit}"))
    return bars


def list_phases(change: RunChange) -> list[tuple[str, str, str]]:
    """The name of each phase that is large enough to show, with its time before and after."""
    _, by_phase = _phase_times(change)
    longest_s = _slower_run_s(by_phase)
    shown = {name: pair for name, pair in by_phase.items() if max(pair) > LEAST_SHOWN_SHARE * longest_s}
    return [(name, duration(old_s), duration(new_s)) for name, (old_s, new_s) in shown.items()]


def list_tables(change: RunChange, history: Sequence[PastRun]) -> list[Table]:
    """The tables that have rows, for the forms that have no bars."""
    unit, _ = _phase_times(change)
    phases = Table(head=(f"Time a {unit}", "Before", "After"), rows=list_phases(change))
    return [table for table in (phases, tabulate_differences(change), tabulate_history(history)) if table.rows]


def tabulate_differences(change: RunChange) -> Table:
    rows = [(row.what, row.before, row.after) for row in change.differences]
    return Table(head=("What else differs", "Before", "After"), rows=rows)


def tabulate_history(runs: Sequence[PastRun]) -> Table:
    """The cell's runs, the newest first. It has no rows for a cell's first run."""
    if len(runs) < 2:
        return Table()
    rows = []
    for run in reversed(runs):
        label = f"{run.number}, edited" if run.edited else str(run.number)
        time = duration(run.wall_s) if run.outcome == "finished" else f"{duration(run.wall_s)}, {run.outcome}"
        rows.append((label, time, number(run.throughput), _describe_past_change(run), run.finding))
    return Table("This cell's runs", ("Run", "Time", "Samples/s", "Change", "Verdict"), rows)


def _describe_past_change(run: PastRun) -> str:
    if run.speedup and run.verdict in ("faster", "slower"):
        return _describe_speedup(run.speedup)
    if run.verdict == "no-difference":
        return "none measurable"
    return "undecided" if run.verdict == "undecided" else ""


def title(change: RunChange) -> str:
    """The heading of the comparison within a report."""
    return "Since the last run" if change.baseline == "the last run" else f"Against {change.baseline}"
