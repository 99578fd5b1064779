"""benchmarks/accuracy.py notices a wrong figure. The runs that it judges here are made up."""

import pytest
from kernel_loops import BACKWARD_S, FORWARD_S, KERNELS_S

import nbgpudiag
from benchmarks import accuracy
from nbgpudiag.record.model import Model, Record, Span

STEPS = 100


def run_of_kernels():
    phases = {"forward": STEPS * FORWARD_S, "backward": STEPS * BACKWARD_S}
    wall_s = STEPS * KERNELS_S
    span = Span("training", 0.0, wall_s, steps=STEPS, samples=STEPS, sampled=phases, busy=phases)
    return nbgpudiag.Run(Record(wall_s, spans=(span,), model=Model("cuda:0")))


@pytest.mark.parametrize(
    ("measured", "holds"), [(0.52, True), (0.48, True), (0.54, False), (0.46, False), (None, False)]
)
def test_a_share_holds_within_three_points(measured, holds):
    assert accuracy.check_share("data", measured, truth=0.5).holds == holds


def test_a_wrong_finding_line_or_title_is_noticed():
    run = run_of_kernels()
    assert [check.holds for check in accuracy.check_first(run, "gpu-bound", title="GPU")] == [True, True]
    wrong = accuracy.check_first(run, "straggler", line="sleep", title="rank 1")
    assert [check.holds for check in wrong] == [False, False, False]
    assert accuracy.check_findings(run, "gpu-bound").holds
    assert not accuracy.check_findings(run, "gpu-bound", "sync-stall").holds


@pytest.mark.parametrize(("data_s", "status"), [(0.0, 0), (0.5, 1)])
def test_the_table_and_the_exit_status(data_s, status, monkeypatch, capsys):
    run = run_of_kernels()
    data = accuracy.check_share("data", run.phases.share["data"], data_s / run.wall_s)
    checks = [data, accuracy.check_throughput(run), *accuracy.check_first(run, "gpu-bound")]
    monkeypatch.setattr(accuracy, "PARTS", {"made-up": lambda: [("A loop", checks)]})
    monkeypatch.setattr("sys.argv", ["accuracy"])
    assert accuracy.main() == status
    printed = capsys.readouterr().out
    assert "| A loop | first finding | gpu-bound | gpu-bound | yes |" in printed
    assert printed.count("**no**") == status
