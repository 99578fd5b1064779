"""The self-test reports every figure and judges it. Whether they agree takes an idle machine."""

import pytest
import torch

from nbgpudiag.cli import selftest


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("tolerance", "status"), [(1.0, 0), (-1.0, 1)])
def test_the_table_and_the_exit_status(device, tolerance, status, monkeypatch, capsys):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(selftest, "PLANS", selftest.PLANS[status : status + 1])
    monkeypatch.setattr(selftest, "PHASE_TOLERANCE", tolerance)
    monkeypatch.setattr(selftest, "UTILIZATION_TOLERANCE", tolerance)
    assert selftest.main(seconds=0.1) == status

    report = capsys.readouterr().out
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in report.splitlines() if line.startswith("|")][
        2:
    ]
    figures = [row[0].partition(",")[0] for row in rows]
    assert figures == ["steps", "data", "forward", "backward"] + ["GPU utilization"] * (device == "cuda")
    assert [row[-1] for row in rows[:4]] == ["ok"] + ["WRONG" if status else "ok"] * 3
    assert "%" in rows[1][3] or "CUPTI" in report
    assert "Overhead on a step of" in report
    assert f"PyTorch {torch.__version__}" in report
