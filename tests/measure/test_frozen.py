"""Which loops are found to recompute frozen layers, and which look-alikes are not."""

import copy
import inspect
import random

import numpy as np
import pytest
import torch
from kernel_loops import launch_kernel
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import nbgpudiag
from nbgpudiag.diagnose.frozen_cache import inputs_come_again
from nbgpudiag.measure.frozen import tracer
from nbgpudiag.measure.timing import bursts
from tests import simulator

SAMPLES = 48
BATCH = 6


def frozen_network(*extra):
    return nn.Sequential(nn.Linear(8, 32), *extra, nn.ReLU(), nn.Linear(32, 16)).requires_grad_(False)


def plain_loader(data=None, **options):
    data = TensorDataset(torch.randn(SAMPLES, 8)) if data is None else data
    return DataLoader(data, BATCH, **{"shuffle": True} | options)


def train(loss_of, trained, loader=None, epochs=3, after_step=lambda: None, after_epoch=lambda: None):
    """The frozen work that a loop was found to repeat, or None."""
    loader = plain_loader() if loader is None else loader
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.01)
    call = nn.Module._call_impl
    with nbgpudiag.profile() as session:
        for _ in range(epochs):
            for batch in loader:
                optimizer.zero_grad()
                loss_of(*batch).square().mean().backward()
                optimizer.step()
                after_step()
            after_epoch()
    assert nn.Module._call_impl is call
    assert not _get_current_function_mode_stack()
    assert not [note for note in session.run.record.notes if "Frozen" in note]
    work = session.run.record.frozen
    return work if work and inputs_come_again(session.run.record, work) else None


def probe(prepare=lambda x: x, network=None, **options):
    network = frozen_network() if network is None else network
    head = nn.Linear(16, 2)
    return train(lambda x: head(network(prepare(x))), head, **options)


class Altered(Dataset):
    def __init__(self, alter):
        self.values = torch.randn(SAMPLES, 8)
        self.alter = alter

    def __len__(self):
        return SAMPLES

    def __getitem__(self, row):
        return (self.alter(self.values[row]),)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"num_workers": 1}], ids=str)
def test_a_frozen_network_is_found_with_its_size_and_line(options):
    work = probe(loader=plain_loader(Altered(torch.abs), **options))
    assert [(part.name, part.calls, part.is_last) for part in work.parts] == [("Sequential", 1, True)]
    assert work.parameters == 8 * 32 + 32 + 32 * 16 + 16
    assert work.sample_bytes == 16 * 4
    assert "network(prepare(x))" in work.location.source


def test_preparing_a_batch_without_random_numbers_hides_nothing():
    mean = torch.randn(8)
    assert probe(lambda x: ((x.to("cpu").double() - mean.to("cpu")) / 2).float().view(len(x), -1))


def test_of_a_model_with_a_new_head_only_the_last_frozen_child_is_kept():
    model = frozen_network().append(nn.ReLU(inplace=True)).append(nn.Linear(16, 2))
    work = train(model, model[-1])
    assert [part.is_last for part in work.parts] == [False, False, False, True]
    assert work.sample_bytes == 16 * 4


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_an_encoder_needs_no_mark_if_its_model_calls_it_without_gradients(without_gradients):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = frozen_network().requires_grad_(True)
            self.head = nn.Linear(4, 2)

        def forward(self, x):
            with without_gradients():
                features = self.encoder(x)
            return self.head(features[:, :4].clone())

    model = Model()
    work = train(model, model)
    assert work.sample_bytes == 4 * 4  # only what the head reads
    assert "self.encoder(x)" in work.location.source


def test_a_stream_in_the_same_order_is_found():
    values = torch.randn(SAMPLES, 1, 8)

    class Stream(IterableDataset):
        def __iter__(self):
            return ((sample[0],) for sample in values)

    assert probe(loader=DataLoader(Stream(), BATCH))


def test_tokens_are_recognised_whatever_their_padding():
    texts = [torch.randint(1, 50, (5 + row,)) for row in range(SAMPLES)]
    loader = plain_loader(texts, collate_fn=lambda rows: [nn.utils.rnn.pad_sequence(rows, batch_first=True)])
    table = nn.Embedding(50, 16).requires_grad_(False)
    assert probe(network=table, loader=loader)


def test_a_hugging_face_model_is_found_below_its_head():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **sizes))
    model.bert.requires_grad_(False).eval()
    loader = plain_loader(TensorDataset(torch.randint(20, (SAMPLES, 7))))

    def logits(ids):
        return (model(ids, num_items_in_batch=ids.sum()) if takes_the_count else model(ids)).logits

    takes_the_count = "kwargs" in inspect.signature(model.forward).parameters  # older models refuse it
    work = train(logits, model.classifier, loader)
    assert [part.name for part in work.parts] == ["BertModel"]
    assert (work.sample_bytes, work.training_layers) == (8 * 4, ())


def test_a_teacher_is_found_beside_a_student_with_dropout():
    teacher = frozen_network()
    student = nn.Sequential(nn.Dropout(), nn.Linear(8, 16))
    assert train(lambda x: student(x) - teacher(x), student).parameters == 816


