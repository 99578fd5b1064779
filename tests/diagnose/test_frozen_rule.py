"""`frozen-recomputed` on a recorded run, with single facts changed."""

from dataclasses import replace

import pytest
from recorded_runs import recorded

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.record.results import Report
from nbgpudiag.record.totals import steady
from nbgpudiag.whatif.changes import predict
from nbgpudiag.whatif.offers import offers

NAME = "bert_under_no_grad_below_a_tagger"


def with_work(record, **changes):
    return replace(record, frozen=replace(record.frozen, **changes))


def kinds(record):
    return [finding.id for finding in diagnose(record)]


@pytest.mark.parametrize(
    ("sample_mb", "words"), [(1, "fits on the GPU"), (100, "fits in host memory"), (1000, "does not fit")]
)
def test_it_says_where_the_cache_fits(sample_mb, words):
    record = with_work(recorded(NAME, memory_free_bytes=64 * 2**30), sample_bytes=sample_mb * 2**20)
    assert words in diagnose(record)[0].evidence


def test_layers_in_training_mode_are_not_said_to_give_the_same_results():
    first = diagnose(with_work(recorded(NAME), training_layers=("Dropout",)))[0]
    assert "same results" not in first.title
    assert "would change your results" in first.advice


@pytest.mark.parametrize("changes", [{"samples_repeated": 3}, {"seconds": 0.002}])
def test_with_few_repeats_or_little_time_the_loop_is_healthy(changes):
    assert kinds(with_work(recorded(NAME), **changes)) == ["gpu-bound"]


def test_it_follows_the_cause_that_a_loop_waits_for():
    waiting = recorded("one_worker_transforms")
    (loader,) = [loader for loader in waiting.loaders if loader.training]
    spans = [
        replace(span, sampled=span.sampled | {"forward": span.sampled.get("data", 0.0)}, stalls={})
        for span in waiting.spans
    ]
    record = replace(
        waiting,
        spans=tuple(spans),
        loaders=(replace(loader, length=loader.batches // 2),),
        frozen=replace(recorded(NAME).frozen, seconds=steady(waiting).step_s),
    )
    found = kinds(record)
    assert found[0] != "frozen-recomputed"
    assert found[-1] == "frozen-recomputed"


def test_its_button_comes_first_and_predicts_from_the_frozen_time():
    record = recorded(NAME)
    first = offers(Report(record, tuple(diagnose(record))), None)[0]
    assert (first.changes, first.primary) == ({"cache_frozen": True}, True)
    half = with_work(record, seconds=steady(record).step_s / 2)
    assert predict(half, {"cache_frozen": True}) == pytest.approx(2, rel=0.1)
