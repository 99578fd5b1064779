"""What else the user's program does goes on working, and its steps are still counted."""

import copy
import gc
import io
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from trainee import STEPS, Job, notes, profiled, sleep_until_sampled, training_steps
from under_load import wait_until

import nbgpudiag

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(torch.jit|multi-threaded|Profiler clears)", "error::torch.jit.TracerWarning"
)


def in_thread(job):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(job.train).result()


def under_torch_profiler(job):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        job.train()
    assert sum(event.name == "Optimizer.step#Adam.step" for event in profiler.events()) == STEPS


def with_hooks(job):
    seen = []
    handles = [
        job.model.register_forward_hook(lambda *_: seen.append("module")),
        job.optimizer.register_step_post_hook(lambda *_: seen.append("optimizer")),
        torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: seen.append("global")),
    ]
    try:
        job.train()
    finally:
        for handle in handles:
            handle.remove()
    assert seen == (["global"] * 4 + ["module", "optimizer"]) * STEPS


def with_copies(job):
    def make_copies():
        torch.save([job.model, job.optimizer, job.loader], file := io.BytesIO())
        pickled = pickle.dumps([job.model, job.optimizer, job.loader])
        assert b"nbgpudiag" not in pickled + file.getvalue()
        for twin in copy.deepcopy(job.model), pickle.loads(pickled)[0]:
            assert [parameter.tolist() for parameter in twin.parameters()] == job.weights

    job.train(make_copies)


def with_subprocesses(job):
    def start_some():
        command = [sys.executable, "-S", "-c", "import time; time.sleep(0.1); print('done')"]
        assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "done\n"
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map(time.sleep, [0.05]) == [None]

    job.train(start_some)


def with_a_tracer(job):
    """As a debugger, a coverage tool or cProfile would set."""
    sys.setprofile(tracer := lambda *_: None)
    try:
        job.train()
        assert sys.getprofile() is tracer
    finally:
        sys.setprofile(None)


def traced(job):
    job.train(forward=torch.jit.trace(job.model, torch.ones(4, 4, device=job.device), check_trace=False))


NEIGHBOURS = {
    "thread": in_thread,
    "torch.profiler": under_torch_profiler,
    "hooks": with_hooks,
    "copies": with_copies,
    "subprocesses": with_subprocesses,
    "tracer": with_a_tracer,
    "jit.script": lambda job: job.train(forward=torch.jit.script(job.model)),
    "jit.trace": traced,
    "checkpoint": lambda job: job.train(forward=lambda x: checkpoint(job.model, x, use_reentrant=False)),
    "reentrant": lambda job: job.train(forward=lambda x: checkpoint(job.model, x.requires_grad_(), use_reentrant=True)),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_training_is_the_same_beside(name, device):
    NEIGHBOURS[name](plain := Job(device))
    job = Job(device)
    run = profiled(lambda: NEIGHBOURS[name](job))[1]
    assert job.weights == plain.weights
    assert training_steps(run) == STEPS
    assert run.steps.query("training")["samples"].sum() == 4 * STEPS
    assert "failed" not in notes(run)


def test_profiling_inside_a_thread(plain_weights):
    with ThreadPoolExecutor(1) as pool:
        job, run = pool.submit(profiled, Job().train).result()
    assert job.weights == plain_weights
    assert training_steps(run) == STEPS
    assert "sampled from a thread" in notes(run)


@pytest.mark.parametrize("set_inside", [False, True])
def test_the_users_alarm_keeps_ringing(set_inside, plain_weights):
    rings, previous = [], signal.getsignal(signal.SIGALRM)

    def set_alarm():
        signal.signal(signal.SIGALRM, lambda *_: rings.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)

    def hear_it():
        rings.clear()
        wait_until(lambda: len(rings) >= 3)

    def hear_it_and_be_sampled():
        hear_it()
        sleep_until_sampled()

    try:
        if not set_inside:
            set_alarm()
        job, run = profiled(lambda: (set_inside and set_alarm()) or Job().train(hear_it_and_be_sampled))
        hear_it()
        assert signal.getitimer(signal.ITIMER_REAL)[1] == pytest.approx(0.02)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert job.weights == plain_weights
    assert len(run.lines)


@pytest.mark.parametrize("patched_inside", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch.Tensor, "backward"), (torch.nn.Module, "__call__"), (torch.utils.data.DataLoader, "__iter__")],
)
def test_the_users_patch_stays(owner, name, patched_inside, plain_weights):
    calls, pristine = [], getattr(owner, name)

    def patch():
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))

    try:
        if not patched_inside:
            patch()
        job, run = profiled(lambda: (patched_inside and patch()) or Job().train())
        during = len(calls)
        assert job.weights == Job().train().weights == plain_weights
        assert len(calls) == 2 * during > 0
        assert training_steps(run) == STEPS
    finally:
        setattr(owner, name, pristine)


@pytest.mark.gpu
def test_a_cuda_graph_is_captured_in_the_middle_of_the_loop():
    job, graph, x = Job("cuda"), torch.cuda.CUDAGraph(), torch.ones(4, 4, device="cuda")
    twin = copy.deepcopy(job.model).eval()

    def capture():
        with torch.cuda.stream(side := torch.cuda.Stream()):
            twin(x).sum().backward()
            twin.zero_grad()
        with torch.cuda.graph(graph, stream=side):
            twin(x).sum().backward()
            time.sleep(0.3)  # time for each of our threads to have a turn
            twin(x).sum().backward()
        graph.replay()

    run = profiled(lambda: job.train(capture))[1]
    assert run.record.outcome == "finished"
    assert training_steps(run) >= STEPS
    assert "failed" not in notes(run)


def test_nesting_is_a_clear_error_that_spares_the_outer_run(plain_weights):
    def nest():
        with pytest.raises(RuntimeError, match="cannot be nested"), nbgpudiag.profile():
            pytest.fail("the inner block ran")

    job, run = profiled(lambda: Job().train(nest))
    assert job.weights == plain_weights
    assert training_steps(run) == STEPS


@pytest.mark.slow
def test_runs_with_workers_leave_no_file_or_process():
    earlier = {*multiprocessing.active_children(), *threading.enumerate()}

    def train_and_wind_down():
        profiled(Job(num_workers=1, multiprocessing_context="fork").train)
        wait_until(lambda: {*multiprocessing.active_children(), *threading.enumerate()} <= earlier)

    def count_open_files():
        gc.collect()
        return psutil.Process().num_fds()

    train_and_wind_down()
    first = count_open_files()
    for _ in range(3):
        train_and_wind_down()
    wait_until(lambda: count_open_files() <= first)
