"""Reversible changes to other people's classes and modules."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

_INHERITED = object()


class Patches:
    """Replaced attributes, put back by `undo` or at the end of a `with` block."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        self._made.append((owner, name, vars(owner).get(name, _INHERITED), replacement))
        setattr(owner, name, replacement)

    def undo(self) -> None:
        """Safe to repeat after an interrupt. A patch that someone has since put on top of ours stays."""
        while self._made:
            owner, name, original, replacement = self._made[-1]
            if vars(owner).get(name) is replacement:
                if original is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
            self._made.pop()

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


class InstanceMethod:
    """Replaces a method for calls on instances, while the class still hands out the original.

    Tensor subclasses, lazy modules and Dynamo look `torch.Tensor.to` up in tables by identity, and would
    behave differently if they met a wrapper there.
    """

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        self._original, self.wrapper = original, wrapper

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._original if instance is None else MethodType(self.wrapper, instance)
