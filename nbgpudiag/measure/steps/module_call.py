"""Hearing of calls to the outermost `nn.Module`, at next to no cost to its children.

A hook or a wrapper around `Module.__call__` would be paid for by every child, and Dynamo would guard on it and
recompile. So the function keeps its identity and is lent other code, which does the same and asks `gate` first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbgpudiag.runtime.guard import skipped


class Gate:
    """While `open`, a module call first calls `begin`, and calls `end` afterwards if that returned true."""

    open = False
    begin: Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], bool | None]
    end: Callable[[], None]


gate = _nbgpudiag_gate = Gate()
_STOCK: Any = torch.nn.Module._wrapped_call_impl
_STOCK_CODE = _STOCK.__code__


@skipped
def _wrapped_call_impl(self: Any, *args: Any, **kwargs: Any) -> Any:
    call = self._call_impl if self._compiled_call_impl is None else self._compiled_call_impl
    if torch.compiler.is_dynamo_compiling() or not _nbgpudiag_gate.open:
        return call(*args, **kwargs)
    if not _nbgpudiag_gate.begin(self, args, kwargs):
        return call(*args, **kwargs)
    try:
        return call(*args, **kwargs)
    finally:
        _nbgpudiag_gate.end()


def listen(begin: Callable[..., bool | None], end: Callable[[], None]) -> None:
    gate.begin, gate.end, gate.open = begin, end, True
    # The lent code runs with torch's globals. The name stays there, for a call under way in another thread.
    _STOCK.__globals__["_nbgpudiag_gate"] = gate
    _STOCK.__code__ = _wrapped_call_impl.__code__


def stop_listening() -> None:
    _STOCK.__code__ = _STOCK_CODE
    gate.begin, gate.end, gate.open = lambda *_: False, lambda: None, False
