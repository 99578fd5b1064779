"""Which GPUs this process has, and who shares them: PyTorch's list and NVML's, matched by UUID."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import NamedTuple

import psutil
import torch

from nbgpudiag.measure.gpu import nvml
from nbgpudiag.record.model import Gpu

# The weight of the latest reading in the moving average of other processes' load. A higher weight follows a change
# sooner, and a lower one is less swayed by one burst.
LATEST_LOAD_WEIGHT = 0.25


class _TorchGpu(NamedTuple):
    gpu: Gpu
    uuid: str | None  # older versions of PyTorch give none


class GpuInventory:
    """The GPUs by PyTorch's index. Only `ask_torch` and `describe` may be called off the monitor's thread."""

    def __init__(self) -> None:
        self.devices: list[nvml.NvmlDevice] = []
        self._from_torch: dict[int, _TorchGpu] = {}
        self._from_nvml: dict[int, Gpu] = {}
        self._awaits_match = False

    def ask_torch(self) -> None:
        """Read PyTorch's list of GPUs. Call it on the training thread, once the user's code has initialized CUDA."""
        indexes = range(torch.cuda.device_count())
        self._from_torch = {index: _read_torch_gpu(index) for index in indexes}

    def ask_nvml(self) -> None:
        """Guess from the environment which of NVML's GPUs are PyTorch's. NVML must have been started."""
        self._use(nvml.visible_devices())
        self._awaits_match = True

    def match_by_uuid(self) -> None:
        """Correct the guess of `ask_nvml`, at the first call after PyTorch has listed its GPUs."""
        if not (self._awaits_match and self._from_torch):
            return
        guesses = {device.index: device for device in self.devices}
        devices = []
        for index, known in self._from_torch.items():
            device = nvml.find_by_uuid(index, known.uuid) if known.uuid else None
            if device is None:
                device = guesses.get(index)
            if device is not None:
                devices.append(device)
        self._use(devices)
        self._awaits_match = False

    def update_neighbours(self, used_indexes: list[int]) -> None:
        """Count the other processes on the GPUs that this process uses, and average their load."""
        for device in self.devices:
            if device.index not in used_indexes:
                continue
            neighbours = _read_neighbours(device)
            if neighbours.processes is None:
                continue
            gpu = self._from_nvml[device.index]
            self._from_nvml[device.index] = replace(
                gpu,
                other_processes=neighbours.processes,
                other_load=_smooth_load(gpu.other_load, neighbours.load),
            )

    def has_unknown_load(self, index: int) -> bool:
        """Whether other processes use this GPU, and NVML cannot tell their load from this job's."""
        gpu = self._from_nvml[index]
        return bool(gpu.other_processes) and gpu.other_load is None

    def describe(self, used_indexes: list[int]) -> tuple[Gpu, ...]:
        """Describe every GPU that PyTorch or NVML has listed, in order of index."""
        gpus = {index: known.gpu for index, known in self._from_torch.items()}
        for index, nvml_gpu in self._from_nvml.copy().items():
            torch_gpu = gpus.get(index)
            gpus[index] = nvml_gpu if torch_gpu is None else _combine(torch_gpu, nvml_gpu)
        return tuple(replace(gpus[index], in_use=index in used_indexes) for index in sorted(gpus))

    def _use(self, devices: list[nvml.NvmlDevice]) -> None:
        self.devices = devices
        self._from_nvml = {device.index: device.gpu for device in devices}


def explain_no_cuda(driver: nvml.Driver, visible_count: int) -> str | None:
    """Say why PyTorch cannot use a GPU that NVML shows, or return None if no obstacle is known.

    `visible_count` must be NVML's. For a MIG slice, PyTorch's own count starts CUDA, which breaks later forks.
    """
    needed_cuda = torch.version.cuda
    if not needed_cuda:
        return f"this PyTorch ({torch.__version__}) was built without CUDA"
    needed_major = re.split(r"\D", needed_cuda)[0]
    if driver.cuda_major and driver.cuda_major < int(needed_major):
        return f"this PyTorch needs CUDA {needed_cuda}, and the driver supports only CUDA {driver.cuda_major}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not visible_count and not torch.cuda.is_initialized():
        return f'CUDA_VISIBLE_DEVICES is "{visible}", which hides every card'
    return None


def _read_torch_gpu(index: int) -> _TorchGpu:
    properties = torch.cuda.get_device_properties(index)
    gpu = Gpu(
        index=index,
        name=properties.name,
        memory_bytes=properties.total_memory,
        mig="MIG" in properties.name,
        capability=properties.major + properties.minor / 10,
    )
    uuid = getattr(properties, "uuid", None)
    return _TorchGpu(gpu, str(uuid) if uuid else None)


def _combine(torch_gpu: Gpu, nvml_gpu: Gpu) -> Gpu:
    """Prefer PyTorch's figures: NVML may describe the whole GPU, which has more memory than this job's MIG slice."""
    return replace(
        nvml_gpu,
        name=torch_gpu.name,
        memory_bytes=torch_gpu.memory_bytes,
        mig=nvml_gpu.mig or torch_gpu.mig,
        capability=torch_gpu.capability,
    )


def _read_neighbours(device: nvml.NvmlDevice) -> nvml.Neighbours:
    own_pids = {os.getpid()}
    neighbours = device.read_neighbours(own_pids)
    if not neighbours.processes:
        return neighbours
    # The other processes may be this one's children, such as forked ranks. Listing those is slow, so it comes second.
    children = psutil.Process().children(recursive=True)
    own_pids.update(child.pid for child in children)
    return device.read_neighbours(own_pids)


def _smooth_load(average: float | None, latest: float | None) -> float | None:
    if average is None or latest is None:
        return latest
    return LATEST_LOAD_WEIGHT * latest + (1 - LATEST_LOAD_WEIGHT) * average
