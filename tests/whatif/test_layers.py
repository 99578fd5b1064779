"""`run.profile_layers()`: counts against those by hand on the CPU, and layers of known cost on the simulated GPU."""

from dataclasses import replace

import pytest
import torch

import nbgpudiag
from nbgpudiag.sandbox.exceptions import Refused
from nbgpudiag.whatif.changes.uncompiled import can_run_eagerly
from tests.measure.kernel_loops import cycles_per_s

pytestmark = pytest.mark.usefixtures("quick")

SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")
NEEDS_STANCES = pytest.mark.skipif(not can_run_eagerly(), reason="needs PyTorch 2.6")

FLOAT = 4  # bytes
BATCH = 4
LOOP = """
for i in range(STEPS):
    loss = (FORWARD).float().square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
# A layer that takes a known time in each pass: on the GPU's clock, or asleep on the host.
COSTLY = """
from torch.utils.checkpoint import checkpoint

def spend(ms):
    torch.cuda._sleep(int(ms / 1000 * CYCLES_PER_S)) if DEVICE == "cuda" else time.sleep(ms / 1000)

class Spend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_ms, backward_ms):
        spend(forward_ms)
        ctx.backward_ms = backward_ms
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors
        spend(ctx.backward_ms)
        return gradient, None, None

class Costly(nn.Linear):
    def __init__(self, *ms):
        super().__init__(8, 8)
        self.ms = ms

    def forward(self, x):
        return super().forward(Spend.apply(x * self.bias, *self.ms))
