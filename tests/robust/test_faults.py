"""When something of ours fails, training goes on and the report says so. When theirs fails, the error is theirs."""

import os
import signal
import sys
import threading
import time

import pynvml
import pytest
import torch
from trainee import STEPS, Job, changes_since, notes, process_state, profiled, training_steps

import nbgpudiag
from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.runtime.user_code import stack

PACKAGE = nbgpudiag.__path__[0]


def fail(*_, **__):
    raise RuntimeError("planted fault")


@pytest.mark.parametrize(
    "part",
    [
        "steps.dispatch.Dispatcher.before_fetch",
        "steps.dispatch.Dispatcher.after_fetch",
        "steps.dispatch.Dispatcher.before_forward",
        "steps.dispatch.Dispatcher.after_backward",
        "steps.dispatch.Dispatcher.before_optimizer_step",
        "data.unused_batches.UnusedBatchTracker._check_inputs",
        "data.unused_batches.UnusedBatchTracker._propagate",
        "timing.bursts.Bursts.add",
        "hooks.install.Probes.install",
        "machine.describe",
        "gpu.nvml.start",
        "collectors.loop.LoopCollector.finish",
        "collectors.loading.LoadingCollector.contribute",
        "collectors.gpu.GpuCollector.contribute",
    ],
)
def test_a_part_of_measuring_raises(part, monkeypatch, plain_weights):
    monkeypatch.setattr(f"nbgpudiag.measure.{part}", fail)
    job, run = profiled(Job().train)
    assert job.weights == plain_weights
    assert "planted fault" in notes(run)
    assert "planted fault" in run.to_html()
    assert run.record.outcome == "finished"


def test_sampling_raises(monkeypatch, plain_weights):
    failed = threading.Event()
    monkeypatch.setattr("nbgpudiag.measure.sampling.sampler.Sampler.take", lambda *_: failed.set() or fail())
    job, run = profiled(lambda: Job().train(lambda: any(time.sleep(0.01) or failed.is_set() for _ in range(6000))))
    assert job.weights == plain_weights
    assert "planted fault" in notes(run)
    assert training_steps(run) == STEPS


def when_nvml_is_asked(monkeypatch, answer):
    """Gives a function that replaces NVML's answer, and returns once that has been asked for."""
    asked = threading.Event()

    def plant():
        time.sleep(0.3)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda handle: asked.set() or answer(handle))
        assert asked.wait(60)
        time.sleep(0.5)

    return plant


@pytest.mark.gpu
@pytest.mark.parametrize(("fault", "device"), [("lost", "cuda"), ("hang", "cuda"), ("hang", "cpu"), ("bug", "cpu")])
def test_nvml_gives_up_half_way(fault, device, monkeypatch):
    released = threading.Event()

    def answer(_):
        if fault == "hang":
            released.wait(60)
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST) if fault != "bug" else OSError("planted fault")

    try:
        job, run = profiled(lambda: Job(device).train(when_nvml_is_asked(monkeypatch, answer)))
    finally:
        released.set()
        for thread in threading.enumerate():
            if "nbgpudiag" in thread.name:
                thread.join(60)
    assert job.weights == Job(device).train().weights
    assert training_steps(run) == STEPS
    assert "NVML" in notes(run)


class Fatal(torch.utils.data.Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        if index == 80:
            os.kill(os.getpid(), signal.SIGKILL)
        return (torch.ones(4),)


def test_a_worker_is_killed():
    job, done = Job(), []
    job.loader = torch.utils.data.DataLoader(Fatal(), 4, num_workers=1, multiprocessing_context="fork")
    job.optimizer.register_step_post_hook(lambda *_: done.append(1))
    # Which of its errors PyTorch raises depends on what the loop was doing when the worker died.
    with pytest.raises((RuntimeError, OSError, EOFError)) as caught, nbgpudiag.profile() as session:
        try:
            job.train()
        finally:
            time.sleep(0.5)  # it may raise twice: at the broken pipe, and at the signal
    assert session.run.record.outcome == "failed"
    assert type(caught.value).__name__ in session.run.record.error
    assert training_steps(session.run) - len(done) in (0, 1)
    assert len(done) >= 17


def test_an_error_that_a_signal_handler_raises_inside_a_probe_is_not_taken_for_ours(monkeypatch):
    """PyTorch reports a dead worker from its SIGCHLD handler, and people time their jobs out from SIGALRM's."""

    def time_is_up(*_):
        raise TimeoutError("time is up")

    previous = signal.signal(signal.SIGUSR1, time_is_up)
    monkeypatch.setattr(
        "nbgpudiag.measure.steps.dispatch.Dispatcher.after_backward", lambda *_: signal.raise_signal(signal.SIGUSR1)
    )
    try:
        with pytest.raises(TimeoutError, match="time is up"):
            profiled(Job().train)
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.gpu
def test_the_gpu_runs_out_of_memory():
    too_much = 2 * torch.cuda.get_device_properties(0).total_memory
    with pytest.raises(torch.cuda.OutOfMemoryError, match="Tried to allocate"), nbgpudiag.profile() as session:
        Job("cuda").train(lambda: torch.empty(too_much, dtype=torch.uint8, device="cuda"))
    assert training_steps(session.run) == STEPS // 2 + 1
    assert "OutOfMemoryError" in session.run.to_markdown()
    assert training_steps(profiled(Job("cuda").train)[1]) == STEPS


def test_an_interrupt_lands_in_a_stack_sample(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def wait_for_a_tick():
        monkeypatch.setattr("nbgpudiag.measure.sampling.sampler.Sampler.take", interrupt)
        for _ in range(6000):
            time.sleep(0.01)

    with pytest.raises(KeyboardInterrupt), nbgpudiag.profile() as session:
        Job().train(wait_for_a_tick)
    assert session.run.record.outcome == "interrupted"
    assert training_steps(session.run) == STEPS // 2 + 1


def interrupted_in(target, job):
    """Profile the job, with Ctrl-C arriving as the function `target` is first entered. Gives all that were entered."""
    entered = {}

    def trace(frame, *_):
        code = frame.f_code
        if code in entered or not code.co_filename.startswith(PACKAGE) or code.co_name.startswith("<"):
            return
        in_tick = any(caller.f_code.co_name == "_tick" for caller in stack(frame))  # when one comes is left to chance
        if not in_tick:
            entered[code] = None
            if code is target:
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)

    session, previous, arrived = nbgpudiag.profile(), sys.gettrace(), False
    sys.settrace(trace)
    try:
        with session:
            job.train()
    except KeyboardInterrupt:
        arrived = True
    finally:
        sys.settrace(previous)
    return entered, arrived, session


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_interrupt_lands_anywhere(device, monkeypatch):
    discarded = []  # Python itself drops an interrupt that lands in a finalizer
    monkeypatch.setattr(sys, "unraisablehook", discarded.append)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        profiled(Job(device).train)
        functions, before, faults = interrupted_in(None, Job(device))[0], process_state(), []
        assert len(functions) > 50
        # No Python code can guard the first instruction of its own __exit__.
        for target in [code for code in functions if code.co_name != "__exit__"]:
            discarded.clear()
            entered, arrived, session = interrupted_in(target, Job(device))
            left = changes_since(before)
            if Recorder.active():
                left.append("recorder")
            if left or arrived != (target in entered and not discarded):
                faults.append((target.co_filename, target.co_name, f"arrived: {arrived}", left))
            elif hasattr(session, "run"):
                assert session.run.findings, target
            assert not left, faults
        assert not faults
    finally:
        signal.signal(signal.SIGINT, previous)
