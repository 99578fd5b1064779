"""From the paces of two runs to a speed-up, its interval and a verdict."""

from __future__ import annotations

import math
from typing import NamedTuple, cast

from nbgpudiag.comparing import margins
from nbgpudiag.comparing.differences import have_same_length, is_edited, list_differences
from nbgpudiag.comparing.noise import Spread
from nbgpudiag.comparing.pace import LEAST_STEPS, Pace
from nbgpudiag.record.comparison import EVALUATION, ONCE, ComparisonVerdict, RunChange, Side, Unit
from nbgpudiag.record.units import counted
from nbgpudiag.whatif.interval import NOTICEABLE, WIDEST_MARGIN, Estimate

_ENDINGS = {"failed": "failed", "interrupted": "was interrupted", "stopped": "was stopped"}
_BY_STEPS = "The samples of a run were not counted, so steps are compared. That holds only if the batches are the same."
_WITHOUT_EVALUATION = "Evaluation is left out, since the runs differ in length and did not both go on to repeat it."
_WITHOUT_ONCE = "What ran only once, such as the code after the loop, is left out, since the runs differ in length."


class _Scope(NamedTuple):
    """What is counted of both runs, besides their main steps."""

    unit: Unit
    evaluation: bool
    once: bool


def judge(before: Pace, after: Pace, baseline: str = "before") -> RunChange:
    """Compare two runs. `baseline` names the earlier one in the report."""
    differences = list_differences(before, after)
    if refusal := _find_refusal(before, after):
        return RunChange("refused", differences=differences, remarks=(refusal,), baseline=baseline)

    scope = _choose_scope(before, after)
    old = _build_side(before, scope)
    new = _build_side(after, scope)
    gain = math.log(old.unit_s / new.unit_s)
    sampling = margins.sampling_margin([*_list_spreads(before, scope), *_list_spreads(after, scope)])
    margin = margins.margin(before, after, sampling)
    once_shares = (old.phases[ONCE] / old.unit_s, new.phases[ONCE] / new.unit_s)
    doubts = list(margins.list_doubts(before, after, before_s=_counted_s(before, scope), once_shares=once_shares))
    if is_edited(before, after) is False:
        doubts = [margins.extend_if_main(doubt, gain) for doubt in doubts]
    estimate = _estimate(gain, margin, doubts)

    causes = _name_other_causes(gain, doubts)
    is_due_to_doubt = estimate.verdict == "undecided" and bool(causes) and abs(gain) > margin
    remarks = _explain_scope(before, after, scope)
    if causes:
        remarks.append(f"The interval allows for {' and '.join(causes)}, which may explain some or all of the change.")
    if estimate.verdict == "undecided":
        remarks.append("To decide it, run both versions again, for longer, or measure the change as a what-if.")
    return RunChange(
        verdict=cast(ComparisonVerdict, estimate.verdict),
        speedup=estimate.speedup,
        low=estimate.low,
        high=estimate.high,
        unit=scope.unit,
        before=old,
        after=new,
        differences=differences,
        remarks=tuple(remarks),
        doubt=causes[0] if is_due_to_doubt else None,
        baseline=baseline,
    )


def _estimate(gain: float, margin: float, doubts: list[margins.Doubt]) -> Estimate:
    """Return the speed-up with its interval, of which each doubt widens one end. The arguments are logarithms."""
    below = min(WIDEST_MARGIN, margin + sum(doubt.gain for doubt in doubts if doubt.gain > 0))
    above = min(WIDEST_MARGIN, margin - sum(doubt.gain for doubt in doubts if doubt.gain < 0))
    return Estimate(math.exp(gain), math.exp(gain - below), math.exp(gain + above), rounds=1)


def _name_other_causes(gain: float, doubts: list[margins.Doubt]) -> list[str]:
    """Return the causes of the noticeable doubts that point the same way as the change, the largest first."""
    relevant = [doubt for doubt in doubts if doubt.gain * gain > 0 and abs(doubt.gain) >= NOTICEABLE]
    relevant.sort(key=lambda doubt: -abs(doubt.gain))
    return [doubt.cause for doubt in relevant]


def _find_refusal(before: Pace, after: Pace) -> str | None:
    for name, pace in (("earlier", before), ("later", after)):
        if not pace.is_measured:
            ending = _ENDINGS.get(pace.outcome, "ended")
            steps = counted(0 if pace.stage == "warm-up" else pace.main.steps, "step")
            return f"The {name} run {ending} with {steps} past its warm-up, and a comparison needs {LEAST_STEPS}."
    if before.stage != after.stage:
        trains, evaluates = ("earlier", "later") if before.stage == "training" else ("later", "earlier")
        return f"The {trains} run trains and the {evaluates} one only evaluates, so their steps are not the same work."
    return None


def _choose_scope(before: Pace, after: Pace) -> _Scope:
    """Decide which time counts in both runs.

    Work that is done once weighs less in a longer run, so it counts only if the runs are equally long.
    """
    unit: Unit = "sample" if before.samples and after.samples else "step"
    if have_same_length(before, after):
        return _Scope(unit, evaluation=True, once=True)
    repeats = bool(before.evaluation_rounds or after.evaluation_rounds)
    is_fair = _shows_evaluation(before, after) and _shows_evaluation(after, before)
    return _Scope(unit, evaluation=repeats and is_fair, once=False)


def _shows_evaluation(pace: Pace, other: Pace) -> bool:
    """Return whether a run went on long enough to show if it evaluates as often as the other one."""
    if pace.outcome == "finished" and not pace.from_trace:
        return True
    return bool(pace.evaluation_rounds) or pace.all_samples * other.evaluation_rounds > other.all_samples


def _explain_scope(before: Pace, after: Pace, scope: _Scope) -> list[str]:
    remarks = []
    if scope.unit == "step":
        remarks.append(_BY_STEPS)
    if not scope.evaluation and (before.evaluation_s or after.evaluation_s):
        remarks.append(_WITHOUT_EVALUATION)
    if not scope.once and any(pace.once_s > NOTICEABLE * pace.main.seconds for pace in (before, after)):
        remarks.append(_WITHOUT_ONCE)
    return remarks


def _count_seconds(pace: Pace, scope: _Scope) -> dict[str, float]:
    return {
        **pace.main.phases,
        EVALUATION: pace.evaluation_s if scope.evaluation else 0.0,
        ONCE: pace.once_s if scope.once else 0.0,
    }


def _counted_s(pace: Pace, scope: _Scope) -> float:
    return sum(_count_seconds(pace, scope).values())


def _build_side(pace: Pace, scope: _Scope) -> Side:
    units = pace.samples if scope.unit == "sample" else pace.main.steps
    phases = {name: seconds / units for name, seconds in _count_seconds(pace, scope).items()}
    return Side(phases, pace.batch_size)


def _list_spreads(pace: Pace, scope: _Scope) -> list[tuple[Spread, float]]:
    spreads = list(pace.main_noise.spreads)
    if scope.evaluation:
        spreads += pace.evaluation_noise.spreads
    if scope.evaluation and not scope.once and pace.outcome != "finished" and pace.evaluation_rounds:
        # It ended anywhere between two evaluations, so up to one round of them is missing. The standard deviation
        # of such a uniform error is its range over √12.
        round_s = pace.evaluation_s / pace.evaluation_rounds
        spreads.append(Spread(round_s / math.sqrt(12), degrees=pace.main.steps))
    return [(spread, _counted_s(pace, scope)) for spread in spreads]
