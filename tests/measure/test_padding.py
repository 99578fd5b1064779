"""Finding padding: in single batches, and in real loops on the CPU and the GPU."""

from collections import UserDict

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nbgpudiag
from nbgpudiag.diagnose.padding_waste import find_waste
from nbgpudiag.measure.data.padded_batches import find_padded, see_batch
from nbgpudiag.measure.steps import sequence_watch
from nbgpudiag.present import text

LENGTHS = torch.tensor([5, 12, 9, 3])
WIDTH = 32
REAL = torch.arange(WIDTH) < LENGTHS[:, None]
random = torch.Generator().manual_seed(0)
NOISE = torch.randint(3, 900, (4, WIDTH), generator=random)
IDS = NOISE * REAL
FEATURES = torch.randn(4, WIDTH, 6, generator=random)
FRAMES = FEATURES * REAL[..., None]
LABELS = torch.tensor([5, 12, 9, 3])
ENDS_WITH_THE_PAD_ID = IDS * (torch.arange(WIDTH) < LENGTHS[:, None] - 1)

PADDED = {
    "attention mask": ({"input_ids": IDS, "attention_mask": REAL.long()}, "mask"),
    "mapping": (UserDict(input_ids=IDS, attention_mask=REAL.long(), token_type_ids=IDS * 0), "mask"),
    "mask over any ids": ({"input_ids": NOISE, "attention_mask": REAL.long()}, "mask"),
    "pad id that also ends a text": ((ENDS_WITH_THE_PAD_ID, REAL), "mask"),
    "key-padding mask": ((IDS, ~REAL, LABELS), "mask"),
    "key-padding mask over features": ((FEATURES, ~REAL), "mask"),
    "added mask": ((FEATURES, torch.zeros(4, WIDTH).masked_fill(~REAL, -torch.inf)), "mask"),
    "mask on the left": ({"input_ids": IDS.flip(1), "attention_mask": REAL.flip(1).long()}, "mask"),
    "pad id": ([IDS.masked_fill(~REAL, 1), LABELS], "id"),
    "pad id on the left": (IDS.flip(1), "id"),
    "time first": (IDS.T, "id"),
    "nested": (({"text": [IDS]}, LABELS), "id"),
    "zero frames": (FRAMES, "frames"),
    "frames in half precision": (FRAMES.bfloat16(), "frames"),
    "frames at a floor, channels first": (FRAMES.masked_fill(~REAL[..., None], -80).transpose(1, 2), "frames"),
    "waveforms": (FRAMES[..., 0], "frames"),
    "lengths": ({"features": FEATURES, "lengths": LENGTHS}, "lengths"),
}
BORDERED = nn.functional.pad(torch.rand(4, 20, 20, generator=random), (4, 4, 4, 4))
INNOCENT = {
    "black borders": (BORDERED, BORDERED[:, None], BORDERED.flatten(1)),
    "one-hot features": nn.functional.one_hot(LABELS, WIDTH),
    "sparse counts": NOISE * (torch.rand(4, WIDTH, generator=random) < 0.2),
    "class labels that could be lengths": (FEATURES, LABELS),
    "token types": {"input_ids": NOISE, "token_type_ids": (~REAL).long(), "attention_mask": torch.ones(4, WIDTH)},
    "hidden prompts": {"input_ids": NOISE, "labels": NOISE.masked_fill(REAL, -100), "loss_mask": ~REAL},
    "all zeros": (IDS * 0, FRAMES * 0),
    "odd tensors": (IDS.to_sparse(), torch.empty(0, 9), IDS.to("meta"), FRAMES.to(torch.complex64), "text"),
}


@pytest.mark.parametrize("name", PADDED)
def test_padding_is_found(name):
    batch, sign = PADDED[name]
    (found,) = find_padded(see_batch(batch))
    assert (found.sign, found.lengths, found.width, found.kept) == (sign, (5, 12, 9, 3), WIDTH, 12)


@pytest.mark.parametrize("name", INNOCENT)
def test_look_alikes_are_not_padding(name):
    assert find_padded(see_batch(INNOCENT[name])) == []


def test_columns_are_kept_for_longer_targets_of_the_same_width():
    targets = NOISE.masked_fill(torch.arange(WIDTH) >= torch.tensor([[20], [4], [4], [4]]), -100)
    (found,) = find_padded(see_batch({"input_ids": IDS, "attention_mask": REAL, "labels": targets}))
    assert found.kept == 20
    assert [marker.key for marker in found.group.markers] == ["'attention_mask'", "'labels'"]


