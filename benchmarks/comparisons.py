"""How often comparing two runs calls an unchanged cell faster or slower, and sees a gain of 15 %. Prints Markdown.

    tests/simgpu/simgpu python -m benchmarks.comparisons [--keep FOLDER | --judge FOLDER] [LOOP...]

A trial is three runs of one cell in a new process: the first, the same again, and one after an edit that gains 15 %.
The gain is exact whatever the machine's speed, since the edit removes a wait of 15 % of the time just taken.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

import nbgpudiag
from benchmarks.comparison_loops import GAIN, LOOPS, SETUP
from benchmarks.tables import met, print_table
from tests.workloads import check

TRIALS = 5  # of each of the eight loops
RUNS = {"first": GAIN, "again": GAIN, "edited": 0}  # the share of time that each run wastes
MOST_FALSE = 2 / 40
LEAST_SEEN = 9 / 10


def run_trial(text, local, slow, loop, folder):
    shell = check.set_up(text, local, slow, profiled=True)
    for name, waste in RUNS.items():
        cell = f"%%gpudiag --no-panel --save '{folder / name}.json' {loop.options}\nWASTE = {waste}\n{loop.train}"
        shell.run_cell(cell, store_history=True).raise_error()
    return {}


def measure(names, trials, folder):
    check.import_ahead([])
    for trial in range(trials):  # the loops take turns, so that a bad minute of the machine's falls on all alike
        for name in names:
            place = folder / name / str(trial)
            place.mkdir(parents=True, exist_ok=True)
            text = f"# %% expect\n{{}}\n# %% setup\n{SETUP}{LOOPS[name].setup}\n# %% train\n"
            check.in_new_process(text, task=run_trial, loop=LOOPS[name], folder=place)
        print(f"{trial + 1} of {trials} trials", file=sys.stderr)


def count_verdicts(comparisons):
    counts = Counter(comparison.verdict for comparison in comparisons)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def describe_median(values):
    known = [value for value in values if value]
    return f"{median(known):.2f}×" if known else "none"


def judge(names, folder):
    """Print both tables, and return whether both targets are met."""
    rows = []
    unchanged = []
    edited = []
    for name in names:
        trials = sorted(path.parent for path in (folder / name).glob("*/edited.json"))
        same = [nbgpudiag.compare(trial / "first.json", trial / "again.json") for trial in trials]
        gains = [nbgpudiag.compare(trial / "again.json", trial / "edited.json") for trial in trials]
        unchanged += same
        edited += gains
        rows.append(
            {
                "Loop": f"`{name}`",
                "Unchanged": count_verdicts(same),
                "Edited": count_verdicts(gains),
                "Its median gain": describe_median(gain.speedup for gain in gains),
                "Median lower end": describe_median(gain.low for gain in gains),
            }
        )
    if not edited:
        sys.exit(f"{folder} holds no trials of these loops.")
    print_table(rows)
    false = sum(comparison.verdict not in ("no-difference", "undecided") for comparison in unchanged)
    seen = sum(comparison.verdict == "faster" for comparison in edited)
    targets = [
        ("Unchanged runs called faster or slower", false, "at most 2 of 40", false <= MOST_FALSE * len(unchanged)),
        ("Gains of 15 % called faster", seen, "at least 9 of 10", seen >= LEAST_SEEN * len(edited)),
    ]
    print_table(
        [
            {"": what, "Measured": f"{count} of {len(edited)}", "Target": target, "Met": met(is_met)}
            for what, count, target, is_met in targets
        ]
    )
    return all(is_met for *_, is_met in targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loops", nargs="*", metavar="LOOP", help=f"of {', '.join(LOOPS)}; all by default")
    parser.add_argument("--trials", type=int, default=TRIALS, metavar="N", help="of each loop")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--keep", type=Path, metavar="FOLDER", help="save the runs there")
    place.add_argument("--judge", type=Path, metavar="FOLDER", help="compare the runs kept there, and measure nothing")
    args = parser.parse_args()
    if unknown := set(args.loops) - set(LOOPS):
        parser.error(f"no such loop: {', '.join(sorted(unknown))}")
    names = args.loops or list(LOOPS)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.judge or args.keep or Path(temporary)).absolute()
        if not args.judge:
            measure(names, args.trials, folder)
        return 0 if judge(names, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
