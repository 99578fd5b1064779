"""Applying the rules to a record, and putting their findings in order."""

from __future__ import annotations

from dataclasses import replace

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.crowding import without_neighbours_doing
from nbgpudiag.diagnose.framework_advice import in_frameworks_terms
from nbgpudiag.diagnose.health import computing_share, is_mostly_computing
from nbgpudiag.diagnose.preconditions import check_preconditions
from nbgpudiag.diagnose.rule import Tier
from nbgpudiag.diagnose.rules import RULES
from nbgpudiag.diagnose.thresholds import CROWDED_SHARE
from nbgpudiag.errors import describe_error
from nbgpudiag.record import ranks
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration, percent
from nbgpudiag.record.vocabulary import HEALTHY_KINDS, INCONCLUSIVE_KINDS, FindingKind

MAJOR_SHARE = 0.2  # fixing such a cause gains 1.25 times or more, which a person notices
MINOR_SHARE = 0.1  # such a cause gains 1.1 times, which is worth listing only once something else is wrong
SHORT_LOOP_SHARE = 0.5  # of the run; no fix in a shorter loop can make the run twice as fast

# Where two findings claim the same time, the deeper cause should lead, so a cause is ranked by its share times its
# weight. The sizes are a judgement: further from 1, they would also reorder causes that have nothing in common.
_RANKING_WEIGHTS = {
    FindingKind.CPU_LIMIT: 1.6,  # too few cores lead over whatever runs slowly on them
    FindingKind.SYNC_STALL: 1.15,  # where removing a wait gains about as much as faster loading, it is less work
}
# Slow host work may need the very values that were waited for. So it leads over the wait that fails to hide it.
_SYNC_WEIGHT_BESIDE_HOST_CODE = 0.8
# Under these the GPU may look busy, so a small share must not let the loop pass as healthy.
_ALWAYS_MAJOR = (
    FindingKind.SHARED_GPU,
    FindingKind.THROTTLED,
    FindingKind.RECOMPILING,
    FindingKind.NEEDLESS_CHECKPOINTING,
)
_ALWAYS_LISTED = (FindingKind.SHARED_GPU, FindingKind.RECOMPILING)
# After a lack of memory, these would say that nothing is wrong, that nothing is known, or that memory will run out.
_MOOT_OUT_OF_MEMORY = {*HEALTHY_KINDS, *INCONCLUSIVE_KINDS, FindingKind.UNEXPLAINED, FindingKind.MEMORY_GROWTH}
_URGENT = (FindingKind.MEMORY_LIMIT, FindingKind.MEMORY_GROWTH)
_MOST_OF_A_STALL = 0.75  # minor host work that makes up this much of a stall leaves little for the stall itself
_LISTING_ORDER = list(FindingKind)


def diagnose(record: Record) -> list[Finding]:
    """Return the findings of a record, most important first. There is always at least one.

    A rule that raises an exception is skipped, and the first finding's evidence says so.
    """
    context = Context(record, slowest_rank_findings=_diagnose_slowest_rank(record))
    runner = _RuleRunner()
    findings = _find_all(context, runner)
    first, *others = findings
    remarks = sorted(runner.failures)
    if first.id != FindingKind.OUT_OF_MEMORY:
        remarks += _remark_on_run(context, findings)
    evidence = " ".join([first.evidence, *remarks]).strip()
    return [replace(first, evidence=evidence), *others]


def _find_all(context: Context, runner: _RuleRunner) -> list[Finding]:
    findings = runner.apply(Tier.MISTAKE, context)
    only_verdict = check_preconditions(context)
    if not only_verdict:
        findings += _judge_loop(context, runner, has_mistakes=bool(findings))
    elif not _is_short_for_recompiles(only_verdict, findings):
        findings.append(only_verdict)
    if failures := runner.apply(Tier.FAILURE, context):
        findings = failures + [finding for finding in findings if finding.id not in _MOOT_OUT_OF_MEMORY]
    if not findings:
        findings = [_rules_failed()]
    if context.record.outcome == "running":  # the panel's first screen has one finding, and this one cannot wait
        findings.sort(key=lambda finding: finding.id not in _URGENT)
    return in_frameworks_terms(context, findings)


def _remark_on_run(context: Context, findings: list[Finding]) -> list[str]:
    """Return what to know about the whole run, to read the first finding's figures rightly."""
    record = context.record
    remarks = []
    loop_s = context.loop.seconds
    is_of_steady_loop = findings[0].share is not None and findings[0].id != FindingKind.RECOMPILING
    if is_of_steady_loop and record.outcome != "running" and 0 < loop_s < SHORT_LOOP_SHARE * record.wall_s:
        run = duration(record.wall_s)
        remarks.append(f"After its warm-up, the loop takes only {duration(loop_s)} of the run's {run}.")
    if _is_crowded_unexplained(context, findings):
        queued = percent(context.queued_share)
        remarks.append(f"The loop also queued for a core {queued} of the whole run: the machine is crowded.")
    return remarks


