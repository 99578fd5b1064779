"""Reducers for modules, classes and functions. The user's are copied, and a library's are imported by name."""

from __future__ import annotations

import builtins
import functools
import importlib
import sys
import types
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cloudpickle import cloudpickle

from nbgpudiag.runtime.user_code import is_users_function, users_modules
from nbgpudiag.sandbox.copying import load_context
from nbgpudiag.sandbox.copying.reduction import Reduced, make_then_fill
from nbgpudiag.sandbox.state import contents
from nbgpudiag.sandbox.state.contents import Contents
from nbgpudiag.sandbox.state.reach import names_in

# A package of the user's with more modules than this is a library that is installed from its source.
MOST_MODULES = 150
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_METACLASS_HOOKS = ("__new__", "__init__", "__prepare__")
_SUBCLASS_HOOKS = ("__init_subclass__",)
_TRACKING_ID = -2  # its place among the arguments of cloudpickle's functions that make a class


def copied_modules() -> dict[str, types.ModuleType]:
    """The user's modules that are copied as they are in memory. Their files may have been edited since."""
    modules = users_modules()
    module_counts = Counter(top_level_package(name) for name in modules)
    imported_afresh = {package for package, count in module_counts.items() if count > MOST_MODULES}
    for name, module in modules.items():
        if not _is_plain_python(module):
            imported_afresh.add(top_level_package(name))
    return {name: module for name, module in modules.items() if top_level_package(name) not in imported_afresh}


def _is_plain_python(module: types.ModuleType) -> bool:
    if type(module) is not types.ModuleType:
        return False
    path = vars(module).get("__file__")
    return not path or path.endswith(".py")


def top_level_package(module: object) -> str:
    """Return the first part of a module's name: "torch" for "torch.nn"."""
    return str(module).partition(".")[0]


class DefinitionReducer:
    """Reduces modules, classes, functions and closure cells, as they were at the cell's start.

    `earlier` is `Rewound.contents`. `on_notebook_code` is called for each function that uses the notebook's variables.
    """

    def __init__(
        self,
        namespace: dict[str, Any],
        earlier: dict[int, Contents],
        on_notebook_code: Callable[[types.CodeType], None],
    ) -> None:
        self.packages: set[str] = set()  # the libraries that the copy refers to
        self.modules: dict[str, types.ModuleType] = {}  # those of the user's that were copied
        self.imported: set[str] = set()  # what their functions import
        self._namespace = namespace
        self._earlier = earlier
        self._on_notebook_code = on_notebook_code
        self._copyable = copied_modules()
        self._cells: dict[int, Any] = {}  # what closures held at the start, by the cell's id
        self._private_globals: dict[int, dict[str, Any]] = {}

    def is_copied(self, module: object) -> bool:
        """Whether the definitions of the module with this name are copied, and not imported."""
        return module == "__main__" or module in self._copyable or module not in sys.modules

    def reduce_module(self, module: types.ModuleType) -> Reduced:
        if vars(module) is self._namespace:
            return _notebook, ()
        name = str(vars(module).get("__name__"))
        if not self.is_copied(name) and sys.modules[name] is module:
            self.packages.add(top_level_package(name))
            return importlib.import_module, (name,)

        is_imported = self._copyable.get(name) is module
        if is_imported:
            self.modules[name] = module
        members = vars(module).copy()
        members.pop("__builtins__", None)
        parent_name, _, _ = name.rpartition(".")
        parent = self._copyable.get(parent_name)  # in the state only so that it is copied too
        state = self._with_earlier(module, members), parent
        return make_then_fill(_make_module, (name, is_imported), _fill_module, state)

    def _with_earlier(self, space: Any, members: dict[str, Any]) -> dict[str, Any]:
        """Members that were added since the start stay: they may be submodules, or caches that a library set."""
        earlier = self._earlier.get(id(space))
        if earlier is None:
            return members
        return members | {name: value for name, value in earlier.attributes.items() if name in members}

    def reduce_class(self, cls: type) -> Any:
        """Returns None for a native class that has no name to be imported by."""
        is_native = not cls.__flags__ & contents.HEAP_TYPE or _is_unnamed_native(type(cls))
        if is_native or not self.is_copied(cls.__module__):
            self.packages.add(top_level_package(cls.__module__))
            if _is_importable(cls):
                return NotImplemented
            if is_native:
                return _reduce_builtin_class(cls)

        make, arguments, (members, slots), *_, fill = cloudpickle._dynamic_class_reduce(cls)
        untracked = list(arguments)
        untracked[_TRACKING_ID] = None  # or loading would return the user's own class, and set its attributes
        home = self._copyable.get(cls.__module__)  # in the state only so that it is copied too
        state = self._with_earlier(cls, members), slots, cls.__qualname__, home
        return make_then_fill(make, tuple(untracked), functools.partial(_fill_class, fill), state)

    def reduce_function(self, function: types.FunctionType) -> Any:
        is_a_librarys = not self.is_copied(function.__module__)
        if is_a_librarys and _is_importable(function) and not self._is_patch(function):
            self.packages.add(top_level_package(function.__module__))
            return NotImplemented

        attributes = vars(function)
        if earlier := self._earlier.get(id(function)):
            attributes = earlier.attributes
            self._rewind_closure(function, earlier)
        home, used_globals = self._home_of(function)
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        with suppress(NameError):  # from Python 3.14 they are evaluated here
            fields["__annotations__"] = function.__annotations__
        arguments = function.__code__, home, function.__closure__
        return make_then_fill(_make_function, arguments, _fill_function, (fields, attributes, used_globals))

    def _rewind_closure(self, function: types.FunctionType, earlier: Contents) -> None:
        """Make `reduce_cell` write what the function's free variables held at the start."""
        cells = function.__closure__ or ()
        for position, value in dict(earlier.items or {}).items():
            self._cells[id(cells[position])] = value

    def _is_patch(self, function: types.FunctionType) -> bool:
        """Whether it is the user's, and stands in a library under the name of the function that it wraps."""
        home = function.__globals__.get("__name__")
        return home in sys.modules and is_users_function(function) and self.is_copied(home)

    def _home_of(self, function: types.FunctionType) -> tuple[Any, dict[str, Any]]:
        """Return the module whose globals a function uses, or None for the notebook, and no globals.

        If its globals are no module's, return a dict to stand for them, and the globals to put there.
        """
        variables = function.__globals__
        if variables is self._namespace:
            self._on_notebook_code(function.__code__)
            return None, {}
        module = sys.modules.get(variables.get("__name__", ""))
        if getattr(module, "__dict__", None) is variables:
            if self.is_copied(variables["__name__"]):
                self.imported |= names_in(function.__code__).imported
            return module, {}
        names = {"__name__", "__file__", "__package__", *names_in(function.__code__).read}
        used = {name: variables[name] for name in sorted(names) if name in variables}
        return self._private_globals.setdefault(id(variables), {}), used

    def reduce_cell(self, cell: types.CellType) -> Reduced:
        try:
            value = self._cells.get(id(cell), cell.cell_contents)
        except ValueError:  # not bound
            return _make_cell, ()
        return make_then_fill(_make_cell, (), _fill_cell, (value,))


