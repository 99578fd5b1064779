"""The choice of batch sizes, against made-up cards, and the accumulation that keeps the effective batch."""

import pytest

from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Experiment
from nbgpudiag.whatif.fitting.accumulation import divide, with_accumulation
from nbgpudiag.whatif.fitting.batch_search import BatchSearch
from nbgpudiag.whatif.source_edit import Facts

ROOM = 10_000
PEAKS = {
    "a line": lambda size, limit: 2_000 + 8_000 * size / limit,
    "mostly weights": lambda size, limit: 9_000 + 1_000 * size / limit,
    "flat under the optimizer's peak": lambda size, limit: max(7_000, 4_000 + 6_000 * size / limit),
    "pairs of samples": lambda size, limit: 1_000 + 9_000 * (size / limit) ** 2,
}


def search(peak_of, users_size, usable=1.0, failed=True):
    found = BatchSearch(users_size)
    if failed:
        found.too_large = users_size
    tried = []
    while size := found.next_size(ROOM):
        assert size not in tried
        tried.append(size)
        if peak_of(size) <= usable * ROOM:
            found.peaks[size] = peak_of(size)
        else:
            found.too_large = size
    return found.best, tried


@pytest.mark.parametrize("shape", PEAKS)
@pytest.mark.parametrize("limit", [1.2, 2.1, 4.3, 6.3, 37, 700, 20_000])
@pytest.mark.parametrize("times", [0.05, 1.1, 2, 30])
def test_the_batch_fits_and_is_near_the_limit(shape, limit, times):
    users_size = max(1, int(times * limit)) if times < 1 else int(times * limit) + 1
    best, tried = search(lambda size: PEAKS[shape](size, limit), users_size, failed=times > 1)
    assert 0.8 * int(limit) <= best <= limit
    assert len(tried) <= (7 if shape == "a line" else 10), tried


def test_gaps_between_tensors_cost_one_more_rerun():
    best, tried = search(lambda size: 10 * size, 4096, usable=0.85)
    assert 0.9 * 850 <= best <= 850
    assert len([size for size in tried if size > 850]) == 1


def test_where_nothing_fits_one_sample_is_the_last_try():
    best, tried = search(lambda size: ROOM + size, 512)
    assert (best, tried) == (None, [32, 8, 2, 1])


@pytest.mark.parametrize(
    ("total", "most", "expected"), [(4096, 1500, (1024, 4)), (8, 5, (4, 2)), (96, 40, (32, 3)), (97, 40, (33, 3))]
)
def test_the_effective_batch_is_divided_evenly_where_it_can_be(total, most, expected):
    assert divide(total, most) == expected


@pytest.mark.parametrize(
    ("package", "cell", "expected"),
    [
        ("torch", "train()", "if step % 4 == 0"),
        ("transformers", "TrainingArguments(gradient_accumulation_steps=2)", "size=16, gradient_accumulation_steps=8"),
        ("lightning", "Trainer(accumulate_grad_batches=n)", "accumulate_grad_batches=4 * (n)"),
        ("fastai", "learn.fit(1)", "GradientAccumulation(64)"),
    ],
)
def test_accumulation_is_in_the_frameworks_terms_and_cannot_be_run_by_mistake(package, cell, expected):
    facts = Facts(Record(1.0), (), {"Cell 1": cell}, cell, packages={package})
    result = with_accumulation(Experiment({}, "fits", code="size = 20"), facts, old_size=64, most=20)
    assert expected in result.accumulation
    assert [line for line in result.code.split("\n") if not line.startswith("#")] == ["size = 20"]
