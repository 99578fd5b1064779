"""How much of a step's computing a lower precision can save: measured by layer, or bounded from the ordinary run."""

from __future__ import annotations

from nbgpudiag.diagnose.precision_advice import HALF_PRECISION_SPEEDUP
from nbgpudiag.record.graph_work import GraphWork
from nbgpudiag.record.layers import LayerProfile
from nbgpudiag.record.model import COMPUTE_PHASES, Record
from nbgpudiag.record.totals import steady

# A bound must hold on any GPU with tensor cores. The slowest in common use, the T4, is rated at 8 TFLOP/s and 320 GB/s.
SLOWEST_FLOPS_PER_S = 4e12
SLOWEST_BYTES_PER_S = 2e11
# Such GPUs do 12 or more float32 operations in the time that they move one byte.
LEAST_FLOPS_PER_BYTE = 10


def most_saved_share(record: Record, *, halves_tensors: bool) -> float:
    """Return the largest share of a step's computing that tensor cores could save. The optimizer never gains.

    Autocast also `halves_tensors`, which speeds up other operations. TF32 does not.
    """
    loop = steady(record)
    computing_s = loop.seconds_in(*COMPUTE_PHASES)
    if not computing_s:
        return 1.0
    passes_s = loop.seconds_in("forward", "backward") / loop.steps
    saved_s = passes_s
    work = record.graph_work
    if work and len(record.models) <= 1:
        # A backward pass takes at least as long as its forward pass. The rest of that is not in the graph.
        unseen_s = max(0.0, loop.phases["forward"] - loop.phases["backward"]) / loop.steps
        saved_s = unseen_s + _most_saved_in_graph_s(work, passes_s - unseen_s, halves_tensors)
    return saved_s * loop.steps / computing_s


def _most_saved_in_graph_s(work: GraphWork, graph_s: float, halves_tensors: bool) -> float:
    """The smaller of two bounds: by the graph's share of such work, and by that work's time on a slow GPU."""
    if work.matrix_flops is None or work.matrix_bytes is None:
        return graph_s
    other_bytes = work.halved_bytes / 2 if halves_tensors else 0.0
    matrix_bytes = max(work.matrix_bytes, work.matrix_flops / LEAST_FLOPS_PER_BYTE)
    all_bytes = matrix_bytes + work.halved_bytes + work.kept_bytes
    by_share_s = graph_s * (matrix_bytes + other_bytes) / max(1.0, all_bytes)
    matrix_s = max(work.matrix_bytes / SLOWEST_BYTES_PER_S, work.matrix_flops / SLOWEST_FLOPS_PER_S)
    return min(by_share_s, matrix_s + other_bytes / SLOWEST_BYTES_PER_S)


def saved_by_autocast_s(record: Record) -> float | None:
    """Return the GPU's seconds that autocast would save in a step, or None until the layers have been measured."""
    profile = _usable_profile(record)
    if profile is None or profile.matrix_share is None:
        return None
    matrix_s = profile.matrix_share * profile.step_s
    saved_s = matrix_s * (1 - 1 / (profile.half_matmul_speedup or HALF_PRECISION_SPEEDUP))
    work = record.graph_work
    if work and profile.memory_bytes_per_s:
        other_s = max(0.0, sum(model.seconds for model in profile.models) + profile.loss_s - matrix_s)
        all_bytes = work.halved_bytes + work.kept_bytes
        halved_s = min(other_s * work.halved_bytes / max(1, all_bytes), work.halved_bytes / profile.memory_bytes_per_s)
        saved_s += halved_s / 2 - work.cast_bytes / profile.memory_bytes_per_s
    return saved_s


def saved_by_tf32_s(record: Record) -> float | None:
    """Return the GPU's seconds that TF32 would save in a step, or None unless the layers' profile tells."""
    profile = _usable_profile(record)
    if profile is None or profile.float32_matmul_share is None:
        return None
    if not profile.float32_matmul_share:
        return 0.0
    if profile.tf32_matmul_speedup is None:
        return None
    return profile.float32_matmul_share * profile.step_s * (1 - 1 / profile.tf32_matmul_speedup)


def _usable_profile(record: Record) -> LayerProfile | None:
    """Return the profile by layer, if it can tell what a lower precision would save.

    The profile of a compiled model is that of another program, and uncounted operations may be matrix work.
    """
    profile = record.layers
    if profile is None or profile.uncounted or record.model.compiled or record.compiling or not record.on_gpu:
        return None
    return profile
