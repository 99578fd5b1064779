"""Counting a step's operations by loop, on the CPU: what is found, and that the user's program is left as it was."""

import sys
import time
import warnings

import pytest
import torch
import torch._dynamo
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from nbgpudiag.measure.collectors import python_loops
from nbgpudiag.measure.collectors.python_loops import PythonLoopCollector
from nbgpudiag.measure.model import operations
from nbgpudiag.measure.model.inner_loops import InnerLoops
from nbgpudiag.measure.model.operations import OperationCounter
from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.measure.timing.phase_tracker import BACKWARD

BATCH = 12
WIDTH = 5
TIME_STEPS = 24
PATIENCE_S = 120  # only a failure takes this long
ORIGINALS = (torch.overrides.has_torch_function, torch.overrides._push_mode)

x = torch.ones(BATCH, WIDTH, requires_grad=True)
cell = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(20))


@pytest.fixture(autouse=True)
def nothing_is_left_behind(monkeypatch):
    monkeypatch.setattr(python_loops, "MIN_SAMPLE_SHARE", 0)  # a loop's share of the time depends on the machine
    yield
    assert not _get_current_function_mode_stack()
    assert (torch.overrides.has_torch_function, torch.overrides._push_mode) == ORIGINALS


def fail(error):
    raise error


def loops_in(step):
    counter = OperationCounter(lambda: False, fail)
    counter.start()
    try:
        step()
    finally:
        counter.finish()
    return InnerLoops().describe(counter.tree, BATCH, counter.is_complete)


def over_samples():
    return [cell(row) for row in x]


def over_pairs():
    total = 0
    for first in range(BATCH):
        for second in range(first):
            total = total + x[first] @ x[second]


def over_time():
    state, moment = x, 0
    while moment < TIME_STEPS:
        moment += 1
        if moment < 0:
            continue
        state = cell(state)


def over_time_and_layers():
    state = x
    for _ in range(TIME_STEPS):
        for layer in layers[:2]:
            state = layer(state)


def over_parameters():
    for weight in layers.parameters():
        weight.data.mul_(1.0)


def over_layers():
    state = x
    for layer in layers:
        state = layer(state).relu()


def over_layers_for_three_views():
    for _ in range(3):
        over_layers()


def over_plain_weights():
    state = x * 1
    for layer in layers:
        state = state @ layer.weight


@pytest.mark.parametrize(
    ("step", "line", "repeats", "follows_batch"),
    [
        (over_samples, "cell(row)", BATCH, True),
        (over_pairs, "x[first] @ x[second]", BATCH * (BATCH - 1) // 2, True),
        (over_time, "cell(state)", TIME_STEPS, False),
        (over_time_and_layers, "layer(state)", 2 * TIME_STEPS, False),
        (over_parameters, "mul_", 40, False),
    ],
)
def test_a_loop_is_counted_exactly(step, line, repeats, follows_batch):
    (loop,) = loops_in(step)
    assert line in loop.location.source
    assert (loop.repeats, loop.follows_batch) == (repeats, follows_batch)
    assert loop.over_parameters == (step is over_parameters)
    assert (loop.graph_share > 0.9) == (step is not over_parameters)


@pytest.mark.parametrize("step", [over_layers, over_layers_for_three_views, over_plain_weights])
def test_a_loop_over_layers_is_innocent(step):
    assert not loops_in(step)


def test_counting_ends_at_its_limit(monkeypatch):
    monkeypatch.setattr(operations, "MAX_OPERATIONS", 100)
    (loop,) = loops_in(over_pairs)
    assert (loop.operations, loop.complete, loop.follows_batch) == (100, False, None)


def test_attention_keeps_its_fast_path(monkeypatch):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    tokens = torch.randn(2, 3, 8)
    fast_path = torch._transformer_encoder_layer_fwd
    results = []
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *args: results.append(fast_path(*args)))
    with torch.no_grad():
        encoder(tokens)
        loops_in(lambda: encoder(tokens))
    assert torch.equal(*results)


def train(weight, until, forward=torch.matmul):
    """Train with a loop over samples, and return the number of steps."""
    steps = 0
    deadline = time.monotonic() + PATIENCE_S
    while not until(steps):
        assert time.monotonic() < deadline
        scores = forward(x.detach(), weight)
        sum(row.tanh().square().sum() for row in scores).backward()
        with torch.no_grad():
            weight -= 1e-4 * weight.grad
        weight.grad = None
        steps += 1
    return steps


