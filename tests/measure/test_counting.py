"""Steps and samples are exact, whatever the shape of the loop."""

import dataclasses
import math
import queue
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import nbgpudiag
from nbgpudiag.measure.hooks.detail import DetailProbes
from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.measure.timing import bursts

ROWS, SIZES = 44, [8, 8, 8, 8, 8, 4]
LOOPS = {}


def loop(training, evaluation=()):
    """Register a loop with the sample counts that its steps must have."""
    return lambda function: LOOPS.setdefault(function.__name__, (function, list(training), list(evaluation)))


def loader(batch_size=8, **options):
    return DataLoader(torch.randn(ROWS, 4), batch_size, **options)


def update(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return x


@loop(SIZES * 2, SIZES * 2)
def epochs_with_evaluation(net, optimizer):
    for _ in range(2):
        for x in loader():
            update(net(x).sum(), optimizer)
        with torch.no_grad():
            for x in loader():
                net(x)


@loop(SIZES, SIZES)
def direct_forward(net, optimizer):
    for x in loader():
        update(net.forward(x).sum(), optimizer)
    with torch.no_grad():
        for x in loader():
            net.forward(x)


@loop(SIZES * 2)
def persistent_workers(net, optimizer):
    batches = loader(num_workers=2, persistent_workers=True)
    for _ in range(2):
        for x in batches:
            update(net(x).sum(), optimizer)


@loop(SIZES)
def two_loaders(net, optimizer):
    for x, y in zip(loader(), loader(4)):
        update(net(x).sum() + net(y).sum(), optimizer)


@loop(SIZES)
def second_loader_within_the_step(net, optimizer):
    others = iter(loader(4))
    for x in loader():
        loss = net(x).sum()
        update(loss + net(next(others)).sum(), optimizer)


@loop(SIZES)
def accumulation(net, optimizer):
    for number, x in enumerate(loader()):
        net(x).sum().backward()
        if number % 3 == 2:
            optimizer.step()


@loop(SIZES)
def micro_batches(net, optimizer):
    for x in loader():
        for part in x.chunk(2):
            net(part).sum().backward()
        optimizer.step()


@loop(SIZES)
def groups_fetched_ahead(net, optimizer):
    batches = iter(loader())
    while group := [x for _, x in zip(range(4), batches)]:
        for x in group:
            net(x).sum().backward()
        optimizer.step()


def adversarial_step(net, optimizer, critic, x):
    fake = net(torch.randn_like(x))
    update(critic(x).sum() - critic(fake.detach()).sum(), torch.optim.SGD(critic.parameters(), 0.01))
    update(critic(fake).sum(), optimizer)


@loop(SIZES)
def two_optimizers(net, optimizer):
    critic = Net()
    for x in loader():
        adversarial_step(net, optimizer, critic, x)


@loop([5] * 7)
def two_optimizers_without_a_loader(net, optimizer):
    critic = Net()
    for _ in range(7):
        adversarial_step(net, optimizer, critic, torch.randn(5, 4))


@loop([5] * 9)
def occasional_second_update(net, optimizer):
    for number in range(9):
        update(net(torch.randn(5, 4)).sum(), optimizer)
        if number % 4 == 3:
            update(net(torch.randn(5, 4)).mean(), optimizer)


@loop([5] * 4 + [3] * 4)
def one_loop_after_another(net, optimizer):
    for _ in range(4):
        update(net(torch.randn(5, 4)).sum(), optimizer)
    for _ in range(4):
        update(net(torch.randn(3, 4)).sum(), optimizer)


@loop([5] * 6, [20] * 2)
def whole_set_evaluation_without_a_loader(net, optimizer):
    for number in range(6):
        update(net.train()(torch.randn(5, 4)).sum(), optimizer)
        if number % 3 == 2:
            with torch.no_grad():
                net.eval()(torch.randn(20, 4))


@loop([5] * 6)
def frozen_teacher_without_a_loader(net, optimizer):
    teacher = Net().eval()
    for x in torch.randn(6, 5, 4):
        with torch.no_grad():
            target = teacher(x)
        update((net(x) - target).sum(), optimizer)


@loop([5] * 6)
def recurrent_cell_without_a_loader(net, optimizer):
    for x in torch.randn(6, 5, 4):
        for _ in range(3):
            x = net(x)
        update(x.sum(), optimizer)


@loop([], [5] * 6)
def inference_without_a_loader(net, _):
    with torch.inference_mode():
        for x in torch.randn(6, 5, 4):
            net.forward(x)


@loop([], SIZES)
def inference_with_gradients_left_on(net, _):
    for x in loader():
        net(x)


@loop([8] * 40)
def one_batch_again_and_again(net, optimizer):
    x = next(iter(loader()))
    for _ in range(40):
        update(net(x).sum(), optimizer)


@loop([8] * 5)
def a_new_iterator_every_step(net, optimizer):
    batches = loader()
    for _ in range(5):
        update(net(next(iter(batches))).sum(), optimizer)


@loop(SIZES)
def a_pass_for_statistics_first(net, optimizer):
    mean = sum(x.mean() for x in loader(3))
    for x in loader():
        update(net(x - mean).sum(), optimizer)


@loop(SIZES * 2)
def batches_kept_in_a_list(net, optimizer):
    for x in list(loader()) * 2:
        update(net(x).sum(), optimizer)


class Stream(IterableDataset):
    def __iter__(self):
        return ({"input": {"x": x}, "name": "row"} for x in torch.randn(ROWS, 4))


@loop(SIZES)
def stream_of_nested_dicts_under_tqdm(net, optimizer):
    from tqdm import tqdm

    for batch in tqdm(DataLoader(Stream(), 8)):
        update(net(batch["input"]["x"]).sum(), optimizer)


@dataclasses.dataclass
class TimeFirst:
    x: torch.Tensor


@loop([2, 7, 3])
def custom_batches_with_time_first(net, optimizer):
    rows, batches = torch.randn(12, 9, 4), [[0, 1], list(range(2, 9)), [9, 10, 11]]
    for batch in DataLoader(rows, batch_sampler=batches, collate_fn=lambda part: TimeFirst(torch.stack(part, 1))):
        update(net(batch.x).sum(), optimizer)


@loop(SIZES)
def plain_tensors(*_):
    weights = torch.randn(4, requires_grad=True)
    for x in loader():
        (x @ weights).sum().backward()


@loop([5] * 3)
def closure_without_a_loader(net, _):
    optimizer = torch.optim.LBFGS(net.parameters(), max_iter=4)

    def closure():
        loss = (net(x) - 1).square().sum()
        loss.backward()
        return loss

    for x in torch.randn(3, 5, 4):  # noqa: B007
        optimizer.step(closure)


@loop(SIZES)
def checkpointed(net, optimizer):
    for x in loader():
        update(torch.utils.checkpoint.checkpoint(net, x, use_reentrant=False).sum(), optimizer)


@loop(SIZES)
def read_ahead_by_a_thread(net, optimizer):
    ready = queue.Queue(2)
    threading.Thread(target=lambda: [ready.put(x) for x in [*loader(), None]]).start()
    while (x := ready.get()) is not None:
        update(net(x).sum(), optimizer)


@loop(SIZES)
def trained_in_a_thread(net, optimizer):
    thread = threading.Thread(target=lambda: [update(net(x).sum(), optimizer) for x in loader()])
    thread.start()
    thread.join()


@loop(SIZES * 2, SIZES * 2)
def accelerate(net, optimizer):
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2)
    net, optimizer, training, held_out = accelerator.prepare(net, optimizer, loader(), loader())
    for _ in range(2):
        for x in training:
            with accelerator.accumulate(net):
                accelerator.backward(net(x).sum())
                optimizer.step()
        with torch.no_grad():
            for x in held_out:
                net(x)


