"""The what-ifs on the model: a fused optimizer, channels last, the GPU, and torch.compile."""

import copy
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from made_up_runs import recorded

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.record.model import Compiling, Gpu, Machine
from nbgpudiag.record.model_parts import ModelPart, Optimizer
from nbgpudiag.record.results import Arm, Experiment, Report
from nbgpudiag.runtime import optimizers
from nbgpudiag.sandbox.deadline import Unwatched
from nbgpudiag.whatif import experiment
from nbgpudiag.whatif.changes import ALL, check, obstacle, prediction
from nbgpudiag.whatif.changes.base import SearchState
from nbgpudiag.whatif.compile_cost import has_enough_rounds, with_compile_cost
from nbgpudiag.whatif.offers import offers

ON_BOTH = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
FUSES_ON_CPU = pytest.mark.skipif(torch.__version__ < "2.4", reason="no fused optimizer for the CPU")
CONVOLUTIONS = ModelPart("Net", 10**6, convolutions=8)
ADAM = Optimizer("Adam")


def run_of(optimizer_s=0.001, busy=True, capability=8.0, **model):
    phases = {"backward": 0.1, "optimizer": optimizer_s}
    record = recorded(phases, phases if busy else {})
    model = {"parts": (CONVOLUTIONS,), "optimizers": (ADAM,), "parameters": 10**7} | model
    cards = (Gpu(0, "card", 2**34, capability=capability),)
    return replace(record, cards=cards, model=replace(record.model, **model))


ON_THE_CPU = run_of(device="cpu", busy=False)


def buttons(record):
    return {offer.name: offer for offer in offers(Report(record, tuple(diagnose(record))), None)}


@pytest.mark.parametrize(
    "changes", [{"compile": "fast"}, {"compile": 0}, {"channels_last": 1}, {"fused_optimizer": False}]
)
def test_a_bad_value_names_the_choices(changes):
    with pytest.raises(ValueError, match="must be True"):
        check(changes)


@pytest.mark.parametrize(
    ("changes", "record", "words"),
    [
        ({"fused_optimizer": True}, run_of(optimizers=()), "No optimizer"),
        ({"fused_optimizer": True}, run_of(optimizers=(Optimizer("Adam", fused=True),)), "already fused"),
        ({"fused_optimizer": True}, run_of(optimizers=(Optimizer("Own", cannot_fuse="No kernel."),)), "No kernel."),
        ({"channels_last": True}, run_of(parts=(ModelPart("Net", 9),)), "no 2D convolution"),
        ({"channels_last": True}, run_of(parts=(replace(CONVOLUTIONS, has_volumes=True),)), "3D"),
        ({"channels_last": True}, run_of(parts=(replace(CONVOLUTIONS, channels_last=True),)), "already"),
        ({"device": "cuda"}, run_of(), "already on the GPU"),
        ({"device": "cuda"}, replace(ON_THE_CPU, cards=()), "no GPU"),
        ({"device": "cuda"}, replace(ON_THE_CPU, machine=Machine(no_cuda_reason="it is hidden")), "it is hidden"),
        ({"device": "cuda", "compile": True}, ON_THE_CPU, "cannot be combined"),
        ({"compile": True}, run_of(compiled=True), "already uses"),
        ({"compile": True}, replace(run_of(), compiling=Compiling()), "already uses"),
        ({"compile": True}, run_of(parts=()), "no torch.nn.Module"),
        ({"compile": True}, run_of(capability=6.1), "this one has 6.1"),
    ],
)
def test_what_cannot_apply_is_refused_with_its_reason(changes, record, words):
    assert words in obstacle(record, changes, {})


def test_compiling_is_refused_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "`no-such-compiler` was not found" in obstacle(ON_THE_CPU, {"compile": True}, {})


OFFERED = {
    "single precision": (run_of(), ["Mixed precision"], ["Compile"]),
    "half precision": (run_of(autocast=True), ["Channels last"], ["Compile"]),
    "and no convolutions": (run_of(autocast=True, parts=(ModelPart("Net", 9),)), ["Compile"], []),
    "no tensor cores": (run_of(autocast=True, capability=6.1), [], ["Compile"]),
    "a costly optimizer": (run_of(0.1, autocast=True), ["Fused optimizer"], ["Channels last", "Compile"]),
    "compiled": (run_of(compiled=True), ["Mixed precision"], []),
    "left on the CPU": (ON_THE_CPU, ["On the GPU"], []),
}


@pytest.mark.skipif(not shutil.which("gcc"), reason="no compiler")
@pytest.mark.parametrize(("record", "up_front", "folded"), OFFERED.values(), ids=OFFERED)
def test_a_button_is_offered_where_it_suits_and_is_up_front_while_there_is_room(record, up_front, folded):
    pytest.importorskip("triton")
    shown = buttons(record)
    own = ("Fused optimizer", "Channels last", "On the GPU", "Compile")
    assert [name for name, offer in shown.items() if offer.primary] == up_front
    assert [name for name, offer in shown.items() if name in own and not offer.primary] == folded


