"""The one gateway to NVML, NVIDIA's management library. A value that NVML cannot give is None."""

from __future__ import annotations

import os
import time
from typing import Any, NamedTuple

import pynvml

from nbgpudiag.record.model import Gpu

# Bits of NVML's mask of reasons for a lowered clock rate.
_POWER_CAP = 0x4
_HARDWARE_SLOWDOWN = 0x8
_SOFTWARE_THERMAL_SLOWDOWN = 0x20
_HARDWARE_THERMAL_SLOWDOWN = 0x40
_POWER_BRAKE = 0x80
_HEAT_OR_BRAKE = _HARDWARE_SLOWDOWN | _SOFTWARE_THERMAL_SLOWDOWN | _HARDWARE_THERMAL_SLOWDOWN | _POWER_BRAKE

# The power cap is active under most healthy heavy loads: a stock T4 then runs at under 60 % of its maximum clock rate.
# So a cap counts as throttling only if it has been lowered, and the clock rate is below this share of the maximum.
# A higher share would report the mild caps that many sites set, and a lower one would miss a tight cap.
LOW_CLOCK_SHARE = 0.7
# How far back to ask for other processes' utilization: two of NVML's longest averaging periods.
PROCESS_HISTORY_S = 2
_MPS_SERVER = "nvidia-cuda-mps-server"  # the process of NVIDIA's Multi-Process Service


class Driver(NamedTuple):
    """The installed NVIDIA driver."""

    version: str | None
    cuda_major: int | None  # the newest major version of CUDA that it supports


class Sensors(NamedTuple):
    """The slowly changing fields of a `Reading`."""

    memory_bytes: int | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    clock_mhz: float | None = None
    throttled: float | None = None  # 1.0 or 0.0, so that its mean is a share of the time


class Neighbours(NamedTuple):
    """The processes on a GPU that do not belong to this job."""

    processes: int | None
    load: float | None  # their utilization from 0 to 1, if NVML can tell it from this job's


def start() -> bool:
    """Initialize NVML, and return whether that worked. Match each success with a call of `stop`."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def stop() -> None:
    """Release what `start` took."""
    _query("nvmlShutdown")


def gpu_count() -> int:
    """Count the machine's GPUs, including those that CUDA_VISIBLE_DEVICES hides."""
    return _query("nvmlDeviceGetCount") or 0


def read_driver() -> Driver:
    """Read the driver's versions."""
    cuda_version = _query("nvmlSystemGetCudaDriverVersion_v2")  # 1000 × major + 10 × minor
    return Driver(
        version=_query("nvmlSystemGetDriverVersion"),
        cuda_major=None if cuda_version is None else cuda_version // 1000,
    )


