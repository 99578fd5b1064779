"""The options of `%%gpudiag`, checked before any of the user's code runs."""

from __future__ import annotations

import argparse
import keyword
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from IPython.core.error import UsageError

from nbgpudiag.notebook.magic_line import split
from nbgpudiag.record.storage import check_replaceable
from nbgpudiag.runtime.shared_options import add_shared_options

MEMORY = "--memory"  # of the line magic
AWAITED = "--awaited"  # added by our input transformer, together with the `await` before the magic's call


@dataclass
class Options:
    """The parsed options. `_build_parser` says what each one means."""

    name: str | None = None  # of the variable that `-o` assigns
    steps: int | None = None
    seconds: float | None = None
    what_ifs: list[dict[str, Any]] = field(default_factory=list)
    tune: bool = False
    save: Path | None = None
    against: str | None = None
    panel: bool = True
    sampler: str | None = None
    awaited: bool = False


class _MagicParser(argparse.ArgumentParser):
    """Raises IPython's `UsageError` where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


def _parse_variable(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be a variable's name")
    return text


def _parse_changes(text: str) -> dict[str, Any]:
    from nbgpudiag.whatif.changes import parse  # imports PyTorch, which `%load_ext` must not

    try:
        return parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse_destination(text: str) -> Path:
    """Check that a run can be saved there. The path is made absolute, as the cell may change directory."""
    try:
        path = check_replaceable(os.path.expandvars(text))
        tempfile.TemporaryFile(dir=path.parent).close()  # permissions do not show a read-only or special file system
    except (OSError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise argparse.ArgumentTypeError(f"cannot write {text}: {reason}") from None
    return path


def _build_parser() -> argparse.ArgumentParser:
    parser = _MagicParser(prog="%%gpudiag", add_help=False, allow_abbrev=False)
    parser.add_argument(
        "-o",
        dest="name",
        metavar="NAME",
        type=_parse_variable,
        help="store the Run in this variable",
    )
    add_shared_options(parser, "cell", _parse_changes)
    parser.add_argument(
        "--save",
        metavar="PATH",
        type=_parse_destination,
        help="save the run as JSON, for nbgpudiag.load",
    )
    parser.add_argument(
        "--against",
        metavar="NAME_OR_PATH",
        help="compare with the run in this variable or file, not with the cell's last one",
    )
    parser.add_argument("--no-panel", dest="panel", action="store_false", help="print the text report")
    parser.add_argument(
        "--sampler",
        choices=("timer", "thread"),
        help="how lines are sampled; the timer is the more exact",
    )
    parser.add_argument(AWAITED, action="store_true", help=argparse.SUPPRESS)
    return parser


PARSER = _build_parser()


def parse(line: str) -> Options:
    """Parse the rest of the magic's line. Raises `UsageError` for a bad option."""
    words = split(line)
    if MEMORY in words:
        raise UsageError("%%gpudiag always reports memory. For the kernel as it stands, run %gpudiag --memory alone.")
    return PARSER.parse_args(words, Options())
