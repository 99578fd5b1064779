"""Linux with one facility after another taken away, as other systems lack it. None of those systems is run here."""

import os
import signal
from pathlib import Path

import pynvml
import pytest
from trainee import STEPS, Job, notes, profiled, sleep_until_sampled, training_steps


def test_without_an_interval_timer(monkeypatch, plain_weights):
    for name in ("setitimer", "siginterrupt", "SIGALRM", "SIGURG"):
        monkeypatch.delattr(signal, name)
    job, run = profiled(lambda: Job().train(sleep_until_sampled))
    assert job.weights == plain_weights
    assert training_steps(run) == STEPS
    assert "sampled from a thread" in notes(run)
    assert "time.sleep(0.05)" in list(run.lines["source"])


@pytest.mark.parametrize("workers", [0, 1])
def test_without_proc_or_cgroups(workers, monkeypatch):
    def hiding(function):
        def call(path, *args, **kwargs):
            if str(path).startswith(("/proc", "/sys")):
                raise FileNotFoundError(path)
            return function(path, *args, **kwargs)

        return call

    monkeypatch.setattr(os, "open", hiding(os.open))
    monkeypatch.setattr(Path, "read_text", hiding(Path.read_text))
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    job, run = profiled(Job(num_workers=workers).train)
    assert job.weights == Job(num_workers=workers).train().weights
    assert training_steps(run) == STEPS
    machine = run.record.machine
    assert (machine.cores, machine.queued_s, machine.throttled_s) == (os.cpu_count(), None, None)
    assert "waiting for a core" in notes(run)


@pytest.mark.gpu
def test_without_nvml(monkeypatch):
    def no_library():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_library)
    run = profiled(Job("cuda").train)[1]
    assert training_steps(run) == STEPS
    assert run.gpu_utilization is None or run.record.utilization_estimated
    assert run.gpu["power_w"].isna().all()
    assert [card.in_use for card in run.record.cards][:1] == [True]
    assert "NVML" in notes(run)
