"""The terms that the reducers share.

A reducer tells pickle how to rebuild one object, in the form of `object.__reduce__`. It returns None if the object has
no copy, or NotImplemented to leave the object to pickle. The `_make_…` and `_fill_…` functions beside each reducer run
later, in the process that loads the copy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Reduced = tuple[Any, ...]
Reducer = Callable[[Any], Any]


def make_then_fill(
    make: Callable[..., Any], arguments: tuple[Any, ...], fill: Callable[[Any, Any], None], state: Any
) -> Reduced:
    """Rebuild an object as `make(*arguments)`, and then call `fill(object, state)` unless `state` is None.

    Only `state` may refer back to the object, so whatever can be part of a cycle belongs there.
    """
    list_items = None
    dict_items = None
    return make, arguments, state, list_items, dict_items, fill
