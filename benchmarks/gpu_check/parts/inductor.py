"""`torch.compile` with Inductor, in a profiled cell and in a what-if. On the simulated GPU it compiles for the CPU."""

import os
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu_check.notebook import MEASURED, Notebook, describe
from benchmarks.gpu_check.parts.graphs import LOOP, START
from benchmarks.gpu_check.parts.same_training import SETUP, check_steps, check_weights, weights_of
from benchmarks.gpu_check.steps import Step
from tests import simulator

STEPS = 300
CLICK_S = 180
DEFAULT = 'mode="default"'
WITH_GRAPHS = 'mode="reduce-overhead"'
GRAPHS_ALONE = 'backend="cudagraphs"'  # the same capturing, of PyTorch's own kernels


def new_notebook(needs_triton=True):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path("inductor").resolve())  # so that kernels are really built
    if needs_triton and simulator.present():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return Notebook(SETUP, DEVICE="cpu", STEPS=STEPS)
    return Notebook(SETUP, DEVICE="cuda", STEPS=STEPS)


def compiler_counts():
    """The graphs that Dynamo has compiled, and the times that Inductor gave up on a CUDA graph, since the last call."""
    from torch._dynamo.utils import counters

    counts = counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]
    counters.clear()
    return counts


def has_recorded_cuda_graphs():
    from torch._inductor.cudagraph_trees import get_manager

    manager = get_manager(0, create_if_none_exists=False)
    return bool(manager and any(manager.roots.values()))


def compile_in_the_cell(option, results):
    notebook = new_notebook(needs_triton=option != GRAPHS_ALONE)
    name = f"`{option}` on `{notebook['DEVICE']}`"
    start = f"{START}\nmodel = torch.compile(model, {option}, fullgraph=True)"
    notebook.run(start)
    run = notebook.profile(LOOP)  # it compiles, and captures, while it is measured
    check_steps(name, run, STEPS, results)
    if option == WITH_GRAPHS and simulator.present():
        results.skip("Inductor for the GPU, and its CUDA graphs", "the simulated GPU runs no Triton kernels")
    elif option != DEFAULT:
        results.check(f"{name}: CUDA graphs are recorded", has_recorded_cuda_graphs())
    profiled = weights_of(notebook)
    profiled_counts = compiler_counts()

    torch.compiler.reset()
    notebook.run(start)
    notebook.run(LOOP)
    plain_counts = compiler_counts()
    figures = f"graphs compiled and CUDA graphs given up: {profiled_counts}; plain {plain_counts}"
    results.check(f"{name}: it compiles as in a plain run", profiled_counts == plain_counts, figures)
    check_weights(name, profiled, weights_of(notebook), results)


def compile_in_a_rerun(results):
    notebook = new_notebook()
    notebook.run(START)
    experiment = notebook.profile(LOOP).what_if(compile="reduce-overhead", seconds=CLICK_S)
    is_right = experiment.verdict in MEASURED and experiment.same_results is not False
    figures = f"{describe(experiment)} Same results: {experiment.same_results}."
    results.check(f"A confined rerun compiles for `{notebook['DEVICE']}`", is_right, figures)


def steps():
    return [
        Step("Inductor", partial(compile_in_the_cell, DEFAULT)),
        Step("Inductor with CUDA graphs", partial(compile_in_the_cell, WITH_GRAPHS)),
        Step("Inductor's CUDA graphs alone", partial(compile_in_the_cell, GRAPHS_ALONE)),
        Step("Inductor in a rerun", compile_in_a_rerun, limit_s=CLICK_S + 30),
    ]
