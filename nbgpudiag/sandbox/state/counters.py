"""Copies `itertools.count` objects. From Python 3.14 their `repr` is the only way to read one without advancing it."""

from __future__ import annotations

import itertools
from typing import Any


def arguments_of(count: Any) -> tuple[float, ...]:
    """Return the arguments that make this counter again. Raises ValueError unless they are ints or floats."""
    numbers = repr(count).removeprefix("count(").removesuffix(")").split(",")
    return tuple(float(number) if "." in number else int(number) for number in numbers)


def copy_of(count: Any) -> Any:
    """Return a counter in the same state, or None if its numbers cannot be read."""
    try:
        return itertools.count(*arguments_of(count))
    except ValueError:
        return None
