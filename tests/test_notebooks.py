"""The notebooks run from top to bottom, and show what their text says they will."""

import ast
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
MEASURED = ("faster", "no-difference", "undecided", "slower")  # which one is a matter of timing
STORIES = {
    "quick-start": (["slow-loading"], None),
    "1-network-drive": (["slow-storage"], MEASURED),
    "2-small-files": (["slow-storage"], MEASURED),
    "3-tiny-model": (["launch-bound", "cpu-bound"], MEASURED),
    "4-costly-transforms": (["slow-loading"], MEASURED),
    "5-ignored-batches": (["unused-batch"], ["refused"]),
}


def test_every_notebook_is_tested_and_stored_without_outputs():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(STORIES)
    for name in STORIES:
        assert not any(cell.get("outputs") for cell in nbformat.read(FOLDER / f"{name}.ipynb", 4).cells)


@pytest.mark.parametrize("name", STORIES)
def test_a_notebook_tells_its_story(name, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    question = "print(([f.id for f in run.findings], [(e.verdict, e.reason) for e in run.experiments]))"
    notebook.cells.append(nbformat.v4.new_code_cell(question))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": FOLDER}}).execute()

    findings, experiments = ast.literal_eval(notebook.cells[-1].outputs[0].text)
    causes, verdicts = STORIES[name]
    assert set(causes) & set(findings)
    assert bool(experiments) == bool(verdicts)
    assert all(verdict in verdicts for verdict, _ in experiments), experiments
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
