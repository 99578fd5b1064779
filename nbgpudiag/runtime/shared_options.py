"""The options that the magic and the command line share."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from contextlib import suppress


def add_shared_options(parser: argparse.ArgumentParser, subject: str, parse_changes: Callable[[str], object]) -> None:
    """Add `--steps`, `--seconds`, `--what-if` and `--tune`. `subject` is what they apply to, such as "cell"."""
    parser.add_argument("--steps", metavar="N", type=_parse_steps, help=f"end the {subject} after N steps")
    parser.add_argument("--seconds", metavar="S", type=_parse_seconds, help=f"end the {subject} after S seconds")
    parser.add_argument(
        "--what-if",
        dest="what_ifs",
        metavar="KEY=VALUE[,KEY=VALUE]",
        type=parse_changes,
        action="append",
        default=[],
        help="afterwards, rerun a few steps with this change; may be repeated",
    )
    parser.add_argument("--tune", action="store_true", help="afterwards, search for the fastest settings")


def _parse_steps(text: str) -> float:
    return _parse_positive(text, int, "a whole number")


def _parse_seconds(text: str) -> float:
    return _parse_positive(text, float, "a number")


def _parse_positive(text: str, convert: Callable[[str], float], description: str) -> float:
    with suppress(ValueError):
        value = convert(text)
        if 0 < value < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not {description} above zero")
