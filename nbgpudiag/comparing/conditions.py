"""The conditions under which a run was made, in words, so that those of two runs can be held side by side."""

from __future__ import annotations

from collections import Counter

from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import time_weighted_mean
from nbgpudiag.record.units import number

LEAST_THROTTLED_SHARE = 0.1  # a card at full load touches its power limit now and then
LEAST_OTHER_LOAD = 0.05  # a desktop's own drawing stays below this

GPU = "GPU"
GPU_SHARED = "Others use the GPU"
GPU_THROTTLED = "GPU throttled"
PARAMETERS = "Parameters"
SOURCE = "Measured by"


def describe_conditions(record: Record) -> dict[str, str]:
    """Return the conditions by name. One that the record does not tell is left out."""
    machine = record.machine
    model = record.model
    facts: dict[str, object] = {
        SOURCE: "torch.profiler" if record.from_trace else "nbgpudiag",
        "Device": model.device.partition(":")[0] if model.device else None,
        **_describe_gpus(record),
        "Ranks": record.member.world_size if record.member else 1,
        "CPU cores": number(machine.cores) if machine.cores else None,
        "PyTorch threads": machine.torch_threads,
        **machine.versions,
        PARAMETERS: model.parameters,
        "Mixed precision": model.autocast,
        "Compiled": model.compiled,
        **_describe_loader(record),
        "Data folder": record.storage.folder if record.storage else None,
    }
    return {name: _in_words(value) for name, value in facts.items() if value is not None}


def _describe_gpus(record: Record) -> dict[str, object]:
    gpus = [gpu for gpu in record.cards if gpu.in_use]
    if not gpus:
        return {}
    names = Counter(f"{gpu.name} (a MIG slice)" if gpu.mig else gpu.name for gpu in gpus)
    loads = [gpu.other_load for gpu in gpus if gpu.other_load is not None]
    indices = {gpu.index for gpu in gpus}
    throttled = time_weighted_mean((reading for reading in record.readings if reading.card in indices), "throttled")
    return {
        GPU: ", ".join(name if count == 1 else f"{count} × {name}" for name, count in names.items()),
        GPU_SHARED: max(loads) >= LEAST_OTHER_LOAD if loads else None,
        GPU_THROTTLED: None if throttled is None else throttled >= LEAST_THROTTLED_SHARE,
    }


def _describe_loader(record: Record) -> dict[str, object]:
    loader = main_loader(record)
    if not loader:
        return {}
    if record.from_trace:  # which tells only whether there are workers
        return {"Loads in workers": loader.num_workers > 0}
    return {
        "Data set": loader.dataset,
        "Workers": loader.num_workers,
        "Pinned memory": loader.pin_memory,
        "Persistent workers": loader.persistent_workers,
    }


def _in_words(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)
