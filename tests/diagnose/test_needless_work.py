"""`dense-embedding` and `needless-checkpointing` on recorded runs, with single facts changed."""

from dataclasses import replace

import pytest
from recorded_runs import recorded

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.record.embeddings import TableOptimizer
from nbgpudiag.record.results import Report
from nbgpudiag.whatif import changes
from nbgpudiag.whatif.offers import offers

TABLES = "recommender_with_adam"
CHECKPOINTS = "blocks_checkpointed_on_an_empty_card"


def first(record):
    return diagnose(record)[0]


def with_tables(**fields):
    record = recorded(TABLES)
    return replace(record, dense_embeddings=replace(record.dense_embeddings, **fields))


def with_recomputation(**fields):
    record = recorded(CHECKPOINTS)
    return replace(record, recomputation=replace(record.recomputation, **fields))


@pytest.mark.parametrize(
    ("optimizer", "says", "never"),
    [
        (TableOptimizer("SGD"), "same result", "SparseAdam"),
        (TableOptimizer("Adagrad"), "same result", "differ"),
        (TableOptimizer("SGD", momentum=True), "own SGD, without momentum. The results will differ", "SparseAdam"),
        (TableOptimizer("Adagrad", weight_decay=True), "without weight decay", "same result"),
        (TableOptimizer("Adam"), "SparseAdam, and keep Adam for the other weights. The results will differ", "decay"),
        (TableOptimizer("AdamW", weight_decay=True), "no weight decay", "same result"),
    ],
)
def test_the_advice_suits_the_optimizer(optimizer, says, never):
    advice = first(with_tables(optimizer=optimizer)).advice
    assert says in advice
    assert never not in advice
    assert "clip" in advice


def test_tables_that_are_a_small_part_of_the_weights_are_innocent():
    assert first(with_tables(trained_elements=2 * 10**9)).id == "gpu-bound"


@pytest.mark.parametrize("name", ["one_worker_transforms", "galaxies_on_network_drive", "tiny_batches"])
def test_neither_displaces_what_a_loop_waits_for(name):
    record = recorded(name)
    tables = recorded(TABLES).dense_embeddings
    wasteful = replace(
        record,
        dense_embeddings=replace(tables, gradient_s=1.0),
        recomputation=replace(recorded(CHECKPOINTS).recomputation, step_s=1.0),
    )
    assert first(wasteful).id == first(record).id


@pytest.mark.parametrize(
    ("share_of_free", "verdict", "is_refused"),
    [(0.5, "needless-checkpointing", False), (0.9, "gpu-bound", False), (1.1, "gpu-bound", True)],
)
def test_checkpointing_is_needless_only_with_a_margin(share_of_free, verdict, is_refused):
    memory = recorded(CHECKPOINTS).memory
    record = with_recomputation(saved_bytes=round(share_of_free * (memory.room_bytes - memory.peak_bytes)))
    assert first(record).id == verdict
    assert ("is free" in (changes.obstacle(record, {"checkpointing": False}, {}) or "")) == is_refused
    assert changes.obstacle(record, {"checkpointing": False, "amp": True}, {}) is None


def test_checkpointing_is_innocent_if_it_is_cheap_or_the_room_is_unknown():
    record = recorded(CHECKPOINTS)
    assert first(with_recomputation(step_s=record.recomputation.step_s / 3)).id == "gpu-bound"
    assert first(replace(record, memory=None, readings=())).id == "gpu-bound"


def test_while_the_cell_runs_the_room_comes_from_the_readings():
    assert first(replace(recorded(CHECKPOINTS), memory=None, outcome="running")).id == "needless-checkpointing"


@pytest.mark.parametrize(
    ("name", "expected", "least"),
    [(TABLES, {"sparse_embeddings": True}, 2), (CHECKPOINTS, {"checkpointing": False}, 1.2)],
)
def test_the_first_button_measures_the_fix(name, expected, least):
    record = recorded(name)
    button = offers(Report(record, tuple(diagnose(record))), None)[0]
    assert button.primary
    assert button.changes == expected
    assert changes.prediction(record, expected).worst > least