@loop(SIZES * 2, [8, 8, *SIZES, *SIZES])
def lightning(net, optimizer):
    import lightning

    class Task(lightning.LightningModule):
        def training_step(self, x, _):
            return self.net(x).sum()

        def validation_step(self, x, _):
            self.net(x)

        def configure_optimizers(self):
            return optimizer

    task = Task()
    task.net = net
    trainer = lightning.Trainer(max_epochs=2, accumulate_grad_batches=2, logger=False, enable_checkpointing=False)
    trainer.fit(task, loader(), loader())


@loop(SIZES * 2, SIZES * 3)
def hugging_face_trainer(net, _):
    from transformers import Trainer, TrainingArguments

    class Task(nn.Module):
        def forward(self, x, labels):
            return {"loss": (self.net(x) - labels).sum()}

    task, rows = Task(), [{"x": x, "labels": x} for x in torch.randn(ROWS, 4)]
    task.net = net
    arguments = TrainingArguments(
        "output",
        num_train_epochs=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="no",
        report_to=[],
    )
    Trainer(task, arguments, train_dataset=rows, eval_dataset=rows).train()


@pytest.mark.parametrize("name", LOOPS)
def test_counts(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    function, training, evaluation = LOOPS[name]
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.001)
    with nbgpudiag.profile() as session:
        function(net, optimizer)
    run, steps = session.run, session.run.steps
    assert steps.samples[steps.training].tolist() == training
    assert steps.samples[~steps.training].tolist() == evaluation
    assert run.phases.seconds.sum() == pytest.approx(run.wall_s)
    assert not [note for note in run.record.notes if "Error" in note]
    assert not [loader for loader in run.record.loaders if loader.unused]


