"""The values of `--steps` and `--seconds`, which the magic and the command line share."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from contextlib import suppress


def parse_steps(text: str) -> float:
    return _parse_positive(text, int, "a whole number")


def parse_seconds(text: str) -> float:
    return _parse_positive(text, float, "a number")


def _parse_positive(text: str, convert: Callable[[str], float], description: str) -> float:
    with suppress(ValueError):
        value = convert(text)
        if 0 < value < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not {description} above zero")