def test_a_gpu_that_waits_for_launches_is_offered_cuda_graphs():
    assert buttons(run_of(busy=False))["Compile"].changes == {"compile": "reduce-overhead"}


def test_fusing_gains_no_more_than_the_optimizers_share():
    assert 1.2 < prediction(run_of(0.1), {"fused_optimizer": True}).gain < 2
    assert prediction(run_of(0.001), {"fused_optimizer": True}).best < 1.01


@pytest.mark.parametrize(("left_s", "compiles"), [(60, False), (3600, True)])
def test_tune_tries_them_and_compiles_only_if_it_has_the_time(left_s, compiles):
    search = SearchState(run_of(0.1), {"amp": True}, False, False, lambda changes: None, left_s)
    tried = {change.key for change in ALL if not change.opt_in and change.candidates(search)}
    assert tried >= {"fused_optimizer", "channels_last"} and ("compile" in tried) == compiles


@FUSES_ON_CPU
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_an_optimizer_that_is_fused_halfway_makes_the_same_updates_in_another_layout(kind):
    torch.manual_seed(0)
    plain = torch.nn.Conv2d(3, 4, 3)
    changed = copy.deepcopy(plain)
    images = torch.randn(2, 3, 5, 5)
    for model in (plain, changed):
        optimizer = kind(model.parameters(), lr=0.01, **({"momentum": 0.9} if kind is torch.optim.SGD else {}))
        for step in range(6):
            if model is changed and step == 3:
                model.to(memory_format=torch.channels_last)
                optimizers.fuse(optimizer)
            optimizer.zero_grad()
            model(images).square().mean().backward()
            optimizer.step()
    assert optimizers.describe(optimizer).fused
    torch.testing.assert_close(changed.weight, plain.weight)


def test_an_optimizer_without_a_fused_kernel_says_why():
    class Own(torch.optim.Adam):
        def step(self): ...

    table = torch.nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    for kind, words in ((torch.optim.RMSprop, "for RMSprop"), (Own, "for Own"), (torch.optim.SGD, "sparse")):
        assert words in optimizers.describe(kind(table.parameters(), lr=0.1)).cannot_fuse


@FUSES_ON_CPU
@ON_BOTH
def test_an_optimizer_with_state_from_an_earlier_cell_is_fused(notebook, decisive, device):
    run = notebook.loop("step(*data[:4])")
    result = run.what_if(fused_optimizer=True)
    assert (result.sketch, result.code) == (None, "optimizer = torch.optim.Adam(model.parameters(), fused=True)")
    assert result.same_results or device == "gpu"
    assert not notebook["optimizer"].param_groups[0]["fused"]


@pytest.mark.gpu
def test_a_grad_scaler_leaves_the_unscaling_to_an_optimizer_that_the_cell_makes(notebook, decisive):
    cell = """
        own = torch.optim.AdamW(model.parameters(), foreach=True)
        scaler = torch.amp.GradScaler("cuda")
        for i, (x, y) in enumerate(loader):
            with torch.autocast("cuda"):
                loss = model(x.cuda()).mean()
            scaler.scale(loss).backward()
            scaler.step(own)
            scaler.update()
            assert getattr(own, "_step_supports_amp_scaling", False) == bool(own.defaults["fused"])
    """
    result = notebook.profile(cell).what_if(fused_optimizer=True)
    assert (result.sketch, result.code) == (None, "own = torch.optim.AdamW(model.parameters(), fused=True)")


IMAGES = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.out = nn.Conv2d(3, 4, 3), nn.Linear(16, 1)
    def forward(self, x):
        return self.out(self.convolve(x).FLATTEN(len(x), -1))
