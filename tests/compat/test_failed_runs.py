"""As in release 0.1.0, `findings` describes the loop of a failed run. Only the report leads with the error."""

from dataclasses import replace

import pytest
from released_runs import saved_path

import nbgpudiag
from nbgpudiag.record.model import Failure, Location, Rank, Record, Span

ERROR = "ValueError: no label"
LINE = Location("Cell 1", 7, "check(row)")


def failed_run(record):
    failure = Failure("ValueError", "no label", location=LINE)
    return nbgpudiag.Run(replace(record, outcome="failed", error=ERROR, failure=failure))


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        (Record(1.0), "no-training"),
        (Record(1.0, spans=(Span("warm-up", 0.0, 1.0, 2, 8),)), "too-short"),
        (nbgpudiag.load(saved_path("cell-with-what-ifs")).record, "slow-loading"),
    ],
)
def test_an_error_changes_the_report_and_not_the_findings(record, kind, tmp_path):
    run = failed_run(record)
    for one in (run, nbgpudiag.load(run.save(tmp_path / "run.json"))):
        assert one.findings[0].id == kind
        assert one.findings == nbgpudiag.Run(record).findings
        assert one.to_markdown().startswith(f"**{ERROR}**")
        assert one.to_markdown().count(ERROR) == 1
        assert ERROR in repr(one)


@pytest.mark.parametrize(
    ("outcome", "advice", "location"), [("finished", "Fix the error", LINE), ("lost", "See that rank's log", None)]
)
def test_a_rank_is_blamed_only_if_one_failed(outcome, advice, location):
    run = failed_run(Record(1.0, ranks=(Rank(0, "finished"), Rank(1, outcome))))
    [verdict] = run.report.findings
    assert verdict.advice.startswith(advice)
    assert verdict.location == location
