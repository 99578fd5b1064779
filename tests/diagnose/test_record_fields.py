"""A record's failure, cell and version in saved files, its finding ids, and the errors of reading it."""

from dataclasses import replace
from pathlib import Path

import pytest
from recorded_runs import recorded

import nbgpudiag
from nbgpudiag.record import codec
from nbgpudiag.record.model import CellIdentity, Failure, Location, Record
from nbgpudiag.record.results import Finding
from nbgpudiag.record.vocabulary import FindingKind

FIRST_RELEASE_FILE = Path(__file__).parents[1] / "scale" / "version-1.json"
OUT_OF_MEMORY = Failure(
    type="OutOfMemoryError",
    message="Tried to allocate 20.00 GiB",
    phase="forward",
    location=Location("Cell 2", 3, "out = model(x)"),
    requested_bytes=20 * 2**30,
)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("failure", OUT_OF_MEMORY),
        ("failure", Failure("ValueError", "")),
        ("cell", CellIdentity("4f2a", ("0a1b2c", "3d4e5f"))),
        ("cell", CellIdentity(None)),
        ("package_version", "1.2.3"),
    ],
)
def test_a_field_survives_saving_and_loading(tmp_path, field, value):
    record = replace(recorded("healthy"), **{field: value})
    path = nbgpudiag.Run(record).save(tmp_path / "run.json")
    assert getattr(nbgpudiag.load(path).record, field) == value


def test_a_file_of_the_first_release_opens_with_these_fields_unknown():
    record = nbgpudiag.load(FIRST_RELEASE_FILE).record
    assert record.failure is None
    assert record.cell is None
    assert record.package_version is None


def test_a_known_finding_id_loads_as_its_member_and_an_unknown_one_as_text(tmp_path):
    run = nbgpudiag.Run(recorded("healthy"))
    run.findings = [Finding(kind, "title", "evidence", "advice") for kind in ("gpu-bound", "from-a-later-release")]
    known, unknown = nbgpudiag.load(run.save(tmp_path / "run.json")).findings
    assert known.id is FindingKind.GPU_BOUND
    assert unknown.id == "from-a-later-release"


@pytest.mark.parametrize("base", [nbgpudiag.Error, ValueError])
def test_a_damaged_file_is_caught_as_our_error_and_as_a_value_error(tmp_path, base):
    path = tmp_path / "run.json"
    path.write_text('{"format": "nbgpudiag", "version": 1, "findings": [], "record": {"wall_s": "soon"}}')
    with pytest.raises(base, match="is damaged"):
        nbgpudiag.load(path)
    with pytest.raises(base, match="should be a number"):
        codec.decode(Record, {"wall_s": "soon"})
