"""The time that the user's loops of tiny tensor operations cost, in their own lines and in the backward pass."""

from __future__ import annotations

from typing import NamedTuple

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.samples import total_s
from nbgpudiag.diagnose.thresholds import MANY_CALLS_A_STEP
from nbgpudiag.record.model import COMPUTE_PHASES, LineSample, Location, PythonLoop

MIN_OPERATIONS = 24  # in a step; a small model and its optimizer launch more than that without any loop
# Launching an operation takes 10 to 100 µs. With much more for each, the loop's time goes into something else.
MAX_LAUNCH_S = 400e-6
# On a CPU an operation's time includes its arithmetic, which outweighs the call's fixed cost beyond these.
MAX_CPU_OPERATION_S = 100e-6
MAX_CPU_ELEMENTS = 8192
# An operation's gradient takes up to about three operations. More time than that is due to the graph's large nodes.
MAX_BACKWARD_RATIO = 3

_HOST_PHASES = ("forward", "optimizer", "other")  # those in which the user's lines launch operations


class LoopCost(NamedTuple):
    """The seconds of the training steps that one loop wastes. With a GPU, only those in which it was idle."""

    loop: PythonLoop
    in_model_s: float  # its lines, in the forward and optimizer phases
    between_phases_s: float  # its lines, in the `other` phase
    backward_s: float

    @property
    def seconds(self) -> float:
        return self.in_model_s + self.between_phases_s + self.backward_s


def costs(context: Context) -> list[LoopCost]:
    """Return the loops whose operations are tiny, the costliest first."""
    samples = [sample for sample in context.samples if _is_launching(sample)]
    scale = _idle_s_per_sampled_s(context, samples)
    found = []
    for loop in context.record.python_loops:
        own = [sample for sample in samples if sample.location in loop.lines and not sample.loading]
        if not own or not _is_tiny_work(context, loop, total_s(own)) or _only_reads_back(context, loop):
            continue
        samples = [sample for sample in samples if sample not in own]  # two loops may share a line
        own_s = total_s(own)
        between_phases_s = scale * total_s(sample for sample in own if sample.phase == "other")
        backward_s = min(loop.graph_share * _idle_s(context, "backward"), MAX_BACKWARD_RATIO * own_s)
        found.append(LoopCost(loop, scale * own_s - between_phases_s, between_phases_s, backward_s))
    return sorted(found, key=lambda cost: -cost.seconds)


def claimed_lines(context: Context) -> set[Location]:
    """Return the lines whose time is that of `python-loop`, and so of no other finding."""
    return {line for cost in costs(context) for line in cost.loop.lines}


def _is_launching(sample: LineSample) -> bool:
    return sample.stage == "training" and sample.phase in _HOST_PHASES and not sample.worker


def _idle_s_per_sampled_s(context: Context, samples: list[LineSample]) -> float:
    """Return the factor that turns the samples' seconds into the GPU's idle seconds.

    The phases are pooled, since between bursts a stack sample cannot tell a loss function from other code.
    """
    sampled_s = total_s(samples)
    if not sampled_s:
        return 0.0
    return sum(_idle_s(context, phase) for phase in _HOST_PHASES) / sampled_s


def _idle_s(context: Context, phase: str) -> float:
    """Return the GPU's idle seconds in a phase of the training steps. With no GPU, that is all of the phase."""
    if not context.record.on_gpu:
        return context.training.phases[phase]
    # CUDA events miss short kernels, so their figure is corrected as it is for the whole loop.
    if phase in COMPUTE_PHASES:
        true_s = context.compute_idle_s
        by_events_s = context.judged.idle_s(*COMPUTE_PHASES)
    else:
        true_s = context.idle_s("other")
        by_events_s = context.judged.idle_s("other")
    return context.training.idle_s(phase) * true_s / by_events_s if by_events_s else 0.0


def _is_tiny_work(context: Context, loop: PythonLoop, sampled_s: float) -> bool:
    """Return whether a loop has many operations, whose time is mostly the fixed cost of a call.

    Work on CPU tensors beside a GPU launches nothing, and is left to `host-code`.
    """
    if loop.operations < MIN_OPERATIONS:
        return False
    operation_s = sampled_s / max(1, context.training.steps) / loop.operations if loop.complete else 0.0
    if context.record.on_gpu:
        return 2 * loop.gpu_operations > loop.operations and operation_s <= MAX_LAUNCH_S
    return loop.mean_elements <= MAX_CPU_ELEMENTS and operation_s <= MAX_CPU_OPERATION_S


def _only_reads_back(context: Context, loop: PythonLoop) -> bool:
    """Return whether a loop fetches many values from the GPU and builds no graph.

    Such a loop is left to `sync-stall`.
    """
    calls = sum(call.count for call in context.calls("sync") if call.location in loop.lines)
    return not loop.graph_share and calls >= MANY_CALLS_A_STEP * context.loop.steps
