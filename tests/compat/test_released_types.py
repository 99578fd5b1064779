"""The types that a program could reach from `Run` in release 0.1.0 are still importable from where they were."""

import importlib

import pytest

# Every name in the annotations of `Run` at commit 298fb74, and in those of each type found, by its defining module.
ANNOTATED = {
    "run": "Run",
    "record.kernels": "Copies Gap Kernel Kernels Operator",
    "record.model": (
        "Call Card Clue Effort Loader Location Machine Member Model Outcome Rank Reading Record Sample Span Stage "
        "Steps Storage"
    ),
    "record.results": "Arm Experiment Finding Offer Report Verdict",
    "whatif.outline": "Outline",
    "whatif.progress": "Watcher",
    "whatif.start": "Cell Start",
}
TYPES = [(module, name) for module, names in ANNOTATED.items() for name in names.split()]


@pytest.mark.parametrize(("module", "name"), TYPES)
def test_a_type_is_importable_from_its_released_module(module, name):
    assert hasattr(importlib.import_module(f"nbgpudiag.{module}"), name)


def test_the_released_error_of_trace_still_catches_a_refusal():
    from nbgpudiag.record.model import Record
    from nbgpudiag.run import Run
    from nbgpudiag.whatif.progress import Refused

    with pytest.raises(Refused, match="no cell to rerun"):
        Run(Record(wall_s=1.0)).trace()


def test_the_released_error_of_load_still_catches_a_bad_file(tmp_path):
    from nbgpudiag import load
    from nbgpudiag.record.files import BadFile

    (tmp_path / "run.json").touch()
    with pytest.raises(BadFile, match="is empty"):
        load(tmp_path / "run.json")
