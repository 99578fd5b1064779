"""Merging, judging and showing ranks' records of known timing."""

import json
import os
import shutil
from dataclasses import replace

import made_up
import pytest

import nbgpudiag
from nbgpudiag.present import text
from nbgpudiag.record import storage
from nbgpudiag.record.model import Span
from nbgpudiag.record.results import Report


def load_job(folder, *args, **options):
    return nbgpudiag.load(made_up.save_job(folder, *args, **options))


def rewrite(folder, rank, change):
    path = folder / f"rank-{rank}.json"
    storage.save(Report(change(storage.read(path).record), ()), path)


@pytest.mark.parametrize(
    ("phase", "doing"),
    [("data", "loading data"), ("other", "in your own code"), ("backward", "in its model")],
)
@pytest.mark.parametrize(("world_size", "slow"), [(2, 0), (2, 1), (5, 3)])
def test_the_straggler_is_named_with_its_own_cause(tmp_path, world_size, slow, phase, doing):
    run = load_job(tmp_path, world_size, [slow], {phase: 0.065})
    finding = run.findings[0]
    assert (finding.id, finding.location.source) == ("straggler", f"{phase}_work()")
    assert finding.title.endswith(f"rank {slow}, which spends longer {doing}")
    assert finding.share == pytest.approx(0.5, abs=0.01)
    assert "gpu-bound" not in [finding.id for finding in run.findings]
    assert run.ranks["own_s"].idxmax() == run.ranks["communication"].idxmin() == slow
    assert run.phases.loc["communication", "share"] == pytest.approx(0.067 / 0.13, abs=0.01)
    assert run.throughput == pytest.approx(world_size * 32 / 0.13)


@pytest.mark.parametrize(
    ("job", "verdict"),
    [
        ({}, "gpu-bound"),
        ({"slow": [1], "extra": {"backward": 0.005}}, "gpu-bound"),  # as like cards differ
        ({"overlap_s": 0.06}, "communication"),
        ({"overlap_s": 0.06, "jitter": 0.9, "spans": 5}, "communication"),  # a different rank is late each time
    ],
)
def test_even_ranks_have_no_straggler(tmp_path, job, verdict):
    assert [finding.id for finding in load_job(tmp_path, 4, **job).findings] == [verdict]


def test_a_slower_rank_that_nobody_waits_for_is_no_straggler(tmp_path):
    for rank, forward_s in enumerate([0.02, 0.2]):
        record = made_up.rank_record(rank, 2, {"forward": forward_s, "backward": 0.04}, forward_s + 0.041)
        storage.save(Report(record, ()), tmp_path / f"rank-{rank}.json")
    assert nbgpudiag.load(tmp_path).findings[0].id == "gpu-bound"


def test_a_rank_that_evaluates_alone_is_a_straggler(tmp_path):
    made_up.save_job(tmp_path, 3, overlap_s=0.06)
    own = {"data": 0.001, "forward": 0.02, "backward": 0.04, "optimizer": 0.001, "other": 0.001}
    first = made_up.rank_record(0, 3, own, 0.065)
    evaluation = Span("evaluation", first.wall_s, 400 * 0.058, 900, 900, {"forward": 1.0})
    rewrite(tmp_path, 0, lambda _: replace(first, spans=(*first.spans, evaluation), wall_s=400 * 0.123))
    assert nbgpudiag.load(tmp_path).findings[0].title.endswith("rank 0, which spends longer evaluating")


@pytest.mark.parametrize(("pauses", "is_straggler"), [(1, False), (4, True)])
def test_repeated_pauses_make_a_straggler_and_a_single_one_does_not(tmp_path, pauses, is_straggler):
    def pausing(phase):
        def change(record):
            long = [replace(s, seconds=s.seconds + 20 / pauses, stalls={phase: 20 / pauses}) for s in record.spans]
            return replace(record, spans=(*long[:pauses], *record.spans[pauses:]), wall_s=record.wall_s + 20)

        return change

    made_up.save_job(tmp_path, 2)
    rewrite(tmp_path, 0, pausing("other"))
    rewrite(tmp_path, 1, pausing("communication"))
    assert ("straggler" in [finding.id for finding in nbgpudiag.load(tmp_path).findings]) == is_straggler