class NvmlDevice:
    """One GPU as NVML sees it. `index` is PyTorch's number for the GPU, which may differ from NVML's."""

    def __init__(self, index: int, handle: Any) -> None:
        self.index = index
        self._handle = handle
        self.gpu = self._describe()

    def read_utilization(self) -> float | None:
        """Read the share of NVML's last averaging period in which a kernel of any process ran."""
        rates = self._query("nvmlDeviceGetUtilizationRates")
        return rates.gpu / 100 if rates else None

    def read_sensors(self) -> Sensors:
        """Read memory use, power, temperature and clock rate."""
        memory = self._query("nvmlDeviceGetMemoryInfo")
        power_mw = self._query("nvmlDeviceGetPowerUsage")
        clock_mhz = self._query("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM)
        throttled = self._is_throttled(clock_mhz)
        return Sensors(
            memory_bytes=memory.used if memory else None,
            power_w=None if power_mw is None else power_mw / 1000,
            temperature_c=self._read_temperature_c(),
            clock_mhz=clock_mhz,
            throttled=None if throttled is None else float(throttled),
        )

    def read_energy_j(self) -> float | None:
        """Read the energy drawn since the driver was loaded. Cards before Volta, and MIG slices, have no counter."""
        millijoules = self._query("nvmlDeviceGetTotalEnergyConsumption")
        return None if millijoules is None else millijoules / 1000

    def read_neighbours(self, own_pids: set[int]) -> Neighbours:
        """Find the other processes on this GPU. One of `own_pids` must be known to use the GPU."""
        processes = self._query("nvmlDeviceGetComputeRunningProcesses")
        if processes is None:
            return Neighbours(processes=None, load=None)
        pids = {process.pid for process in processes}
        if pids.isdisjoint(own_pids):
            # In a container NVML gives the host's process ids. One of them is this process, but which is unknown.
            return Neighbours(processes=max(0, len(pids) - 1), load=None)
        server_pids = set(filter(_is_mps_server, pids - own_pids))
        other_pids = pids - own_pids - server_pids
        if not other_pids:
            return Neighbours(processes=0, load=0.0)
        if server_pids:  # NVML gives the load of all of its clients, this job included, as the server's
            return Neighbours(processes=len(other_pids), load=None)
        return Neighbours(processes=len(other_pids), load=self._read_load(other_pids, pids))

    def read_process_memory(self) -> dict[int, int | None] | None:
        """Read the bytes that each process holds on this GPU, by its id."""
        processes = self._query("nvmlDeviceGetComputeRunningProcesses")
        if processes is None:
            return None
        return {process.pid: process.usedGpuMemory for process in processes}

    def _query(self, function_name: str, *args: Any) -> Any:
        return _query(function_name, self._handle, *args)

    def _describe(self) -> Gpu:
        memory = self._query("nvmlDeviceGetMemoryInfo")
        compute_mode = self._query("nvmlDeviceGetComputeMode")
        return Gpu(
            index=self.index,
            name=self._query("nvmlDeviceGetName") or "GPU",
            memory_bytes=memory.total if memory else None,
            mig=self._is_mig(),
            max_clock_mhz=self._query("nvmlDeviceGetMaxClockInfo", pynvml.NVML_CLOCK_SM),
            capability=self._read_capability(),
            exclusive=compute_mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        )

    def _is_mig(self) -> bool:
        """Whether this is a MIG slice, or a GPU that is divided into slices."""
        modes = self._query("nvmlDeviceGetMigMode")
        if modes:
            current_mode, _pending_mode = modes
            if current_mode:
                return True
        return bool(self._query("nvmlDeviceIsMigDeviceHandle"))

    def _read_capability(self) -> float | None:
        capability = self._query("nvmlDeviceGetCudaComputeCapability")
        if not capability:
            return None
        major, minor = capability
        return float(major + minor / 10)

    def _read_temperature_c(self) -> float | None:
        temperature_c: float | None = self._query("nvmlDeviceGetTemperatureV", pynvml.NVML_TEMPERATURE_GPU)
        if temperature_c is None:  # older drivers have only the function that CUDA 14 removes
            temperature_c = self._query("nvmlDeviceGetTemperature", pynvml.NVML_TEMPERATURE_GPU)
        return temperature_c

    def _is_throttled(self, clock_mhz: int | None) -> bool | None:
        reasons = self._query("nvmlDeviceGetCurrentClocksEventReasons")
        if reasons is None:  # older drivers have the function under its earlier name
            reasons = self._query("nvmlDeviceGetCurrentClocksThrottleReasons")
        if reasons is None:
            return None
        if reasons & _HEAT_OR_BRAKE:
            return True
        max_clock_mhz = self.gpu.max_clock_mhz
        if reasons & _POWER_CAP and clock_mhz and max_clock_mhz:
            return clock_mhz < LOW_CLOCK_SHARE * max_clock_mhz and self._power_limit_is_lowered()
        return False

    def _power_limit_is_lowered(self) -> bool:
        enforced_mw = self._query("nvmlDeviceGetEnforcedPowerLimit")
        default_mw = self._query("nvmlDeviceGetPowerManagementDefaultLimit")
        return bool(enforced_mw and default_mw and enforced_mw < default_mw)

    def _read_load(self, wanted_pids: set[int], all_pids: set[int]) -> float | None:
        since_us = int((time.time() - PROCESS_HISTORY_S) * 1e6)
        samples = self._query("nvmlDeviceGetProcessUtilization", since_us)
        if not samples:
            return None
        percent_by_pid: dict[int, int] = {}
        for sample in samples:
            if sample.pid not in all_pids:  # some drivers mix the host's process ids with the container's
                return None
            if sample.pid in wanted_pids:
                percent_by_pid[sample.pid] = sample.smUtil
        return min(1.0, sum(percent_by_pid.values()) / 100)


def find_by_uuid(index: int, uuid: str) -> NvmlDevice | None:
    """Find the GPU or MIG slice that PyTorch calls `index`. PyTorch's UUIDs lack the prefix that NVML's have."""
    for prefix in ("GPU", "MIG"):
        handle = _query("nvmlDeviceGetHandleByUUID", f"{prefix}-{uuid}")
        if handle:
            return NvmlDevice(index, handle)
    return None


def visible_devices() -> list[NvmlDevice]:
    """List the GPUs in the order of CUDA_VISIBLE_DEVICES: the best guess until PyTorch has given their UUIDs."""
    handles = [_query("nvmlDeviceGetHandleByIndex", index) for index in range(gpu_count())]
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is not None:
        handles = _select_handles(setting, handles)
    return [NvmlDevice(index, handle) for index, handle in enumerate(handles) if handle]


def _is_mps_server(pid: int) -> bool:
    program: str = _query("nvmlSystemGetProcessName", pid) or ""
    return program.endswith(_MPS_SERVER)


def _select_handles(setting: str, handles: list[Any]) -> list[Any]:
    """Apply a value of CUDA_VISIBLE_DEVICES. As in CUDA, an entry that names no GPU ends the list."""
    if not setting:
        return []
    selected = []
    for entry in setting.split(","):
        handle = _find_handle(entry.strip(), handles)
        if not handle:
            break
        selected.append(handle)
    return selected


def _find_handle(entry: str, handles: list[Any]) -> Any:
    """Look up a GPU's number, the start of a GPU's UUID, or the whole UUID of a MIG slice."""
    if entry.isdigit():
        if int(entry) < len(handles):
            return handles[int(entry)]
    elif entry:
        for handle in filter(None, handles):
            uuid = _query("nvmlDeviceGetUUID", handle) or ""
            if uuid.startswith(entry):
                return handle
    return _query("nvmlDeviceGetHandleByUUID", entry)


def _query(function_name: str, *args: Any) -> Any:
    """Call an NVML function. The result is None if the call fails, or if this pynvml lacks the function."""
    try:
        return getattr(pynvml, function_name)(*args)
    except (pynvml.NVMLError, AttributeError, UnicodeDecodeError):  # driver 555 under WSL gives a garbled name
        return None
