"""The user's own CPU work that leaves the GPU idle, between the phases or inside the forward and backward passes."""

from __future__ import annotations

from nbgpudiag import frameworks
from nbgpudiag.diagnose import framework_time, loop_work
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.samples import scaled, sum_by_line, total_s
from nbgpudiag.diagnose.thresholds import MANY_CALLS_A_STEP, NOTABLE_LINE_SHARE
from nbgpudiag.record.model import COMPUTE_PHASES, LineSample, Location
from nbgpudiag.record.vocabulary import CPU_ONLY_PACKAGES, Activity, Operands, package_name

MAX_NOTABLE_LINES = 8  # time that is spread over more lines is a fixed cost of the step, not a few lines to mend
# Stack samples and phases are measured apart, and differ by chance. Scaled up further, a few samples would stand
# for time that was spent somewhere else.
MAX_SCALE = 1.5

# Methods of `nn.Module` that work on the model without training it.
_HOUSEKEEPING = frozenset(
    f"torch.nn.modules.module.{name}"
    for name in ("state_dict", "load_state_dict", "to", "cuda", "cpu", "train", "eval")
)
_PARAMETER_WALKS = ("torch.nn.modules.module.parameters", "torch.nn.modules.module.named_parameters")


def is_framework_or_import(sample: LineSample) -> bool:
    """Return whether a sample's time is a training framework's own work or an import, not the line's."""
    if sample.activity == Activity.IMPORT:
        return True
    return package_name(sample.activity) in frameworks.loop_packages()


def idle_between_phases(context: Context) -> list[LineSample]:
    """Return the user's samples in the `other` phase, scaled to the seconds in which they held the GPU up.

    Lines that make many synchronizing calls or many tiny operations are left to `sync-stall` and `python-loop`.
    """
    samples = context.samples_in("other")
    claimed = _often_waiting_lines(context) | loop_work.claimed_lines(context)
    own = [sample for sample in samples if _is_users_work(sample) and sample.location not in claimed]
    scale = context.idle_s("other") / total_s(samples) if own else 0.0
    return scaled(own, min(scale, MAX_SCALE))


def notable_lines_s(context: Context) -> float:
    """Return the GPU's idle seconds between the phases that fall to a few lines, or to a few parts of a framework."""
    lines = sum_by_line(idle_between_phases(context))[:MAX_NOTABLE_LINES]
    lines_s = sum(line.seconds for line in lines if context.share(line.seconds) >= NOTABLE_LINE_SHARE)
    return lines_s + framework_time.notable_parts_s(context, "other")


def idle_in_forward(context: Context) -> list[LineSample]:
    """Return the samples of the compute phases that launch no GPU work, scaled to the seconds that they held it up.

    Hooks and custom functions in the backward pass count too.
    """
    samples = _cpu_only_in_compute(context)
    if not samples:
        return []
    return scaled(samples, idle_in_forward_s(context) / total_s(samples))


def idle_in_forward_s(context: Context) -> float:
    """Return the total seconds of `idle_in_forward`."""
    return min(total_s(_cpu_only_in_compute(context)), _idle_within_reach_s(context))


def idle_around_waits_s(context: Context) -> float:
    """Return the GPU's idle seconds that fall to lines and loops with many synchronizing calls, apart from the calls.

    That is the indexing and adding which goes away with them. The phases are pooled, since such calls cut the time
    between two modules into pieces that may count as either `forward` or `other`.
    """
    if context.calls_per_step("sync") < MANY_CALLS_A_STEP:
        return 0.0
    calling = {call.location for call in context.calls("sync")}
    frequent = _often_waiting_lines(context)
    loops = [loop for loop in context.record.python_loops if frequent.intersection(loop.lines)]
    frequent.update(line for loop in loops for line in loop.lines)
    claimed = loop_work.claimed_lines(context)

    samples = [sample for sample in context.samples if sample.phase in (*COMPUTE_PHASES, "other")]
    samples = [sample for sample in samples if sample.activity != Activity.PROFILER]  # mostly those calls' probes
    on_lines = [sample for sample in samples if _is_around_waits(sample, calling, frequent)]
    on_lines_s = total_s(sample for sample in on_lines if sample.location not in claimed)
    if not on_lines_s:
        return 0.0
    return (context.compute_idle_s + context.idle_s("other")) * on_lines_s / total_s(samples)


def _is_around_waits(sample: LineSample, calling: set[Location | None], frequent: set[Location | None]) -> bool:
    if framework_time.is_frameworks_own(sample):
        return False
    if sample.phase == "other":
        return sample.location in calling
    # In a compute phase the line may also run the whole model, or work on the CPU, and that would remain.
    is_lines_own = sample.activity == Activity.OWN_WORK or sample.in_hook
    return sample.location in frequent and is_lines_own and not _is_cpu_only(sample)


def _often_waiting_lines(context: Context) -> set[Location | None]:
    many_calls = MANY_CALLS_A_STEP * context.judged.steps
    return {call.location for call in context.calls("sync") if call.count >= many_calls}


def _idle_within_reach_s(context: Context) -> float:
    """Return the GPU's idle seconds that work inside the compute phases may have caused."""
    # A rare long pause in an untimed step counts as `other` wherever it was, but leaves no stack samples there.
    misplaced_s = max(0.0, context.idle_s("other") - total_s(context.samples_in("other")))
    by_events_s = context.compute_idle_s + misplaced_s
    utilization = None if context.record.utilization_estimated else context.mean_reading("utilization")
    if utilization is None or not context.judges_evaluation:
        return by_events_s
    # Events take a phase that ends with a backlog to have kept the GPU busy from its start. NVML knows better.
    elsewhere_s = context.idle_s("data") + context.idle_s("transfer") + context.idle_s("sync") + context.idle_s("other")
    return max(by_events_s, (1 - utilization) * context.loop.seconds - elsewhere_s)


def _is_users_work(sample: LineSample) -> bool:
    if sample.location is None or framework_time.is_frameworks_own(sample):
        return False
    return not is_framework_or_import(sample) and not _is_training(sample)


def _is_training(sample: LineSample) -> bool:
    """Return whether PyTorch worked on the model: a loss, clipping, a scheduler or an update written by hand."""
    if sample.callee in _PARAMETER_WALKS:  # a `for` runs these without a call, so it has no operands
        return True
    if sample.operands != Operands.TRAINING or sample.activity not in (Activity.OWN_WORK, "torch"):
        return False
    callee = sample.callee
    is_logging = callee is not None and callee.startswith(("torch.utils.tensorboard.", "builtins.print"))
    return not is_logging and callee not in _HOUSEKEEPING


def _cpu_only_in_compute(context: Context) -> list[LineSample]:
    if not context.record.on_gpu:
        return []
    claimed = loop_work.claimed_lines(context)
    computing = [sample for sample in context.samples if sample.phase in COMPUTE_PHASES]
    return [sample for sample in computing if _is_cpu_only(sample) and sample.location not in claimed]


def _is_cpu_only(sample: LineSample) -> bool:
    if sample.location is None or sample.activity == Activity.IMPORT or framework_time.is_frameworks_own(sample):
        return False
    # A run that the first release saved has no operands.
    return sample.operands == Operands.HOST or sample.activity in CPU_ONLY_PACKAGES
