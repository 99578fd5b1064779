"""Samples are counted on the dimension that the model's layers show to hold them, or else not at all."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import nbgpudiag
from nbgpudiag.measure.timing import bursts

TOKENS = 7
BATCH = 5
STEPS = 20


class LanguageModel(nn.Module):
    def __init__(self, transposes=False, batch_first=False):
        super().__init__()
        self.transposes = transposes
        self.embedding = nn.Embedding(10, 4)
        self.lstm = nn.LSTM(4, 4, batch_first=batch_first)

    def forward(self, tokens):
        features = self.embedding(tokens.t() if self.transposes else tokens)
        return self.lstm(features)[0]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(tokens(STEPS * BATCH, 3))


def tokens(*shape):
    return torch.zeros(shape, dtype=torch.long)


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 4)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def profile(model, batches):
    with nbgpudiag.profile() as session:
        for batch in batches:
            model(batch).sum().backward()
    return session.run


CASES = {
    "time-first transformer": lambda: (encoder(), torch.zeros(STEPS, TOKENS, BATCH, 4)),
    "time-first tokens": lambda: (LanguageModel(), tokens(STEPS, TOKENS, BATCH)),
    "forward called directly": lambda: (LanguageModel().forward, tokens(STEPS, TOKENS, BATCH)),
    "the model transposes": lambda: (LanguageModel(transposes=True), tokens(STEPS, BATCH, TOKENS)),
    "batch-first layers": lambda: (LanguageModel(batch_first=True), tokens(STEPS, BATCH, TOKENS)),
    "square at first": lambda: (LanguageModel(), [tokens(BATCH + step, BATCH) for step in range(STEPS)]),
    "a loader of whole batches": lambda: (LanguageModel(), DataLoader(tokens(STEPS, TOKENS, BATCH), None)),
    "a stream of short rows": lambda: (
        LanguageModel(),
        DataLoader(Stream(), BATCH, collate_fn=lambda rows: torch.stack(rows, 1)),
    ),
    "the loader knows better": lambda: (LanguageModel(), DataLoader(tokens(STEPS * BATCH, TOKENS), BATCH)),
}


@pytest.mark.parametrize("untimed_steps", [0, 1000])
@pytest.mark.parametrize("case", CASES)
def test_sequences_count_their_batch_and_not_their_length(case, untimed_steps, monkeypatch):
    monkeypatch.setattr(bursts.Bursts, "_steps_to_skip", lambda *_: untimed_steps)
    assert profile(*CASES[case]()).steps.samples.tolist() == [BATCH] * STEPS


@pytest.mark.parametrize(("layer", "shape"), [(nn.Linear(6, 2), (6,)), (nn.Conv2d(3, 2, 1), (3, 4, 4))], ids=str)
def test_an_input_without_a_batch_dimension_is_one_sample(layer, shape):
    assert profile(layer, torch.zeros(STEPS, *shape)).steps.samples.tolist() == [1] * STEPS


def test_a_layout_that_cannot_be_seen_is_reported_as_unknown():
    model = LanguageModel()
    model.forward = lambda batch: model.lstm.forward(model.embedding(batch))[0]  # as unobservable as compiled code
    run = profile(model, tokens(STEPS, TOKENS, BATCH))
    assert run.steps.samples.isna().all()
    assert run.throughput is None
    assert "Samples were not counted" in run.to_html()
