"""The rules on recorded runs of the workloads (simulated GPU), as recorded and with single facts changed."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from recorded_runs import JOBS, NAMES, expected, recorded, recorded_job

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.diagnose.sizing import most_workers
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Machine
from nbgpudiag.record.vocabulary import HEALTHY_KINDS, FindingKind
from nbgpudiag.whatif.changes import predict
from tests.workloads.check import accepted

FINDINGS_PAGE = Path(__file__).parents[2] / "docs" / "findings.md"
PLACEHOLDER = re.compile(r"n/a|None|\bnan\b|failed")


def kinds(record):
    return [finding.id for finding in diagnose(record)]


def text_of(finding):
    return " ".join([finding.title, finding.evidence, finding.advice])


@pytest.mark.parametrize("name", NAMES)
def test_cause_and_line(name):
    first, *others = diagnose(recorded(name))
    expect = expected(name)
    assert first.id in accepted(expect["finding"])
    source = first.location.source if first.location else ""
    assert any(part in source for part in accepted(expect.get("line", "")))
    assert not (first.id in HEALTHY_KINDS and others)
    assert not PLACEHOLDER.search(text_of(first))


def test_a_rank_that_is_always_late_is_a_straggler():
    first, *others = diagnose(recorded_job("one_rank_logs_slowly"))
    assert first.id == "straggler"
    assert "for rank 1" in first.title
    assert "slow logging" in first.location.source
    assert "communication" not in [finding.id for finding in others]


def test_ranks_that_take_turns_being_late_have_no_straggler():
    found = kinds(recorded_job("ranks_take_turns_being_late"))
    assert "communication" in found
    assert "straggler" not in found


def test_every_finding_has_a_recording():
    found = {kinds(recorded(name))[0] for name in NAMES}
    for name in JOBS:
        found.update(kinds(recorded_job(name)))
    assert found == set(FindingKind) - {FindingKind.ERROR}  # which no rule gives


def test_every_finding_is_documented():
    page = FINDINGS_PAGE.read_text()
    assert set(re.findall(r"^### (.+)$", page, flags=re.M)) == set(FindingKind)
    assert set(re.findall(r"^\| \[`(.+?)`\]", page, flags=re.M)) == set(FindingKind)


# For each part of a record, the findings that cannot be made without it.
NEEDED_BY = {
    "samples": {"python-loop", "host-code"},
    "calls": {"sync-stall"},
    "loaders": {"unused-batch", "loader-overhead", "worker-restarts"},
    "storage": {"slow-storage"},
    "readings": {"throttled"},
    "cards": {"shared-gpu", "throttled"},
    "clues": {"debug-mode"},
    "machine": {"cpu-limit"},
}
# The findings that may take over the time of one that has lost its evidence. The time itself is still measured.
SUCCESSORS = {
    "python-loop": {"launch-bound"},
    "slow-storage": {"slow-loading"},
    "worker-restarts": {"slow-loading"},
    "loader-overhead": {"slow-loading"},
    "slow-loading": {"loader-overhead"},  # for a data set of plain tensors
    "sync-stall": {"host-code"},  # the lines that make the calls
}


def without(record, field):
    empty = {"machine": Machine(), "storage": None}.get(field, ())
    return replace(record, **{field: empty})


@pytest.mark.parametrize("field", NEEDED_BY)
def test_rules_abstain_without_their_evidence(field):
    found_with = set()
    for name in NAMES:
        found_with.update(kinds(recorded(name)))
        for finding in diagnose(without(recorded(name), field)):
            assert finding.id not in NEEDED_BY[field], name
            assert not PLACEHOLDER.search(text_of(finding)), name
    assert NEEDED_BY[field] <= found_with


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("field", NEEDED_BY)
def test_missing_evidence_invents_no_cause(name, field):
    found_with = set(kinds(recorded(name)))
    found_without = set(kinds(without(recorded(name), field)))
    allowed = found_with | HEALTHY_KINDS | {"unexplained"}
    for lost in found_with - found_without:
        allowed |= SUCCESSORS.get(lost, set())
    assert found_without <= allowed


@pytest.mark.parametrize("name", ["healthy", "tiny_batches", "pageable_copies", "one_worker_transforms"])
def test_the_diagnosis_stands_without_nvml(name):
    record = replace(recorded(name), readings=(), utilization_estimated=True)
    assert diagnose(record)[0].id == expected(name)["finding"]


@pytest.mark.parametrize(
    ("machine", "most"),
    [
        ({"cores": 4}, 3),
        ({"cores": 64, "shm_free_bytes": 32 << 20}, 3),
        ({"cores": 64, "memory_free_bytes": 2 << 30}, 3),
    ],
)
def test_advice_on_workers_fits_the_job(machine, most):
    command = diagnose(recorded("one_worker_transforms", **machine))[0].command
    assert command == f"DataLoader(..., num_workers={most})"


def test_with_no_core_to_spare_the_advice_is_more_cores():
    first = diagnose(recorded("one_worker_transforms", cores=1, cores_limited_by="Slurm"))[0]
    assert "--cpus-per-task" in first.advice
    assert first.command is None


def test_workers_that_wait_may_outnumber_the_cores():
    first = diagnose(recorded("galaxies_on_network_drive", cores=1))[0]
    assert int(re.search(r"with (\d+) workers", first.advice)[1]) > 1


def test_a_quota_that_pauses_the_job_is_named():
    wall_s = recorded("healthy_without_a_gpu").wall_s
    quota = {"cores": 0.5, "cores_limited_by": "quota", "throttled_s": wall_s / 2, "torch_threads": 8}
    first = diagnose(recorded("healthy_without_a_gpu", **quota))[0]
    assert first.id == "cpu-limit"
    assert "paused the job for 50 %" in first.evidence


def test_queueing_for_a_core_behind_a_busy_card_is_harmless():
    crowded = {"cores": 1, "torch_threads": 8, "queued_s": recorded("healthy").wall_s / 2}
    assert [finding.id for finding in diagnose(recorded("healthy", **crowded))] == ["gpu-bound"]


def test_a_validation_loader_that_waits_adds_no_workers_to_a_training_loader_that_computes():
    record = recorded("one_worker_transforms", cores=4)
    computing = main_loader(record)
    waiting = main_loader(recorded("galaxies_on_network_drive"))
    validation = replace(waiting, training=False, wait_s=10 * computing.wait_s)
    assert most_workers(replace(record, loaders=(waiting,))) > 4
    assert most_workers(replace(record, loaders=(computing, validation))) == 3


def test_a_validation_loader_that_computes_takes_no_workers_from_a_training_loader_that_waits():
    record = recorded("galaxies_on_network_drive", cores=4)
    waiting = main_loader(record)
    computing = main_loader(recorded("one_worker_transforms"))
    validation = replace(computing, training=False, wait_s=10 * waiting.wait_s)
    assert most_workers(replace(record, loaders=(waiting, validation))) == most_workers(record) > 4


@pytest.mark.parametrize(
    ("name", "changes", "by_hand"),
    [
        ("galaxies_on_network_drive", {"num_workers": 4}, 3.7),
        ("healthy", {"num_workers": 2}, 1.0),
        ("pageable_copies", {"pin_memory": True}, 1.7),
        ("short_epochs_with_workers", {"persistent_workers": True}, 2.9),
    ],
)
def test_predictions_are_near_the_gain_by_hand(name, changes, by_hand):
    assert predict(recorded(name), changes) == pytest.approx(by_hand, rel=0.25)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("tensors_sent_through_workers", {"num_workers": 0}), ("generator_over_network_files", {"local_data": True})],
)
def test_a_large_gain_is_predicted_as_one(name, changes):
    assert predict(recorded(name), changes) > 2


@pytest.mark.parametrize(("count", "words"), [(0, "another process"), (1, "another process"), (2, "2 other processes")])
def test_a_shared_gpu_is_never_said_to_have_no_other_process(count, words):
    record = next(record for record in map(recorded, NAMES) if "shared-gpu" in kinds(record))
    cards = tuple(replace(card, other_processes=count) for card in record.cards)
    [shared] = [finding for finding in diagnose(replace(record, cards=cards)) if finding.id == "shared-gpu"]
    assert f"is also used by {words}," in shared.evidence
