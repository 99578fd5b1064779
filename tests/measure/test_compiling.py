"""What the record says of `torch.compile`, with the real Dynamo on the CPU."""

import pytest
import torch
import torch._dynamo
from torch import nn

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.measure.model import dynamo
from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.record.totals import stage_totals, whole

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    yield
    assert not torch._dynamo.callback_handler.end_callbacks
    torch._dynamo.reset()


class Scaled(nn.Linear):
    scale = 1

    def forward(self, x):
        return super().forward(x) * self.scale


def train(model, sizes, before_step=lambda step: None):
    loader = torch.utils.data.DataLoader([torch.ones(size, 4) for size in sizes], batch_size=None)
    with Recorder() as recorder:
        for step, x in enumerate(loader):
            before_step(step)
            model(x).sum().backward()
    assert whole(recorder.record).steps == len(sizes)
    return recorder.record


def kinds(record):
    return [finding.id for finding in diagnose(record)]


def test_new_shapes_are_counted_up_to_the_limit_and_only_in_their_own_run():
    model = torch.compile(Scaled(4, 4), backend="eager", dynamic=False)
    record = train(model, range(2, 32))
    compiling = record.compiling
    assert (compiling.recompiles, compiling.cause, compiling.limit_reached) == (7, "shape", True)
    assert "model(x)" in compiling.called_at.source
    assert "recompiling" in kinds(record)
    assert train(model, [2] * 20).compiling is None


@pytest.mark.skipif(
    not getattr(torch._dynamo.config, "guard_nn_modules", True), reason="this Dynamo ignores a module's attributes"
)
def test_a_changing_attribute_is_named():
    layer = Scaled(4, 4)
    record = train(torch.compile(layer, backend="eager"), [2] * 20, lambda step: setattr(layer, "scale", step // 5))
    assert (record.compiling.recompiles, record.compiling.cause) == (3, "value")
    assert "self.scale" in record.compiling.reason


def test_compiles_after_a_reset_are_recompiles():
    model = torch.compile(Scaled(4, 4), backend="eager")
    record = train(model, [2] * 20, lambda step: step % 5 or torch.compiler.reset())
    assert (record.compiling.recompiles, record.compiling.cause) == (3, None)


def test_a_late_compile_is_warm_up_and_no_fault():
    record = train(torch.compile(Scaled(4, 4), backend="eager"), [2] * 300 + [3, 4, 5])
    assert record.compiling.recompiles == 1
    assert stage_totals(record, "warm-up").steps == 3
    assert "recompiling" not in kinds(record)


def test_the_compilers_own_passes_are_neither_steps_nor_a_debugging_mode():
    layer = Scaled(4, 4)
    function = torch.compile(lambda x: layer(x).tanh(), backend="aot_eager", dynamic=False)
    record = train(function, [2] * 10 + [3] * 10)
    assert not record.clues
    assert stage_totals(record, "warm-up").seconds >= record.compiling.recompile_s > 0


def test_a_graph_for_evaluation_is_no_recompile():
    model = torch.compile(Scaled(4, 4), backend="eager")
    with Recorder() as recorder:
        for _ in range(3):
            model(torch.ones(2, 4)).sum().backward()
        with torch.no_grad():
            model(torch.ones(2, 4))
    assert (recorder.record.compiling.graphs, recorder.record.compiling.recompiles) == (1, 0)


@pytest.mark.parametrize(
    ("guard", "cause"),
    [
        ("tensor 'x' stride mismatch at index 0. expected 4, actual 8", "shape"),
        ("2 <= args[0].size()[0]", "shape"),
        ("fn._modules['1'].training == True", "mode"),
        ("self.training_steps == 3", "value"),
        ("___check_obj_id(fn, 140245)", "object"),
        ("BACKEND_MATCH failure: torch.compile detected different backend callables.", "object"),
    ],
)
def test_a_failed_guard_tells_what_changed(guard, cause):
    assert dynamo.cause_of(guard) == cause


@pytest.mark.parametrize("updates", [False, True])
def test_a_compiled_function_with_no_loader_loses_no_step_to_a_recompile(updates):
    layer = Scaled(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
    function = torch.compile(lambda x: layer(x).tanh(), backend="aot_eager", dynamic=False)
    with Recorder() as recorder:
        for size in [2] * 10 + [3] * 10 + [4] * 10:
            function(torch.ones(size, 4)).sum().backward()
            if updates:
                optimizer.step()
    record = recorder.record
    assert whole(record).steps == 30
    assert stage_totals(record, "warm-up").seconds >= record.compiling.recompile_s > 0


def test_a_compiled_update_leaves_its_compiles_out_of_the_steady_steps():
    layer = Scaled(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.0, momentum=0.9)  # its new state causes a second compile
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    with Recorder() as recorder:
        for _ in range(10):
            layer(torch.ones(2, 4)).sum().backward()
            update()
    record = recorder.record
    assert record.compiling.recompiles
    assert stage_totals(record, "warm-up").steps >= 3  # the step after a compile has its time
