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
from nbgpudiag.runtime import source_copy
from nbgpudiag.runtime.user_code import is_users_module, users_modules

LibraryVariables = dict[str, dict[str, Any]]  # each module's variables, by the module's name


class Place(NamedTuple):
    """An attribute of a library: a module's name, and the attributes that lead on from there."""

    module: str
    path: tuple[str, ...]

    def owner(self) -> Any:
        """Return the module or object that holds the attribute, importing the module if need be."""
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
# Attributes that are always carried, since calls change them and no assignment in the source shows it.
_VALUES = (
    *_places("torch.utils.hooks", "RemovableHandle.next_id"),  # or a new hook would replace a copied one
    *_places("torch.nn.modules.module", "_global_is_full_backward_hook"),
    *_places("wandb", "run", "config", "summary"),
)
LARGEST_REGISTRY = 5000  # entries; a larger dict is data, and would slow the search
# Their dicts of the user's code are caches.
_PACKAGES_WITHOUT_REGISTRIES = ("torch", "triton", *sys.stdlib_module_names)
_FUNCTION_TYPES = {types.FunctionType, staticmethod, classmethod}
# `settings` carries what matters of these, and the rest belongs to the process.
_COVERED_BY_SETTINGS = ("sys", "os", "builtins", "torch.backends", "IPython", "nbgpudiag")


class LibraryState(NamedTuple):
    """What a rerun sets in its libraries."""

    values: dict[Place, Any]
    tables: dict[Place, dict[Any, Any]]  # the whole of each of `TABLES`
    registrations: dict[Place, dict[Any, Any]]  # the user's entries in other dicts
    assigned_by_cell: list[Place]  # not set before a rerun, but put back after it

    def install(self, stack: ExitStack) -> None:
        """Set this state, until `stack` closes. What this version of a library lacks is skipped."""
        self._install_values(stack)
        self._install_tables(stack)
        self._install_registrations(stack)

    def _install_values(self, stack: ExitStack) -> None:
        for place in (*self.values, *self.assigned_by_cell):
            with suppress(ImportError, AttributeError):
                _restore_later(place, stack)
        for place, value in self.values.items():
            with suppress(ImportError, AttributeError, TypeError):
                setattr(place.owner(), place.path[-1], value)

    def _install_tables(self, stack: ExitStack) -> None:
        for place in TABLES:
            if place.module not in sys.modules:
                continue
            with suppress(AttributeError):
                table = place.get()
                stack.callback(_refill, table, dict(table))
                _refill(table, self.tables.get(place, {}))

    def _install_registrations(self, stack: ExitStack) -> None:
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


def collect(
    namespace: dict[str, Any],
    cell_source: str,
    earlier_sources: Iterable[str],
    copied_modules: Iterable[types.ModuleType],
    libraries: LibraryVariables,
) -> LibraryState:
    """Return the libraries' current state.

    `copied_modules` are the user's own that a rerun does not execute again, so their assignments must be carried too.
    """
    assigned_by_cell = list(_assigned_in(cell_source, namespace))
    places = list(_VALUES)
    for place in _patched_with_users_code(namespace, libraries):
        if not _is_among(place, assigned_by_cell):
            places.append(place)
    for source in earlier_sources:
        places += _assigned_in(source, namespace)
    for module in copied_modules:
        lines = linecache.getlines(vars(module).get("__file__") or "")
        places += _assigned_in("".join(lines), vars(module))

    tables = {place: dict(table) for place, table in _current(TABLES).items()}
    registrations = dict(_registered_by_user(libraries))
    return LibraryState(_current(places), tables, registrations, assigned_by_cell)


def _current(places: Iterable[Place]) -> dict[Place, Any]:
    values = {}
    for place in places:
        if place.module in sys.modules:
            with suppress(AttributeError, RuntimeError):
                values[place] = place.get()
    return values


