"""`slowdown`: the steps keep getting slower as the run goes on."""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.quarters import QUARTERS, comparable_spans, split_into_quarters
from nbgpudiag.record.model import COMPUTE_PHASES, PHASES, Location, Record, Span
from nbgpudiag.record.results import Finding
from nbgpudiag.record.totals import Totals
from nbgpudiag.record.units import duration, number
from nbgpudiag.record.vocabulary import FindingKind

MIN_STEPS = 24  # six a quarter; with fewer, a few slow steps would move a quarter's median
MIN_SLOWDOWN = 1.5  # the last quarter against the first; a busy neighbour or a warming GPU gives less
MIN_RISE = 1.1  # from one quarter to the next; a smaller change either way is taken as noise
MIN_RISES = 2  # a single change of pace is no trend
MIN_PHASE_LEAD = 1.2  # the growing phase against the rest of the step; timed steps differ by less by chance
# Of the time that the loop wants a core, the share that it may queue for one. The process's own threads cause up to
# about a tenth, and one busy process too many on two cores a third.
MAX_QUIET_SHARE = 0.2
CROWDED_FACTOR = 2  # on a crowded machine the phases also slow unevenly by chance, so the evidence must be stronger
# The earliest spans are the shortest, and may lack what comes round only now and then, such as an epoch's end.
# So the first quarter must hold this share of the steps. A larger share would drop more of the fast beginning.
MIN_FIRST_QUARTER_SHARE = 0.1
# A line counts as late from this share of the run before its middle. Then a large line whose time is spread evenly
# outweighs a tiny one that happened to be sampled late.
LATENESS_MARGIN_SHARE = 0.1


class _Trend(NamedTuple):
    """A slowdown in one series of spans."""

    first: Totals  # its first quarter
    last: Totals
    phase: str
    lost_s: float  # against the pace at first


def slowdown(context: Context) -> Finding | None:
    """Report a time per sample that rises while a model trains, in one phase much more than in the rest."""
    series = comparable_spans(context.record, _mean_sample_s)
    trends = [trend for spans in series if (trend := _find_trend(context, spans))]
    if not trends:
        return None

    first, last, phase, _ = max(trends, key=lambda trend: trend.lost_s)
    times_slower = _mean_sample_s(last) / _mean_sample_s(first)
    lost_s = sum(trend.lost_s for trend in trends)
    return Finding(
        FindingKind.SLOWDOWN,
        title=f"Steps keep getting slower: {number(times_slower)} times as slow by the end",
        evidence=(
            f"A step took {duration(first.step_s)} at first and {duration(last.step_s)} at the end. "
            f"The extra time is in the {phase} phase."
        ),
        advice=(
            "Look for something that grows with every step: a list that is summed, joined or plotted whole, "
            "or a tensor carried from step to step without .detach()."
        ),
        share=lost_s / context.training.seconds,
        location=_latest_line(context, phase),
    )


def _find_trend(context: Context, spans: list[Span]) -> _Trend | None:
    whole = Totals.of(spans)
    if len(spans) < QUARTERS or whole.steps < MIN_STEPS:
        return None
    quarters = split_into_quarters(_drop_short_beginning(spans, whole.steps))
    median_sample_s = [_median_sample_s(quarter) for quarter in quarters]
    if not _rises_steadily(median_sample_s):
        return None

    first = Totals.of(quarters[0])
    last = Totals.of(quarters[-1])
    if _mean_sample_s(last) < MIN_SLOWDOWN * _mean_sample_s(first):
        return None
    phase = max(PHASES, key=lambda name: _phase_step_s(last, name) - _phase_step_s(first, name))

    min_ratio = MIN_SLOWDOWN
    queued_shares = [_queued_share(context, quarter) for quarter in quarters]
    if max(queued_shares) > MAX_QUIET_SHARE:
        uncrowded_s = [sample_s * (1 - queued) for sample_s, queued in zip(median_sample_s, queued_shares)]
        if not _rises_steadily(uncrowded_s) or _waits_for_other_threads(context.record, phase):
            return None
        min_ratio *= CROWDED_FACTOR
    if not _outgrows_other_phases(phase, quarters[0], quarters[-1], min_ratio):
        return None

    at_first_pace_s = median_sample_s[0] * (whole.samples or whole.steps)
    return _Trend(first, last, phase, lost_s=max(0.0, whole.seconds - at_first_pace_s))


