"""Runs that release 0.1.0 saved open with the figures that it reported. released_runs.py made the files."""

import json

import pytest
from released_runs import CASES, SAVED, figures, saved_path

import nbgpudiag

RUN_FILES = ["cell-with-what-ifs.json", "script-on-gpu.json", "two-ranks/rank-1.json"]


def assert_contains(actual, expected, where):
    """Everything in `expected` is in `actual`, which may have gained fields or columns."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{where} has lost {key}"
            assert_contains(actual[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-9), where  # the order of a sum may change
    else:
        assert actual == expected, where


def without_deflated_bytes(fields):
    """Builds of zlib may deflate the same column differently."""
    return {key: value for key, value in fields.items() if key != "zlib"}


@pytest.mark.parametrize("name", CASES)
def test_the_figures_are_those_that_the_release_reported(name):
    expected = json.loads((SAVED / f"{name}.figures.json").read_text())
    assert_contains(figures(nbgpudiag.load(saved_path(name))), expected, name)


@pytest.mark.parametrize("name", CASES)
def test_the_reports_show_the_first_finding(name):
    run = nbgpudiag.load(saved_path(name))
    assert run.findings[0].title in run.to_markdown()
    assert run.findings[0].title in run.to_html()


@pytest.mark.parametrize("file", RUN_FILES)
def test_saving_again_keeps_every_field(file, tmp_path):
    run = nbgpudiag.load(SAVED / file)
    saved_again = run.save(tmp_path / "run.json")
    expected = json.loads((SAVED / file).read_text(), object_hook=without_deflated_bytes)
    assert_contains(json.loads(saved_again.read_text()), expected, file)
    assert nbgpudiag.load(saved_again).steps.equals(run.steps)


@pytest.mark.parametrize("file", RUN_FILES)
def test_the_fields_that_came_later_are_unknown(file):
    record = nbgpudiag.load(SAVED / file).record
    assert record.package_version is None
    assert record.cell is None
    assert record.failure is None
