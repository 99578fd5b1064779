"""A run's GPU utilization: reconciling NVML's late and coarse readings with the estimate from CUDA events."""

from __future__ import annotations

from dataclasses import replace

from nbgpudiag.measure.gpu.meter import LONGEST_PERIOD_S, NEGLIGIBLE_LOAD, UtilizationMeter
from nbgpudiag.record.model import COMPUTE_PHASES, Gpu, Record
from nbgpudiag.record.totals import Totals

# The events' estimate may correct NVML's figure only if the events can have missed less than this share of the run.
# A higher share would let an estimate that is too low pull down a sound measurement.
MAX_MISSED_SHARE = 0.05


def add_to(record: Record, meters: dict[int, UtilizationMeter], totals: Totals, ended: bool) -> Record:
    """Return `record` with the utilization of the model's GPU, and the load that other processes put on that GPU.

    `meters` are by GPU index, `totals` are those of the whole run, and `ended` says whether the run is over.
    """
    gpu = _find_main_gpu(record)
    if gpu is None:
        return record
    meter = meters.get(gpu.index, UtilizationMeter())
    measured = meter.mean(record.wall_s)
    if not record.on_gpu or not totals.seconds:
        return replace(record, gpu_utilization=measured)

    busy_s = sum(totals.busy.values())
    estimate = min(1.0, busy_s / totals.seconds)
    if measured is None:
        return _use_estimate(record, estimate, _explain_missing_figure(gpu, meter))

    # Events see the GPU as busy only while work is queued, so they miss kernels too short to build a backlog.
    missed_share = totals.idle_s(*COMPUTE_PHASES) / totals.seconds

    if gpu.other_processes and gpu.other_load is None:
        earlier_share = meter.longest_period_s / record.wall_s  # these readings may show the previous cell's work
        unexplained_load = measured - estimate - missed_share - earlier_share
        remaining_load = meter.lowest if ended else 0.0  # still there after this job's work had ended
        gpu = replace(gpu, other_load=max(0.0, unexplained_load, remaining_load))
        record = _replace_gpu(record, gpu)
    if gpu.other_load is not None and gpu.other_load > NEGLIGIBLE_LOAD:
        return _use_estimate(record, estimate, "NVML's figure includes another process")

    if missed_share < MAX_MISSED_SHARE:
        # Events are more exact at the run's two ends, so move towards the estimate as far as NVML can be wrong there.
        unread_share = meter.period_s / record.wall_s  # no reading covers the run's last period
        margin = unread_share * _worst_error(meter)
        return replace(record, gpu_utilization=_clamp(estimate, measured - margin, measured + margin))
    return replace(record, gpu_utilization=measured)


def _find_main_gpu(record: Record) -> Gpu | None:
    """The model's GPU or, for a model that is on none, a GPU in use. Failing that, the first GPU."""
    if record.on_gpu:
        _, _, number = (record.model.device or "").partition(":")
        index = int(number or 0)
        matches = [gpu for gpu in record.cards if gpu.index == index]
    else:
        matches = [gpu for gpu in record.cards if gpu.in_use]
    return next(iter(matches or record.cards), None)


def _replace_gpu(record: Record, changed: Gpu) -> Record:
    gpus = tuple(changed if gpu.index == changed.index else gpu for gpu in record.cards)
    return replace(record, cards=gpus)


def _use_estimate(record: Record, estimate: float, reason: str) -> Record:
    note = f"GPU utilization is estimated from CUDA events, as {reason}."
    return replace(
        record,
        gpu_utilization=estimate,
        utilization_estimated=True,
        notes=(*record.notes, note),
    )


def _explain_missing_figure(gpu: Gpu, meter: UtilizationMeter) -> str:
    if gpu.mig:
        return "NVML has none for a MIG slice"
    if meter.latest is not None and meter.latest_s < 2 * LONGEST_PERIOD_S:
        return "the run is too short for NVML's readings"
    if meter.covered_s:
        return "NVML stopped answering"
    return "NVML gave no readings"


def _worst_error(meter: UtilizationMeter) -> float:
    """The most by which the latest reading can differ from the utilization in the last period, for which it stands."""
    latest = meter.latest or 0.0
    return max(latest, 1 - latest)


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