class _RuleRunner:
    """Applies rules, and keeps a sentence about each one that raised an exception."""

    def __init__(self) -> None:
        self.failures: list[str] = []

    def apply(self, tier: Tier, context: Context) -> list[Finding]:
        """Return the findings of one tier's rules, in the order of `FindingKind`."""
        findings = []
        for rule in RULES:
            if rule.tier is not tier:
                continue
            try:
                finding = rule.check(context)
            except Exception as error:  # a bug in one rule must not cost the user the whole report
                self.failures.append(f"The check {rule.check.__name__} failed ({describe_error(error)}).")
                continue
            if finding:
                findings.append(finding)
        return sorted(findings, key=lambda finding: _LISTING_ORDER.index(finding.id))


def _diagnose_slowest_rank(record: Record) -> tuple[Finding, ...]:
    """Return the findings of the slowest rank's own record, from which the straggler rule takes its cause."""
    slowest = ranks.slowest(record.ranks)
    if slowest is None or slowest.record is None:
        return ()
    return tuple(_find_all(Context(slowest.record), _RuleRunner()))


def _is_short_for_recompiles(verdict: Finding, mistakes: list[Finding]) -> bool:
    """A step that compiles counts as warm-up, so running for longer would give no more steps to judge."""
    return verdict.id == FindingKind.TOO_SHORT and any(mistake.id == FindingKind.RECOMPILING for mistake in mistakes)


def _judge_loop(context: Context, runner: _RuleRunner, *, has_mistakes: bool) -> list[Finding]:
    """Return the findings of the tiers that need a loop long enough to judge, in order."""
    findings = runner.apply(Tier.WARNING, context)
    causes = _find_causes(context, runner)
    has_other_problems = has_mistakes or bool(findings)
    if has_other_problems or _are_worth_reporting(causes, context):
        findings += causes

    # A rule that failed might have found something, so then the loop is not called healthy.
    found_nothing = not (has_mistakes or findings or runner.failures)
    findings += runner.apply(Tier.OUTSIDE_LOOP, context)
    if found_nothing:
        findings += runner.apply(Tier.NO_CAUSE, context)
        if not is_mostly_computing(context):
            findings += causes  # too small to explain the loop, but a start
    return _without_wait_on_slow_line(findings)


def _without_wait_on_slow_line(findings: list[Finding]) -> list[Finding]:
    """A line that fetches values from the GPU to work on them is one cause: its wait goes away with that work."""
    kept: list[Finding] = []
    for finding in findings:
        slow_lines = [earlier.location for earlier in kept if earlier.id == FindingKind.HOST_CODE and earlier.location]
        if finding.id != FindingKind.SYNC_STALL or finding.location not in slow_lines:
            kept.append(finding)
    return kept


def _find_causes(context: Context, runner: _RuleRunner) -> list[Finding]:
    """Return the causes that are at least minor, most important first."""
    causes = runner.apply(Tier.EVALUATION, context)
    if any(map(_is_major, causes)):  # or else its time would be reported a second time, under another cause
        context = context.without_evaluation()
    causes += runner.apply(Tier.CAUSE, context)
    listed = without_neighbours_doing(context, [cause for cause in causes if _is_listed(cause)])
    return sorted(listed, key=lambda cause: _importance(cause, listed), reverse=True)


def _are_worth_reporting(causes: list[Finding], context: Context) -> bool:
    """Return whether these causes make the verdict on a loop with no other problem."""
    if any(_is_major(cause) for cause in causes):
        return True
    not_computing = 1 - computing_share(context)
    # Two causes may claim the same time, and together they cannot cost more than the time spent not computing.
    # Needless evaluation is the exception, since it is computing.
    idle = [cause for cause in causes if cause.id != FindingKind.EVALUATION]
    evaluating = sum(cause.share or 0.0 for cause in causes if cause.id == FindingKind.EVALUATION)
    together = min(sum(cause.share or 0.0 for cause in idle), not_computing)
    if together + evaluating >= MAJOR_SHARE:
        return True
    explain_most = together >= not_computing / 2
    return explain_most and not is_mostly_computing(context)


def _is_major(cause: Finding) -> bool:
    return cause.id in _ALWAYS_MAJOR or (cause.share or 0.0) >= MAJOR_SHARE


def _is_listed(cause: Finding) -> bool:
    return cause.id in _ALWAYS_LISTED or (cause.share or 0.0) >= MINOR_SHARE


def _importance(cause: Finding, causes: list[Finding]) -> float:
    weight = _RANKING_WEIGHTS.get(cause.id, 1.0)
    enough = min(MAJOR_SHARE, _MOST_OF_A_STALL * (cause.share or 0.0))
    has_host_code = any(other.id == FindingKind.HOST_CODE and (other.share or 0.0) >= enough for other in causes)
    if cause.id == FindingKind.SYNC_STALL and has_host_code:
        weight = _SYNC_WEIGHT_BESIDE_HOST_CODE
    return (cause.share or 0.0) * weight


def _is_crowded_unexplained(context: Context, findings: list[Finding]) -> bool:
    """Return whether the loop queued for a core, and no finding says why."""
    is_explained = any(finding.id == FindingKind.CPU_LIMIT for finding in findings)
    return context.queued_share > CROWDED_SHARE and not is_explained


def _rules_failed() -> Finding:
    """Return the verdict for a run in which a rule raised an exception and no other rule found anything.

    It has the id of every run that cannot be judged; `preconditions` gives the other cases.
    """
    return Finding(
        FindingKind.TOO_SHORT,
        title="This run could not be judged",
        evidence="",
        advice="Please report this as a bug.",
    )