def new_weight():
    return torch.full((WIDTH, WIDTH), 0.1, requires_grad=True)


def test_a_run_counts_one_step_and_trains_as_it_would_have():
    """With no module, steps open inside `backward`, where PyTorch has taken the mode off its stack."""
    profiled, plain = new_weight(), new_weight()
    heard = []
    earlier_tracer = sys.gettrace()
    with Recorder(on_step=lambda *_: heard.append(sys.gettrace())) as recorder:
        steps = train(profiled, until=lambda done: done % 100 == 0 and recorder.snapshot().python_loops)
        assert not _get_current_function_mode_stack()
    train(plain, until=lambda done: done == steps)
    (loop,) = recorder.record.python_loops
    assert (loop.repeats, loop.operations) == (BATCH, 3 * BATCH)
    assert torch.equal(profiled, plain)
    assert heard == [earlier_tracer] * (steps - 1)
    assert not any(PythonLoopCollector.loss in note for note in recorder.record.notes)


def test_a_second_training_loop_is_known_from_a_stack_sample_in_its_backward_pass():
    """The hook's own loop lies below the backward pass, and stays an inner one."""
    weight = new_weight()
    in_inner_loop = {}

    def hook(_gradient):
        for _ in range(1):
            collector._on_stack(sys._getframe(), BACKWARD)
            in_inner_loop["hook"] = collector._inner_loops.is_in_one(sys._getframe())

    with Recorder(counts_operations=False) as recorder:
        collector = PythonLoopCollector(recorder.measurement)
        for _ in range(1):
            collector.inspect(weight, sys._getframe())
        weight.register_hook(hook)
        for moment in "before", "after":
            in_inner_loop[moment] = collector._inner_loops.is_in_one(sys._getframe())
            weight.sum().backward()
    assert in_inner_loop == {"before": True, "hook": True, "after": False}


def test_an_error_in_the_counted_step_reaches_the_user():
    def forward(inputs, weight):
        return inputs @ (weight[:1] if _get_current_function_mode_stack() else weight)

    with pytest.raises(RuntimeError, match="cannot be multiplied"), Recorder():
        train(new_weight(), until=lambda _: False, forward=forward)


def gave_up(recorder):
    measurement = recorder.measurement
    return not measurement.lines.on_stack and not measurement.counter.on_step


@pytest.mark.slow
@pytest.mark.parametrize("compiled_earlier", [False, True])
def test_compiled_code_never_meets_the_mode(compiled_earlier):
    torch._dynamo.reset()
    graphs = []
    forward = torch.compile(
        lambda inputs, weight: inputs @ weight, backend=lambda graph, _: graphs.append(graph) or graph
    )
    if compiled_earlier:
        train(new_weight(), until=lambda steps: steps, forward=forward)
    with Recorder() as recorder:
        train(new_weight(), until=lambda _: gave_up(recorder), forward=forward)
    assert len(graphs) == 1
    assert not recorder.record.python_loops


@pytest.mark.slow
def test_a_loop_is_counted_although_something_else_was_compiled():
    torch.compile(lambda inputs: inputs + 1, backend="eager")(x)
    with Recorder() as recorder:
        train(new_weight(), until=lambda done: done % 100 == 0 and recorder.snapshot().python_loops)
    assert recorder.record.python_loops[0].repeats == BATCH


@pytest.mark.parametrize(
    "warn",
    [
        lambda: torch.tensor(x),
        lambda: x[:1, :1].std(),
        lambda: nn.functional.softmax(x),
        lambda: nn.functional.mse_loss(x, x[0]),
        lambda: (x * 1).grad,
    ],
    ids=["function in C++", "method in C++", "function in Python", "loss", "attribute"],
)
def test_a_warning_in_the_counted_step_keeps_its_line(warn):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # from collecting an earlier test's garbage
        warn()
        with Recorder():
            loops_in(warn)
    plain, counted = [(warning.filename, warning.lineno) for warning in caught]
    assert counted == plain


def test_the_users_own_mode_is_left_alone():
    class PassThrough(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Recorder() as recorder, torch.device("cpu"), PassThrough():
        train(new_weight(), until=lambda _: gave_up(recorder))
    assert not recorder.record.python_loops
