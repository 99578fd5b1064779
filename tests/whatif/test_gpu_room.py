"""Reruns where the GPU has no room for a second copy or a second process. Each case has a simulated GPU of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = [pytest.mark.simulator, pytest.mark.slow]

PRELUDE = """
import os, signal, threading, torch
from IPython.core.interactiveshell import InteractiveShell
from nbgpudiag.sandbox.deadline import Unwatched
from nbgpudiag.whatif import experiment, time_limit, trials
experiment.MOST_ROUNDS, trials.WINDOW_S, time_limit.CLICK_S = 1, 0, 900
experiment.with_checked_code = lambda runner, measured, most_s: measured  # as in the `quick` fixture
shell = InteractiveShell.instance()
variables = shell.user_ns

def cell(source):
    shell.run_cell(source, store_history=True).raise_error()

def profile(megabytes, device="cuda", in_cell=False):
    making = f"table = torch.nn.Parameter(torch.rand({megabytes} * 2**18).to('{device}'), False); view = table[5:9]\\n"
    cell(f"%load_ext nbgpudiag\\nimport torch; model = torch.nn.Linear(4, 1).to('{device}'); EXTRA = 1")
    cell("" if in_cell else making)
    loop = f"for x in torch.utils.data.DataLoader(torch.ones(96, 4), 4): model(x.to('{device}')).sum().backward()"
    extra = f"extra = torch.empty(EXTRA * 2**18, device='{device}'); table.shape\\n"
    cell("%%gpudiag -o run --no-panel\\n" + (making if in_cell else "") + extra + loop)
    return variables["run"]

def fingerprint():
    table, view = variables["table"], variables["view"]
    aliased = view.data_ptr() == table.data_ptr() + 20
    return id(table), table._version, table.device, aliased, hash(table.cpu().numpy().tobytes())

class WhileParked(Unwatched):
    def __init__(self, action):
        self.action = action
    def progress(self, text, share):
        if self.action and not variables["table"].untyped_storage().nbytes():
            action, self.action = self.action, None
            action()
"""


def run_case(source, tmp_path, **environment):
    """On a GPU of 1 GB that keeps its data, and that no other test's process is on."""
    launcher = Path(__file__).parents[1] / "simgpu" / "simgpu"
    environment = os.environ | {"SIMGPU_MEMORY_MB": "1024", "SIMGPU_KEEP_DATA": "1"} | environment
    command = [sys.executable, launcher, sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1500:] or done.stdout[-1500:]


@pytest.mark.parametrize(("exclusive", "in_cell"), [("0", False), ("0", True), ("1", False)])
def test_a_model_that_fills_over_half_of_the_gpu(tmp_path, exclusive, in_cell):
    source = f"""
        run = profile(600, in_cell={in_cell})
        before = fingerprint()
        caution = next(offer.caution for offer in run.offers() if offer.name == "Larger batch")
        assert "wait on the host" in caution and ("Less protected" in caution) == {exclusive}, caution
        result = run.what_if(batch_size=8)
        assert result.speedup and "MB of your tensors waited on the host" in result.reason, result
        assert ("admits only one process" in result.reason) == {exclusive}, result
        assert fingerprint() == before
    """
    run_case(source, tmp_path, SIMGPU_EXCLUSIVE=exclusive)


def test_tensors_make_way_when_a_rerun_runs_out_of_memory(tmp_path):
    source = """
        run = profile(150)
        assert not any("wait on the host" in (offer.caution or "") for offer in run.offers())
        before = fingerprint()
        result = run.what_if(variables={"EXTRA": 750})
        assert result.speedup and "waited on the host" in result.reason, result
        assert "ran out of memory" in run.what_if(variables={"EXTRA": 2000}).reason
        assert fingerprint() == before
    """
    run_case(source, tmp_path)


def test_tensors_are_back_before_an_interrupt_or_a_signals_handler(tmp_path):
    source = """
        run = profile(600)
        before = fingerprint()
        run.watcher = WhileParked(lambda: signal.raise_signal(signal.SIGINT))
        try:
            raise SystemExit(run.what_if())
        except KeyboardInterrupt:
            assert fingerprint() == before
        signal.signal(signal.SIGCHLD, lambda *_: None)  # as PyTorch does once a loader has had workers
        run.watcher = WhileParked(lambda: signal.raise_signal(signal.SIGCHLD))
        assert run.what_if().speedup
        saved = []
        signal.signal(signal.SIGTERM, lambda *_: saved.append(fingerprint()))
        run.watcher = WhileParked(lambda: signal.raise_signal(signal.SIGTERM))
        assert "Stopped" in run.what_if().reason and saved == [before]
    """
    run_case(source, tmp_path)


def test_tensors_whose_place_was_taken_are_left_valid_on_the_cpu(tmp_path):
    source = """
        run = profile(600)
        values = variables["table"].cpu()
        taken = []
        def take():
            torch.cuda.empty_cache()
            taken.append(torch.empty(700 * 2**18, device="cuda"))
        run.watcher = WhileParked(take)
        try:
            raise SystemExit(run.what_if())
        except RuntimeError as error:
            assert "are now on the CPU" in str(error)
        assert torch.equal(variables["table"], values) and torch.equal(variables["view"], values[5:9])
    """
    run_case(source, tmp_path)


def test_tensors_stay_while_a_thread_or_a_cuda_graph_may_use_them(tmp_path):
    source = """
        run = profile(600)
        address = variables["table"].data_ptr()
        cell("import threading; done = threading.Event()")
        cell("thread = threading.Thread(target=lambda: done.wait(), name='saver'); thread.start()")
        result = run.what_if()
        offered = [offer.refusal for offer in run.offers() if offer.name == "Larger batch"]
        cell("done.set(); thread.join(); graph = torch.cuda.CUDAGraph()")
        assert result.verdict == "refused" and "your thread 'saver'" in result.reason, result
        assert offered == [result.reason]
        assert "a CUDA graph" in run.what_if().reason and variables["table"].data_ptr() == address
    """
    run_case(source, tmp_path)


def test_cuda_is_started_first_if_it_will_not_start_under_confinement(tmp_path):
    (tmp_path / "driver.log").touch()
    source = """
        result = profile(1).what_if()
        assert result.speedup and "was confined after that" in result.reason, result
    """
    run_case(source, tmp_path, SIMGPU_DRIVER_WRITES=str(tmp_path / "driver.log"))


def test_an_exclusive_gpu_is_found_out_without_nvml(tmp_path):
    source = """
        result = profile(1).what_if()
        assert result.speedup and "A second process cannot use the GPU" in result.reason, result
    """
    run_case(source, tmp_path, SIMGPU_EXCLUSIVE="1", SIMGPU_NVML="missing")


def test_a_model_on_the_second_gpu_leaves_the_first_alone(tmp_path):
    source = """
        import pynvml
        pynvml.nvmlInit()
        class Watching(Unwatched):
            seen = set()
            def progress(self, text, share):
                for index in (0, 1):
                    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(index))
                    self.seen.add((index, len(processes)))
        run = profile(1, "cuda:1")
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # too late to have an effect on the kernel
        run.watcher = Watching()
        assert run.what_if().speedup and Watching.seen == {(0, 0), (1, 1), (1, 2)}, Watching.seen
        assert not torch._C._cuda_hasPrimaryContext(0)
    """
    run_case(source, tmp_path, SIMGPU_COUNT="2")
