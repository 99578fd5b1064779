"""A part's results. Each is written to the part's folder at once, so that it outlives the process."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PASSED = "passed"
FAILED = "failed"
SKIPPED = "skipped"
_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)'")
_ERROR_CHARACTERS = 600  # of an error's end, in the report; the part's output has all of it


class Result(NamedTuple):
    check: str
    status: str
    detail: str  # the figures, or the reason


class Results:
    """The folder of one part: its results, its output, and its recordings."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.output = self.folder / "output.txt"
        self.tables = self.folder / "tables.md"  # Markdown that the report shows below the results
        self.conditions = self.folder / "conditions.json"  # the machine, and the part's start and length
        self._file = self.folder / "results.jsonl"

    def check(self, name, holds, figures=""):
        self._add(Result(name, PASSED if holds else FAILED, str(figures)))

    def fail(self, name, reason):
        self._add(Result(name, FAILED, reason))

    def skip(self, name, reason):
        self._add(Result(name, SKIPPED, reason))

    def error(self, name, traceback, summary=None):
        """Add a check that raised. It is skipped if it only lacks a package."""
        if package := missing_package(traceback):
            self.skip(name, f"needs the package `{package}`")
        else:
            self.fail(name, (summary or traceback).strip()[-_ERROR_CHARACTERS:])

    def read(self):
        lines = self._file.read_text().splitlines() if self._file.exists() else []
        return [Result(*json.loads(line)) for line in lines]

    def _add(self, result):
        with self._file.open("a") as file:
            file.write(json.dumps(result) + "\n")


def missing_package(traceback):
    """The package whose absence a traceback is about, or None. A module of this project's does not count."""
    for name in _MISSING_MODULE.findall(traceback):
        is_ours = any((ROOT / "tests").rglob(f"{name}.py"))
        if not is_ours and find_spec(name) is None:
            return name
    return None
