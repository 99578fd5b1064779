"""Finding the line of the user's that defines each layer, from their source. Most were made before the cell ran."""

from __future__ import annotations

import ast
import dis
import linecache
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import CodeType
from typing import Any

import torch

from nbgpudiag.measure.layers.naming import NamedModule
from nbgpudiag.record.location import Location
from nbgpudiag.runtime import source_copy, user_code
from nbgpudiag.runtime.user_code import Line

_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)


class Definitions:
    """Finds the lines that define layers. It reads each class and each file once."""

    def __init__(self) -> None:
        self._attribute_lines: Callable[[Any], dict[str, Line]] = cache(_attribute_lines)
        self._assignments = cache(_assignments)
        self._class_line: Callable[[Any], Line | None] = cache(_class_line)

    def locate(self, named: list[NamedModule]) -> dict[str, Location | None]:
        """Return the place of each layer by name. It is None for one that a library both defines and makes."""
        by_name = {entry.name: entry for entry in named}
        made_at: dict[str, Line | None] = {}
        found = {}
        for entry in named:
            if entry.parent is None:
                line = None if self._class_line(type(entry.module)) else _assigned_at(entry.key)
            else:
                line = self._made_by(by_name[entry.parent], made_at[entry.parent], entry)
            made_at[entry.name] = line
            found[entry.name] = user_code.location(line or self._class_line(type(entry.module)))
        return found

    def _made_by(self, parent: NamedModule, parent_line: Line | None, child: NamedModule) -> Line | None:
        if line := self._attribute_lines(type(parent.module)).get(child.key or ""):
            return line
        if parent.parent is None and parent.key and (line := _assigned_at(f"{parent.key}.{child.key}")):
            return line
        if parent_line and type(parent.module) in _CONTAINERS:
            return self._item_line(parent.module, parent_line, child.key or "")
        return None

    def _item_line(self, container: torch.nn.Module, line: Line, key: str) -> Line:
        """The line of one item, where the container's statement spells them all out. Otherwise the statement's."""
        filename, number = line
        items = _items(self._assignments(filename).get(number), type(container).__name__)
        keys = list(container._modules)
        if len(items) != len(keys):
            return line
        return filename, items[keys.index(key)].lineno


def _users_code(kind: type, method: str) -> list[CodeType]:
    """The versions of a method that the user has written for a class and its bases, the bases' first."""
    functions = [vars(base).get(method) for base in reversed(kind.__mro__)]
    codes = [function.__code__ for function in functions if hasattr(function, "__code__")]  # type: ignore[union-attr]
    return [code for code in codes if user_code.is_users_file(code.co_filename)]


def _attribute_lines(kind: type) -> dict[str, Line]:
    """Where the user's `__init__` assigns each attribute."""
    lines = {}
    for code in _users_code(kind, "__init__"):
        line_at = dict(dis.findlinestarts(code))
        number = code.co_firstlineno
        for instruction in dis.get_instructions(code):
            number = line_at.get(instruction.offset) or number
            if instruction.opname == "STORE_ATTR":
                lines[instruction.argval] = (code.co_filename, number)
    return lines


def _class_line(kind: type) -> Line | None:
    """The `class` statement that holds the user's own `forward`. A nested class may stand between the two."""
    forwards = _users_code(kind, "forward")
    if not forwards:
        return None
    code = forwards[-1]
    above = linecache.getlines(code.co_filename)[: code.co_firstlineno]
    for number, text in reversed(list(enumerate(above, 1))):
        if text.lstrip().startswith("class ") and _indentation(text) < _indentation(above[-1]):
            return code.co_filename, number
    return None


def _indentation(line: str) -> int:
    return len(line) - len(line.lstrip())


def _assigned_at(target: str | None) -> Line | None:
    """The latest assignment to a variable, other than one such as `model = model.cuda()`."""
    if target is None:
        return None
    name = re.escape(target)
    return user_code.search_line(rf"^\s*{name}\s*=(?!=)(?!.*(?<![\w.]){name}\b)", [], last=True)


def _assignments(filename: str) -> dict[int, ast.expr]:
    """The value of each assignment in a file, by its first line."""
    with suppress(SyntaxError):  # the file has been edited since it ran
        tree = source_copy.parse("".join(linecache.getlines(filename)))
        return {node.lineno: node.value for node in ast.walk(tree) if isinstance(node, ast.Assign)}
    return {}


def _items(value: ast.expr | None, class_name: str) -> list[ast.expr]:
    """The items that the outermost call of a container's class lists. Empty if it computes them."""
    calls = (node for node in ast.walk(value) if isinstance(node, ast.Call)) if value else ()
    call = next((call for call in calls if ast.unparse(call.func).rpartition(".")[2] == class_name), None)
    if call is None:
        return []
    items = call.args
    if len(items) == 1 and isinstance(items[0], ast.List):
        items = items[0].elts
    return [] if any(isinstance(item, ast.Starred) for item in items) else items
