"""Reducers for ordinary objects: attribute by attribute where possible, and else through their own pickling."""

from __future__ import annotations

import copyreg
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from nbgpudiag.sandbox.copying import load_context
from nbgpudiag.sandbox.placeholder import Placeholder, class_name, needs_kernel
from nbgpudiag.sandbox.state import contents
from nbgpudiag.sandbox.state.contents import Contents
from nbgpudiag.sandbox.user_objects import is_users

Reduced = tuple[Any, ...]
PROTOCOL = 4  # the fifth would make libraries hand over buffers that the copy does not own
_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__")
_STOCK_MODULES = ("builtins", "collections", "types", "torch._dynamo.eval_frame")
# Their `__getstate__` is written for checkpoints, and leaves out hooks, workers and compiled code.
_TRAINING_OBJECTS = (torch.nn.Module, torch.optim.Optimizer, torch.utils.data.DataLoader)


def is_copied_raw(cls: type) -> bool:
    """Whether an instance is copied by its attributes. The user's hooks never run: they could change the original."""
    if not contents.is_plain(cls) or cls in copyreg.dispatch_table:
        return False
    hooks = _HOOKS[:2] if issubclass(cls, _TRAINING_OBJECTS) else _HOOKS
    owners = [base for base in cls.__mro__ if any(hook in vars(base) for hook in hooks)]
    libraries = [base for base in owners if base.__module__ not in _STOCK_MODULES and not is_users(base.__module__)]
    return not libraries or (len(libraries) < len(owners) and is_users(owners[0].__module__))


def raw(value: Any, found: Contents) -> Reduced:
    """`found` is what the copy shall hold."""
    maxlen = value.maxlen if issubclass(type(value), deque) else None
    if issubclass(found.cls, torch.utils.data.DataLoader):  # its persistent workers belong to the kernel
        found = found._replace(attributes=found.attributes | {"_iterator": None})
    if found.cls in (OrderedDict, defaultdict) and not (found.items or found.attributes):  # a model has thousands
        return found.cls, ()
    if issubclass(found.cls, dict) and found.cls.__dictoffset__ and vars(value) is value:
        return _make_attribute_dict, (found.cls,), tuple(found), None, None, contents.fill
    early = {}
    hashing: Any = found.cls.__hash__
    if hashing not in (None, object.__hash__):  # in a cycle it may become a key before it is complete
        early = {name: one for name, one in found.attributes.items() if issubclass(type(one), contents.IMMUTABLE)}
    return _make_blank, (found.cls, maxlen, early), tuple(found), None, None, contents.fill


def _make_blank(cls: type, maxlen: int | None, attributes: dict[str, Any]) -> Any:
    value = contents.blank(cls, maxlen)
    contents.set_attributes(value, attributes)
    _register(value)
    return value


def _make_attribute_dict(cls: type) -> Any:
    """For the idiom `self.__dict__ = self`."""
    value = contents.blank(cls)
    object.__setattr__(value, "__dict__", value)
    return value


def _register(value: Any) -> None:
    cls: Any = type(value)
    current = load_context.current.get()
    if issubclass(cls, torch.utils.data.DataLoader):
        current.loaders.append((current.variable, value))
    elif issubclass(cls, torch.optim.Optimizer):
        current.last_steps.append(lambda: _enable_step_hooks(value))
    elif any(class_name(base) == "tqdm.std.tqdm" for base in cls.__mro__):
        current.last_steps.append(cls.get_lock)  # its constructor makes the lock, once for each class
    if hasattr(cls, "__del__"):
        current.finalizing.append(value)


def _enable_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    """The constructor does this, once for each class. A wrapper such as Accelerate's never calls it."""
    if "_zero_grad_profile_name" in vars(optimizer):
        optimizer._patch_step_function()


def by_own_hooks(value: Any, earlier: Contents | None) -> Any:
    """Through the library's own pickling, which raises if there is none. `earlier` is what it held at the start."""
    cls: Any = type(value)
    has_only_getstate = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
    if earlier and has_only_getstate and not hasattr(cls, "__del__"):
        value = contents.blank(cls)
        contents.fill(value, earlier)
    reducer: Callable[[Any], Any] | None = copyreg.dispatch_table.get(cls)
    reduced = reducer(value) if reducer else cls.__reduce_ex__(value, PROTOCOL)
    if isinstance(reduced, str):
        return reduced
    make, arguments, state, list_items, dict_items, set_state = (*reduced, None, None, None, None)[:6]
    if state is not None and set_state is None:
        set_state = _set_state
    return _rebuild, (class_name(cls), make, arguments), state, list_items, dict_items, set_state


def _rebuild(name: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        value = make(*arguments)
    except (MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except Exception:
        return Placeholder(needs_kernel(load_context.current.get().variable, name))
    _register(value)
    return value


def _set_state(value: Any, state: Any) -> None:
    """As pickle does, but looks the hook up on the class: an incomplete object's `__getattr__` may recurse."""
    cls = type(value)
    if cls is Placeholder:
        return
    if not hasattr(cls, "__setstate__"):
        for attributes in state if isinstance(state, tuple) else (state,):
            contents.set_attributes(value, attributes or {})
        return
    try:
        cls.__setstate__(value, state)
    except (MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        raise needs_kernel(load_context.current.get().variable, class_name(cls)) from error
