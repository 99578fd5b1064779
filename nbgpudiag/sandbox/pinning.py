"""Keeping variables at a what-if's values in a rerun. A name may be dotted, as in `args.batch_size`."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from types import ModuleType
from typing import Any

from nbgpudiag.runtime import user_code
from nbgpudiag.sandbox.effects.scope import refuse

MISSING = object()  # the value of a name that does not exist


def root_of(name: str) -> str:
    """Return the variable that a name begins with: "args" for "args.batch_size"."""
    return name.partition(".")[0]


def read(namespace: Mapping[str, Any], name: str) -> Any:
    """Return a name's value, or MISSING. A part after a dot is an attribute, or else a mapping's key."""
    root, *fields = name.split(".")
    value = namespace.get(root, MISSING)
    for field in fields:
        if isinstance(value, Mapping) and field in value:
            value = value[field]
        elif value is not MISSING:
            value = getattr(value, field, MISSING)
    return value


def pin(namespace: dict[str, Any], pinned: Mapping[str, Any]) -> None:
    """Give the names their values. A dotted name is left out for as long as it does not exist."""
    for name, value in pinned.items():
        owner_name, dot, field = name.rpartition(".")
        if not dot:
            namespace[name] = value
            continue
        now = read(namespace, name)
        if now is not MISSING and now is not value:
            _set_field(read(namespace, owner_name), field, value, name)


def _set_field(owner: Any, field: str, value: Any, name: str) -> None:
    if _belongs_to_a_library(owner):
        refuse(f"`{name}` belongs to a library, of which a rerun has no copy. Set it from a variable in the cell.")
    if isinstance(owner, MutableMapping) and field in owner:
        owner[field] = value
        return
    try:
        setattr(owner, field, value)
    except (AttributeError, TypeError, ValueError):
        stored = getattr(owner, "__dict__", None)
        if not isinstance(stored, dict) or field not in stored:
            refuse(f"`{name}` cannot be assigned. Override the variable that it is made from.")
        else:  # a frozen dataclass
            stored[field] = value


def _belongs_to_a_library(owner: Any) -> bool:
    if isinstance(owner, ModuleType):
        return not user_code.is_users_module(owner.__name__)
    return isinstance(owner, type) and not user_code.is_users_class(owner)
