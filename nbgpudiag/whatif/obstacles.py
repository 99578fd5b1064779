"""What stands in the way of changing a DataLoader. Each reason ends with the way out.

This runs during the profiled cell, so it calls no code of the user's: it reads only what objects have stored.
"""

from __future__ import annotations

import enum
import gc
import multiprocessing
import sys
import types
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from nbgpudiag import frameworks
from nbgpudiag.measure.data.datasets import core_dataset
from nbgpudiag.measure.data.loader_internals import BASE_ITERATOR
from nbgpudiag.runtime.passive import attribute, attributes, is_a, items
from nbgpudiag.runtime.patches import Patches
from nbgpudiag.runtime.user_code import is_users_module


class Blocked(enum.Enum):
    """What an obstacle rules out."""

    EVERYTHING = enum.auto()
    RESIZING = enum.auto()
    SEVERAL_WORKERS = enum.auto()
    WORKERS = enum.auto()
    PINNING = enum.auto()
    WORKER_SETTINGS = enum.auto()  # persistent workers, and the prefetch factor


Found = dict[Blocked, str]  # one loader's obstacles, each with its reason

ON_CARD = (
    "The data set holds or makes CUDA tensors, which workers cannot use and which cannot be pinned. Keep the data on "
    "the CPU and move each batch in the loop; or, if it all fits on the card, slice it there with no DataLoader."
)
UNSHARDED = (
    "The IterableDataset does not split its items between workers, so each worker would repeat all of them. "
    "Split them in `__iter__` with `torch.utils.data.get_worker_info()`."
)
OWN_BATCHES = (
    "The loader's batches come ready-made from its data set or its own batch sampler, whose size cannot be set from "
    "outside. Build the loader inside the cell from a variable, and try variables={'NAME': value}."
)
UNCHANGEABLE = (
    "The training loop does not read a DataLoader that can be changed from outside. Build the loader "
    "inside the cell from a variable, and try variables={'NAME': value}."
)
FIXED_WORKERS = (
    "This framework's loader starts its workers anew in each epoch, and has no setting for prefetching. "
    "Try another number of workers."
)

# The search of a data set is cut short, as it may hold millions of rows. These reach wrappers and the first rows.
MOST_OBJECTS = 300
MOST_ITEMS = 3  # of a list or a tuple
MOST_VALUES = 32  # of a dict, which may be an object's attributes
MOST_REFERENTS = 8  # of an object with slots, or of a bound method
MOST_WRAPPERS = 16  # around one sampler; it also ends a cycle

_ATOMS = (type(None), int, float, complex, str, bytes, range, np.generic)
_LEAVES = (torch.Tensor, np.ndarray, torch.nn.Module, set, deque, types.GeneratorType)
_MACHINERY = (types.ModuleType, types.FrameType, types.TracebackType)
# Their objects, such as loggers, threads and widgets, lead to the whole process rather than to data.
_MACHINERY_PACKAGES = sys.stdlib_module_names - {"builtins", "collections", "functools", "types", "argparse"}
_MACHINERY_PACKAGES |= {"IPython", "ipykernel", "ipywidgets", "traitlets", "zmq", "tqdm", "nbgpudiag"}


