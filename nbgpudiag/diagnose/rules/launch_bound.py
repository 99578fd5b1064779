"""`launch-bound`: the GPU finishes each operation before Python has launched the next."""

from __future__ import annotations

from nbgpudiag.diagnose import compile_gain, framework_time, host_work, loop_work
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.samples import sum_by_line, top_line
from nbgpudiag.diagnose.thresholds import VOLTA
from nbgpudiag.record.model import COMPUTE_PHASES, Location
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, number, percent
from nbgpudiag.record.vocabulary import FindingKind

MIN_IDLE_SHARE = 0.35  # of the compute phases; a larger batch can win back at least this much
TINY_MODEL_PARAMETERS = 1_000_000  # roughly where a CPU's arithmetic takes as long as launching kernels does
STANDOUT_LINE_SHARE = 0.2  # of the judged time; a smaller line of `forward` is no more to blame than the others


def launch_bound(context: Context) -> Finding | None:
    """Report a GPU that is idle within the compute phases, beyond what the other findings explain."""
    compute_s = context.judged.seconds_in(*COMPUTE_PHASES)
    if not context.record.on_gpu or not compute_s or compile_gain.saves_no_launches(context):
        return None
    loops = loop_work.costs(context)
    idle_s = context.compute_idle_s - host_work.idle_in_forward_s(context) - context.blocked_s
    idle_s -= host_work.idle_around_waits_s(context)
    idle_s -= framework_time.notable_parts_s(context, *COMPUTE_PHASES)
    idle_s -= sum(cost.in_model_s + cost.backward_s for cost in loops)
    if idle_s < MIN_IDLE_SHARE * compute_s:
        return None
    # A framework's bookkeeping, and the loop's many small lines, are also a fixed cost of each step.
    # Without stack samples they cannot be told from one slow line.
    if context.samples or context.record.from_trace:
        bookkeeping_s = context.idle_s("other") - host_work.notable_lines_s(context)
        bookkeeping_s -= sum(cost.between_phases_s for cost in loops)
        idle_s += max(0.0, bookkeeping_s)
    share = context.share(idle_s)
    return Finding(
        FindingKind.LAUNCH_BOUND,
        title=f"Each step is too little work for the GPU, which waits {percent(share)} of the loop's time for Python",
        evidence=_describe_step(context),
        advice=_advise(context),
        share=share,
        location=_standout_line(context) or context.record.model.called_at,
    )


def _describe_step(context: Context) -> str:
    evidence = f"A step takes {duration(context.judged.step_s)}"
    if context.batch_size:
        evidence += f" for {counted(context.batch_size, 'sample')}"
    return f"{evidence}, and the GPU finishes each operation before Python has sent the next."


def _advise(context: Context) -> str:
    advice = "Use a larger batch, which changes the optimization."
    is_compiled = context.record.model.compiled or context.record.compiling
    if not is_compiled and not context.card_is_older_than(VOLTA):
        advice += ' Or try torch.compile with mode="reduce-overhead", which launches many operations at once.'
    parameters = context.record.model.parameters
    if parameters and parameters < TINY_MODEL_PARAMETERS:
        advice += f" With only {number(parameters)} parameters, this model may be as fast on the CPU."
    return advice


def _standout_line(context: Context) -> Location | None:
    in_loops = loop_work.claimed_lines(context)
    samples = [sample for sample in context.samples_in("forward") if sample.location not in in_loops]
    longest_s = max((line.seconds for line in sum_by_line(samples)), default=0.0)
    if longest_s > STANDOUT_LINE_SHARE * context.judged.seconds:
        return top_line(samples)
    return None
