"""Whether each notebook shows what its text says: the cause first, the what-if's verdict, and a gain from the fix.

    python -m benchmarks.case_studies [NOTEBOOK...]

Prints Markdown, and fails if a claim does not hold. Use an idle machine with at least two cores.
"""

import argparse
import sys

from benchmarks.tables import met, print_table
from tests.notebook import case_studies, front_end


def judge(name):
    """One row of the table, as a dict by column."""
    claim = case_studies.CLAIMS[name]
    notebook = case_studies.with_question(name)
    front_end.execute(notebook, case_studies.FOLDER)
    outcome = case_studies.outcome(notebook)
    verdict = outcome.verdicts[0] if outcome.verdicts else None
    gains = outcome.gain is None or outcome.gain > 1
    return {
        "Notebook": f"`{name}`",
        "First finding": f"`{outcome.findings[0]}`",
        "What-if": verdict or "–",
        "Gain by hand": f"{outcome.gain:.1f}×" if outcome.gain else "–",
        "As its text says": met(outcome.findings[0] in claim.causes and verdict == claim.verdict and gains),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("notebooks", nargs="*", help=", ".join(case_studies.CLAIMS))
    names = parser.parse_args().notebooks or list(case_studies.CLAIMS)
    if unknown := set(names) - set(case_studies.CLAIMS):
        parser.error(f"no such notebook: {', '.join(sorted(unknown))}")
    rows = [judge(name) for name in names]
    print_table(rows)
    return any(row["As its text says"] != met(True) for row in rows)


if __name__ == "__main__":
    sys.exit(main())
