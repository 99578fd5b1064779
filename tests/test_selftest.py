"""The self-test knows its loops' truth, reports every figure and judges it.

Whether the figures agree takes an idle machine, so verdicts are tested on made-up figures.
"""

import itertools

import pytest
import torch

from nbgpudiag.cli import selftest
from nbgpudiag.cli.known_loops import LOOP_TIMINGS, UTILIZATION, KnownLoop, LoopTiming
from nbgpudiag.cli.selftest_report import LoopFigures, OverheadRounds, describe_overhead, judge_loop
from nbgpudiag.record.model import Record

TRUE_SHARES = {"data": 0.3, UTILIZATION: 0.7}
EXACT = LoopFigures(
    name="Loop",
    true_steps=8,
    measured_steps=8,
    true=TRUE_SHARES,
    measured=TRUE_SHARES,
    traced={},
    utilization_estimated=False,
)


def table_rows(report):
    """Return the rows of the report's table, each as a dict by heading."""
    lines = [line.strip("|").split("|") for line in report.splitlines() if line.startswith("|")]
    headings, _rule, *rows = ([cell.strip() for cell in line] for line in lines)
    return [dict(zip(headings, row)) for row in rows]


def test_a_known_loop_counts_the_time_that_it_spends():
    ticks = itertools.count()
    timing = LoopTiming("Loop", load_s=300, forward_s=200, backward_s=500, waits_for_loss=True)
    loop = KnownLoop(timing, "cpu", steps=4, clock=lambda: next(ticks))
    loop.fit()
    shares = loop.true_shares(wall_s=next(ticks))
    assert shares == pytest.approx({"data": 0.3, "forward": 0.2, "backward": 0.5}, abs=0.005)


@pytest.mark.parametrize(
    ("change", "results"),
    [
        ({"measured": {"data": 0.329, UTILIZATION: 0.651}}, ["ok", "ok", "ok"]),
        ({"measured": {"data": 0.269, UTILIZATION: 0.7}}, ["ok", "WRONG", "ok"]),
        ({"measured": {"data": 0.3, UTILIZATION: 0.751}}, ["ok", "ok", "WRONG"]),
        ({"measured": {"data": 0.3, UTILIZATION: None}}, ["ok", "ok", "unknown"]),
        ({"measured_steps": 7}, ["WRONG", "ok", "ok"]),
        ({"traced": {"data": 0.9, UTILIZATION: 0.1}}, ["ok", "ok", "ok"]),
    ],
)
def test_each_measured_figure_is_judged_by_its_own_tolerance(change, results):
    rows = judge_loop(EXACT._replace(**change))
    assert [row.result for row in rows] == results


def test_an_estimated_utilization_says_so_and_keeps_its_traced_figure():
    *_, row = judge_loop(EXACT._replace(utilization_estimated=True, traced=TRUE_SHARES))
    assert row.figure == "GPU utilization, estimated"
    assert row.traced == row.true


def test_a_machine_that_slows_steadily_does_not_count_as_overhead():
    rounds = OverheadRounds(plain_s=[0.001, 0.003, 0.005, 0.007], measured_s=[0.00202, 0.00408, 0.0063])
    assert describe_overhead(rounds) == "Overhead on a step of 4.00 ms: 2.0 % (quartiles 1.0 to 5.0, 3 rounds)."


@pytest.mark.parametrize(
    ("measured", "status", "verdict"),
    [
        (TRUE_SHARES, 0, "All known figures are within tolerance"),
        ({"data": 0.3, UTILIZATION: None}, 0, "All known figures are within tolerance"),
        ({"data": 0.5, UTILIZATION: 0.5}, 1, "2 figures out of tolerance"),
    ],
)
def test_only_a_wrong_figure_fails_the_self_test(measured, status, verdict, monkeypatch, capsys):
    results = selftest.SelfTestResults(
        loops=[EXACT._replace(measured=measured)],
        overhead=OverheadRounds(plain_s=[1, 1, 1], measured_s=[1, 1]),
        notes=["A note."],
        record=Record(wall_s=1.0),
    )
    monkeypatch.setattr(selftest, "measure_machine", lambda device, seconds: results)
    assert selftest.main() == status
    *_, note, last_line = capsys.readouterr().out.splitlines()
    assert note == "A note."
    assert last_line.startswith(verdict)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_real_self_test_reports_every_figure(device, monkeypatch, capsys):
    figures = ["steps", "data", "forward", "backward"]
    if device == "cuda":
        figures.append(UTILIZATION)
    else:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    timings = LOOP_TIMINGS[:2]  # one that waits for its loss, and one that does not
    monkeypatch.setattr(selftest, "LOOP_TIMINGS", timings)

    selftest.main(seconds=0)

    report = capsys.readouterr().out
    rows = table_rows(report)
    reported = [(row["Loop"], row["Figure"].removesuffix(", estimated")) for row in rows]
    assert reported == [(timing.name, figure) for timing in timings for figure in figures]
    for row in rows:
        if row["Figure"] == "steps":
            assert row["Result"] == "ok"
        else:
            assert "%" in row["True"]
            assert "%" in row["torch.profiler"] or "CUPTI" in report
    assert "Overhead on a step of" in report
    assert f"PyTorch {torch.__version__}" in report