def test_a_look_leaves_the_tensor_resizable():
    buffer = IDS.clone()
    see_batch(buffer)
    assert buffer.resize_(64, 64).shape == (64, 64)


class Tagger(nn.Module):
    def __init__(self, packs=False, batch_first=True):
        super().__init__()
        self.packs = packs
        self.embedding = nn.Embedding(900, 8)
        self.recurrent = nn.GRU(8, 8, batch_first=batch_first)

    def forward(self, ids):
        x = self.embedding(ids)
        if self.packs:
            x = nn.utils.rnn.pack_padded_sequence(x, (ids != 0).sum(1), batch_first=True, enforce_sorted=False)
        return self.recurrent(x)[1]


def sequences_of(model, batches, prepare=lambda ids: ids, grad=True):
    with nbgpudiag.profile() as session, torch.set_grad_enabled(grad):
        for (ids,) in batches:
            loss = model(prepare(ids)).sum()
            if grad:
                loss.backward()
    assert not [note for note in session.run.record.notes if "padding" in note]
    return session.run


def loader(ids=IDS):
    return DataLoader(TensorDataset(ids.repeat(12, 1)), batch_size=4)


@pytest.mark.parametrize("grad", [True, False])
def test_tokens_are_counted_in_a_loaders_batches(grad, tmp_path):
    run = sequences_of(Tagger(), loader(), grad=grad)
    sequences = run.record.sequences
    assert (sequences.positions, sequences.tokens, sequences.padding.trimmed) == (128, 29, 48)
    assert (sequences.batches, sequences.work_share, sequences.padding.in_loader) == (8, 1, True)
    assert run.tokens_per_s == pytest.approx(run.throughput * 29 / 4)
    assert run.padded_tokens_per_s == pytest.approx(run.throughput * WIDTH)
    for report in (text.render(run.report), run.to_html(), run.to_markdown()):
        assert "with the padding" in report
    run.save(tmp_path / "run.json")
    assert nbgpudiag.load(tmp_path / "run.json").record.sequences == sequences


def test_a_time_first_loop_without_a_loader():
    run = sequences_of(Tagger(batch_first=False), [(IDS.T,)] * 12)
    assert find_waste(run.record).removable == 1 - 12 / WIDTH
    assert not run.record.sequences.padding.in_loader
    assert set(run.steps["samples"]) == {4}


@pytest.mark.parametrize(
    ("model", "prepare"),
    [
        (Tagger(packs=True), lambda ids: ids),
        (Tagger(), lambda ids: ids[:, :3]),
        (nn.Sequential(nn.Embedding(900, 8), nn.Flatten(), nn.Linear(8 * WIDTH, 2)), lambda ids: ids),
        (nn.Sequential(nn.EmbeddingBag(900, 8), nn.Linear(8, 2)), lambda ids: ids),
    ],
    ids=["packed", "trimmed by the loop", "fixed length", "bag of words"],
)
def test_padding_that_no_layer_computes_on_is_no_waste(model, prepare):
    assert find_waste(sequences_of(model, loader(), prepare).record) is None


def test_sequences_without_padding_have_one_rate():
    run = sequences_of(Tagger(), loader(NOISE))
    assert run.tokens_per_s == run.padded_tokens_per_s == pytest.approx(run.throughput * WIDTH)


def test_other_models_have_no_tokens():
    run = sequences_of(nn.Linear(WIDTH, 2), loader(FEATURES[..., 0]))
    assert run.record.sequences is None
    assert run.tokens_per_s is None
    assert "tokens" not in text.render(run.report)


def test_a_failed_look_costs_only_the_tokens(monkeypatch):
    monkeypatch.setattr(sequence_watch, "see_batch", lambda batch: 1 / 0)
    with nbgpudiag.profile() as session:
        model = Tagger()
        for (ids,) in loader():
            model(ids).sum().backward()
    assert len(session.run.steps) == 12
    assert [note for note in session.run.record.notes if note.startswith("Tokens and padding were not counted")]


@pytest.mark.gpu
def test_padding_is_read_on_its_way_to_the_gpu_and_never_there():
    model = nn.Sequential(nn.Embedding(900, 8), nn.Linear(8, 8)).cuda()
    copied = sequences_of(model, [(IDS,)] * 12, lambda ids: ids.cuda())
    assert copied.record.sequences.tokens == 29
    resident = sequences_of(model, [(IDS.cuda(),)] * 12)
    assert resident.tokens_per_s is None
    assert resident.padded_tokens_per_s
    assert not [call for run in (copied, resident) for call in run.record.calls if call.phase == "sync"]
