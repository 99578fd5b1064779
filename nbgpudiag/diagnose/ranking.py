"""Which causes of lost time are large enough to report, and in what order. docs/findings.md gives the reasons."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.crowding import without_effects_of_crowding
from nbgpudiag.diagnose.health import computing_share, is_mostly_computing
from nbgpudiag.record.results import Finding
from nbgpudiag.record.vocabulary import FindingKind

MAJOR_SHARE = 0.2  # fixing such a cause gains 1.25 times or more, which a person notices
MINOR_SHARE = 0.1  # such a cause gains 1.1 times, which is worth listing only once something else is wrong

# Where two findings claim the same time, the deeper cause should lead, so a cause is ranked by its share times its
# weight. The sizes are a judgement: further from 1, they would also reorder causes that have nothing in common.
_WEIGHTS = {
    FindingKind.CPU_LIMIT: 1.6,  # too few cores lead over whatever runs slowly on them
    FindingKind.SYNC_STALL: 1.15,  # where removing a wait gains about as much as faster loading, it is less work
}
# Slow host work may need the very values that were waited for. So it leads over the wait that fails to hide it.
_SYNC_WEIGHT_BESIDE_HOST_CODE = 0.8
_HOST_CODE_PART_OF_STALL = 0.75  # minor host work that makes up this much of a stall leaves little for the stall itself
# Under these the GPU may look busy, so a small share must not let the loop pass as healthy.
_ALWAYS_MAJOR = (
    FindingKind.SHARED_GPU,
    FindingKind.THROTTLED,
    FindingKind.RECOMPILING,
    FindingKind.NEEDLESS_CHECKPOINTING,
)
_ALWAYS_LISTED = (FindingKind.SHARED_GPU, FindingKind.RECOMPILING)


def rank_causes(context: Context, causes: list[Finding]) -> list[Finding]:
    """Return the causes that are at least minor, most important first."""
    listed = [cause for cause in causes if _is_listed(cause)]
    listed = without_effects_of_crowding(context, listed)
    return sorted(listed, key=lambda cause: _importance(cause, listed), reverse=True)


def are_worth_reporting(context: Context, causes: list[Finding]) -> bool:
    """Return whether these causes make the verdict on a loop with no other problem."""
    if any(is_major(cause) for cause in causes):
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


def is_major(cause: Finding) -> bool:
    """Return whether a cause is reported even if nothing else is wrong."""
    return cause.id in _ALWAYS_MAJOR or (cause.share or 0.0) >= MAJOR_SHARE


def _is_listed(cause: Finding) -> bool:
    return cause.id in _ALWAYS_LISTED or (cause.share or 0.0) >= MINOR_SHARE


def _importance(cause: Finding, causes: list[Finding]) -> float:
    share = cause.share or 0.0
    if cause.id == FindingKind.SYNC_STALL and _is_outweighed_by_host_code(share, causes):
        return share * _SYNC_WEIGHT_BESIDE_HOST_CODE
    return share * _WEIGHTS.get(cause.id, 1.0)


def _is_outweighed_by_host_code(stall_share: float, causes: list[Finding]) -> bool:
    enough = min(MAJOR_SHARE, _HOST_CODE_PART_OF_STALL * stall_share)
    return any(cause.id == FindingKind.HOST_CODE and (cause.share or 0.0) >= enough for cause in causes)
