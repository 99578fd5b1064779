"""Press the first button of each workload, paste its code, and hold both against their promises. Prints Markdown.

    tests/simgpu/simgpu python -m benchmarks.first_buttons [OPTION...] [WORKLOAD...]

"Predicted" is the gain on the button, and "Measured" the click's result. "Pasted" is the gain of the workload with
the result's edits made, in a new process without nbgpudiag. Use an idle machine.
A button about memory has no gain, and its result is the remark.
--no-click only counts the workloads with a fault that have a button, and needs no idle machine.
"""

import argparse
import re
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.steady_speed import steady_speed
from benchmarks.tables import met, print_table
from nbgpudiag.diagnose.memory_cause import ran_out
from nbgpudiag.notebook.choices import build_choices
from nbgpudiag.present.what_ifs import compare_throughput, describe_outcome
from nbgpudiag.record.vocabulary import HEALTHY_KINDS, INCONCLUSIVE_KINDS
from nbgpudiag.whatif.whole_loop import first_model_steps
from tests import simulator
from tests.workloads import check

PROMISED_GAIN = 1.25  # from here, a prediction is a promise
LEAST_GAIN = 1.1  # a smaller measured speed-up counts as none
TOLERANCE = 0.15
MOST_ROUNDS = 5  # of timing the plain and the pasted workload; a round that keeps the promise is the last
EDIT_TOLERANCE = 0.10  # of the median: an edit's reruns run the very code that is pasted
LEAST_WITH_BUTTON = 0.9  # of the workloads with a fault
COLUMNS = ("Workload", "First finding", "First button", "Predicted", "Measured", "Pasted", "Click", "Remark")


@dataclass
class Result:
    workload: str
    finding: str = ""
    button: str = ""  # empty if there is none
    predicted: float | None = None
    measured: float | None = None
    pasted: float | None = None
    click_s: float | None = None
    has_fault: bool = False
    is_edit: bool = False
    sketch: bool = False
    broken: bool = False  # the workload, the click or the pasted code did not run
    remark: str = ""

    @property
    def is_false_promise(self):
        return (self.predicted or 0) >= PROMISED_GAIN and (self.measured or 0) < LEAST_GAIN

    def row(self):
        gains = [f"{gain:.2f}×" if gain else "–" for gain in (self.predicted, self.measured, self.pasted)]
        click = f"{self.click_s:.0f} s" if self.click_s else "–"
        remark = " ".join(self.remark.replace("|", "/").split())
        return [f"`{self.workload}`", f"`{self.finding}`", self.button or "none", *gains, click, remark]


def error_of(gain, true_gain):
    return abs(gain / true_gain - 1)


def press_first_button(run, seconds, save, click):
    """Runs in the workload's process."""
    offers = [offer for offer in run.offers(edits=True) if offer.primary and not offer.refusal]
    if simulator.present():  # it cannot run Triton's kernels
        offers = [offer for offer in offers if not offer.changes.get("compile")]
    offer = next(iter(offers), None)
    got = {"why_none": " ".join(offer.refusal for offer in run.offers(edits=True) if offer.primary and offer.refusal)}
    if ran_out(run.record):  # the first button may be What fits, which is no offer
        names = [one.name for one in build_choices(run) if one.primary and one.action]
        got["button"] = next((name for name in names if name != "Free memory"), "")  # that one measures nothing
        lacks_segments = offer and "expandable_segments" in offer.changes and simulator.present()
        if offer and (offer.name != got["button"] or lacks_segments):
            offer = None
    got["is_about_memory"] = ran_out(run.record) or bool(offer and "measure" in offer.changes)
    if offer and not click:
        got["button"] = f"{offer.name} {offer.detail}".strip()
    elif offer:
        began = time.perf_counter()
        experiment = run.what_if(seconds=seconds, **offer.changes)
        got |= {"offer": offer, "experiment": experiment, "click_s": time.perf_counter() - began}
        got["most_steps"] = first_model_steps(run.record)
    if save:
        run.save(save)
    return got


def with_edits(text, edits):
    """The workload with the edits made in its two cells. Raises ValueError for one that fits neither."""
    head, *cells = re.split(r"^(?=# %% (?:setup|train)\n)", text, flags=re.MULTILINE)
    by_label = dict(zip(("Cell 1", "Cell 2"), cells))
    for edit in reversed(edits):
        label = edit.location.file
        if label not in by_label:
            raise ValueError(f"An edit is for {label}, which is no cell of the workload.")
        by_label[label] = edit.apply(by_label[label])
    return head + "".join(by_label.values())


def gain_of_pasting(text, pasted, promised, most_steps):
    """The median of a few rounds. One is enough if it agrees, since chance seldom makes a wrong edit look right."""
    gains = []
    while len(gains) < MOST_ROUNDS:
        gains.append(steady_speed(pasted, most_steps) / steady_speed(text, most_steps))
        if error_of(median(gains), promised) <= TOLERANCE:
            break
    return median(gains)


def judge(path, args):
    text = path.read_text()
    result = Result(path.stem, has_fault=has_fault(text))
    save = args.save / f"{path.stem}.json" if args.save else None
    press = partial(press_first_button, seconds=args.seconds, save=save, click=not args.no_click)
    try:
        got = check.in_new_process(text, profiled=True, then=press)
        result.finding = got["finding"]
        result.button = got.get("button", "")
        if not result.button and "offer" not in got:
            result.remark = got["why_none"]
        if "offer" in got and got["is_about_memory"]:
            note_memory_click(result, got["offer"], got["experiment"], got["click_s"])
        elif "offer" in got:
            note_click(result, got["offer"], got["experiment"], got["click_s"])
            note_paste(result, text, got["experiment"], got["most_steps"])
    except (RuntimeError, ValueError) as error:
        print(f"{path.stem}: {error}", file=sys.stderr, flush=True)
        result.broken = True
        result.remark = str(error).strip().splitlines()[-1]
    return result