def _queued_share(context: Context, spans: list[Span]) -> float:
    """Return the share of the time in which the training thread wanted a core that it did not get one."""
    queued_s = sum(span.queued_s or 0.0 for span in spans)
    wanted_s = queued_s + sum(span.cpu_s or 0.0 for span in spans)
    return queued_s / wanted_s if wanted_s else context.queued_share


def _waits_for_other_threads(record: Record, phase: str) -> bool:
    """Return whether a phase lasts as long as threads or workers take, whose queueing for cores is not known."""
    if phase == "data":
        return any(loader.num_workers for loader in record.loaders)
    return phase in COMPUTE_PHASES and not record.on_gpu and record.machine.torch_threads != 1


def _drop_short_beginning(spans: list[Span], all_steps: int) -> list[Span]:
    """Drop the earliest spans until the first quarter holds enough steps."""
    while len(spans) > QUARTERS:
        first_quarter, *_ = split_into_quarters(spans)
        steps = sum(span.steps for span in first_quarter)
        if steps / all_steps >= MIN_FIRST_QUARTER_SHARE:
            break
        spans = spans[1:]
    return spans


def _mean_sample_s(part: Span | Totals) -> float:
    """Return the seconds for each sample, or for each step if the samples were not counted."""
    return part.seconds / (part.samples or part.steps)


def _median_sample_s(spans: list[Span]) -> float:
    """Return the seconds for each sample in the median step."""
    all_steps = sum(span.steps for span in spans)
    steps_so_far = 0
    for span in sorted(spans, key=_mean_sample_s):
        steps_so_far += span.steps
        if steps_so_far >= all_steps / 2:
            break
    return _mean_sample_s(span)


def _rises_steadily(values: list[float]) -> bool:
    """Return whether the values end much higher, by several rises and with no fall."""
    ratios = [later / earlier for earlier, later in pairwise(values)]
    rises = [ratio for ratio in ratios if ratio >= MIN_RISE]
    falls = [ratio for ratio in ratios if ratio * MIN_RISE < 1]
    ends_higher = values[-1] >= MIN_SLOWDOWN * values[0]
    return ends_higher and len(rises) >= MIN_RISES and not falls


def _phase_step_s(totals: Totals, phase: str) -> float:
    return totals.phases[phase] / totals.steps


def _rest_of_step_s(totals: Totals, phase: str) -> float:
    return (totals.seconds - totals.phases[phase]) / totals.steps


def _timed_rest_s(spans: list[Span], phase: str) -> float:
    """Return the seconds outside `phase` of a timed step, as measured and not fitted to the other steps."""
    rest_s = sum(seconds for span in spans for name, seconds in span.sampled.items() if name != phase)
    return rest_s / sum(span.steps for span in spans)


def _outgrows_other_phases(phase: str, early: list[Span], late: list[Span], min_ratio: float) -> bool:
    """Return whether `phase` grew `min_ratio` times as much as the rest of the step.

    Other processes on the machine slow every phase alike, and a fault in the loop does not.
    """
    first = Totals.of(early)
    last = Totals.of(late)
    # Growth factors are compared cross-multiplied, since either part of the step may start at zero.
    phase_growth = _phase_step_s(last, phase) * _rest_of_step_s(first, phase)
    rest_growth = _rest_of_step_s(last, phase) * _phase_step_s(first, phase)
    if phase_growth >= min_ratio * rest_growth:
        return True
    if phase_growth < MIN_PHASE_LEAD * rest_growth:
        return False
    # Steps take their phases from timed steps that come later, which understates the growth. Their lengths are exact.
    step_growth = last.seconds / last.steps * _timed_rest_s(early, phase)
    timed_rest_growth = first.seconds / first.steps * _timed_rest_s(late, phase)
    return step_growth >= min_ratio * timed_rest_growth


def _latest_line(context: Context, phase: str) -> Location | None:
    """Return the line of `phase` whose time comes latest in the run, which is the line that grows."""
    spans = [span for span in context.record.spans if span.stage == "training"]
    end_s = spans[-1].start_s + spans[-1].seconds
    middle_s = (spans[0].start_s + end_s) / 2
    late_from_s = middle_s - LATENESS_MARGIN_SHARE * context.training.seconds
    lateness: dict[Location, float] = defaultdict(float)
    for sample in context.samples_in(phase):
        if sample.stage == "training" and sample.location and not sample.worker:
            lateness[sample.location] += sample.seconds * (sample.mean_time_s - late_from_s)
    return max(lateness, key=lambda location: lateness[location], default=None)