def _reduce_builtin_class(cls: type) -> Reduced | None:
    """cloudpickle can find the interpreter's own unnamed classes, such as `NoneType`, by a plain call."""
    if cls.__module__ != "builtins":
        return None
    reduced = cloudpickle._class_reduce(cls)
    is_plain_call = isinstance(reduced, tuple) and len(reduced) == 2
    return reduced if is_plain_call else None


def _is_importable(value: Any) -> bool:
    with suppress(AttributeError, KeyError):
        return functools.reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__]) is value
    return False


def _is_unnamed_native(cls: type) -> bool:
    return contents.native_base(cls) is cls and not _is_importable(cls)


def _notebook() -> types.ModuleType:
    return load_context.current.get().main


def _make_module(name: str, is_imported: bool) -> types.ModuleType:
    module = types.ModuleType(name)
    if is_imported:
        sys.modules[name] = module
    return module


def _fill_module(module: types.ModuleType, state: tuple[dict[str, Any], Any]) -> None:
    members, _ = state
    vars(module).update(members)


def _fill_class(fill: Callable[[type, Any], None], cls: type, state: tuple[Any, Any, str, Any]) -> None:
    """Set a class's members. Those that run when a subclass is defined come last, so that a copy does not run them."""
    members, slots, qualified_name, _ = state
    cls.__qualname__ = qualified_name
    hooks = _METACLASS_HOOKS if issubclass(cls, type) else _SUBCLASS_HOOKS
    for name in members.keys() & hooks:
        set_hook = functools.partial(setattr, cls, name, members.pop(name))
        load_context.current.get().last_steps.append(set_hook)
    fill(cls, (members, slots))


def _make_function(code: types.CodeType, home: Any, closure: Any) -> types.FunctionType:
    variables = home if isinstance(home, dict) else vars(home or _notebook())
    variables.setdefault("__builtins__", builtins)
    function = types.FunctionType(code, variables, None, None, closure)
    load_context.current.get().functions.append(function)
    return function


def _fill_function(function: types.FunctionType, state: tuple[dict[str, Any], ...]) -> None:
    fields, attributes, used_globals = state
    for name, value in fields.items():
        setattr(function, name, value)
    vars(function).update(attributes)
    function.__globals__.update(used_globals)


def _make_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, state: tuple[Any]) -> None:
    [cell.cell_contents] = state  # wrapped, since pickle takes a state of None for no state
