"""The headline figures below the verdict: utilization, memory, throughput and step time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbgpudiag.present.phases import VISIBLE_SHARE
from nbgpudiag.present.summary import gpus_in_use, model_is_on_cpu
from nbgpudiag.present.tokens import main_rate
from nbgpudiag.record.model import Record
from nbgpudiag.record.ranks import throughput
from nbgpudiag.record.totals import main_stage, steady, whole
from nbgpudiag.record.units import UNKNOWN, duration, number, percent, size


@dataclass(frozen=True)
class Figure:
    """A formatted value and its name. Only HTML shows the `hint`, in small print; text has `scope` instead."""

    value: str
    name: str
    hint: str = ""
    scope: str = ""

    def __str__(self) -> str:
        return f"{self.value} {self.name} {self.scope}".rstrip()


def build_figures(record: Record) -> list[Figure]:
    """The figures in the order shown. Without a GPU, the CPU's use takes the place of the GPU's two figures."""
    period = "during the warm-up" if main_stage(record) == "warm-up" and steady(record).steps else "after the warm-up"
    rate = Figure(number(throughput(record)), "samples/s", main_rate(record) or period)
    step_time = Figure(duration(steady(record).step_s), "a step", "one batch, on average")
    if record.outcome == "failed" and whole(record).steps == 1:  # the error may have cut it short
        rate = Figure(UNKNOWN, rate.name, "the cell failed too early")
        step_time = Figure(UNKNOWN, step_time.name, "the cell failed too early")
    if not record.cards:
        return [_cpu_use(record), rate, step_time]
    return [_gpu_use(record), _gpu_memory(record), rate, step_time]


def _gpu_use(record: Record) -> Figure:
    share = record.gpu_utilization
    value = percent(share)
    hint = "share of the whole run"
    if share is None:
        return Figure(value, "GPU busy", hint)
    if record.utilization_estimated:
        value = f"≈ {value}"
        hint = "whole run, by CUDA events"
    did_some_work = share > 0 or record.on_gpu  # NVML rounds a small load down to zero
    if did_some_work and share < VISIBLE_SHARE:
        value = "< 1 %"
    return Figure(value, "GPU busy", hint, scope="over the whole run")


def _gpu_memory(record: Record) -> Figure:
    """The peak on the first GPU in use: by PyTorch's allocator once the run has ended, or else by NVML's readings."""
    candidates = gpus_in_use(record) or record.cards
    gpu = candidates[0]
    used_bytes = []
    for reading in record.readings:
        if reading.card == gpu.index and reading.memory_bytes is not None:
            used_bytes.append(reading.memory_bytes)
    peak_bytes = max(used_bytes, default=record.model.gpu_peak_bytes)

    hint = "peak"
    if record.memory and record.memory.gpu == gpu.index and record.memory.peak_bytes is not None:
        peak_bytes = record.memory.peak_bytes
        hint = "this run's peak"
    if gpu.memory_bytes:
        hint += f", of {size(gpu.memory_bytes)}"
    if len(record.cards) > 1:
        hint += f" on GPU {gpu.index}"
    return Figure(size(peak_bytes), "GPU memory", hint)


def _cpu_use(record: Record) -> Figure:
    core_seconds = 0.0
    covered_s = 0.0
    for reading in record.readings:
        if reading.cpu_cores is not None:
            core_seconds += reading.cpu_cores * reading.seconds
            covered_s += reading.seconds

    value = UNKNOWN
    if covered_s:
        value = number(min(core_seconds / covered_s, record.machine.cores or math.inf))
        if record.machine.cores:
            value += f" of {number(record.machine.cores)}"
    hint = "there is no GPU here" if model_is_on_cpu(record) else "no readings from this GPU"
    if record.machine.no_cuda_reason:
        hint = "PyTorch cannot use the GPU"
    return Figure(value, "CPU cores busy", hint)
