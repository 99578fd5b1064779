"""How honest what-ifs are: speed-ups, predictions and Tune against changes made by hand. Prints Markdown.

    tests/simgpu/simgpu python -m benchmarks.whatif [WORKLOAD...]

Every workload with `what_if` and `by_hand` is measured, or only those that are named.
A change by hand is an edit to the workload's text, run whole in a new process without nbgpudiag. Use an idle machine.
"""

import argparse
import itertools
import sys
import time
from collections import defaultdict
from functools import partial
from statistics import median

from benchmarks.click_cost import memory, punctuality
from benchmarks.tables import met, print_table
from tests.workloads import check

REPEATS = 5  # of each run by hand that a figure rests on
TRIES = 40
CLICK_S = 25
# Loops that are bound by the card, by launches, by copies, by storage and by workers' restarts.
UNCHANGED = ("healthy", "tiny_batches", "pageable_copies", "galaxies_on_network_drive", "short_epochs_with_workers")
FEW, BOTH = (0, 1, 2, 4), (False, True)
GRIDS = {
    "galaxies_on_network_drive": {"num_workers": (*FEW, 8, 16), "local_data": BOTH},
    "pageable_copies": {"num_workers": FEW, "pin_memory": BOTH},
    "short_epochs_with_workers": {"num_workers": FEW, "persistent_workers": BOTH, "pin_memory": BOTH},
    "one_worker_transforms": {"num_workers": FEW, "pin_memory": BOTH},
}
OTHER_SETTINGS = """# %% setup
import torch
def __init__(self, *args, stock=torch.utils.data.DataLoader.__init__, **given):
    given |= {settings}
    if not given.get("num_workers"):
        given |= dict(persistent_workers=False, prefetch_factor=None)
    stock(self, *args, **given)
torch.utils.data.DataLoader.__init__ = __init__
"""


def text_of(name):
    return (check.HERE / f"{name}.py").read_text()


def has_what_if(path):
    return {"what_if", "by_hand"} <= check.read_cells(path.read_text())[0].keys()


def kind_of(changes):
    """The keys of a what-if. A value is named where it makes another change of it, as in `device='cuda'`."""
    names = [f"{key}={value!r}" if value is False or key == "device" else key for key, value in changes.items()]
    return ", ".join(f"`{name}`" for name in names)


def speedups(paths, repeats=REPEATS):
    rows, errors, clicks = [], defaultdict(list), []
    for path in filter(has_what_if, paths):
        text = path.read_text()
        changes = check.read_cells(text)[0]["what_if"]
        got = check.in_new_process(text, profiled=True, then=partial(check.rerun, changes))
        if got["speedup"] is None:
            print(f"{path.stem}: {got['reason']}", file=sys.stderr)
        real = median(check.gain_by_hand(text)[1] for _ in range(repeats))
        error = abs((got["speedup"] or 0) / real - 1)
        errors[kind_of(changes)].append(error)
        clicks.append(got["click_s"] / (got["limit_s"] if "compile" in changes else CLICK_S))
        figures = {"By hand": real, "Measured": got["speedup"], "Predicted": got["predicted"]}
        row = {"Workload": f"`{path.stem}`", "Change": got["label"]}
        row |= {name: f"{value:.2f}×" if value else "none" for name, value in figures.items()}
        row |= {"Error": f"{100 * error:.0f} %", "Verdict": got["verdict"], "Click": f"{got['click_s']:.0f} s"}
        rows.append(row)
    print_table(rows)
    yield "Measured speed-up against by hand, median error", median(itertools.chain(*errors.values())), "at most", 0.10
    for kind, of_kind in errors.items():
        yield f"The same for {kind}, of {len(of_kind)}", median(of_kind), "at most", 0.10
    yield f"The longest click from cold, against {CLICK_S} s or the limit of `compile`", max(clicks), "at most", 1.0


def unchanged(_):
    def tries(run):
        return {"verdicts": [run.what_if().verdict for _ in range(TRIES // len(UNCHANGED))]}

    wrong = 0
    for name in UNCHANGED:
        verdicts = check.in_new_process(text_of(name), profiled=True, then=tries)["verdicts"]
        print(name, *verdicts, file=sys.stderr)
        wrong += sum(verdict not in ("no-difference", "undecided") for verdict in verdicts)
    yield f"Unchanged reruns called `faster` or `slower`, or not measured, of {TRIES}", wrong / TRIES, "at most", 0.05


def speed_by_hand(name, changes):
    text, settings = text_of(name), dict(changes)
    if settings.pop("local_data", False):
        text = text.replace("SLOW", "LOCAL")
    if settings.get("pin_memory"):
        text = text.replace("PINNED = False", "PINNED = True").replace(".to(DEVICE)", ".to(DEVICE, non_blocking=True)")
    text = text.replace("# %% setup\n", OTHER_SETTINGS.format(settings=settings))
    return 1 / check.in_new_process(text)["steady_seconds"]


def in_words(changes):
    return ", ".join(f"`{key}={value}`" for key, value in changes.items() if value is not False) or "no change"


def tuning(paths):
    def tune(run):
        began = time.perf_counter()
        return {"changes": run.tune().changes, "tune_s": time.perf_counter() - began}

    rows, shares = [], []
    for name, axes in ((path.stem, GRIDS[path.stem]) for path in paths if path.stem in GRIDS):
        got = check.in_new_process(text_of(name), profiled=True, then=tune)
        grid = [dict(zip(axes, values)) for values in itertools.product(*axes.values())]
        best = max(grid, key=partial(speed_by_hand, name))
        # Timed afresh and in turn, as the winner of one round of many was partly lucky.
        rounds = [[speed_by_hand(name, changes) for changes in ({}, got["changes"], best)] for _ in range(REPEATS)]
        plain, tuned, searched = map(median, zip(*rounds))
        shares.append(tuned / searched)
        rows.append(
            {
                "Workload": f"`{name}`",
                "Tune": f"{tuned / plain:.2f}× with {in_words(got['changes'])}",
                "It took": f"{got['tune_s']:.0f} s",
                "Best of the grid": f"{searched / plain:.2f}× with {in_words(best)}",
                "Tune's share": f"{100 * shares[-1]:.0f} %",
            }
        )
    print_table(rows)
    yield "Tune against the best of a grid, worst workload", min(shares), "at least", 0.90


PARTS = {"speedups": speedups, "memory": memory, "punctuality": punctuality, "unchanged": unchanged, "tune": tuning}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="files or names, for the speed-ups and Tune; all by default")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="all by default, or the speed-ups of named workloads")
    parser.add_argument("--repeats", type=int, default=REPEATS, metavar="N", help="runs by hand for each speed-up")
    args = parser.parse_args()
    paths = check.chosen_workloads(parser, args.workloads)
    chosen = args.parts or (["speedups"] if args.workloads else list(PARTS))
    if "speedups" in chosen and not any(map(has_what_if, paths)):
        parser.error("none of these workloads has both `what_if` and `by_hand`")
    parts = PARTS | {"speedups": partial(speedups, repeats=args.repeats)}
    check.import_ahead(paths if chosen == ["speedups"] else check.all_workloads())
    rows = [
        {
            "": what,
            "Measured": f"{100 * value:.1f} %",
            "Target": f"{bound} {100 * target:.0f} %",
            "Met": met(value <= target if bound == "at most" else value >= target),
        }
        for part in chosen
        for what, value, bound, target in parts[part](paths)
    ]
    print_table(rows)
    return any(row["Met"] != "yes" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
