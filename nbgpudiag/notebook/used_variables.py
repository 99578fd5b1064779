"""Which of the notebook's variables a cell uses, itself or through the functions and classes that it reaches."""

from __future__ import annotations

import ast
import dis
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from nbgpudiag.runtime import passive, source_copy

_READS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")
_GLOBAL_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL")
_WRITES = ("STORE_NAME", "DELETE_NAME")  # of the notebook's variables only outside a class body
_MAGICS_THAT_RUN_CODE = ("time", "timeit", "prun", "capture")
_SKIPPED_PACKAGES = ("IPython", "ipykernel", "logging", "nbgpudiag")  # their objects lead to everything in the process
MAX_OBJECTS = 10_000  # nearest first; this many take some 50 ms
MAX_ITEMS = 64  # of a container: a list of callbacks or transforms is short, and one of data holds no code


def used_by(source: str, namespace: dict[str, Any]) -> set[str]:
    """The names that `source`, a cell after IPython's transformers, may read or assign. None of it is run."""
    used = _names_in_source(source)
    notebook_module = namespace.get("__name__")
    pending = deque(_look_up(used, namespace))
    seen: dict[int, object] = {id(namespace): namespace}  # holds each value, so that its id is not given to another
    while pending and len(seen) < MAX_OBJECTS:
        value = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if type(value) is FunctionType and value.__globals__ is namespace:
            new_names = _global_names(value.__code__) - used
            used.update(new_names)
            pending.extendleft(_look_up(new_names, namespace))
        pending.extend(_reachable_from(value, notebook_module))
    return used


def _look_up(names: set[str], namespace: dict[str, Any]) -> list[object]:
    return [namespace[name] for name in names if name in namespace]


def _names_in_source(source: str) -> set[str]:
    try:
        tree = source_copy.parse(source)
        code = source_copy.compile_module(source)
    except SyntaxError:  # such as a magic's options
        return set()
    names = _global_names(code)
    names.update(_operands(code, _WRITES))
    for inner_source in _code_given_to_magics(tree):
        names.update(_names_in_source(inner_source))
    return names


def _code_given_to_magics(tree: ast.AST) -> Iterator[str]:
    """The line and the body of each magic, such as `%time`, that runs them as Python."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(attr="run_line_magic" | "run_cell_magic"), [ast.Constant(magic), *arguments]):
                for argument in arguments:
                    if magic in _MAGICS_THAT_RUN_CODE and isinstance(argument, ast.Constant):
                        yield str(argument.value)


def _operands(code: CodeType, operations: tuple[str, ...]) -> set[str]:
    instructions = dis.get_instructions(code)
    return {instruction.argval for instruction in instructions if instruction.opname in operations}


def _global_names(code: CodeType) -> set[str]:
    """The global names that `code` and the functions and classes inside it read or assign."""
    names = _operands(code, _READS + _GLOBAL_WRITES)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.update(_global_names(constant))
    return names


def _reachable_from(value: Any, notebook_module: object) -> Iterator[object]:
    """The objects whose code may run when `value` is used. Finding them runs none of the user's code."""
    kind = type(value)
    if kind is FunctionType:
        yield from _held_by_function(value)
    elif kind is MethodType:
        yield from (value.__func__, value.__self__)
    elif kind is staticmethod or kind is classmethod:
        yield value.__func__
    elif kind is property:
        yield from (value.fget, value.fset)
    elif kind is partial:
        yield from (value.func, value.args, value.keywords)
    elif issubclass(kind, type):
        for base in value.__mro__:
            if vars(base).get("__module__") == notebook_module:
                yield from vars(base).values()
    elif issubclass(kind, dict | list | tuple):
        yield from passive.items(value, MAX_ITEMS)
    elif kind.__module__ != "builtins" and not str(kind.__module__).startswith(_SKIPPED_PACKAGES):
        yield kind
        yield from passive.attributes(value).values()


def _held_by_function(function: FunctionType) -> Iterator[object]:
    yield from vars(function).values()  # a decorator's `__wrapped__`
    yield function.__defaults__
    for closure_cell in function.__closure__ or ():
        try:
            yield closure_cell.cell_contents
        except ValueError:  # not yet assigned
            continue
