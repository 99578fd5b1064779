"""The Machine section: the GPUs, the job's limits, the model and the software."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from nbgpudiag.present.summary import describe_software
from nbgpudiag.present.table import Code, NamedValues, Row, Table
from nbgpudiag.record.model import Gpu, Machine, Model, Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import UNKNOWN, counted, duration, number, size

_GPU_HEAD = ("GPU", "Name", "State", "Memory", "Peak power", "Temperature", "Clock")


def build_tables(report: Report, sources: Mapping[str, str]) -> list[Table]:
    """A table of the GPUs, if there are any, and one of the host."""
    record = report.record
    tables = []
    if record.cards:
        rows = [_gpu_row(record, gpu) for gpu in record.cards]
        tables.append(Table("GPUs", _GPU_HEAD, rows))
    tables.append(_host_table(record))
    return tables


def _gpu_row(record: Record, gpu: Gpu) -> Row:
    readings = [reading for reading in record.readings if reading.card == gpu.index]
    name = gpu.name
    if gpu.mig:
        name += " (a MIG slice)"
    return (
        str(gpu.index),
        name,
        "in use" if gpu.in_use else "idle",
        size(gpu.memory_bytes),
        _describe_peak((reading.power_w for reading in readings), "W"),
        _describe_peak((reading.temperature_c for reading in readings), "°C"),
        _describe_peak((reading.clock_mhz for reading in readings), "MHz"),
    )


def _describe_peak(values: Iterable[float | None], unit: str) -> str:
    known = [value for value in values if value]
    if not known:
        return UNKNOWN
    return f"{number(max(known))} {unit}"


def _host_table(record: Record) -> Table:
    machine = record.machine
    facts: NamedValues = {
        "Model": _describe_model(record.model),
        "CPU cores": _describe_cores(machine),
    }
    if machine.torch_threads:
        facts["PyTorch threads"] = number(machine.torch_threads)
    if machine.throttled_s:
        facts["Paused by the quota"] = duration(machine.throttled_s)
    facts["Free memory"] = size(machine.memory_free_bytes)
    facts["Free in /dev/shm"] = size(machine.shm_free_bytes)
    if machine.local_folder:
        facts["Node-local folder"] = Code(machine.local_folder)
    facts["No CUDA"] = machine.no_cuda_reason
    facts["Software"] = describe_software(record)
    return Table.from_facts("Host", facts)


def _describe_model(model: Model) -> str:
    traits = []
    if model.parameters:
        traits.append(counted(model.parameters, "parameter"))
    if model.device:
        traits.append(f"on {model.device}")
    if model.autocast:
        traits.append("mixed precision")
    if model.compiled:
        traits.append("compiled")
    return ", ".join(traits)


def _describe_cores(machine: Machine) -> str:
    usable = number(machine.cores)
    if not machine.cores_limited_by:
        return usable
    on_host = machine.host_cores or UNKNOWN
    return f"{usable}, limited by {machine.cores_limited_by} ({on_host} on the host)"
