"""What the text of each notebook in notebooks/ says that it will show, and a way to see what it does show."""

import ast
from pathlib import Path
from typing import NamedTuple

import nbformat
import torch

FOLDER = Path(__file__).resolve().parents[2] / "notebooks"
QUESTION = """print({
    "findings": [str(finding.id) for finding in run.findings],
    "verdicts": [experiment.verdict for experiment in run.experiments],
    "reasons": [experiment.reason for experiment in run.experiments],
    "gain": run.wall_s / fixed.wall_s if "fixed" in globals() else None,
})"""


class Claim(NamedTuple):
    causes: tuple[str, ...]  # the first finding is one of these
    verdict: str | None  # of the first what-if
    computes: bool  # the cause is work for the CPU, so other load on the machine changes what is measured


class Outcome(NamedTuple):
    findings: list[str]
    verdicts: list[str]
    reasons: list[str | None]
    gain: float | None  # of the fix by hand


RUNS_OUT = Claim(("out-of-memory",), "fits", computes=False)
CANNOT_RUN_OUT = Claim(("too-short",), "refused", computes=False)  # without a GPU
CLAIMS = {
    "quick-start": Claim(("slow-loading",), None, computes=True),
    "1-network-drive": Claim(("slow-storage",), "faster", computes=False),
    "2-small-files": Claim(("slow-storage",), "faster", computes=False),
    "3-tiny-model": Claim(("launch-bound", "cpu-bound"), "faster", computes=True),
    "4-costly-transforms": Claim(("slow-loading",), "faster", computes=True),
    "5-ignored-batches": Claim(("unused-batch",), "refused", computes=False),
    "6-out-of-memory": RUNS_OUT if torch.cuda.is_available() else CANNOT_RUN_OUT,
}


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", 4)


def with_question(name):
    """The notebook, with a last cell that prints its outcome."""
    notebook = read(name)
    notebook.cells.append(nbformat.v4.new_code_cell(QUESTION))
    return notebook


def outcome(executed):
    printed = "".join(output.text for output in executed.cells[-1].outputs)
    return Outcome(**ast.literal_eval(printed))
