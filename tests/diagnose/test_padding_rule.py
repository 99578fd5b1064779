"""The rule `padding` on a recorded run, with single facts changed."""

from dataclasses import replace

import pytest
from recorded_runs import recorded

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.whatif.changes import predict

NAME = "padded_frames_of_speech"


def with_padding(**shares):
    """The recording, with counts of its `Padding` given as shares of the positions."""
    record = recorded(NAME)
    counts = {name: share * record.sequences.positions for name, share in shares.items()}
    return replace(record, sequences=replace(record.sequences, padding=replace(record.sequences.padding, **counts)))


def test_padding_that_trimming_removes():
    record = with_padding(tokens=0.2, trimmed=0.25, grouped=0.21)
    first = diagnose(record)[0]
    assert first.title.startswith("80 % of each batch is padding")
    assert first.share == pytest.approx(0.72, abs=0.05)
    assert "similar length" not in first.advice
    assert predict(record, {"trim_padding": True}) == pytest.approx(1 / (1 - first.share), rel=0.1)


def test_padding_that_needs_grouping():
    first = diagnose(with_padding(tokens=0.3, trimmed=1.0, grouped=0.4))[0]
    assert first.id == "padding"
    assert first.advice.startswith("Trimming gains little")
    assert "similar length" in first.advice


def test_little_padding_is_healthy():
    assert [finding.id for finding in diagnose(with_padding(tokens=0.7, trimmed=1.0, grouped=0.72))] == ["gpu-bound"]


def test_padding_in_a_small_part_of_the_model_is_healthy():
    record = recorded(NAME)
    assert diagnose(replace(record, sequences=replace(record.sequences, work_share=0.05)))[0].id == "gpu-bound"


@pytest.mark.parametrize("name", ["galaxies_on_network_drive", "one_worker_transforms", "tiny_batches"])
def test_a_loop_that_waits_for_something_else_keeps_its_cause(name):
    waiting = recorded(name)
    assert diagnose(replace(waiting, sequences=recorded(NAME).sequences))[0].id == diagnose(waiting)[0].id
