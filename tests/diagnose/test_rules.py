"""The rules on recorded runs of the workloads (simulated GPU), as recorded and with single facts changed."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import nbgpudiag
from nbgpudiag.diagnose import engine
from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.diagnose.rule import Rule, Tier
from nbgpudiag.record.model import Machine
from nbgpudiag.whatif.changes import predict

HERE = Path(__file__).parent
NAMES = sorted(path.stem for path in (HERE / "recordings").glob("*.json"))
HEALTHY = ("gpu-bound", "cpu-bound")


def recorded(name, **machine):
    record = nbgpudiag.load(HERE / "recordings" / f"{name}.json").record
    return replace(record, machine=replace(record.machine, **machine))


def expected(name):
    return eval(re.split(r"^# %% \w+\n", (HERE.parent / "workloads" / f"{name}.py").read_text(), flags=re.M)[1])


@pytest.mark.parametrize("name", NAMES)
def test_cause_and_line(name):
    (first, *others), expect = diagnose(recorded(name)), expected(name)
    assert first.id == expect["finding"]
    assert expect.get("line", "") in (first.location.source if first.location else "")
    assert not (first.id in HEALTHY and others)
    assert not re.search(r"n/a|None|nan|failed", first.title + first.evidence + first.advice)


def test_every_finding_has_a_recording():
    documented = set(re.findall(r"^\| `([a-z-]+)` \|", (HERE.parents[1] / "docs/findings.md").read_text(), flags=re.M))
    assert {expected(name)["finding"] for name in NAMES} == documented


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("field", ["samples", "calls", "loaders", "readings", "cards", "machine"])
def test_rules_abstain_without_their_evidence(name, field):
    record = replace(recorded(name), **{field: Machine() if field == "machine" else ()})
    assert not re.search(r"n/a|None|failed", "".join(f.title + f.evidence + f.advice for f in diagnose(record)))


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


def test_a_failing_rule_is_named_and_nothing_is_called_healthy(monkeypatch):
    def broken(_):
        raise ZeroDivisionError("oops")

    monkeypatch.setattr(engine, "RULES", (*engine.RULES, Rule(broken, Tier.CAUSE)))
    (only,) = diagnose(recorded("healthy"))
    assert only.id not in HEALTHY
    assert "broken failed" in only.evidence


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
