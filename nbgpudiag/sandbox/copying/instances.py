"""Reducers for ordinary objects: attribute by attribute where possible, and else through their own pickling."""

from __future__ import annotations

import copyreg
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from nbgpudiag.runtime.user_code import is_users_module
from nbgpudiag.sandbox.copying import load_context
from nbgpudiag.sandbox.copying.reduction import Reduced, make_then_fill
from nbgpudiag.sandbox.placeholder import Placeholder, class_name, needs_kernel
from nbgpudiag.sandbox.state import contents
from nbgpudiag.sandbox.state.contents import Contents

PROTOCOL = 4  # the fifth would make libraries hand over buffers that the copy does not own
_REDUCE_HOOKS = ("__reduce__", "__reduce_ex__")
_ALL_HOOKS = (*_REDUCE_HOOKS, "__getstate__")
_REDUCED_LENGTH = 6  # of the tuple from `__reduce__`, whose last four entries are optional
_STOCK_MODULES = ("builtins", "collections", "types", "torch._dynamo.eval_frame")
# Their `__getstate__` is written for checkpoints, and leaves out hooks, workers and compiled code.
_TRAINING_OBJECTS = (torch.nn.Module, torch.optim.Optimizer, torch.utils.data.DataLoader)


def is_copied_raw(cls: type) -> bool:
    """Whether an instance is copied by its attributes. The user's hooks never run: they could change the original."""
    if not contents.is_plain(cls) or cls in copyreg.dispatch_table:
        return False
    hooks = _REDUCE_HOOKS if issubclass(cls, _TRAINING_OBJECTS) else _ALL_HOOKS
    owners = [base.__module__ for base in cls.__mro__ if not vars(base).keys().isdisjoint(hooks)]
    if all(module in _STOCK_MODULES or is_users_module(module) for module in owners):
        return True
    # A library's hooks are used, unless the user's own override them.
    return is_users_module(owners[0])


def reduce_raw(value: Any, found: Contents) -> Reduced:
    """Reduce an object to a blank of its class that is filled with `found`."""
    cls = found.cls
    if issubclass(cls, torch.utils.data.DataLoader):  # its persistent workers belong to the kernel
        found = found._replace(attributes=found.attributes | {"_iterator": None})
    if cls in (OrderedDict, defaultdict) and not (found.items or found.attributes):  # a model has thousands
        return cls, ()
    if issubclass(cls, dict) and cls.__dictoffset__ and vars(value) is value:
        return make_then_fill(_make_attribute_dict, (cls,), contents.fill, tuple(found))

    # In a cycle, an object may become a key before it is complete. What its hash may read is set at once.
    early_attributes = {}
    hash_method: Any = cls.__hash__
    if hash_method not in (None, object.__hash__):
        for name, attribute in found.attributes.items():
            if issubclass(type(attribute), contents.IMMUTABLE):
                early_attributes[name] = attribute
    maxlen = value.maxlen if issubclass(type(value), deque) else None
    return make_then_fill(_make_blank, (cls, maxlen, early_attributes), contents.fill, tuple(found))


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
    """Tell the load of a new object, and plan what its constructor would have done."""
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


def reduce_by_own_hooks(value: Any, earlier: Contents | None) -> Any:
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
    parts: list[Any] = list(reduced)
    parts += [None] * (_REDUCED_LENGTH - len(parts))
    make, arguments, state, list_items, dict_items, set_state = parts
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