def test_after_a_few_steps_a_slow_rank_is_not_ruled_out(tmp_path):
    finding = load_job(tmp_path, 2, [1], {"data": 0.3}, steps=4, spans=4).findings[0]
    assert "unknown whether one is slow" in finding.evidence


@pytest.mark.slow
def test_256_ranks_stay_readable(tmp_path):
    run = load_job(tmp_path, 256, range(136, 144), steps=40, spans=10)
    report = text.render(run.report)
    assert list(run.ranks.index) == list(range(256))
    assert run.ranks["own_s"].idxmax() in range(136, 144)
    assert "It runs on node17" in run.findings[0].evidence
    assert "all on that host" in run.findings[0].evidence
    assert "The slowest of 32 hosts" in report
    assert len(report.splitlines()) < 70
    assert len(run.to_html()) < 100_000
    assert nbgpudiag.load(run.save(tmp_path / "merged.json")).report == run.report
    assert len(nbgpudiag.load(tmp_path).ranks) == 256  # the merged file is not taken for a rank


def test_dead_damaged_and_absent_ranks_leave_the_others(tmp_path):
    made_up.save_job(tmp_path, 6, [4])
    rewrite(tmp_path, 1, lambda record: replace(record, outcome="running"))
    rewrite(tmp_path, 3, lambda record: replace(record, outcome="failed", error="RuntimeError: closed by peer"))
    os.truncate(tmp_path / "rank-0.json", 900)
    (tmp_path / "rank-5.json").unlink()
    run = nbgpudiag.load(tmp_path)
    assert list(run.ranks["outcome"]) == ["missing", "lost", "finished", "failed", "finished", "missing"]
    assert list(run.ranks["step_s"].isna()) == [True, False, False, False, False, True]
    assert (run.record.outcome, run.record.error[:7]) == ("failed", "Rank 1:")
    assert "rank 4" in run.findings[0].title
    report = " ".join(text.render(run.report).split())
    assert "Nothing was reported by ranks 0, 5" in report
    assert "rank-0.json is cut short" in report


@pytest.mark.parametrize("earlier", [{"world_size": 4}, {"world_size": 2, "job": "earlier"}])
def test_files_of_an_earlier_job_are_left_out(tmp_path, earlier):
    for path in made_up.save_job(tmp_path / "runs", slow=[1], **earlier).iterdir():
        os.utime(path, (1, 1))
    shutil.copy(made_up.save_job(tmp_path / "new", 2) / "rank-0.json", tmp_path / "runs")
    run = nbgpudiag.load(tmp_path / "runs")
    assert list(run.ranks["outcome"]) == ["finished", "missing"]
    assert "earlier job" in run.record.notes[-1]


def test_a_job_that_still_runs_is_not_called_dead(tmp_path):
    run = load_job(tmp_path, 2, outcome="running")
    assert (list(run.ranks["outcome"]), run.record.outcome) == (["running", "running"], "interrupted")


def test_a_folder_of_ranks_traces_is_merged(tmp_path):
    for rank, host_us in enumerate([0, 60_000]):
        trace = made_up.trace(host=60_000, item=True) | {"distributedInfo": {"rank": rank, "world_size": 2}}
        for step in [event for event in trace["traceEvents"] if "ProfilerStep" in event["name"] and not host_us]:
            start = step["ts"] + step["dur"] - 60_000
            trace["traceEvents"].append(step | {"name": "gloo:all_reduce", "tid": 9, "ts": start, "dur": 60_000})
        (tmp_path / f"node_{rank}.17.pt.trace.json").write_text(json.dumps(trace))
    finding = nbgpudiag.load(tmp_path).findings[0]
    assert (finding.id, "rank 1" in finding.title) == ("straggler", True)


def test_a_single_process_has_no_ranks():
    run = nbgpudiag.Run(replace(made_up.rank_record(0, 1, {"forward": 0.1, "backward": 0.1}, 0.2), member=None))
    assert (len(run.ranks), len(run.kernels)) == (0, 0)
    assert "communication" in run.ranks.columns
