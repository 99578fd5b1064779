"""Applying the rules to a record, tier by tier. `ranking` orders the causes among their findings."""

from __future__ import annotations

from dataclasses import replace

from nbgpudiag.diagnose import ranking
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.framework_advice import in_frameworks_terms
from nbgpudiag.diagnose.health import is_mostly_computing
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

SHORT_LOOP_SHARE = 0.5  # of the run; no fix in a shorter loop can make the run twice as fast

# After a lack of memory, these would say that nothing is wrong, that nothing is known, or that memory will run out.
_DROPPED_AFTER_OUT_OF_MEMORY = {*HEALTHY_KINDS, *INCONCLUSIVE_KINDS, FindingKind.UNEXPLAINED, FindingKind.MEMORY_GROWTH}
_URGENT = (FindingKind.MEMORY_LIMIT, FindingKind.MEMORY_GROWTH)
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
        findings = failures + [finding for finding in findings if finding.id not in _DROPPED_AFTER_OUT_OF_MEMORY]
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
    """Return whether recompiles are why the run is too short to judge.

    A step that compiles counts as warm-up, so running for longer would give no more steps to judge.
    """
    return verdict.id == FindingKind.TOO_SHORT and any(mistake.id == FindingKind.RECOMPILING for mistake in mistakes)


def _judge_loop(context: Context, runner: _RuleRunner, *, has_mistakes: bool) -> list[Finding]:
    """Return the findings of the tiers that need a loop long enough to judge, in order."""
    findings = runner.apply(Tier.WARNING, context)
    causes = _find_causes(context, runner)
    has_other_problems = has_mistakes or bool(findings)
    if has_other_problems or ranking.are_worth_reporting(context, causes):
        findings += causes

    # A rule that failed might have found something, so then the loop is not called healthy.
    found_nothing = not (has_mistakes or findings or runner.failures)
    findings += runner.apply(Tier.AFTER_CAUSES, context)
    if found_nothing:
        findings += runner.apply(Tier.NO_CAUSE, context)
        if not is_mostly_computing(context):
            findings += causes  # too small to explain the loop, but a start
    return _without_wait_on_slow_line(findings)


def _without_wait_on_slow_line(findings: list[Finding]) -> list[Finding]:
    """Drop a `sync-stall` that follows a `host-code` finding on the same line.

    A line that fetches values from the GPU to work on them is one cause: its wait goes away with that work.
    """
    kept: list[Finding] = []
    for finding in findings:
        slow_lines = [earlier.location for earlier in kept if earlier.id == FindingKind.HOST_CODE and earlier.location]
        if finding.id != FindingKind.SYNC_STALL or finding.location not in slow_lines:
            kept.append(finding)
    return kept


def _find_causes(context: Context, runner: _RuleRunner) -> list[Finding]:
    """Return the causes that are at least minor, most important first."""
    causes = runner.apply(Tier.EVALUATION, context)
    if any(ranking.is_major(cause) for cause in causes):
        # Or else evaluation's time would be reported a second time, under another cause.
        context = context.without_evaluation()
    causes += runner.apply(Tier.CAUSE, context)
    return ranking.rank_causes(context, causes)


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
