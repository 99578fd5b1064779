"""Looking at the user's objects without running their code.

`getattr`, `len`, indexing and even `isinstance` can reach a method of the user's, which may draw a random number,
read a file or count its calls. These functions read only what is stored.
"""

from __future__ import annotations

from itertools import islice
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

_STORED = (GetSetDescriptorType, MemberDescriptorType)  # slots, and the fields of types written in C


def is_a(value: object, kind: Any) -> bool:
    """`isinstance`, but without asking the object for its `__class__`."""
    return issubclass(type(value), kind)


def class_attribute(kind: type, name: str) -> Any:
    """What a class or its bases define, or None. A method or property is returned, not called."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def attributes(value: object) -> dict[str, Any]:
    """The object's own `__dict__`, or an empty one."""
    found = _stored(value, class_attribute(type(value), "__dict__"))
    return found if type(found) is dict else {}


def attribute(value: object, name: str) -> Any:
    """A stored attribute, or None if it is missing or would have to be computed."""
    defined = class_attribute(type(value), name)
    if type(defined) in _STORED:
        return _stored(value, defined)
    own = attributes(value)
    if name in own:
        return own[name]
    return defined if class_attribute(type(defined), "__get__") is None else None


def _stored(value: object, descriptor: Any) -> Any:
    if type(descriptor) not in _STORED:
        return None
    try:
        return descriptor.__get__(value)
    except (AttributeError, TypeError):  # an empty slot, or a descriptor borrowed from another class
        return None


def items(container: Any, limit: int) -> list[Any]:
    """The first items of a list or tuple, or values of a dict, whatever a subclass overrides."""
    if is_a(container, dict):
        return list(islice(dict.values(container), limit))
    if is_a(container, list):
        return list(islice(list.__iter__(container), limit))
    return list(islice(tuple.__iter__(container), limit))
