"""The intervals that a what-if alters, over which its two sides are timed."""

from types import SimpleNamespace

import pytest

from nbgpudiag.whatif import trials
from nbgpudiag.whatif.editing.document import Document
from nbgpudiag.whatif.periods import compare_intervals


@pytest.mark.parametrize(
    ("source", "old", "new", "periods"),
    [
        ("save()", "save()", "if (step + 1) % 40 == 0: save()", (1, 40)),
        ("if step % 4 == 0: save()", "4", "40", (4, 40)),
        ("save()", "save()", "if not step % every: save()", (1, 25)),
        ("save()", "save()", "if step % args.every == 1: save()", (1, 30)),
        ("n = 4\nif step % n == 0: save()", "4", "40", (4, 40)),
        ("def train(n=4):\n    if step % n == 0: save()", "4", "40", (4, 40)),
        ("if step % 40 == 0: log()\nsave()", "save()", "if step % 40 == 0: save()", (1, 40)),
        ("TrainingArguments(save_steps=5)", "5", "50", (5, 50)),
        ("TrainingArguments(save_steps=5, gradient_accumulation_steps=2)", "5", "50", (10, 100)),
        ("ModelCheckpoint(every_n_train_steps=5)", "5", "every", (5, 25)),
        ("ModelCheckpoint(save_freq='epoch')", "'epoch'", "50", (1, 50)),
        ("if step % 40 == 0: log()\nx = 1", "x = 1", "x = rows[step % 500]", (1, 1)),
        ("x = 1", "x = 1", "assert width % 64 == 0", (1, 1)),
    ],
)
def test_an_edits_intervals_are_found_in_any_spelling(source, old, new, periods):
    namespace = {"every": 25, "args": SimpleNamespace(every=30)}
    before = [Document("Cell 1", source)]
    after = [Document("Cell 1", source.replace(old, new))]
    assert compare_intervals(before, after, namespace, {}) == periods


@pytest.mark.parametrize(
    ("asked", "timed", "is_missed"),
    [
        ({"edit": {"every = 2": "every = 12"}}, 12, False),
        ({"variables": {"every": 12}}, 12, False),
        ({"edit": {"every = 2": "every = 500"}}, None, True),
    ],
)
def test_a_what_if_times_whole_intervals_or_says_that_it_could_not(
    notebook, quick, monkeypatch, asked, timed, is_missed
):
    steps = []
    error = trials._error
    monkeypatch.setattr(trials, "_error", lambda blocks: steps.append(len(blocks)) or error(blocks))
    run = notebook.loop(each="if i % every == 0: z = x.sum()", before="every = 2")
    experiment = run.what_if(**asked)
    assert ("interval of 500" in experiment.reason) == is_missed
    assert is_missed or steps[0] == timed