@pytest.mark.parametrize(("layer", "name"), [(nn.Dropout(), "Dropout"), (nn.BatchNorm1d(32), "BatchNorm")])
def test_layers_in_training_mode_are_named(layer, name):
    assert probe(network=frozen_network(layer)).training_layers == (name,)
    assert probe(network=frozen_network(layer).eval()).training_layers == ()


class Slices:
    """Stands for a loop that takes its batches from tensors by itself. `next_table` gives each epoch's."""

    def __init__(self, next_table, take):
        self.next_table = next_table
        self.take = take

    def __iter__(self):
        table = self.next_table()
        order = torch.randperm(SAMPLES)
        return ((self.take(table, order, start),) for start in range(0, SAMPLES, BATCH))


def in_order(table, order, start):
    return table[start : start + BATCH]


@pytest.fixture
def every_step_timed(monkeypatch):
    """With no loader, the tracing begins and ends with a burst. Few of those fit into so short a run."""
    monkeypatch.setattr(bursts, "FIRST_STEPS", 1000)


def modes_see_slices():
    class Declining(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return None

    table = torch.zeros(2)
    with Declining():
        return table[:1] is None


@pytest.mark.skipif(not modes_see_slices(), reason="this PyTorch hides `table[rows]` from torch function modes")
@pytest.mark.parametrize("take", [in_order, lambda table, order, start: table[order[start : start + BATCH]]])
def test_rows_taken_from_one_tensor_are_found(every_step_timed, take):
    table = torch.randn(SAMPLES, 8)
    assert probe(loader=Slices(lambda: table, take), epochs=4).table_samples == SAMPLES


def test_rows_taken_from_tensors_that_change_are_innocent(every_step_timed):
    shards = iter([torch.randn(SAMPLES, 8) for _ in range(4)])
    table = torch.randn(SAMPLES, 8)
    assert probe(loader=Slices(lambda: next(shards), in_order), epochs=4) is None
    assert probe(loader=Slices(table.normal_, in_order), epochs=4) is None
    assert probe(lambda x: x + table[torch.randint(SAMPLES, (BATCH,))], loader=Slices(lambda: table, in_order)) is None


@pytest.mark.gpu
def test_a_tensor_data_set_on_the_gpu_counts_as_unchanged_only_if_nothing_writes_to_it():
    table = torch.randn(SAMPLES, 8, device="cuda")
    network = frozen_network().cuda()
    head = nn.Linear(16, 2).cuda()
    loader = plain_loader(TensorDataset(table))
    assert train(lambda x: head(network(x)), head, loader)
    assert train(lambda x: head(network(x)), head, loader, after_epoch=table.normal_) is None


@pytest.mark.gpu
def test_equal_values_on_the_gpu_are_no_evidence():
    network = frozen_network().cuda()
    head = nn.Linear(16, 2).cuda()
    assert train(lambda x: head(network(x)), head, plain_loader(Altered(lambda x: x.cuda()))) is None


def test_a_single_pass_is_innocent():
    assert probe(loader=plain_loader(TensorDataset(torch.zeros(3 * SAMPLES, 8))), epochs=1) is None


def test_random_augmentation_in_the_data_set_is_innocent():
    assert probe(loader=plain_loader(Altered(lambda x: x.flip(0) if random.random() < 0.5 else x))) is None


OWN_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "augment",
    [
        lambda x: x + torch.randn_like(x),
        lambda x: x.add_(torch.empty(8).normal_()),
        lambda x: x * random.uniform(0.9, 1.1),
        lambda x: x + torch.from_numpy(OWN_GENERATOR.random(8, dtype="float32")),
        lambda x: x.flip(1) if random.random() < 1e-9 else x,
        lambda x: x.flip(1) if np.random.rand() < 1e-9 else x,
        lambda x: x.flip(1) if torch.rand(1) < 1e-9 else x,
        lambda x: (x + x[torch.randperm(len(x))]) / 2,
        lambda x: (x + x.roll(1, 0)) / 2,
        lambda x: x / x.std(),
        nn.Dropout(),
    ],
)
def test_a_batch_that_the_loop_alters_differently_each_time_is_innocent(augment):
    assert probe(augment) is None


def test_noise_within_the_frozen_network_is_innocent():
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    assert probe(network=frozen_network(Noise())) is None


def test_a_perceptual_loss_is_innocent_over_many_epochs():
    critic = frozen_network()
    painter = nn.Linear(8, 8)
    assert train(lambda x: critic(x) - critic(painter(x)), painter) is None


def test_a_network_that_passes_gradients_to_a_prompt_is_innocent():
    network = frozen_network()
    prompt = nn.ParameterList([torch.zeros(8)])
    assert train(lambda x: network(x + prompt[0]), prompt) is None


