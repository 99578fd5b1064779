"""Saving and reading a report as a versioned JSON file. docs/saving.md describes the format."""

from __future__ import annotations

import errno
import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbgpudiag.record import codec, files
from nbgpudiag.record.files import BadFile
from nbgpudiag.record.model import PHASES, Record, Steps
from nbgpudiag.record.results import Report

FORMAT = "nbgpudiag"
VERSION = 1
MAX_BYTES = 256 * 2**20  # a file is parsed whole, so this bounds the memory that opening one takes
_HEAD_CHARS = 2**20  # a saved run names its format well within this, even with its keys sorted
_FORMAT_FIELD = re.compile(rf'"format"\s*:\s*"{FORMAT}"')
_SAVED_PREFIX = f'{{"format":"{FORMAT}"'  # how every file that `save` writes begins


def save(report: Report, path: str | os.PathLike[str], *, durable: bool = True) -> Path:
    """Write `report` to `path` and return the file written. See `files.write` for `durable` and the errors."""
    document = {"format": FORMAT, "version": VERSION, **codec.encode(report)}
    text = json.dumps(document, separators=(",", ":")) + "\n"
    return files.write(path, text.encode(), durable=durable)


def read(path: Path, *, steps: bool = True) -> Report:
    """Return the report saved at `path`, or raise `BadFile`.

    With `steps=False`, the per-step columns are left out without being unpacked.
    """
    with files.reading(path, MAX_BYTES) as text:
        document = json.loads(text.read())
        _check_format(path, document)
        if not steps and isinstance(document.get("record"), dict):
            document["record"].pop("steps", None)
        try:
            report = codec.decode(Report, document)
        except codec.Mismatch as mismatch:
            raise BadFile(f"{path} is damaged: {mismatch}.") from None
    fault = _find_contradiction(report.record)
    if fault:
        raise BadFile(f"{path} is damaged: {fault}.")
    return report


def is_report(head: str) -> bool:
    """Return whether the beginning of a file names the format of a saved run."""
    return _FORMAT_FIELD.search(head) is not None


def check_replaceable(path: str | os.PathLike[str]) -> Path:
    """Check as `files.check_target` does, and also raise FileExistsError unless the file is empty or a saved run."""
    target = files.check_target(path)
    has_content = target.exists() and target.stat().st_size > 0
    if has_content and not _is_saved_run(target):
        message = "This file is not a saved run, so a report will not replace it; choose another name"
        raise FileExistsError(errno.EEXIST, message, str(path))
    return target


def _is_saved_run(path: Path) -> bool:
    """Return whether a file is a saved run of any version, even a truncated one.

    A file that only quotes a run, or that lists several, is not one.
    """
    with suppress(BadFile), files.reading(path) as text:
        head = text.read(_HEAD_CHARS)
        if not is_report(head):
            return False
        try:
            document = json.loads(head + text.read(MAX_BYTES))
        except json.JSONDecodeError as error:
            has_several_documents = error.msg == "Extra data"
            return head.startswith(_SAVED_PREFIX) and not has_several_documents
        return _names_our_format(document)
    return False


def _names_our_format(document: Any) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def _check_format(path: Path, document: Any) -> None:
    """Raise `BadFile` unless `document` is a saved run in a format version that can be read."""
    if not _names_our_format(document):
        raise BadFile(f"{path} is not a saved run.")
    version = document.get("version")
    is_valid = isinstance(version, int | float) and version >= 1
    if not is_valid:
        raise BadFile(f"{path} is damaged: it has no valid format version.")
    if version > VERSION:
        raise BadFile(
            f"{path} was saved by a newer nbgpudiag, in format version {version}; this one reads up to "
            f"version {VERSION}. Upgrade nbgpudiag to open it."
        )


def _find_contradiction(record: Record) -> str | None:
    """Describe a broken invariant that the types cannot rule out, and that the tables and charts rely on."""
    durations_s = [record.wall_s]
    durations_s.extend(span.seconds for span in record.spans)
    durations_s.extend(sample.seconds for sample in record.samples)
    if not all(0 <= seconds < math.inf for seconds in durations_s):
        return "a length of time is negative or not a number"
    return _find_step_contradiction(record.steps)


def _find_step_contradiction(steps: Steps) -> str | None:
    count = len(steps.seconds)
    if len(steps.training) != count or len(steps.samples) != count:
        return "its step columns differ in length"
    for name, column in steps.phases.items():
        if name not in PHASES or len(column) != len(steps.timed):
            return "its phase columns do not match its timed steps"
    if steps.timed and (min(steps.timed) < 0 or max(steps.timed) >= count):
        return "it times a step that it does not have"
    return None