"""


def profile(notebook, setup, forward="model(x)", steps=5):
    notebook.run(setup)
    notebook.run("optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), lr=1e-3)")
    run = notebook.profile(LOOP.replace("FORWARD", forward).replace("STEPS", str(steps)))
    run.profile_layers()
    return run


@pytest.mark.places("process")
def test_a_model_is_counted_as_by_hand_and_left_as_it_was(notebook, tmp_path):
    notebook.run("""
        class Net(nn.Module):
            class Settings:
                pass

            def __init__(self):
                super().__init__()
                self.stem = nn.Sequential(
                    nn.Conv2d(3, 8, 3, padding=1),
                    nn.ReLU(inplace=True),
                )
                self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
                self.up = nn.ConvTranspose2d(8, 2, 2, stride=2)
                self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))
                self.unused = nn.Linear(5, 5)

            def forward(self, x):
                x = self.up(self.depthwise(self.stem(x))).flatten(1)[:, :32].contiguous()
                for block in (*self.blocks, self.blocks[1]):
                    x = block(x)
                return {"scores": (x, None)}

        model, x = Net(), torch.randn(4, 3, 10, 10)
        model.blocks[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    """)
    run = notebook.profile(LOOP.replace("FORWARD", "model(x)['scores'][0]").replace("STEPS", "5"))
    assert run.layers.empty
    assert "profile_layers" in run.layers.attrs["note"]
    weights = notebook["model"].up.weight.clone()
    layers = run.profile_layers()

    assert notebook["model"].up.weight.equal(weights)
    assert list(layers.index) == [name for name, _ in notebook["model"].named_modules()]
    pixels = BATCH * 10 * 10
    by_hand = {
        "stem.0": 2 * (2 * pixels * 8 * 3 * 9),  # its input needs no gradient
        "stem.1": 0,
        "depthwise": 3 * (2 * pixels * 8 * 9),
        "up": 3 * (2 * pixels * 8 * 2 * 4),
        "blocks.0": 2 * (2 * BATCH * 32 * 32),  # nor do its weights
        "blocks.1": 2 * 3 * (2 * BATCH * 32 * 32),
        "unused": 0,
    }
    assert dict(layers.flops[list(by_hand)]) == by_hand
    assert layers.flops[""] == sum(by_hand.values()) == layers.attrs["flops"]
    assert layers.flops["blocks"] == by_hand["blocks.0"] + by_hand["blocks.1"]
    assert list(layers.calls[["", "blocks", "blocks.1", "unused"]]) == [1, 0, 2, 0]
    assert list(layers.index[layers.frozen]) == ["blocks.0"]
    assert layers.parameter_bytes["up"] == FLOAT * (8 * 2 * 4 + 2)
    saved = layers.activation_bytes[["stem.0", "stem.1", "depthwise", "blocks.0"]]
    if SHOWS_SAVED_TENSORS:
        assert list(saved) == [FLOAT * pixels * 3, FLOAT * pixels * 8, 0, 0]
    else:
        assert saved.isna().all()
    assert (layers.backward_s[["stem.0", "stem.1", "blocks.0"]] > 0).all()
    assert layers.attrs["matmul_flops_per_s"] > layers.attrs["flops_per_s"] > 0

    sources = {layer.name: layer.defined_at.source for layer in run.record.layers.layers}
    assert sources[""].startswith("class Net")
    assert sources["stem.1"] == "nn.ReLU(inplace=True),"
    assert sources["blocks.1"].startswith("self.blocks =")
    assert nbgpudiag.load(run.save(tmp_path / "run.json")).record.layers == run.record.layers


@pytest.mark.parametrize(
    ("layer", "forward", "flops"),
    [
        # Four projections and a feed-forward block of twice the width, then the scores and the sum of values.
        (
            "nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)",
            "model(x)",
            24 * 16 * (8 * 16 + 2 * 6),
        ),
        ("nn.LSTM(16, 8, batch_first=True)", "model(x)[0]", 24 * 4 * 8 * (16 + 8)),
    ],
)
def test_fused_attention_and_recurrent_layers_are_counted(notebook, layer, forward, flops):
    run = profile(notebook, f"model, x = {layer}, torch.randn(4, 6, 16, requires_grad=True)", forward)
    assert run.layers.flops[""] == 3 * 2 * flops
    assert run.record.layers.uncounted == ()


def test_an_operation_without_a_formula_is_named(notebook):
    run = profile(notebook, "model, x = nn.Bilinear(8, 8, 8), torch.randn(4, 8)", "model(x, x)")
    assert run.record.layers.uncounted == ("aten::_trilinear",)
    assert run.record.layers.share_of_matmul_rate is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_kept_apart(notebook, reentrant):
    setup = f"""{COSTLY}
class Net(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant={reentrant})

model = Net(nn.Linear(8, 8), nn.Sequential(Costly(20, 0), nn.Linear(8, 64), nn.Tanh()))
x = torch.randn(4, 8)
"""
    layers = profile(notebook, setup).layers
    assert layers.flops["1.1"] == 3 * 2 * BATCH * 8 * 64
    assert layers.calls["1.0"] == 1
    assert layers.recompute_s["1.0"] > 0.019
    assert layers.recompute_s["0"] == 0
    if SHOWS_SAVED_TENSORS:
        assert layers.activation_bytes[""] == 2 * FLOAT * BATCH * 8  # the inputs of the model and of the checkpoint


def test_several_models_are_named_after_their_variables_and_a_loss_is_none_of_them(notebook):
    setup = """
        model, critic, criterion = nn.Sequential(nn.Linear(8, 8)), nn.Sequential(nn.Linear(8, 1)), nn.MSELoss()
        x = torch.randn(4, 8)
    """
    run = profile(notebook, setup, "criterion(critic(model(x)), x[:, :1])")
    assert list(run.layers.index) == ["model", "model.0", "critic", "critic.0"]
    assert run.record.layers.loss_s > 0


@NEEDS_STANCES
def test_a_compiled_model_runs_eagerly_under_autocast(notebook):
    setup = """
        model, x = torch.compile(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), backend="eager"), torch.randn(4, 8)
        forward = torch.autocast("cpu", torch.bfloat16)(model.__call__)
    """
    found = profile(notebook, setup, "forward(x)").record.layers
    assert [(layer.name, layer.calls) for layer in found.layers] == [("", 1), ("0", 1), ("1", 1)]
    assert found.dtype == "bfloat16"
    assert "without torch.compile" in found.notes[0]


@NEEDS_STANCES
def test_a_step_that_begins_inside_a_compiled_function_is_counted_in_both_passes(notebook):
    setup = """
        model, x = nn.Linear(8, 8), torch.randn(4, 8)
        forward = torch.compile(lambda x: model(x).relu(), backend="eager")
    """
    assert profile(notebook, setup, "forward(x)").layers.flops[""] == 2 * 2 * BATCH * 8 * 8


def test_a_loop_that_only_evaluates_has_no_backward_pass(notebook):
    notebook.run("model.eval()")
    run = notebook.profile("with torch.inference_mode():\n    for x, y in loader:\n        model(x)")
    layers = run.profile_layers()
    assert layers.flops["0"] == 2 * BATCH * 4 * 8
    assert layers.backward_s[""] == 0 < layers.forward_s[""]


def test_evaluation_between_the_training_steps_is_passed_over(notebook):
    run = notebook.profile("""
        for epoch in range(6):
            model.train()
            for x, y in itertools.islice(loader, 2):
                step(x, y)
            model.eval()
            with torch.inference_mode():
                for x, y in DataLoader(data, batch_size=96):
                    model(x)
    """)
    assert run.profile_layers().flops["3"] == 3 * 2 * BATCH * 8
    notebook.run("step(*next(iter(loader)))")


def test_what_cannot_be_measured_is_refused_with_the_reason(notebook, tmp_path):
    run = notebook.profile("for x, y in itertools.islice(loader, 3):\n    step(x, y)")
    with pytest.raises(Refused, match="too few steps"):
        run.profile_layers()
    with pytest.raises(Refused, match="no cell to rerun"):
        nbgpudiag.load(run.save(tmp_path / "run.json")).profile_layers()
    run = notebook.profile("w = torch.ones(3, requires_grad=True)\nfor _ in range(9):\n    w.sum().backward()")
    with pytest.raises(Refused, match=r"calls no nn\.Module"):
        run.profile_layers()
    assert run.record.layers is None


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [True, False])
def test_layers_of_known_cost_are_timed_on_the_gpus_clock(notebook, reentrant):
    notebook.variables["CYCLES_PER_S"] = cycles_per_s()
    setup = f"""{COSTLY}
