"""Reversible changes to other people's classes and modules."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

_INHERITED = object()  # stands for the original where the owner had no attribute of its own


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Any
    replacement: Any


class Patches:
    """Replaced attributes, put back by `undo` or at the end of a `with` block."""

    def __init__(self) -> None:
        self._applied: list[_Patch] = []

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        """Replace an attribute of a class, module or instance."""
        original = vars(owner).get(name, _INHERITED)
        # Listed before it is applied, so that an interrupt cannot leave a patch that `undo` does not know.
        self._applied.append(_Patch(owner, name, original, replacement))
        setattr(owner, name, replacement)

    def undo(self) -> None:
        """Put the originals back, latest first. Safe to repeat after an interrupt.

        An attribute that someone else has since replaced is left as it is.
        """
        while self._applied:
            owner, name, original, replacement = self._applied[-1]
            if vars(owner).get(name) is replacement:
                if original is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
            self._applied.pop()  # only once undone, in case of an interrupt

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


class InstanceMethod:
    """A descriptor that replaces a method for calls on instances, while the class still hands out the original.

    Tensor subclasses, lazy modules and Dynamo look `torch.Tensor.to` up in tables by identity, and would
    behave differently if they met a wrapper there.
    """

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        self._original = original
        self.wrapper = wrapper

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._original
        return MethodType(self.wrapper, instance)
