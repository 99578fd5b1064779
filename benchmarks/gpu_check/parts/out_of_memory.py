"""Running out of the card's memory, whatever its size: the cause, the owners, and the largest batch that fits."""

import gc

import torch

from benchmarks.gpu_check import neighbour
from benchmarks.gpu_check.notebook import Notebook, describe
from benchmarks.gpu_check.parts import workloads
from benchmarks.gpu_check.steps import Step
from nbgpudiag.diagnose.memory_cause import find_cause
from nbgpudiag.record.units import size

WORKLOADS = ("oom_batch_of_long_texts", "oom_validation_without_no_grad")
PEAK_TOLERANCE = 0.05  # as in tests/memory/test_what_fits.py
CLICK_S = 150
WIDTH = 2**16
SAMPLE_BYTES = 4 * WIDTH  # of each hidden layer's output
SETUP = f"""
    def block():
        return nn.Sequential(nn.Linear(8, {WIDTH}), nn.ReLU(), nn.Linear({WIDTH}, 8))

    model = nn.Sequential(*[block() for _ in range(12)]).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(torch.randn(ROWS, 8), batch_size=BATCH)
    kept = []
"""
LOOP = """
    for x in loader:
        optimizer.zero_grad()
        model(x.cuda()).mean().backward()
        optimizer.step()
"""
GROWING_LOOP = LOOP + "        kept.append(torch.empty(CHUNK_BYTES, dtype=torch.uint8, device='cuda'))"


def total_bytes():
    return torch.cuda.get_device_properties(0).total_memory


def batch_that_fills(share):
    """The batch whose twelve hidden layers take this share of the card."""
    return int(share * total_bytes() / (12 * SAMPLE_BYTES))


def run_out(notebook, source, cause, results):
    run = notebook.profile(source, raises=RuntimeError)  # cuBLAS has errors of its own for a full card
    run.save(results.folder / f"{cause}.run.json")
    finding = run.findings[0]
    is_right = finding.id == "out-of-memory" and find_cause(run.record) == cause
    results.check(f"The cause is `{cause}`", is_right, f"{finding.title}. {finding.evidence}")
    return run


def grow_until_full(results):
    notebook = Notebook(SETUP, ROWS=800, BATCH=8, CHUNK_BYTES=total_bytes() // 50)
    run = run_out(notebook, GROWING_LOOP, "growth", results)
    true_bytes = sum(chunk.nbytes for chunk in notebook["kept"])
    found_bytes = run.memory["bytes"].get("kept", 0)
    results.check("Its owner is named", found_bytes == true_bytes, f"{size(found_bytes)}; truly {size(true_bytes)}")


def share_with_a_neighbour(results):
    with neighbour.leaving(total_bytes() / 4):
        batch = batch_that_fills(0.5)
        run_out(Notebook(SETUP, ROWS=4 * batch, BATCH=batch), LOOP, "other-process", results)


def find_what_fits(results):
    batch = batch_that_fills(1.5)
    notebook = Notebook(SETUP, ROWS=4 * batch, BATCH=batch)
    experiment = run_out(notebook, LOOP, "too-large", results).fit_batch(seconds=CLICK_S)
    results.check(
        "A batch that fits is found", experiment.verdict == "fits", f"{experiment.label}: {describe(experiment)}"
    )
    if experiment.verdict != "fits":
        return
    notebook.run(f"loader = DataLoader(loader.dataset, batch_size={experiment.changes['batch_size']})")
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    notebook.run(LOOP)
    peak_bytes = torch.cuda.max_memory_allocated()
    figures = f"{size(experiment.peak_bytes)}; truly {size(peak_bytes)} of {size(total_bytes())}"
    results.check("It trains, with that peak", abs(experiment.peak_bytes / peak_bytes - 1) <= PEAK_TOLERANCE, figures)


def steps():
    return [
        Step("Memory that grows", grow_until_full),
        Step("A neighbour's memory", share_with_a_neighbour),
        *workloads.steps(WORKLOADS),
        Step("What fits", find_what_fits, limit_s=2 * CLICK_S),
    ]