def note_click(result, offer, experiment, click_s):
    result.button = f"{offer.name} {offer.detail}".strip()
    result.is_edit = "edit" in offer.changes
    result.predicted = offer.predicted
    result.measured = experiment.speedup
    result.click_s = click_s
    if experiment.verdict != "faster":
        result.remark = experiment.verdict
    if experiment.speedup is None:
        result.broken = True
        result.remark += f": {experiment.reason}"


def note_memory_click(result, offer, experiment, click_s):
    """It promises no speed. That the cell still runs out, or still grows, is a measurement too."""
    result.button = f"{offer.name} {offer.detail}".strip()
    result.click_s = click_s
    result.remark = f"{describe_outcome(experiment)}, {compare_throughput(experiment) or experiment.reason}"
    still_runs_out = experiment.verdict == "failed" and "memory" in experiment.reason
    result.broken = experiment.verdict not in ("fits", "grows-less", "grows") and not still_runs_out


def note_paste(result, text, experiment, most_steps):
    if experiment.checked:
        result.pasted = gain_of_pasting(text, with_edits(text, experiment.edits), experiment.speedup, most_steps)
    elif experiment.code:
        result.sketch = True
        result.remark = f"sketch: {experiment.sketch}"


def count_buttons(results):
    """Print how many workloads with a fault have a button up front, and return whether they are enough."""
    faulty = [result for result in results if result.has_fault]
    lacking = [result for result in faulty if not result.button]
    count = len(faulty) - len(lacking)
    is_met = count >= LEAST_WITH_BUTTON * len(faulty)
    what = "Workloads with a fault whose button measures a fix or its ceiling"
    target = f"at least {100 * LEAST_WITH_BUTTON:.0f} %"
    print()
    print_table([{"": what, "Measured": f"{count} of {len(faulty)}", "Target": target, "Met": met(is_met)}])
    for finding in sorted({result.finding for result in lacking}):
        names = ", ".join(f"`{result.workload}`" for result in lacking if result.finding == finding)
        print(f"- No button for `{finding}`: {names}")
    return is_met


def edit_rows(pasted):
    errors = [error_of(result.measured, result.pasted) for result in pasted if result.is_edit]
    if not errors:
        return []
    what = f"An edit's measured gain against the pasted one, median error of {len(errors)}"
    target = f"at most {100 * EDIT_TOLERANCE:.0f} %"
    error = median(errors)
    return [{"": what, "Measured": f"{100 * error:.1f} %", "Target": target, "Met": met(error <= EDIT_TOLERANCE)}]


def summarize(results):
    """Print the figures of the clicks, and return whether every target is met."""
    pressed = [result for result in results if result.click_s]
    predicted = [result for result in pressed if result.predicted and result.measured]
    pasted = [result for result in pressed if result.pasted]
    false_promises = [result for result in pressed if result.is_false_promise]
    unkept = [result for result in pasted if error_of(result.pasted, result.measured) > TOLERANCE]
    broken = [result for result in results if result.broken]
    error = median(error_of(result.predicted, result.measured) for result in predicted) if predicted else 0.0

    within = f"{100 * TOLERANCE:.0f} %"
    targets = [
        (f"Gains of {PROMISED_GAIN}× predicted where none is measured", false_promises, pressed),
        (f"Pasted code more than {within} from the measured gain", unkept, pasted),
        ("Workloads, clicks or pasted code that did not run", broken, results),
    ]
    what = f"Prediction against the measured gain, median error of {len(predicted)}"
    rows = [
        {"": what, "Measured": f"{100 * error:.1f} %", "Target": f"at most {within}", "Met": met(error <= TOLERANCE)}
    ]
    rows += edit_rows(pasted)
    rows += [
        {"": what, "Measured": f"{len(misses)} of {len(among)}", "Target": "none", "Met": met(not misses)}
        for what, misses, among in targets
    ]
    print()
    print_table(rows)
    print(f"{len(pressed)} of {len(results)} workloads have a button up front.\n")
    lists = [(what, misses) for what, misses, _ in targets]
    lists.append(("Buttons without a prediction", [result for result in pressed if result.predicted is None]))
    lists.append(("Sketches, which are not pasted", [result for result in pressed if result.sketch]))
    for what, listed in lists:
        if listed:
            print(f"- {what} ({len(listed)}): {', '.join(f'`{result.workload}`' for result in listed)}")
    return all(row["Met"] == "yes" for row in rows)


def has_fault(text):
    expect, _, _ = check.read_cells(text)
    return not set(check.accepted(expect["finding"])) & (HEALTHY_KINDS | INCONCLUSIVE_KINDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="files or names; all by default")
    parser.add_argument("--seconds", type=float, help="the limit of each click; by default, the button's own")
    parser.add_argument("--save", type=lambda name: Path(name).resolve(), metavar="FOLDER", help="keep each run there")
    parser.add_argument("--no-click", action="store_true", help="only count the buttons of the workloads with a fault")
    args = parser.parse_args()
    paths = check.chosen_workloads(parser, args.workloads)
    if args.no_click:
        paths = [path for path in paths if has_fault(path.read_text())]
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
    check.import_ahead(paths)

    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    results = []
    for path in paths:
        result = judge(path, args)
        results.append(result)
        print(f"| {' | '.join(result.row())} |", flush=True)
    clicks_are_good = args.no_click or summarize(results)
    return not (count_buttons(results) and clicks_are_good)


if __name__ == "__main__":
    sys.exit(main())
