"""What a larger batch, local data, pinning and lower precision do to the model of a step."""

from __future__ import annotations

from dataclasses import replace

from nbgpudiag.diagnose import loop_work
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.diagnose.matrix_share import most_saved_share
from nbgpudiag.diagnose.samples import total_s
from nbgpudiag.diagnose.supply import supply
from nbgpudiag.diagnose.thresholds import MANY_CALLS_A_STEP
from nbgpudiag.diagnose.worker_gain import SHARED_BYTES_PER_S
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import steady
from nbgpudiag.record.vocabulary import Activity, FindingKind
from nbgpudiag.whatif.step_model import StepModel

# What a step costs whatever its batch size.
COPY_LATENCY_S = 1e-4
FETCH_LATENCY_S = 2e-4  # the DataLoader's own calls, and those that collate and pin
MOST_FETCH_LATENCY_SHARE = 3 / 4  # of making a batch; some of it is always per sample
KERNEL_FLOOR = 1 / 8  # the shortest that a kernel runs, as a share of the time to launch it

# Round figures for a current server.
LOCAL_FILE_S = 1e-4  # opening a file on local disk from Python, and reading its header
LOCAL_BYTES_PER_S = 2e9
PINNED_GAIN = 2.2  # a pinned copy over a pageable one
HOST_BYTES_PER_S = 8e9  # copying a batch into pinned memory, at best
# Waiting for a network drive costs CPU time too: its client's, and that of cold caches after each wait. Measured
# against the time waited, on a FUSE mount with delays of 2 to 5 ms.
WAITING_CPU_SHARE = 0.08
MOST_WAITING_CPU_SHARE = 0.8  # of a batch's CPU time; collating always remains

_GROWS_IN_DOUBT = (FindingKind.HOST_CODE, FindingKind.SYNC_STALL, FindingKind.UNEXPLAINED)
_NOT_STORAGE = (Activity.SLEEP, Activity.NETWORK)


def with_batch(step: StepModel, record: Record, times: float) -> StepModel | None:
    """Return the step with `times` as many samples. None for a model that recompiles, whose cost is not the step's."""
    share_by_finding = {finding.id: finding.share or 0.0 for finding in diagnose(record)}
    if FindingKind.RECOMPILING in share_by_finding:
        return None
    context = Context(record)
    per_sample_s, per_pair_s = _host_work_that_grows(step, context)
    if not step.best_case:
        in_doubt_s = sum(share_by_finding.get(kind, 0.0) for kind in _GROWS_IN_DOUBT) * (steady(record).step_s or 0.0)
        per_sample_s = max(per_sample_s, min(in_doubt_s, step.launching_s + step.host_s))
    more_host_s = per_sample_s * (times - 1) + per_pair_s * (times**2 - 1)
    return replace(
        step,
        launching_s=step.launching_s + more_host_s,
        making_s=_grown(step.making_s, min(FETCH_LATENCY_S, MOST_FETCH_LATENCY_SHARE * step.making_s), times),
        waiting_s=step.waiting_s * times,
        pinning_s=step.pinning_s * times,
        sending_s=step.sending_s + step.batch_bytes * (times - 1) / SHARED_BYTES_PER_S,
        copying_s=_grown(step.copying_s, _copy_latency_s(step, context), times),
        kernels_s=_grown(step.kernels_s, max(step.launching_s * KERNEL_FLOOR, step.updating_s), times),
        samples=step.samples * times,
        batch_bytes=step.batch_bytes * times,
        epoch_steps=max(1.0, step.epoch_steps / times),
    )


def batch_lengthens_a_loop(record: Record) -> bool:
    """Whether a costly Python loop is known to run over the batch's samples, or pairs of them."""
    return any(cost.loop.follows_batch for cost in loop_work.costs(Context(record)))


def _grown(seconds: float, fixed_s: float, times: float) -> float:
    fixed_s = min(seconds, fixed_s)
    return fixed_s + (seconds - fixed_s) * times


def _is_per_sample(calls_a_step: float, step: StepModel) -> bool:
    return calls_a_step >= max(MANY_CALLS_A_STEP, step.samples)


def _copy_latency_s(step: StepModel, context: Context) -> float:
    return 0.0 if _is_per_sample(context.calls_per_step("transfer"), step) else COPY_LATENCY_S


