"""What the user has changed inside libraries: monkeypatches, settings such as `Image.MAX_IMAGE_PIXELS`, registries.

A rerun's process imports its libraries afresh, so these are copied along with the variables.
"""

from __future__ import annotations

import ast
import functools
import importlib
import linecache
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from nbgpudiag import frameworks
from nbgpudiag.sandbox.user_objects import is_users, users_modules


class Place(NamedTuple):
    """An attribute of a library: a module's name, and the attributes that lead on from there."""

    module: str
    path: tuple[str, ...]

    def owner(self) -> Any:
        return functools.reduce(getattr, self.path[:-1], importlib.import_module(self.module))

    def get(self) -> Any:
        """A class's own entry as it stands, so that a static method stays one. Raises AttributeError if unset."""
        owner = self.owner()
        if not isinstance(owner, type):
            return getattr(owner, self.path[-1])
        if self.path[-1] not in vars(owner):
            raise AttributeError(self.path[-1])
        return vars(owner)[self.path[-1]]


def _places(module: str, *paths: str) -> list[Place]:
    return [Place(module, tuple(path.split("."))) for path in paths]


def _shared_state_place(class_name: str) -> Place:
    module, _, name = class_name.rpartition(".")
    return Place(module, (name, "_shared_state"))


_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
# Dicts in which libraries keep state for the user. Others hold references to them, so they are filled in place.
TABLES = (
    *_places("torch.nn.modules.module", *(f"_global_{kind}" for kind in _HOOK_KINDS)),
    *_places("torch.nn.modules.module", "_global_forward_hooks_always_called", "_global_forward_hooks_with_kwargs"),
    *_places("torch.optim.optimizer", "_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"),
    *map(_shared_state_place, frameworks.shared_state_classes()),
    *_places("gymnasium.envs.registration", "registry"),
    *_places("gym.envs.registration", "registry"),
)
_VALUES = (
    *_places("torch.utils.hooks", "RemovableHandle.next_id"),  # or a new hook would replace a copied one
    *_places("torch.nn.modules.module", "_global_is_full_backward_hook"),
    *_places("wandb", "run", "config", "summary"),
)
LARGEST_REGISTRY = 5000  # entries; a larger dict is data, and would slow the search
_NO_REGISTRIES = ("torch", "triton", *sys.stdlib_module_names)  # their dicts of the user's code are caches
_FUNCTION_TYPES = {types.FunctionType, staticmethod, classmethod}
_SETTINGS_COVER = ("sys", "os", "builtins", "torch.backends", "IPython", "nbgpudiag")


class LibraryState(NamedTuple):
    """`assigned_by_cell` is only put back after a rerun. The others are also set before it."""

    values: dict[Place, Any]
    tables: dict[Place, dict[Any, Any]]
    registrations: dict[Place, dict[Any, Any]]  # the user's entries in other dicts
    assigned_by_cell: list[Place]

    def install(self, stack: ExitStack) -> None:
        for place in (*self.values, *self.assigned_by_cell):
            with suppress(ImportError, AttributeError):
                _restore_later(place, stack)
        for place, value in self.values.items():
            with suppress(ImportError, AttributeError, TypeError):
                setattr(place.owner(), place.path[-1], value)
        for place in TABLES:
            if place.module in sys.modules:
                with suppress(AttributeError):
                    table = place.get()
                    stack.callback(_refill, table, dict(table))
                    _refill(table, self.tables.get(place, {}))
        for place, entries in self.registrations.items():
            with suppress(ImportError, AttributeError):
                table = place.get()
                stack.callback(_refill, table, dict(table))
                table.update(entries)


def _refill(table: dict[Any, Any], entries: dict[Any, Any]) -> None:
    table.clear()
    table.update(entries)


def _restore_later(place: Place, stack: ExitStack) -> None:
    owner = place.owner()
    name = place.path[-1]
    try:
        stack.callback(setattr, owner, name, place.get())
    except AttributeError:
        stack.callback(_unset, owner, name)


def _unset(owner: Any, name: str) -> None:
    if name in vars(owner):
        delattr(owner, name)


