"""The report in Markdown, from the folders of all parts that have run so far."""

import json
import re
from collections import Counter

from benchmarks.gpu_check.parts import PARTS
from benchmarks.gpu_check.results import FAILED, PASSED, SKIPPED, Results

STATUSES = (PASSED, FAILED, SKIPPED)


def render(folder):
    parts = {name: Results(folder / name) for name in PARTS if (folder / name).exists()}
    conditions = {name: json.loads(results.conditions.read_text()) for name, results in parts.items()}
    blocks = [_title(conditions), _summary(parts, conditions), *_machines(conditions)]
    for name, results in parts.items():
        blocks += [f"## {name}", _checks(results)]
        if results.tables.exists():
            blocks.append(results.tables.read_text().strip())
    return "\n\n".join(blocks) + "\n"


def tally(results):
    """Such as "3 passed, 0 failed, 1 skipped"."""
    counts = Counter(result.status for result in results.read())
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES)


def _title(conditions):
    simulated = [name for name, each in conditions.items() if each["simulated"]]
    if not simulated:
        return "# GPU check on a real card"
    if len(simulated) == len(conditions):
        return "# GPU check on the SIMULATED GPU, which proves nothing about a real card"
    return f"# GPU check on a real card, but on the SIMULATED GPU for {', '.join(simulated)}"


def _summary(parts, conditions):
    rows = []
    for name in PARTS:
        if name in parts:
            rows.append((name, tally(parts[name]), conditions[name]["started"], f"{conditions[name]['seconds']:.0f}"))
        else:
            rows.append((name, "not run", "", ""))
    return _table(("Part", "Checks", "Started", "Seconds"), rows)


def _machines(conditions):
    """A table for each machine on which a part ran."""
    parts_by_machine = {}
    for name, each in conditions.items():
        parts_by_machine.setdefault(tuple(each["machine"].items()), []).append(name)
    for rows, names in parts_by_machine.items():
        scope = "All parts" if len(parts_by_machine) == 1 else ", ".join(names)
        yield _table(("Machine", scope), rows)


def _checks(results):
    rows = []
    for check, status, detail in results.read():
        rows.append((check, f"**{status}**" if status == FAILED else status, detail))
    return _table(("Check", "Result", "Figures or reason"), rows)


def _table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(text):
    """One line, in which an error's text neither ends the cell nor is taken for HTML."""
    return re.sub(r"([|<])", r"\\\1", " ".join(text.split()))
