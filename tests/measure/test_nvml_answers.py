"""Answers of NVML that the simulated GPU does not give: those of an MPS server, a new driver and a slow start."""

import threading
from types import SimpleNamespace

import pytest
import torch

from nbgpudiag.measure.gpu import inventory, monitor, nvml

OWN, SERVER, OTHER = 10, 20, 30
PROGRAMS = {OWN: "python", SERVER: "/usr/bin/nvidia-cuda-mps-server", OTHER: "python"}


def device_that_answers(monkeypatch, **answers):
    def query(function_name, *args):
        if function_name == "nvmlSystemGetProcessName":
            return PROGRAMS[args[0]]
        return answers.get(function_name)

    monkeypatch.setattr(nvml, "_query", query)
    return nvml.NvmlDevice(0, handle=object())


@pytest.mark.parametrize(
    ("listed", "busy", "neighbours"),
    [
        ([OWN, SERVER], SERVER, nvml.Neighbours(processes=0, load=0.0)),
        ([SERVER], SERVER, nvml.Neighbours(processes=0, load=None)),
        ([OWN, SERVER, OTHER], SERVER, nvml.Neighbours(processes=1, load=None)),
        ([OWN, OTHER], OTHER, nvml.Neighbours(processes=1, load=1.0)),
    ],
)
def test_the_load_of_an_mps_server_is_not_a_neighbours(listed, busy, neighbours, monkeypatch):
    device = device_that_answers(
        monkeypatch,
        nvmlDeviceGetComputeRunningProcesses=[SimpleNamespace(pid=pid) for pid in listed],
        nvmlDeviceGetProcessUtilization=[SimpleNamespace(pid=busy, smUtil=100)],
    )
    assert device.read_neighbours({OWN}) == neighbours


@pytest.mark.parametrize("function_name", ["nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV"])
def test_the_temperature_is_read_from_old_and_new_drivers(function_name, monkeypatch):
    assert device_that_answers(monkeypatch, **{function_name: 61}).read_sensors().temperature_c == 61


@pytest.mark.parametrize(("visible_count", "is_hidden"), [(1, False), (0, True)])
def test_pytorch_is_not_asked_to_count_mig_slices(visible_count, is_hidden, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1234")
    monkeypatch.setattr(torch.version, "cuda", "12.1")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: pytest.fail("this would start CUDA"))
    reason = inventory.explain_no_cuda(nvml.Driver("550.1", cuda_major=12), visible_count)
    assert (reason is not None) == is_hidden


def test_a_slow_start_is_not_called_a_hang(monkeypatch):
    may_start = threading.Event()
    monkeypatch.setattr(nvml, "start", lambda: not may_start.wait())
    monkeypatch.setattr(monitor, "HUNG_AFTER_S", 0.01)
    notes = []
    watcher = monitor.GpuMonitor(origin=0.0, worker_cpu_s=lambda: 0.0, note=notes.append)
    watcher.thread.start()
    watcher.stop()
    may_start.set()
    watcher.thread.join()
    assert notes == ["NVML was still starting when the run ended, so there are no readings of the GPU."]