def _host_work_that_grows(step: StepModel, context: Context) -> tuple[float, float]:
    """Return the host's seconds in a step that grow with the batch, and those that grow with its square."""
    per_sample_s = 0.0
    per_pair_s = 0.0
    for cost in loop_work.costs(context):
        follows_batch = cost.loop.follows_batch
        if step.best_case and follows_batch:
            per_sample_s += context.per_step(cost.seconds)
        elif not step.best_case and follows_batch is not False:
            per_pair_s += context.per_step(cost.seconds)

    # A line that reads each sample back from the GPU grows with all of its work, not only with its waits.
    steps = context.loop.steps or 1
    calls = [call for call in context.calls("sync") if _is_per_sample(call.count / steps, step)]
    lines = {call.location for call in calls}
    on_lines_s = total_s(sample for sample in context.samples if sample.location in lines)
    reading_back_s = (on_lines_s - sum(call.blocked_s for call in calls)) / steps
    per_sample_s = max(per_sample_s, reading_back_s - per_pair_s)

    if not step.on_gpu and not step.best_case:  # more may be arithmetic than the count of parameters shows
        per_sample_s = max(per_sample_s, (step.launching_s - step.kernels_s) / 2)
    return per_sample_s, per_pair_s


def with_local_data(step: StepModel, record: Record) -> StepModel:
    """Return the step without its waits for storage, and without the CPU time that they cost."""
    making_s = step.making_s - min(WAITING_CPU_SHARE * step.waiting_s, MOST_WAITING_CPU_SHARE * step.making_s)
    samples = supply(Context(record)).samples
    sampled_s = total_s(samples)
    if not sampled_s:
        return replace(step, waiting_s=0.0, making_s=making_s)

    # The stack samples bound what is left: all but reading, and a local read in its place.
    scale = (step.making_s + step.waiting_s) / sampled_s
    rest_s = scale * total_s(sample for sample in samples if sample.activity != Activity.READ)
    other_waits_s = scale * total_s(sample for sample in samples if sample.activity in _NOT_STORAGE)
    files = (record.storage and record.storage.files_per_batch) or step.samples
    reading_s = files * LOCAL_FILE_S + step.batch_bytes / LOCAL_BYTES_PER_S
    return replace(step, waiting_s=min(step.waiting_s, other_waits_s), making_s=min(making_s, rest_s + reading_s))


def with_pinning(step: StepModel, record: Record) -> StepModel:
    """Return the step with pinned batches and non-blocking copies. Copies of other tensors stay as they are."""
    loader = main_loader(record)
    if loader is None:
        return step
    context = Context(record)
    calls = context.calls("transfer")
    pageable_bytes = sum(call.pageable_bytes for call in calls) / (context.loop.steps or 1)
    if loader.pin_memory:  # what is still pageable does not come straight from the loader
        return step if pageable_bytes else replace(step, blocking=False)
    batch_share = min(1.0, step.batch_bytes / pageable_bytes) if pageable_bytes else 1.0
    pinned_s = batch_share * max(0.0, step.copying_s - COPY_LATENCY_S)
    # Most of a pageable copy is a copy within the host, as pinning is. So pinning may take as long.
    pinning_s = step.batch_bytes / HOST_BYTES_PER_S
    if not step.best_case:
        pinning_s = max(pinning_s, pinned_s)
    return replace(
        step,
        blocking=batch_share < 1 / 2,
        copying_s=step.copying_s - pinned_s + pinned_s / PINNED_GAIN,
        pinning_s=pinning_s,
    )


def with_quicker_matrix_work(step: StepModel, record: Record, gain: float, *, halves_tensors: bool) -> StepModel:
    """Return the step whose single-precision matrix products and convolutions are `gain` times as fast.

    A trace tells their share of the kernels' time. Without one, the run gives only an upper bound on the saving.
    """
    kernels = record.kernels
    if kernels and kernels.kernel_s:
        saved_share = (1 - 1 / gain) * kernels.single_s / kernels.kernel_s
    elif step.best_case:
        saved_share = min(1 - 1 / gain, most_saved_share(record, halves_tensors=halves_tensors))
    else:
        saved_share = 0.0
    return replace(step, kernels_s=step.kernels_s * (1 - saved_share))


def with_shorter_kernels(step: StepModel, saved_s: float) -> StepModel:
    """Return the step whose kernels take `saved_s` less. Each kernel keeps its least length."""
    least_s = min(step.kernels_s, step.launching_s * KERNEL_FLOOR)
    return replace(step, kernels_s=max(least_s, step.kernels_s - saved_s))
