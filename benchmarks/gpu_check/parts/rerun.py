"""What-ifs in a confined process, which has a CUDA context of its own."""

from pathlib import Path

import torch

from benchmarks.gpu_check.notebook import MEASURED, Notebook, describe
from benchmarks.gpu_check.steps import Step
from nbgpudiag.measure.gpu import nvml
from nbgpudiag.record.units import size
from nbgpudiag.sandbox import plan
from nbgpudiag.sandbox.deadline import Unwatched
from tests import simulator

CLICK_S = 120  # the verdict is the subject here, and not the time limit
SETUP = """
    import ctypes, os

    class Rows(TensorDataset):
        def __getitem__(self, index):
            time.sleep(LOADING_S)
            return super().__getitem__(index)

    torch.manual_seed(0)
    loader = DataLoader(Rows(torch.randn(1600, 64), torch.randint(10, (1600,))), batch_size=16, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 256), nn.Dropout(), nn.Tanh(), nn.Linear(256, 10)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    NOTEBOOK_PID = os.getpid()
    LABEL_SHIFT = 0
"""
LOOP = """
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.cuda()), y.cuda() + LABEL_SHIFT).backward()
        optimizer.step()
"""
# Native code that nbgpudiag does not redirect, so that only Landlock keeps a rerun from it.
NATIVE_DELETION = """
    if os.getpid() != NOTEBOOK_PID:
        ctypes.CDLL(None).unlink(b"kept.txt")
"""
PRODUCTS_SETUP = """
    model = nn.Sequential(*[nn.Linear(4096, 4096) for _ in range(3)]).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    x = torch.randn(4096, 4096, device="cuda")
"""
PRODUCTS_LOOP = """
    for _ in range(40):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""


class ProcessWatcher(Unwatched):
    """Notes each process that NVML lists on the card while reruns go on, with its most bytes."""

    def __init__(self):
        self._devices = nvml.visible_devices() if nvml.start() else []
        self.bytes_by_pid = {}
        self.look()

    def look(self):
        for device in self._devices:
            for pid, used_bytes in (device.read_process_memory() or {}).items():
                self.bytes_by_pid[pid] = max(used_bytes or 0, self.bytes_by_pid.get(pid, 0))

    def progress(self, text, share):
        self.look()


def weights(notebook):
    return [weight.tolist() for weight in notebook["model"].parameters()]


def check_confinement(run, results):
    name = "Landlock keeps the rerun from deleting a file"
    if not plan.is_confined():
        results.skip(name, "this system has no Landlock")
        return
    results.check(name, Path("kept.txt").exists())
    results.check("CUDA starts under Landlock", not run.start.needs.cuda_first)


def check_second_context(watcher, earlier_pids, results):
    name = "The rerun has a CUDA context of its own"
    if not earlier_pids:
        results.skip(name, "NVML lists no processes here")
        return
    new_bytes = [used for pid, used in watcher.bytes_by_pid.items() if pid not in earlier_pids]
    held = ", ".join(size(used) if used else "unknown" for used in new_bytes)
    results.check(name, bool(new_bytes), f"it held {held}; {size(plan.CONTEXT_BYTES)} is reserved for a context")


def rerun_confined(results):
    Path("kept.txt").touch()
    notebook = Notebook(SETUP, LOADING_S=0)
    run = notebook.profile(NATIVE_DELETION + LOOP)
    if run.record.cards[0].exclusive:
        results.skip("A rerun in a second process", "the card is in exclusive-process mode")
        return
    before = weights(notebook)
    run.watcher = ProcessWatcher()
    earlier_pids = set(run.watcher.bytes_by_pid)
    experiment = run.what_if(fused_optimizer=True, seconds=CLICK_S)
    has_own_process = experiment.verdict in MEASURED and not run.start.needs.kernel
    results.check("A rerun in a second process", has_own_process, describe(experiment))
    check_second_context(run.watcher, earlier_pids, results)
    check_confinement(run, results)
    name = "The rerun's losses agree, and the notebook's weights are unchanged"
    if simulator.present():
        results.skip(name, "the simulated GPU computes no values")
    else:
        is_unchanged = weights(notebook) == before
        results.check(name, experiment.same_results and is_unchanged, f"{experiment.same_results}, {is_unchanged}")


def rerun_with_workers(results):
    run = Notebook(SETUP, LOADING_S=0.001).profile(LOOP)
    experiment = run.what_if(num_workers=2, pin_memory=True, seconds=CLICK_S)
    results.check(
        "Workers and pinned memory speed up slow loading", experiment.verdict == "faster", describe(experiment)
    )


def rerun_in_half_precision(results):
    name = "Mixed precision speeds up large matrix products"
    if torch.cuda.get_device_capability() < (7, 0):
        results.skip(name, "the card has no tensor cores")
        return
    experiment = Notebook(PRODUCTS_SETUP).profile(PRODUCTS_LOOP).what_if(amp=True, seconds=CLICK_S)
    predicted = f" Predicted: {experiment.predicted:.2f}×." if experiment.predicted else ""
    results.check(name, experiment.verdict == "faster", describe(experiment) + predicted)


def rerun_with_a_cuda_error(results):
    name = "A CUDA error ends only the rerun"
    if simulator.present():
        results.skip(name, "the simulated GPU has no asynchronous errors")
        return
    notebook = Notebook(SETUP, LOADING_S=0)
    run = notebook.profile(LOOP)
    experiment = run.what_if(variables={"LABEL_SHIFT": 10}, seconds=CLICK_S)  # labels beyond the last class
    notebook.run(LOOP)
    torch.cuda.synchronize()
    results.check(name, experiment.verdict == "failed", describe(experiment))


def steps():
    return [
        Step("A confined rerun", rerun_confined),
        Step("A rerun with workers", rerun_with_workers),
        Step("A rerun in half precision", rerun_in_half_precision),
        Step("A rerun with a CUDA error", rerun_with_a_cuda_error),
    ]
