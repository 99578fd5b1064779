"""Observing calls to the outermost `nn.Module`, at next to no cost to its children.

A hook or a wrapper around `Module.__call__` would be paid for by every child, and Dynamo would guard on it and
recompile. So the function keeps its identity, and its code object is swapped for one that asks `gate` first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbgpudiag.runtime.guard import skipped

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# The functions that may stand between a module's caller and the gate's listener.
CALL_WRAPPERS = ("__call__", "_wrapped_call_impl")


class Gate:
    """While `open`, a module call first calls `begin`. If that returns true, it calls `end` afterwards.

    A listener closes the gate for the length of the outermost call, so that the children skip it.
    """

    open = False
    begin: Callable[[torch.nn.Module, Args, Kwargs], bool | None]
    end: Callable[[], None]


gate = Gate()
_nbgpudiag_gate = gate  # its name among PyTorch's globals, with which the swapped code runs
_TORCH_FUNCTION: Any = torch.nn.Module._wrapped_call_impl
_TORCH_CODE = _TORCH_FUNCTION.__code__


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
    """Swap the code in, and open the gate."""
    gate.begin = begin
    gate.end = end
    gate.open = True
    # The name is never removed, since a call may be under way in another thread.
    _TORCH_FUNCTION.__globals__["_nbgpudiag_gate"] = gate
    _TORCH_FUNCTION.__code__ = _wrapped_call_impl.__code__


def stop_listening() -> None:
    """Put PyTorch's own code back. Calls that are under way find a gate that does nothing."""
    _TORCH_FUNCTION.__code__ = _TORCH_CODE
    gate.begin = lambda *_: False
    gate.end = lambda: None
    gate.open = False
