"""The change `trim_padding`: what it cuts, what it refuses, and its code to keep."""

from collections import namedtuple

import pytest
import torch

from nbgpudiag.measure.data.padded_batches import find_padded, see_batch
from nbgpudiag.whatif.changes import trim_padding
from nbgpudiag.whatif.editing.trimming_code import COLLATE_NAME, collate_function
from nbgpudiag.whatif.trimming import TrimmingCollate

REAL = torch.arange(16) < torch.tensor([[3], [7], [5]])
IDS = torch.arange(1, 49).view(3, 16) * REAL
FRAMES = IDS[..., None] * torch.tensor([1.0, 2.0])
CLASSES = torch.tensor([0, 1, 2])
Pair = namedtuple("Pair", "ids classes")

SETUP = """
lengths = torch.randint(4, 12, (96, 1))
words = torch.randint(1, 50, (96, 48)) * (torch.arange(48) < lengths)
tags = torch.randint(5, (96, 48)).masked_fill(words == 0, -100)
loader = DataLoader(TensorDataset(words, tags), batch_size=4)

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.head = nn.Linear(8, 5)

    def forward(self, ids):
        return self.head(self.layer(self.embedding(ids), src_key_padding_mask=ids == 0 if MASKS else None))

MASKS = True
model = Tagger()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
TOKENIZER = """
import tokenizers, transformers
core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(50)}, "w1"))
core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0")
batches = [[" ".join(f"w{n}" for n in row.tolist() if n) for row in rows] for rows in words.split(4)]
"""
STEP = """
    loss = nn.functional.cross_entropy(model(x).transpose(1, 2), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        (
            {"ids": IDS, "mask": REAL, "labels": IDS - 1, "classes": CLASSES},
            {"ids": IDS[:, :7], "mask": REAL[:, :7], "labels": IDS[:, :7] - 1, "classes": CLASSES},
        ),
        ([IDS.flip(1), CLASSES], [IDS.flip(1)[:, 9:], CLASSES]),
        ((IDS.T, CLASSES), [IDS.T[:7], CLASSES]),
        (Pair(FRAMES, CLASSES), [FRAMES[:, :7], CLASSES]),
        ([FRAMES.transpose(1, 2)], [FRAMES.transpose(1, 2)[:, :, :7]]),
        (IDS, IDS[:, :7]),
        ([IDS, IDS[:, 2:]], [IDS[:, :7], IDS[:, 2:7]]),
    ],
    ids=["dict", "left", "time first", "frames", "channels first", "one tensor", "two lengths"],
)
def test_the_change_and_its_code_trim_alike(batch, expected):
    trimmed = TrimmingCollate(lambda rows: rows)(batch)
    assert type(trimmed) is type(batch)
    torch.testing.assert_close(trimmed, expected)

    namespace = {"collate": lambda rows: rows}
    groups = [padded.group for padded in find_padded(see_batch(batch))]
    exec("\n".join(collate_function(groups, "collate")), namespace)
    torch.testing.assert_close(namespace[COLLATE_NAME](batch), expected)


def test_a_loaders_batches_are_trimmed_with_the_same_results(notebook, decisive):
    notebook.run(SETUP)
    experiment = notebook.profile(f"for x, y in loader:{STEP}").what_if(trim_padding=True)
    assert experiment.same_results is True
    assert experiment.checked, experiment.sketch
    assert f"collate_fn={COLLATE_NAME}" in experiment.code
    assert next(iter(notebook["loader"]))[0].shape == (4, 48)


def test_a_model_that_ignores_the_padding_gets_other_results(notebook, quick):
    notebook.run(SETUP.replace("MASKS = True", "MASKS = False"))
    run = notebook.profile(f"for x, y in zip(words.split(4), tags.split(4)):{STEP}")
    assert run.what_if(trim_padding=True).same_results is False


def test_without_a_loader_the_labels_still_fit_and_the_code_is_a_sketch(notebook, decisive):
    notebook.run(SETUP)
    experiment = notebook.profile(f"for x, y in zip(words.split(4), tags.split(4)):{STEP}").what_if(trim_padding=True)
    assert experiment.same_results is True
    assert experiment.sketch == trim_padding.NO_COLLATE


def test_a_tokenizer_in_the_loop_pads_to_the_longest(notebook, decisive):
    pytest.importorskip("transformers")
    notebook.run(SETUP + TOKENIZER)
    tokenizing = """tokenizer(texts, padding="max_length", max_length=48, return_tensors="pt")["input_ids"]"""
    loop = f"for texts in batches:\n    x = {tokenizing}\n    y = (x % 5).masked_fill(x == 0, -100){STEP}"
    run = notebook.profile(loop)
    assert "max_length" in run.record.padded_at.source
    experiment = run.what_if(trim_padding=True)
    assert experiment.same_results is True
    assert experiment.checked, experiment.sketch
    assert 'padding="longest"' in experiment.code


def test_refusals(notebook):
    assert notebook.loop().what_if(trim_padding=True).reason == trim_padding.NO_PADDING
    notebook.run(SETUP + "words[::4], tags[::4] = torch.arange(1, 49), 1")
    run = notebook.profile(f"for x, y in loader:{STEP}")
    assert run.what_if(trim_padding=True).reason == trim_padding.NOTHING_TO_TRIM
    assert run.what_if(trim_padding=False).reason == trim_padding.ONLY_ON
    (button,) = [offer for offer in run.offers() if "trim_padding" in offer.changes]
    assert button.refusal == trim_padding.NOTHING_TO_TRIM
