"""What the text of each notebook in notebooks/ says that it will show, and a way to see what it does show."""

import ast
from pathlib import Path
from typing import NamedTuple

import nbformat

FOLDER = Path(__file__).resolve().parents[2] / "notebooks"
CLICK = "run.what_if(**run.offers()[0].changes)"  # the quick start leaves this to its reader
QUESTION = """
def describe(findings):
    lines = [finding.location.source if finding.location else "" for finding in findings]
    return [(str(one.id), f"{one.title} {one.evidence} {line}") for one, line in zip(findings, lines)]

has_fix = "fixed" in globals()
first = run.experiments[0]
print({
    "findings": describe(run.findings),
    "new_findings": describe(fixed.findings) if has_fix else [],
    "utilization": run.gpu_utilization,
    "buttons": [offer.name for offer in run.offers() if not offer.refusal],
    "verdicts": [experiment.verdict for experiment in run.experiments],
    "speedup": first.speedup,
    "baseline_sample_s": 1 / first.before.throughput if first.before else 0,
    "gain": fixed.throughput / run.throughput if has_fix and run.throughput else None,
})"""

OF_THE_MACHINE = {"slowdown", "cpu-limit", "memory-limit"}  # findings that other load makes true of any loop
MEASURED = {"faster", "slower", "no-difference", "undecided"}
ANY_SHARE = (0, 1)
IDLE = (0, 0.25)
BUSY = (0.5, 1)


class Claim(NamedTuple):
    cause: str  # the first finding
    says: str  # text in that finding or in its line, which the fix removes
    verdicts: tuple[str, ...]  # of each what-if; "measured" if the text leaves it to the machine
    utilization: tuple[float, float] = ANY_SHARE  # with a GPU
    buttons: tuple[str, ...] = ()  # those that the text names
    new_cause: str | None = None  # the first finding after the fix, if the text names it
    gains: bool = True  # the text promises that the fix by hand is faster
    wait_s: float = 0  # the imitated wait for each sample, which a what-if must meet too


class Outcome(NamedTuple):
    findings: list[tuple[str, str]]  # each one's id and text
    new_findings: list[tuple[str, str]]  # after the fix
    utilization: float | None
    buttons: list[str]  # those that can be pressed after Run All
    verdicts: list[str]
    speedup: float | None  # of the first what-if
    baseline_sample_s: float  # a sample's time in its reruns without the change
    gain: float | None  # of the fix by hand


WITH_GPU = {
    "quick-start": Claim(
        "slow-loading", "time.sleep", ("faster",), IDLE, ("More workers", "Larger batch", "Pinned memory"), wait_s=0.005
    ),
    "1-network-drive": Claim(
        "slow-storage", "for files on disk", ("faster",), IDLE, ("More workers", "Local data"), wait_s=0.008
    ),
    "2-small-files": Claim(
        "slow-storage", "for files on disk", ("faster",), IDLE, ("No loading",), "launch-bound", wait_s=0.003
    ),
    "3-tiny-model": Claim("launch-bound", "too little work", ("faster", "measured"), IDLE, new_cause="loader-overhead"),
    "4-costly-transforms": Claim("slow-loading", "mostly the RandomBlur", ("measured",), IDLE),
    "5-ignored-batches": Claim("unused-batch", "model(features)", ("refused",), BUSY),
    "6-out-of-memory": Claim("out-of-memory", "a batch of 4,096 is too large", ("fits",), gains=False),
}
WITHOUT_GPU = WITH_GPU | {
    "quick-start": WITH_GPU["quick-start"]._replace(buttons=("More workers", "Larger batch")),
    "2-small-files": WITH_GPU["2-small-files"]._replace(new_cause=None),
    "3-tiny-model": Claim("cpu-bound", "healthy", ("faster",), new_cause="loader-overhead"),
    "6-out-of-memory": Claim("too-short", "too short", ("refused",), new_cause="too-short", gains=False),
}


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", 4)


def with_question(name):
    """The notebook, with a last cell that prints its outcome."""
    notebook = read(name)
    if name == "quick-start":
        notebook.cells.append(nbformat.v4.new_code_cell(CLICK))
    notebook.cells.append(nbformat.v4.new_code_cell(QUESTION))
    return notebook


def parse_outcome(printed):
    return Outcome(**ast.literal_eval(printed))


def first_cause(findings):
    """The id and text of the first finding that is about the loop."""
    return next((finding for finding in findings if finding[0] not in OF_THE_MACHINE), ("", ""))


def without_speed(verdicts):
    return ["measured" if verdict in MEASURED else verdict for verdict in verdicts]


def broken_promises(claim, outcome):
    """The names of the claim's parts that the outcome does not bear out. Speed is not judged."""
    cause, text = first_cause(outcome.findings)
    new_cause, new_text = first_cause(outcome.new_findings)
    least, most = claim.utilization
    kept = {
        "cause": cause == claim.cause and claim.says in text,
        "utilization": outcome.utilization is None or least <= outcome.utilization <= most,
        "buttons": set(claim.buttons) <= set(outcome.buttons),
        "what-ifs": without_speed(outcome.verdicts) == without_speed(claim.verdicts),
        "imitated wait": outcome.baseline_sample_s >= claim.wait_s / 2,  # without it, a sample takes far less
        "new verdict": new_cause == claim.new_cause if claim.new_cause else claim.says not in new_text,
    }
    return [name for name, holds in kept.items() if not holds]
