"""A report as a versioned JSON file. docs/saving.md describes the format."""

from __future__ import annotations

import errno
import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path

from nbgpudiag.record import codec, files
from nbgpudiag.record.files import BadFile
from nbgpudiag.record.model import PHASES, Record
from nbgpudiag.record.results import Report

FORMAT, VERSION = "nbgpudiag", 1
MAX_BYTES = 256 * 2**20
_HEAD_CHARS = 1 << 20  # a saved run names its format well within this, even with its keys sorted


def save(report: Report, path: str | os.PathLike[str], *, durable: bool = True) -> Path:
    document = {"format": FORMAT, "version": VERSION, **codec.encode(report)}
    return files.write(path, json.dumps(document, separators=(",", ":")).encode() + b"\n", durable=durable)


def is_report(head: str) -> bool:
    return re.search(rf'"format"\s*:\s*"{FORMAT}"', head) is not None


def check_replaceable(path: str | os.PathLike[str]) -> Path:
    """As `files.check_target`, and raises FileExistsError for a file that is neither empty nor a saved run."""
    target = files.check_target(path)
    if target.exists() and target.stat().st_size and not _is_saved_run(target):
        message = "This file is not a saved run, so a report will not replace it; choose another name"
        raise FileExistsError(errno.EEXIST, message, str(path))
    return target


def _is_saved_run(path: Path) -> bool:
    """Of any version, and also if it is cut short. A file that only quotes a run, or lists several, is not one."""
    with suppress(BadFile), files.reading(path) as text:
        head = text.read(_HEAD_CHARS)
        if not is_report(head):
            return False
        try:
            document = json.loads(head + text.read(MAX_BYTES))
        except json.JSONDecodeError as error:
            return error.msg != "Extra data" and head.startswith(f'{{"format":"{FORMAT}"')
        return isinstance(document, dict) and document.get("format") == FORMAT
    return False


def read(path: Path, *, steps: bool = True) -> Report:
    """Raises `BadFile`. Without `steps`, the per-step columns stay packed and are left out."""
    with files.reading(path, MAX_BYTES) as text:
        document = json.loads(text.read())
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise BadFile(f"{path} is not a saved run.")
        version = document.get("version")
        if not (isinstance(version, int | float) and version >= 1):
            raise BadFile(f"{path} is damaged: it has no valid format version.")
        if version > VERSION:
            raise BadFile(
                f"{path} was saved by a newer nbgpudiag, in format version {version}; this one reads up to "
                f"version {VERSION}. Upgrade nbgpudiag to open it."
            )
        if not steps and isinstance(document.get("record"), dict):
            document["record"].pop("steps", None)
        try:
            report = codec.decode(Report, document)
        except codec.Mismatch as mismatch:
            raise BadFile(f"{path} is damaged: {mismatch}.") from None
    if fault := _contradiction(report.record):
        raise BadFile(f"{path} is damaged: {fault}.")
    return report


def _contradiction(record: Record) -> str | None:
    """What the types cannot rule out, and the tables and charts rely on."""
    steps = record.steps
    times = [record.wall_s, *(span.seconds for span in record.spans), *(sample.seconds for sample in record.samples)]
    if not all(0 <= seconds < math.inf for seconds in times):
        return "a length of time is negative or not a number"
    if not len(steps.training) == len(steps.samples) == len(steps.seconds):
        return "its step columns differ in length"
    if any(name not in PHASES or len(column) != len(steps.timed) for name, column in steps.phases.items()):
        return "its phase columns do not match its timed steps"
    if steps.timed and not 0 <= min(steps.timed) <= max(steps.timed) < len(steps.seconds):
        return "it times a step that it does not have"
    return None