def collect(namespace: dict[str, Any], cell: str, earlier_cells: Iterable[str], modules: Iterable[Any]) -> LibraryState:
    """The current state. `modules` are the user's own that are copied, and so are not executed again."""
    by_cell = list(_assigned_in(cell, namespace))
    places = [*_VALUES, *(place for place in _patched_with_users_code(namespace) if not _is_among(place, by_cell))]
    for source in earlier_cells:
        places += _assigned_in(source, namespace)
    for module in modules:
        places += _assigned_in("".join(linecache.getlines(vars(module).get("__file__") or "")), vars(module))
    tables = {place: dict(table) for place, table in _current(TABLES).items()}
    return LibraryState(_current(places), tables, dict(_registered_by_user()), by_cell)


def _current(places: Iterable[Place]) -> dict[Place, Any]:
    values = {}
    for place in places:
        if place.module in sys.modules:
            with suppress(AttributeError, RuntimeError):
                values[place] = place.get()
    return values


def _is_among(place: Place, others: list[Place]) -> bool:
    with suppress(AttributeError):
        return any(other.path[-1] == place.path[-1] and other.owner() is place.owner() for other in others)
    return False


def _assigned_in(source: str, variables: dict[str, Any]) -> Iterator[Place]:
    """The attributes of libraries that this source assigns by a dotted name."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            first, *path = ast.unparse(node).split(".")
            root = _place_of(variables.get(first))
            if root and all(map(str.isidentifier, path)):
                place = Place(root.module, (*root.path, *path))
                if not _is_covered_by_settings(".".join((place.module, *place.path))):
                    yield place


def _is_covered_by_settings(dotted_name: str) -> bool:
    return dotted_name.startswith(tuple(f"{name}." for name in _SETTINGS_COVER))


def _place_of(value: Any) -> Place | None:
    """Where a library's module or class can be imported from."""
    if issubclass(type(value), types.ModuleType):
        place = Place(value.__name__, ())
    elif issubclass(type(value), type):
        place = Place(value.__module__, tuple(value.__qualname__.split(".")))
    else:
        return None
    return None if is_users(place.module) else place


def library_modules() -> dict[str, dict[str, Any]]:
    """A copy of each imported library module's variables, by its name."""
    imported = sys.modules.copy()
    return {
        name: object.__getattribute__(module, "__dict__").copy()
        for name, module in imported.items()
        if issubclass(type(module), types.ModuleType) and not is_users(name)
    }


def _registered_by_user() -> Iterator[tuple[Place, dict[Any, Any]]]:
    """The user's classes and functions in libraries' dicts, as after timm's `@register_model`."""
    users = {"__main__", *users_modules()}
    for module, variables in library_modules().items():
        if _is_covered_by_settings(f"{module}.") or module.partition(".")[0] in _NO_REGISTRIES:
            continue
        for name, table in variables.items():
            if type(table) is dict and len(table) <= LARGEST_REGISTRY and not name.startswith("__"):
                code = {key: one for key, one in table.copy().items() if type(one) in (type, types.FunctionType)}
                entries = {key: one for key, one in code.items() if type(key) is str and one.__module__ in users}
                if entries and "__name__" not in table:
                    yield Place(module, (name,)), entries


def _patched_with_users_code(namespace: dict[str, Any]) -> Iterator[Place]:
    """Finds also the patches that were made by a call, as with `setattr` or fastai's `@patch`."""
    users_globals = {id(namespace), *(id(getattr(module, "__dict__", None)) for module in users_modules().values())}

    def users_among(members: Mapping[str, Any]) -> list[str]:
        found = [name for name, member in members.items() if type(member) in _FUNCTION_TYPES]
        functions = {name: getattr(members[name], "__func__", members[name]) for name in found}
        return [name for name in found if id(getattr(functions[name], "__globals__", None)) in users_globals]

    for module, variables in library_modules().items():
        if _is_covered_by_settings(f"{module}."):
            continue
        yield from (Place(module, (name,)) for name in users_among(variables))
        for key, value in variables.items():
            if issubclass(type(value), type) and vars(value).get("__module__") == module:
                yield from (Place(module, (key, name)) for name in users_among(vars(value).copy()))
