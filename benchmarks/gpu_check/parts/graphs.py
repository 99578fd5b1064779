"""CUDA graphs that are captured by hand while the profiler is at work."""

from functools import partial

from benchmarks.gpu_check.notebook import Notebook
from benchmarks.gpu_check.parts.same_training import SETUP, check_steps, check_weights, weights_of
from benchmarks.gpu_check.steps import Step

STEPS = 600
START = "model, optimizer, loader = start()"
# As in PyTorch's notes on CUDA graphs: eager steps on a side stream, one captured step, and then replays.
WHOLE_STEP = """
    def step():
        (model(x) - x).square().mean().backward()
        optimizer.step()

    x = torch.zeros(32, 64, device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    for number, batch in enumerate(loader):
        x.copy_(batch)
        if number < EAGER_STEPS:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                step()
                optimizer.zero_grad()
            torch.cuda.current_stream().wait_stream(side)
            continue
        if number == EAGER_STEPS:
            with torch.cuda.graph(graph):
                step()
                time.sleep(0.5)  # a turn for each of the profiler's threads and timers
        graph.replay()
"""
GRAPH_THE_MODEL = "torch.cuda.make_graphed_callables(model, (torch.zeros(32, 64, device=DEVICE),))"
LOOP = """
    for batch in loader:
        x = batch.to(DEVICE)
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
"""


def compare(name, notebook, start, loop, true_steps, results):
    notebook.run(start)
    run = notebook.profile(loop)
    results.check(f"{name}: capture and replay work", True)
    check_steps(name, run, true_steps, results)
    profiled = weights_of(notebook)
    notebook.run(start)
    notebook.run(loop)
    check_weights(name, profiled, weights_of(notebook), results)


def capture_whole_step(eager_steps, results):
    """Replays call no module, so only the eager steps and the captured one count; see docs/measuring.md."""
    notebook = Notebook(SETUP, DEVICE="cuda", STEPS=STEPS, EAGER_STEPS=eager_steps)
    name = f"A whole step, captured after {eager_steps} (replays do not count)"
    compare(name, notebook, START, WHOLE_STEP, eager_steps + 1, results)


def graph_the_model(results):
    notebook = Notebook(SETUP, DEVICE="cuda", STEPS=STEPS)
    compare("`make_graphed_callables`", notebook, f"{START}\n{GRAPH_THE_MODEL}", LOOP, STEPS, results)


def steps():
    return [
        Step("A capture among the first steps, which are timed", partial(capture_whole_step, 3)),
        Step("A capture late in the loop", partial(capture_whole_step, STEPS // 2)),
        Step("A graphed model", graph_the_model),
    ]
