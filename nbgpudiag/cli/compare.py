"""`--compare BEFORE AFTER`: printing a comparison of two saved runs, and failing a build that has become slower."""

from __future__ import annotations

import argparse
import math
import sys
from contextlib import suppress

from nbgpudiag.compare_runs import compare
from nbgpudiag.comparison import Comparison

SLOWER = 1
BAD_INPUT = 2  # as argparse's


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add `--compare` and `--fail-if-slower`."""
    parser.add_argument("--compare", nargs=2, metavar=("BEFORE", "AFTER"), help="compare two saved runs or traces")
    parser.add_argument(
        "--fail-if-slower",
        metavar="PERCENT",
        type=_parse_percent,
        help="with --compare: exit with status 1 if a sample takes this much longer",
    )


def is_asked_for(options: argparse.Namespace) -> bool:
    return options.compare is not None or options.fail_if_slower is not None


def main(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    """Print the comparison, and return the exit status."""
    if not options.compare:
        parser.error("--fail-if-slower needs --compare BEFORE AFTER")
    if any(value for name, value in vars(options).items() if name not in ("compare", "fail_if_slower")):
        parser.error("--compare takes no script, and no other option than --fail-if-slower")
    try:
        comparison = compare(*options.compare)
    except OSError as error:
        parser.error(f"{error.strerror}: {error.filename}")
    except ValueError as error:
        parser.error(str(error))
    if comparison.verdict == "refused":
        print(comparison, file=sys.stderr)
        return BAD_INPUT
    encoding = sys.stdout.encoding or "utf-8"  # a crash over "×" would give the status that means slower
    print(str(comparison).encode(encoding, errors="replace").decode(encoding))
    if options.fail_if_slower is None:
        return 0
    return _apply_limit(comparison, options.fail_if_slower)


def _apply_limit(comparison: Comparison, limit_percent: float) -> int:
    """Noise alone fails no build: the verdict must be `slower` too."""
    longer_percent = 100 * (1 / (comparison.speedup or 1) - 1)
    if longer_percent <= limit_percent:
        print(f"\nPassed: not slower by more than {limit_percent:g} %.")
        return 0
    excess = f"a {comparison.change.unit} takes {longer_percent:.1f} % longer, and the limit is {limit_percent:g} %"
    if comparison.verdict != "slower":
        print(f"\nNot failed: {excess}, but these runs cannot tell that from no change.")
        return 0
    print(f"\nFailed: {excess}.")
    return SLOWER


def _parse_percent(text: str) -> float:
    with suppress(ValueError):
        value = float(text.removesuffix("%"))
        if 0 <= value < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of zero or more, such as 10")