def watch(patches: Patches, found: dict[str, Found]) -> None:
    """Note the obstacles of each loader that starts a pass, under the class name of its data set.

    The hook is on the iterators' base class, which torchdata's and fastai's loaders use too.
    """
    original = BASE_ITERATOR.__init__

    def __init__(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        with suppress(Exception):  # without the note, a rerun still finds the obstacle
            name = type(core_dataset(attribute(loader, "dataset"))).__name__
            if name not in found:
                found[name] = of_loader(loader)
        original(iterator, loader, *args, **kwargs)

    patches.set(BASE_ITERATOR, "__init__", __init__)


def of_loader(loader: Any) -> Found:
    """Return a loader's obstacles."""
    view = frameworks.view_loader(loader)
    if view is None and not is_a(loader, DataLoader):
        return {Blocked.EVERYTHING: UNCHANGEABLE}
    dataset = view.dataset if view else attribute(loader, "dataset")
    parts = _objects_in(dataset, attribute(loader, "collate_fn"), attribute(loader, "worker_init_fn"))
    found: Found = {}
    if (view.batch_size if view else sized_sampler(loader)) is None:
        found[Blocked.RESIZING] = OWN_BATCHES
    if view:
        found[Blocked.WORKER_SETTINGS] = FIXED_WORKERS
    if reason := frameworks.without_workers(type(dataset)):
        return found | dict.fromkeys((Blocked.WORKERS, Blocked.SEVERAL_WORKERS, Blocked.PINNING), reason)
    if _is_stream(dataset) and not _splits_between_workers(parts):
        found[Blocked.SEVERAL_WORKERS] = UNSHARDED
    method = _start_method(loader)
    if method != "fork" and (name := _defined_in_notebook(parts)):
        found[Blocked.WORKERS] = (
            f"Workers start by {method} here, and cannot import `{name}` from a notebook. Move it to a .py "
            "file, or on Linux pass multiprocessing_context='fork'."
        )
    # Only the data set's own tensors count: a collate function may well name one that it never returns.
    if not attribute(loader, "num_workers") and any(_is_cuda_tensor(part) for part in _objects_in(dataset)):
        found[Blocked.WORKERS] = ON_CARD
        found[Blocked.PINNING] = ON_CARD
    return found


def sized_sampler(loader: Any) -> Any:
    """Return the sampler whose `batch_size` sets the loader's, or None if there is none."""
    sampler = attribute(loader, "batch_sampler")
    if sampler is None:
        sampler = attribute(loader, "sampler")
    for _ in range(MOST_WRAPPERS):
        inner = attribute(sampler, "batch_sampler")  # of a wrapper, such as Accelerate's
        if inner is None:
            break
        sampler = inner
    return sampler if is_a(attributes(sampler).get("batch_size"), int) else None


def _start_method(loader: Any) -> str:
    context = attribute(loader, "_DataLoader__multiprocessing_context")
    method = attribute(context, "_name") or multiprocessing.get_start_method(allow_none=True)
    return str(method or multiprocessing.get_all_start_methods()[0])


def _splits_between_workers(parts: list[Any]) -> bool:
    """Whether a stream seems to be sharded. A library's is trusted; a rerun also compares the first batches."""
    for part in parts:
        if _is_stream(part):
            module = type(part).__module__
            if not is_users_module(module) and not module.startswith("torch."):
                return True
        elif is_a(part, types.FunctionType) and _asks_which_worker(part.__code__):
            return True
    return False


def _asks_which_worker(code: types.CodeType) -> bool:
    if any("worker_info" in name for name in code.co_names):
        return True
    return any(_asks_which_worker(inner) for inner in code.co_consts if is_a(inner, types.CodeType))


def _defined_in_notebook(parts: list[Any]) -> str | None:
    """Return the name of the first class or function that a spawned worker could not import."""
    for part in parts:
        if is_a(part, type | types.FunctionType) and part.__module__ == "__main__":
            return str(part.__name__)
    return None


def _is_cuda_tensor(value: Any) -> bool:
    if not is_a(value, torch.Tensor):
        return False
    with torch._C.DisableTorchFunction():
        return bool(vars(torch._C.TensorBase)["is_cuda"].__get__(value))


def _objects_in(*roots: Any) -> list[Any]:
    """Return the objects nearest to the roots, with the user's classes and the functions that their methods call."""
    queue = deque(roots)
    found: dict[int, Any] = {}
    while queue and len(found) < MOST_OBJECTS:
        value = queue.popleft()
        if id(value) in found or is_a(value, _ATOMS + _MACHINERY):
            continue
        if not is_a(value, type) and str(type(value).__module__).partition(".")[0] in _MACHINERY_PACKAGES:
            continue
        found[id(value)] = value
        queue.extend(_neighbours(value))
    return list(found.values())


def _neighbours(value: Any) -> Iterable[Any]:
    if is_a(value, _LEAVES):
        return []
    if is_a(value, types.FunctionType):
        if not is_users_module(value.__module__):
            return []
        return [dict.get(value.__globals__, name) for name in value.__code__.co_names]
    if is_a(value, type):
        bases = [base for base in value.__mro__ if is_users_module(base.__module__)]
        return [member for base in bases for member in vars(base).values()]
    if is_a(value, list | tuple):
        return items(value, MOST_ITEMS)
    if is_a(value, dict):
        return items(value, MOST_VALUES)
    if stored := attributes(value):
        return [type(value), stored]
    return [type(value), *gc.get_referents(value)[:MOST_REFERENTS]]


def _is_stream(value: Any) -> bool:
    return IterableDataset in type(value).__mro__  # `issubclass` would run the hooks of its abstract subclasses