def _is_among(place: Place, others: list[Place]) -> bool:
    """Whether one of `others` is the same attribute, perhaps by another path."""
    with suppress(AttributeError):
        return any(other.path[-1] == place.path[-1] and other.owner() is place.owner() for other in others)
    return False


def _assigned_in(source: str, variables: dict[str, Any]) -> Iterator[Place]:
    """The attributes of libraries that this source assigns by a dotted name."""
    try:
        tree = source_copy.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute) or not isinstance(node.ctx, ast.Store):
            continue
        variable, *path = ast.unparse(node).split(".")
        root = _place_of(variables.get(variable))
        if root is None or not all(name.isidentifier() for name in path):
            continue
        place = Place(root.module, (*root.path, *path))
        if not _is_covered_by_settings(".".join((place.module, *place.path))):
            yield place


def _is_covered_by_settings(dotted_name: str) -> bool:
    return dotted_name.startswith(tuple(f"{name}." for name in _COVERED_BY_SETTINGS))


def _place_of(value: Any) -> Place | None:
    """Where a library's module or class can be imported from."""
    if issubclass(type(value), types.ModuleType):
        place = Place(value.__name__, ())
    elif issubclass(type(value), type):
        place = Place(value.__module__, tuple(value.__qualname__.split(".")))
    else:
        return None
    return None if is_users_module(place.module) else place


def library_variables() -> LibraryVariables:
    """A copy of each imported library module's variables, by its name."""
    libraries = {}
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), types.ModuleType) and not is_users_module(name):
            libraries[name] = object.__getattribute__(module, "__dict__").copy()  # a lazy module must not load
    return libraries


def _registered_by_user(libraries: LibraryVariables) -> Iterator[tuple[Place, dict[Any, Any]]]:
    """The user's classes and functions in libraries' dicts, as after timm's `@register_model`."""
    users_module_names = {"__main__", *users_modules()}
    for module, variables in libraries.items():
        if _is_covered_by_settings(f"{module}.") or module.partition(".")[0] in _PACKAGES_WITHOUT_REGISTRIES:
            continue
        for name, table in variables.items():
            if type(table) is not dict or len(table) > LARGEST_REGISTRY or name.startswith("__"):
                continue
            entries = _definitions_from(users_module_names, table)
            if entries and "__name__" not in table:  # or else it is some module's globals
                yield Place(module, (name,)), entries


def _definitions_from(module_names: set[str], table: dict[Any, Any]) -> dict[str, Any]:
    """Return a dict's named entries that are classes or functions of these modules."""
    entries = {}
    for key, value in table.copy().items():
        is_definition = type(value) in (type, types.FunctionType)
        if is_definition and type(key) is str and value.__module__ in module_names:
            entries[key] = value
    return entries


def _patched_with_users_code(namespace: dict[str, Any], libraries: LibraryVariables) -> Iterator[Place]:
    """The attributes of libraries' modules and classes that hold a function of the user's.

    This finds the patches that no assignment shows, as with `setattr` or fastai's `@patch`.
    """
    globals_ids = {id(namespace)}
    for users_module in users_modules().values():
        globals_ids.add(id(getattr(users_module, "__dict__", None)))

    for module, variables in libraries.items():
        if _is_covered_by_settings(f"{module}."):
            continue
        for name in _functions_using(globals_ids, variables):
            yield Place(module, (name,))
        for class_name, value in variables.items():
            if issubclass(type(value), type) and vars(value).get("__module__") == module:
                for name in _functions_using(globals_ids, vars(value).copy()):
                    yield Place(module, (class_name, name))


def _functions_using(globals_ids: set[int], members: Mapping[str, Any]) -> list[str]:
    """Return the names of the members that are functions whose globals have one of these ids."""
    names = []
    for name, member in members.items():
        if type(member) in _FUNCTION_TYPES:
            function = getattr(member, "__func__", member)
            if id(getattr(function, "__globals__", None)) in globals_ids:
                names.append(name)
    return names