@pytest.mark.parametrize("every", [1, 100])
def test_a_moving_average_of_the_student_is_innocent(every):
    student = frozen_network().requires_grad_(True)
    teacher = copy.deepcopy(student).requires_grad_(False)
    steps = iter(range(1, 100))

    def update():
        if next(steps) % every == 0:
            for average, weight in zip(teacher.parameters(), student.parameters()):
                average.data.lerp_(weight.data, 0.01)

    assert train(lambda x: student(x) - teacher(x), student, after_step=update) is None


def test_weights_that_the_loop_writes_to_are_not_frozen():
    network = frozen_network()
    assert probe(network=network, after_step=lambda: network[0].weight.data.mul_(0.99)) is None
    assert probe(network=network, after_epoch=lambda: network[0].weight.mul_(0.99)) is None


def test_a_network_that_is_thawed_later_is_not_frozen():
    network = frozen_network()
    epochs = iter(range(3))
    assert probe(network=network, after_epoch=lambda: network.requires_grad_(next(epochs) >= 1)) is None


def test_evaluation_between_short_epochs_hides_nothing():
    network = frozen_network()
    validation = plain_loader(Altered(torch.randn_like))

    def evaluate():
        with torch.no_grad():
            for (x,) in validation:
                network(x)

    assert probe(network=network, loader=plain_loader(Altered(torch.abs)), after_epoch=evaluate).parts[0].calls == 1


def test_tracing_leaves_the_results_and_the_random_numbers_alone():
    def final_weights(run):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).requires_grad_(False).eval()
        head = nn.Sequential(nn.Dropout(), nn.Linear(8, 2))
        run(lambda x: head(layer(x)), head, plain_loader(TensorDataset(torch.randn(SAMPLES, 5, 8))))
        return head[1].weight

    def unprofiled(loss_of, head, loader):
        optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
        for _ in range(3):
            for (x,) in loader:
                optimizer.zero_grad()
                loss_of(x).square().mean().backward()
                optimizer.step()

    assert torch.equal(final_weights(train), final_weights(unprofiled))


def test_the_users_own_mode_ends_the_tracing():
    network = frozen_network()
    head = nn.Linear(16, 2)

    def loss_of(x):
        with torch.device("cpu"):
            return head(network(x))

    assert train(loss_of, head) is None


def test_an_error_in_the_frozen_network_passes_through_and_leaves_nothing_behind():
    sizes = iter([8] * 5 + [7])
    call = nn.Module._call_impl
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        probe(lambda x: x[:, : next(sizes)])
    assert nn.Module._call_impl is call
    assert not _get_current_function_mode_stack()


def test_a_failure_of_the_tracing_becomes_a_note(monkeypatch):
    monkeypatch.setattr(tracer, "_gpu_of", lambda inputs: 1 / 0)
    model = frozen_network().append(nn.Linear(16, 2))
    with nbgpudiag.profile() as session:
        for (x,) in plain_loader():
            model(x).sum().backward()
    assert len(session.run.steps) == SAMPLES // BATCH
    assert any(note.startswith("Frozen layers were not checked") for note in session.run.record.notes)
    assert not _get_current_function_mode_stack()


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_loop_that_trains_through_torch_func_gets_neither_a_finding_nor_a_note(has_loader):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    data = torch.randn(SAMPLES, 8)

    def loss_of(weights, x):
        rows = x[torch.arange(BATCH - 1)]
        return torch.func.functional_call(model, weights, rows).square().mean()

    with nbgpudiag.profile() as session:
        for _ in range(3):
            for x in DataLoader(data, BATCH) if has_loader else data.split(BATCH):
                gradients = torch.func.grad(loss_of)(weights, x)
                weights = {name: weights[name] - 0.01 * gradients[name] for name in weights}
    assert not [note for note in session.run.record.notes if "Frozen" in note]
    assert session.run.record.frozen is None
    assert len(session.run.steps) == 3 * SAMPLES // BATCH
    assert not _get_current_function_mode_stack()


def test_a_compiled_function_is_not_compiled_again():
    graphs = []
    network = frozen_network()
    head = nn.Linear(16, 2)
    hidden = {"step": torch.compile(lambda x: head(x), backend=lambda graph, _: graphs.append(graph) or graph)}
    hidden["step"](torch.randn(BATCH, 16))
    train(lambda x: hidden["step"](network(x)), head)
    assert len(graphs) == 1


@pytest.mark.gpu
def test_on_a_gpu_the_frozen_kernels_are_timed_without_waiting():
    class Slow(nn.Linear):
        def forward(self, x):
            launch_kernel(0.01)
            return super().forward(x)

    network = Slow(8, 16).cuda().requires_grad_(False)
    head = nn.Linear(16, 2).cuda()
    launch_kernel(0.01)  # the first call waits for the GPU, to learn its clock rate
    syncs = []
    work = train(
        lambda x: head(network(x.cuda(non_blocking=True))),
        head,
        plain_loader(pin_memory=True),
        after_step=lambda: syncs.append(simulator.total("syncs") if simulator.present() else 0),
    )
    assert work.seconds >= 0.9 * 0.01
    assert syncs[2] == syncs[-1]
