"""NVML's raw answers for an idle and a busy card, and what nbgpudiag makes of them."""

import ctypes
import json
import os
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pynvml
import torch

from benchmarks.gpu_check.steps import Step
from nbgpudiag.measure.gpu import nvml
from nbgpudiag.record.units import size
from tests.measure.kernel_loops import launch_kernel

STATE_S = 3.0  # NVML averages over up to a second, so only the last readings of each state are judged
READINGS = 15  # of each state
KERNEL_S = 0.05  # far below the watchdog of a card that drives a display
UTILIZATION_TOLERANCE = 0.1


class Binding:
    """Stands in for `pynvml`, and passes each call of an NVML function to `answer`."""

    def __init__(self, answer):
        self._answer = answer

    def __getattr__(self, name):
        return partial(self._answer, name) if name.startswith("nvml") else getattr(pynvml, name)


def as_json(value):
    if isinstance(value, ctypes.Structure):
        return {name: as_json(getattr(value, name)) for name, *_ in value._fields_}
    if isinstance(value, pynvml.nvmlFriendlyObject):
        return {name: as_json(field) for name, field in vars(value).items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value if isinstance(value, int | float | str | None) else repr(value)


def read_all(handle, pid):
    device = nvml.NvmlDevice(0, handle)
    return SimpleNamespace(
        gpu=device.gpu,
        utilization=device.read_utilization(),
        sensors=device.read_sensors(),
        energy_j=device.read_energy_j(),
        neighbours=device.read_neighbours({pid}),
    )


def record_answers(handle):
    """Return NVML's answer to each function that nbgpudiag calls: a `value`, or the code of an `error`."""
    answers = {}

    def ask(name, *arguments):
        try:
            value = getattr(pynvml, name)(*arguments)
        except pynvml.NVMLError as error:
            answers[name] = {"error": error.value}
            raise
        answers[name] = {"value": as_json(value)}
        return value

    with mock.patch.object(nvml, "pynvml", Binding(ask)):
        read_all(handle, os.getpid())
    return answers


def replay(answers, pid):
    """Return what nbgpudiag reads from recorded answers."""

    def answer(name, *_):
        recorded = answers.get(name, {"error": pynvml.NVML_ERROR_FUNCTION_NOT_FOUND})
        if "error" in recorded:
            raise pynvml.NVMLError(recorded["error"])
        return json.loads(json.dumps(recorded["value"]), object_hook=lambda fields: SimpleNamespace(**fields))

    with mock.patch.object(nvml, "pynvml", Binding(answer)):
        return read_all(object(), pid)


def record_state(handle):
    readings = []
    for _ in range(READINGS):
        time.sleep(STATE_S / READINGS)
        readings.append(record_answers(handle))
    return readings


def judge(recording, results):
    """Hold the readings against what CUDA said of the card, and against its known load."""
    idle = replay(recording["idle"][-1], recording["pid"])
    busy = replay(recording["busy"][-1], recording["pid"])

    def check(name, value, holds, truth=""):
        if value is None:
            results.skip(name, "NVML does not give it here")
        else:
            results.check(name, holds(value), f"{round(value, 2)}{truth}")

    total_bytes = recording["total_bytes"]
    has_size = lambda value: 0.9 <= value / total_bytes <= 1.1  # noqa: E731  ECC and the driver take a share
    check("The card's bytes", busy.gpu.memory_bytes, has_size, f"; by CUDA {total_bytes}")
    check("Compute capability", busy.gpu.capability, lambda value: value == recording["capability"])
    check("Utilization when idle", idle.utilization, lambda value: value <= UTILIZATION_TOLERANCE)
    check("Utilization when busy", busy.utilization, lambda value: value >= 1 - UTILIZATION_TOLERANCE)
    held_bytes = recording["held_bytes"]
    check(
        "Bytes in use", busy.sensors.memory_bytes, lambda value: value >= held_bytes, f", with {size(held_bytes)} held"
    )
    check("Watts", busy.sensors.power_w, lambda value: 1 < value < 3000)
    check("Degrees Celsius", busy.sensors.temperature_c, lambda value: 0 < value < 110)
    check("Clock in MHz", busy.sensors.clock_mhz, lambda value: 100 < value < 5000)
    check("Throttled by a light load", busy.sensors.throttled, lambda value: not value)
    drawn_j = None if None in (idle.energy_j, busy.energy_j) else busy.energy_j - idle.energy_j
    check(f"Joules in {STATE_S:.0f} s", drawn_j, lambda value: 1 < value / STATE_S < 3000)
    check("Other processes on the card", busy.neighbours.processes, lambda value: value == 0)


def record_and_judge(results):
    card = torch.cuda.get_device_properties(0)
    if not nvml.start():
        results.skip("NVML", "it does not start here")
        return
    device = nvml.find_by_uuid(0, str(getattr(card, "uuid", "")))
    if hasattr(card, "uuid"):
        results.check("NVML knows the card by PyTorch's UUID", device is not None)
    handle = (device or nvml.visible_devices()[0])._handle
    held = torch.empty(card.total_memory // 8, dtype=torch.uint8, device="cuda")
    launch_kernel(KERNEL_S)  # the first call calibrates
    torch.cuda.synchronize()
    recording = {"pid": os.getpid(), "total_bytes": card.total_memory, "held_bytes": held.nbytes}
    recording["capability"] = card.major + card.minor / 10
    recording["idle"] = record_state(handle)
    for _ in range(int(2 * STATE_S / KERNEL_S)):
        launch_kernel(KERNEL_S)
    recording["busy"] = record_state(handle)
    (results.folder / "readings.nvml.json").write_text(json.dumps(recording))
    judge(recording, results)


def steps():
    return [Step("NVML's readings", record_and_judge)]