@pytest.mark.parametrize(
    "name", ["epochs_with_evaluation", "groups_fetched_ahead", "one_loop_after_another", "two_optimizers"]
)
def test_steps_ends_the_block_after_whole_steps(name):
    net = Net()
    optimizer, passes = torch.optim.SGD(net.parameters(), lr=0.001), []
    net.layers[0].weight.register_hook(passes.append)
    with nbgpudiag.profile(steps=3) as session:
        LOOPS[name][0](net, optimizer)
        pytest.fail("later statements must not run")
    assert len(passes) == len(session.run.steps) == 3
    assert session.run.record.outcome == "stopped"


def test_long_runs_keep_exact_totals_in_bounded_spans():
    net, batches = nn.Identity(), DataLoader(TensorDataset(torch.zeros(20_001, 1)), 2)
    with nbgpudiag.profile() as session, torch.no_grad():
        for (x,) in batches:
            net(x)
    steps, spans = session.run.steps, session.run.record.spans
    assert (len(steps), steps.samples.sum()) == (10_001, 20_001)
    assert (sum(span.steps for span in spans), sum(span.samples for span in spans)) == (10_001, 20_001)
    assert 0 < steps.timed.sum() < len(steps) / 2
    assert steps.forward.notna().equals(steps.timed)


@pytest.mark.gpu
def test_mixed_precision():
    net = Net().cuda()
    optimizer, scaler = torch.optim.AdamW(net.parameters()), torch.amp.GradScaler()
    with nbgpudiag.profile() as session:
        for x in loader(pin_memory=True):
            with torch.autocast("cuda"):
                loss = net(x.cuda()).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert session.run.steps.samples.tolist() == SIZES
    assert session.run.record.model.autocast


@pytest.mark.parametrize("what", ["module", "module with a hook", "function", "in place", "optimizer"])
@pytest.mark.parametrize("profiled_first", [False, True])
def test_compiled_code_is_not_broken_or_compiled_again(what, profiled_first):
    def train(profiled):
        with nbgpudiag.profile() if profiled else torch.enable_grad() as session:
            for x in loader(4):
                optimizer.zero_grad()
                compiled(x).sum().backward()
                step()
        return session

    def compilations(*runs):
        nonlocal compiled, optimizer, step
        torch._dynamo.reset()
        graphs, net = [], Net()
        options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": what != "optimizer"}
        optimizer = torch.optim.SGD(net.parameters(), lr=0.001)
        if what == "module with a hook":
            net.layers[0].register_forward_hook(lambda module, inputs, output: output * 2)
        if what == "in place":
            net.compile(**options)
        compiled = {"function": torch.compile(lambda x: net(x), **options), "in place": net}.get(what)
        compiled = compiled or torch.compile(net, **options)
        step = torch.compile(optimizer.step, **options) if what == "optimizer" else optimizer.step
        sessions = [train(profiled) for profiled in runs]
        return len(graphs), next(filter(None, sessions), None)

    compiled = optimizer = step = None
    graphs, session = compilations(profiled_first, not profiled_first, True)
    assert graphs == compilations(False)[0]
    assert session.run.steps.samples[session.run.steps.training].tolist() == [4] * 11
    assert not [note for note in session.run.record.notes if "drive is mounted" not in note]


# The fast path takes one fetch a step from a lasting iterator, or one module call and one backward pass a step.
FULL_PATH_ONLY = {
    "two_loaders",
    "second_loader_within_the_step",
    "groups_fetched_ahead",
    "a_new_iterator_every_step",
    "read_ahead_by_a_thread",
    "two_optimizers_without_a_loader",
    "whole_set_evaluation_without_a_loader",
    "frozen_teacher_without_a_loader",
    "inference_without_a_loader",
    "inference_with_gradients_left_on",
    "closure_without_a_loader",
    "plain_tensors",
}


@pytest.mark.parametrize("name", [name for name in LOOPS if name not in ("lightning", "hugging_face_trainer")])
def test_counts_are_the_same_on_the_fast_path(name, monkeypatch):
    """With bursts made rare, and the loop repeated, most steps that can take the fast path do."""
    function, net = LOOPS[name][0], Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.0)

    monkeypatch.setattr(DetailProbes, "switches_left", math.inf)
    monkeypatch.setattr(bursts, "MAX_WINDOW_S", math.inf)
    fast_steps = {}

    def counts(skip):
        monkeypatch.setattr(bursts.Bursts, "_steps_to_skip", lambda *_: skip)
        with nbgpudiag.profile() as session:
            fast_path = Recorder.active().measurement.dispatcher.fast_path
            for _ in range(3):
                function(net, optimizer)
        fast_steps[skip] = fast_path.steps
        loaders = [(loader.batches, loader.samples) for loader in session.run.record.loaders]
        assert session.run.phases.seconds.sum() == pytest.approx(session.run.wall_s)
        return session.run.steps[["training", "samples"]].values.tolist(), loaders

    assert counts(11) == counts(0) == counts(1000)
    assert fast_steps[0] == 0
    assert (fast_steps[1000] > 0) == (name not in FULL_PATH_ONLY)
