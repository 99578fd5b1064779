"""The one gateway to NVML. Whatever it cannot say is None."""

from __future__ import annotations

import os
import time
from typing import Any

import pynvml

from nbgpudiag.record.model import Gpu

_HEAT_OR_BRAKE = 0x8 | 0x20 | 0x40 | 0x80
_POWER_CAP = 0x4  # on in most healthy heavy loads, so it counts only with a much lower clock
_LOW_CLOCK = 0.7


def _ask(function: str, *args: Any) -> Any:
    try:
        return getattr(pynvml, function)(*args)
    except (pynvml.NVMLError, AttributeError):
        return None


def start() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def stop() -> None:
    _ask("nvmlShutdown")


def card_count() -> int:
    return _ask("nvmlDeviceGetCount") or 0


def driver() -> tuple[str | None, int | None]:
    """The driver's version, and the newest major version of CUDA that it supports."""
    cuda = _ask("nvmlSystemGetCudaDriverVersion_v2")
    return _ask("nvmlSystemGetDriverVersion"), cuda and cuda // 1000


class Device:
    """One card. `index` is PyTorch's."""

    def __init__(self, index: int, handle: Any) -> None:
        self.index, self._handle = index, handle
        mode = _ask("nvmlDeviceGetMigMode", handle)
        memory = _ask("nvmlDeviceGetMemoryInfo", handle)
        capability = _ask("nvmlDeviceGetCudaComputeCapability", handle)
        self.card = Gpu(
            index,
            _ask("nvmlDeviceGetName", handle) or "GPU",
            memory.total if memory else None,
            mig=bool(mode and mode[0]) or bool(_ask("nvmlDeviceIsMigDeviceHandle", handle)),
            max_clock_mhz=_ask("nvmlDeviceGetMaxClockInfo", handle, pynvml.NVML_CLOCK_SM),
            capability=capability[0] + capability[1] / 10 if capability else None,
            exclusive=_ask("nvmlDeviceGetComputeMode", handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        )

    def utilization(self) -> float | None:
        rates = _ask("nvmlDeviceGetUtilizationRates", self._handle)
        return rates.gpu / 100 if rates else None

    def condition(self) -> dict[str, float | None]:
        """The slowly changing fields of a `Reading`."""
        handle, top = self._handle, self.card.max_clock_mhz
        memory, power = _ask("nvmlDeviceGetMemoryInfo", handle), _ask("nvmlDeviceGetPowerUsage", handle)
        clock = _ask("nvmlDeviceGetClockInfo", handle, pynvml.NVML_CLOCK_SM)
        reasons = _ask("nvmlDeviceGetCurrentClocksEventReasons", handle)
        if reasons is None:
            reasons = _ask("nvmlDeviceGetCurrentClocksThrottleReasons", handle)
        slowing = _HEAT_OR_BRAKE | (_POWER_CAP if clock and top and clock < _LOW_CLOCK * top else 0)
        return {
            "memory_bytes": memory.used if memory else None,
            "power_w": None if power is None else power / 1000,
            "temperature_c": _ask("nvmlDeviceGetTemperature", handle, pynvml.NVML_TEMPERATURE_GPU),
            "clock_mhz": clock,
            "throttled": None if reasons is None else float(bool(reasons & slowing)),
        }

    def neighbours(self, ours: set[int], on_card: bool) -> tuple[int | None, float | None]:
        """How many other processes hold the card, and their load if NVML can tell it from ours."""
        processes = _ask("nvmlDeviceGetComputeRunningProcesses", self._handle)
        if processes is None:
            return None, None
        pids = {process.pid for process in processes}
        if on_card and not pids & ours:  # in a container these are the host's ids, and one of them is ours
            return max(0, len(pids) - 1), None
        if not (others := pids - ours):
            return 0, 0.0
        recent = _ask("nvmlDeviceGetProcessUtilization", self._handle, int((time.time() - 2) * 1e6))
        if not recent or any(sample.pid not in pids for sample in recent):  # some drivers mix the two kinds of id
            return len(others), None
        return len(others), min(1.0, sum({s.pid: s.smUtil for s in recent if s.pid in others}.values()) / 100)


def by_uuid(index: int, uuid: str) -> Device | None:
    handle = _ask("nvmlDeviceGetHandleByUUID", f"GPU-{uuid}") or _ask("nvmlDeviceGetHandleByUUID", f"MIG-{uuid}")
    return Device(index, handle) if handle else None


def visible() -> list[Device]:
    """The cards as CUDA_VISIBLE_DEVICES lists them: the best guess until PyTorch has named their UUIDs."""
    handles = [_ask("nvmlDeviceGetHandleByIndex", index) for index in range(card_count())]
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = handles if names is None else []
    for name in map(str.strip, names.split(",")) if names else ():
        if name.isdigit():
            matches = handles[int(name) : int(name) + 1]
        else:
            matches = [h for h in handles if h and name and (_ask("nvmlDeviceGetUUID", h) or "").startswith(name)]
        if not (handle := matches[0] if matches else _ask("nvmlDeviceGetHandleByUUID", name)):
            break
        chosen.append(handle)
    return [Device(index, handle) for index, handle in enumerate(chosen) if handle]