loader = DataLoader(TensorDataset(torch.randn(96, 3, 4, 4), torch.randn(96, 1)), batch_size=4)
model = Net()
optimizer = torch.optim.Adam(model.parameters())
"""


def test_channels_last_keeps_the_losses_and_its_code_comes_before_the_optimizer(notebook, decisive):
    result = notebook.loop(IMAGES.replace("FLATTEN", "reshape")).what_if(channels_last=True)
    assert (result.sketch, result.code) == (None, "model = Net()\nmodel = model.to(memory_format=torch.channels_last)")
    assert result.same_results and notebook["model"].convolve.weight.is_contiguous()


def test_a_view_that_fails_in_channels_last_is_named_with_its_remedy(notebook, quick):
    result = notebook.loop(IMAGES.replace("FLATTEN", "view")).what_if(channels_last=True)
    assert result.verdict == "failed"
    assert "line 6" in result.reason and "Write `.reshape()` on that line" in result.reason


LEFT_ON_CPU = """
net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
update = torch.optim.Adam(net.parameters())
net(data[:4][0]).sum().backward(); update.step()
"""


@pytest.mark.gpu
def test_a_loop_left_on_the_cpu_is_moved_with_its_optimizer_and_batches(notebook, decisive):
    notebook.run(LEFT_ON_CPU)
    run = notebook.profile("for i, (x, y) in enumerate(loader):\n    (net(x) - y).sum().backward()\n    update.step()")
    assert run.offers()[0].changes == {"device": "cuda"}
    result = run.what_if(device="cuda")
    assert result.sketch is None and result.peak_bytes
    assert 'net = net.to("cuda")' in result.code and '    x, y = x.to("cuda"), y.to("cuda")' in result.code
    assert not any(weight.is_cuda for weight in notebook["net"].parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["net", "net.forward"])
def test_tensors_that_the_loop_makes_follow_the_model_to_the_gpu(notebook, decisive, call):
    notebook.run(LEFT_ON_CPU)
    cell = f"""
        total = torch.zeros(1)
        for x, y in loader:
            scores = torch.cat([{call}(x + torch.randn(4, 4)), torch.ones(4, 1)], 1) / torch.ones(2)
            scores.sum().backward()
            update.step()
            total += scores.detach()[0, :1]
            assert not total.is_cuda and scores.detach().numpy().shape == (4, 2)
    """
    result = notebook.profile(cell).what_if(device="cuda")
    assert result.verdict == "faster" and result.peak_bytes
    assert "could not be run" in result.sketch and "line" in result.sketch
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.gpu
def test_a_variable_for_the_device_is_all_that_is_edited(notebook, decisive):
    notebook.run("device = torch.device('cpu')\nnet = nn.Linear(4, 1).to(device)")
    result = notebook.profile("for x, y in loader: net(x.to(device)).sum().backward()").what_if(device="cuda")
    assert (result.sketch, result.code) == (None, 'device = "cuda"')


@pytest.mark.gpu
def test_lightning_is_moved_and_fused(notebook, decisive):
    pytest.importorskip("lightning")
    notebook.run("""
        import lightning
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Linear(4, 1)
            def training_step(self, batch):
                loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
                self.log("loss", loss)
                return loss
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
    """)
    run = notebook.profile('lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False).fit(Module(), loader)')
    result = run.what_if(device="cuda", fused_optimizer=True)
    assert result.sketch is None, result
    assert 'accelerator="cuda"' in result.code and "AdamW(self.parameters(), fused=True)" in result.code


@pytest.mark.gpu
def test_a_hugging_face_trainer_is_moved_and_fused(notebook, decisive):
    pytest.importorskip("transformers")
    notebook.run("""
        import transformers
        class Regression(nn.Linear):
            def forward(self, x, labels):
                return {"loss": (super().forward(x) - labels).square().mean()}
        rows = [{"x": x, "labels": y} for x, y in data]
        arguments = transformers.TrainingArguments("out", report_to=[], optim="adamw_torch", use_cpu=True)
        trainer = transformers.Trainer(Regression(4, 1), arguments, train_dataset=rows)
    """)
    result = notebook.profile("trainer.train()").what_if(device="cuda", fused_optimizer=True)
    assert result.sketch is None and result.peak_bytes, result
    assert 'optim="adamw_torch_fused", use_cpu=False' in result.code


def test_compiling_is_refused_inside_the_kernel(notebook, quick):
    result = notebook.loop().what_if(compile=True)
    assert result.verdict == "refused" and "your own compile caches" in result.reason


@pytest.mark.places("process", extra=())
@pytest.mark.skipif(not shutil.which("g++"), reason="no compiler")
def test_inductor_compiles_outside_the_timed_steps_and_the_users_cache(notebook, decisive, tmp_path, monkeypatch):
    class Listener(Unwatched):
        def progress(self, text, share):
            texts.add(text)

    texts = set()
    if torch.cuda.is_available():
        torch.cuda.init()  # so that only the rerun's process loses the GPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # or Inductor starts Triton, which the simulated GPU cannot serve
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    run = notebook.loop("""
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x).tanh()

        model = Net(4, 1)
        optimizer = torch.optim.SGD(model.parameters())
    """)
    result = experiment.what_if(run.report, run.start, {"compile": True}, None, Listener())
    assert (result.sketch, result.code.splitlines()[0], result.same_results) == (None, "model.compile()", True)
    assert result.seconds > experiment.time_limit.CLICK_S and any("Compiling comes first" in text for text in texts)
    step_s = 4 / result.after.throughput
    assert result.compile_s > 50 * step_s and "Compiling took" in result.reason
    assert not any((tmp_path / "cache").glob("*")) and notebook["model"]._compiled_call_impl is None


@pytest.mark.parametrize(("verdict", "steps"), [("faster", 3000), ("no-difference", None)])
def test_the_steps_until_compiling_pays(verdict, steps):
    runner = SimpleNamespace(leads=[({"compile": True}, 377.0), ({}, 2.0), ({"compile": True}, 5.0)])
    measured = Experiment({"compile": True}, verdict, before=Arm(128.0), after=Arm(256.0))
    result = with_compile_cost(runner, measured, batch=32)
    assert (result.compile_s, result.break_even_steps) == (375.0, steps)


def test_the_time_for_compiling_is_not_spent_on_more_rounds_unless_the_verdict_is_open():
    compiles = Experiment({"compile": True}, "refused")
    assert has_enough_rounds(compiles, 12, "faster")
    assert not has_enough_rounds(compiles, 3, "faster") and not has_enough_rounds(compiles, 40, "undecided")
    assert not has_enough_rounds(Experiment({"amp": True}, "refused"), 40, "faster")
