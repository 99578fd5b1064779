"""Reading the user's objects without running their code.

`getattr`, `len`, indexing and even `isinstance` can reach a method of the user's, which may draw a random number,
read a file or count its calls. These functions read only what is stored.
"""

from __future__ import annotations

from itertools import islice
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

# The descriptors of slots, and of the fields of types written in C. Reading one runs no Python code.
_FIELD_DESCRIPTORS = (GetSetDescriptorType, MemberDescriptorType)


def is_a(value: object, kind: Any) -> bool:
    """`isinstance`, but without asking the object for its `__class__`."""
    return issubclass(type(value), kind)


def class_attribute(kind: type, name: str) -> Any:
    """What a class or its bases define under `name`, or None. A method or property is returned, not called."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def attributes(value: object) -> dict[str, Any]:
    """The object's own `__dict__`, or an empty dict if it has none."""
    descriptor = class_attribute(type(value), "__dict__")
    instance_dict = _read_field(value, descriptor)
    if type(instance_dict) is dict:
        return instance_dict
    return {}


def attribute(value: object, name: str) -> Any:
    """An attribute stored in the object or its class, or None if it is missing or would have to be computed."""
    in_class = class_attribute(type(value), name)
    if type(in_class) in _FIELD_DESCRIPTORS:
        return _read_field(value, in_class)

    instance_dict = attributes(value)
    if name in instance_dict:
        return instance_dict[name]

    is_computed = class_attribute(type(in_class), "__get__") is not None  # a property, a method or the like
    if is_computed:
        return None
    return in_class


def items(container: Any, limit: int) -> list[Any]:
    """The first `limit` items of a list or tuple, or values of a dict, whatever a subclass overrides."""
    if is_a(container, dict):
        return list(islice(dict.values(container), limit))
    if is_a(container, list):
        return list(islice(list.__iter__(container), limit))
    return list(islice(tuple.__iter__(container), limit))


def _read_field(value: object, descriptor: Any) -> Any:
    """The value of a slot or C field. None if it is unset, or if `descriptor` is of any other kind."""
    if type(descriptor) not in _FIELD_DESCRIPTORS:
        return None
    try:
        return descriptor.__get__(value)
    except (AttributeError, TypeError):  # an empty slot, or a descriptor borrowed from another class
        return None