class Net(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[3], self[2](self[2](self[1](self[0](x)))), use_reentrant={reentrant})

model = Net(Costly(20, 5), nn.ReLU(inplace=True), Costly(4, 12), Costly(10, 15))
x = torch.randn(4, 8, device=DEVICE)
"""
    run = profile(notebook, setup, steps=16)
    milliseconds = 1000 * run.layers.loc[["0", "2", "3"], ["forward_s", "backward_s", "recompute_s"]].to_numpy()
    assert list(milliseconds.flat) == pytest.approx([20, 5, 0, 8, 24, 0, 10, 15, 10], rel=0.1)
    assert run.record.layers.models[0].seconds == pytest.approx(run.record.layers.step_s, rel=0.1)


def test_a_thousand_modules_are_all_measured(notebook):
    setup = "model, x = nn.Sequential(*(nn.Linear(2, 2) for _ in range(1000))), torch.randn(4, 2)"
    layers = profile(notebook, setup).layers
    assert list(layers.calls) == [1] * 1001
    assert layers.flops[""] == (3 * 1000 - 1) * 2 * BATCH * 2 * 2


def test_a_lightning_module_is_the_model_though_only_its_parts_are_called(notebook):
    notebook.run("""
        import lightning

        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.body = nn.Linear(4, 8)
                self.head = nn.Linear(8, 1)

            def training_step(self, batch):
                return nn.functional.mse_loss(self.head(self.body(batch[0])), batch[1])

            def validation_step(self, batch):
                self.head(self.body(batch[0]))

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
    """)
    run = notebook.profile("""
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, limit_train_batches=3, limit_val_batches=2,
            logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(Task(), loader, loader)
    """)
    assert dict(run.profile_layers().flops) == {"": 704, "body": 2 * 2 * BATCH * 4 * 8, "head": 3 * 2 * BATCH * 8}
    assert run.record.layers.optimizer_s > 0


@pytest.mark.gpu
def test_the_trainer_with_checkpointing_in_half_precision(notebook):
    notebook.run("""
        import accelerate, transformers
        config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=2, num_attention_heads=1,
            intermediate_size=16)
        model = transformers.BertForSequenceClassification(config)
        rows = [{"input_ids": [1, 2, 3], "labels": n % 2} for n in range(32)]
    """)
    try:
        layers = notebook.profile("""
            arguments = transformers.TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=1,
                bf16=True, gradient_checkpointing=True, save_strategy="no", report_to=[])
            transformers.Trainer(model, arguments, train_dataset=rows).train()
        """).profile_layers()
    finally:
        notebook.run("accelerate.state.AcceleratorState._reset_state(True)")
    assert list(layers.index) == [name for name, _ in notebook["model"].named_modules()]
    assert layers.flops["bert.encoder.layer.1.intermediate"] == 3 * 2 * (BATCH * 3) * 8 * 16
    assert layers.recompute_s["bert.encoder"] > layers.recompute_s["bert.embeddings"] == 0
    assert layers.attrs["dtype"] == "bfloat16"


def predicted(run):
    return {key: offer.predicted for offer in run.offers() for key in offer.changes}


@pytest.mark.gpu
@pytest.mark.simulator
def test_matrix_work_is_set_against_the_gpu_and_predicts_lower_precision(notebook):
    setup = "model, x = nn.Linear(4096, 4096, False, DEVICE), torch.empty(4096, 4096, device=DEVICE)"
    run = profile(notebook, setup, steps=12)
    found = run.record.layers
    assert found.matmul_flops_per_s == pytest.approx(8e12, rel=0.05)
    assert 0.8 < found.share_of_matmul_rate == pytest.approx(found.matrix_share, rel=0.1)
    assert predicted(run)["tf32"] == pytest.approx(1 / (1 - found.matrix_share * 3 / 4), rel=0.1)
    assert 2 < predicted(run)["amp"] < 4

    run.record = replace(run.record, layers=None, cards=(replace(run.record.cards[0], other_load=0.5),))
    assert predicted(run)["amp"] is None
    run.profile_layers()
    assert run.record.layers.matmul_flops_per_s is None
    assert "Another process" in run.record.layers.no_rate_reason


@pytest.mark.gpu
@pytest.mark.simulator
@pytest.mark.parametrize(
    ("layers", "advised"),
    [
        ("*[nn.PReLU(), nn.Tanh()] * 8, nn.Linear(4096, 2)", False),
        ("nn.Linear(4096, 4096), nn.Tanh()", True),
        ("nn.Linear(4096, 4096).requires_grad_(False), nn.Linear(4096, 2)", True),  # work that is not in the graph
    ],
)
def test_the_ordinary_run_advises_mixed_precision_only_for_matrix_work(notebook, layers, advised):
    notebook.run(f"""
        with torch.device(DEVICE):
            model, x = nn.Sequential({layers}), torch.empty(4096, 4096)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    """)
    run = notebook.profile(LOOP.replace("FORWARD", "model(x)").replace("STEPS", "30"))
    [healthy] = [finding for finding in run.findings if finding.id == "gpu-bound"]
    [button] = [offer for offer in run.offers() if "amp" in offer.changes]
    assert ("mixed precision" in healthy.advice) == button.primary == advised
    assert button.predicted == (None if advised else pytest.approx(1, abs=0.05))
