"""A sample of tests/workloads/. Their faults are the host's, and so remain on a faster card."""

from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu_check.notebook import Notebook
from benchmarks.gpu_check.steps import Step
from tests.workloads import check

SAMPLE = (
    "healthy",
    "healthy_loop_of_large_operations",
    "gzipped_json_samples",
    "one_worker_transforms",
    "tensor_dataset_row_by_row",
    "short_epochs_with_workers",
    "pageable_copies",
    "checkpoint_every_step",
    "pause_inside_forward",
    "accuracy_sample_by_sample",
    "recurrent_cell_in_python",
    "tiny_batches",
    "deep_stack_of_tiny_layers",
    "validation_one_at_a_time",
    "model_left_on_cpu",
)
# A loop is healthy only if it gives the card enough to do. These are its rows, which grow with the card's speed.
ROWS = {"healthy": ("repeat({}, 32)", 128), "healthy_loop_of_large_operations": ("randn({}, 2048", 1024)}
WRITTEN_FOR_FLOPS = 8e12  # the simulated GPU's rate in single precision
MATRIX_SIDE = 4096


def measure_flops():
    matrix = torch.randn(MATRIX_SIDE, MATRIX_SIDE, device="cuda")
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    milliseconds = []
    for _ in range(10):
        start.record()
        matrix.mm(matrix)
        end.record()
        end.synchronize()
        milliseconds.append(start.elapsed_time(end))
    return 2 * MATRIX_SIDE**3 / (min(milliseconds) / 1000)


def source_for_this_card(name):
    source = (check.HERE / f"{name}.py").read_text()
    if name not in ROWS:
        return source
    text, rows = ROWS[name]
    factor = max(1, round(measure_flops() / WRITTEN_FOR_FLOPS))
    before, after = source.split(text.format(rows))
    return before + text.format(factor * rows) + after


def judge(name, run, results):
    """Hold a run against what its workload expects, apart from the largest phase, which depends on the card."""
    expect = check.read_cells((check.HERE / f"{name}.py").read_text())[0]
    expect.pop("phase", None)
    got = check.diagnosis_of(run)
    got["raises"] = run.record.failure.type if run.record.failure else None
    faults = list(check.diagnosis_faults(expect, got))
    utilization = "unknown" if run.gpu_utilization is None else f"{run.gpu_utilization:.0%}"
    figures = f"`{got['finding']}`, {got['steps']} steps in {run.wall_s:.1f} s, utilization {utilization}"
    results.check(f"`{name}`", not faults, "; ".join([*faults, figures]))


def run_workload(name, results):
    expect, setup, train = check.read_cells(source_for_this_card(name))
    if megabytes := expect.get("env", {}).get("SIMGPU_MEMORY_MB"):  # it was written for a card of that size
        total_bytes = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, int(megabytes) * 2**20 / total_bytes))
    notebook = Notebook(setup, DEVICE="cuda", LOCAL=Path.cwd())
    run = notebook.profile(train, raises=torch.cuda.OutOfMemoryError)
    run.save(results.folder / f"{name}.run.json")
    judge(name, run, results)


def steps(names=SAMPLE):
    return [Step(f"`{name}`", partial(run_workload, name)) for name in names]
