"""The options of `%%gpudiag`, checked before any of the user's code runs."""

from __future__ import annotations

import argparse
import keyword
import math
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from IPython.core.error import UsageError

from nbgpudiag.notebook.words import split
from nbgpudiag.record.storage import check_replaceable

AWAITED = "--awaited"  # added by our input transformer, together with the `await` before the magic's call


@dataclass
class Options:
    name: str | None = None
    steps: int | None = None
    seconds: float | None = None
    what_ifs: list[dict[str, Any]] = field(default_factory=list)
    tune: bool = False
    save: Path | None = None
    panel: bool = True
    sampler: str | None = None
    awaited: bool = False


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


def _variable(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be a variable's name")
    return text


def _positive(kind: type[float], wanted: str) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if 0 < (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted} above zero")

    return convert


def _changes(text: str) -> dict[str, Any]:
    from nbgpudiag.whatif.changes import parse

    try:
        return parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _destination(text: str) -> Path:
    """Absolute, because the cell may change the working directory."""
    try:
        path = check_replaceable(os.path.expandvars(text))
        tempfile.TemporaryFile(dir=path.parent).close()  # permissions do not show a read-only or special file system
    except (OSError, RuntimeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot write {text}: {getattr(error, 'strerror', error)}") from None
    return path


PARSER = _Parser(prog="%%gpudiag", add_help=False, allow_abbrev=False)
_add = PARSER.add_argument
_add("-o", dest="name", metavar="NAME", type=_variable, help="store the Run in this variable")
_add("--steps", metavar="N", type=_positive(int, "a whole number"), help="end the cell after N steps")
_add("--seconds", metavar="S", type=_positive(float, "a number"), help="end the cell after S seconds")
_add(
    "--what-if",
    dest="what_ifs",
    metavar="KEY=VALUE[,KEY=VALUE]",
    type=_changes,
    action="append",
    help="afterwards, rerun a few steps with this change; may be repeated",
)
_add("--tune", action="store_true", help="afterwards, search for the fastest settings")
_add("--save", metavar="PATH", type=_destination, help="save the run as JSON, for nbgpudiag.load")
_add("--no-panel", dest="panel", action="store_false", help="print the text report")
_add("--sampler", choices=("timer", "thread"), help="how lines are sampled; the timer is the more exact")
_add(AWAITED, action="store_true", help=argparse.SUPPRESS)


def parse(line: str) -> Options:
    return PARSER.parse_args(split(line), Options())
