"""Whether each notebook shows what its text says: the verdicts, the GPU's load, and a clear gain from the fix.

    python -m benchmarks.case_studies [NOTEBOOK...]

Prints Markdown, and fails if a claim does not hold. Use an idle machine with at least two cores.
It uses the GPU if there is one: put tests/simgpu/simgpu in front for the simulated one.
"""

import argparse
import sys

import torch

from benchmarks.tables import print_table
from nbgpudiag.record.units import percent
from tests.notebook import case_studies, front_end

CLAIMS = case_studies.WITH_GPU if torch.cuda.is_available() else case_studies.WITHOUT_GPU
CLEAR_GAIN = 2  # the least that a reader would call clearly faster


def describe_gain(gain):
    return f"{gain:.1f}×" if gain else "–"


def judge(name):
    """One row of the table, as a dict by column."""
    claim = CLAIMS[name]
    notebook = case_studies.with_question(name)
    front_end.execute(notebook, case_studies.FOLDER)
    outcome = case_studies.parse_outcome("".join(output.text for output in notebook.cells[-1].outputs))
    broken = case_studies.broken_promises(claim, outcome)
    is_clearly_faster = outcome.verdicts[0] == "faster" and outcome.speedup >= CLEAR_GAIN
    if claim.verdicts[0] == "faster" and not is_clearly_faster:
        broken.append("the what-if's gain")
    if claim.gains and outcome.new_findings and outcome.gain < CLEAR_GAIN:
        broken.append("the fix's gain")
    return {
        "Notebook": f"`{name}`",
        "Verdict": outcome.findings[0][0],
        "GPU busy": percent(outcome.utilization),
        "What-if": outcome.verdicts[0],
        "Its gain": describe_gain(outcome.speedup),
        "Gain by hand": describe_gain(outcome.gain if claim.gains else None),
        "New verdict": outcome.new_findings[0][0] if outcome.new_findings else "–",
        "Not as its text says": ", ".join(broken),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("notebooks", nargs="*", help=", ".join(CLAIMS))
    names = parser.parse_args().notebooks or list(CLAIMS)
    if unknown := set(names) - set(CLAIMS):
        parser.error(f"no such notebook: {', '.join(sorted(unknown))}")
    rows = [judge(name) for name in names]
    print_table(rows)
    return any(row["Not as its text says"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
