"""The length of what a `for` statement iterates over, worked out from its source without running the user's code."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbgpudiag.measure.data.lengths import LengthFinder
from nbgpudiag.runtime import passive

_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,  # in floats, so that no power takes long
}
_ROUNDINGS: dict[str, Callable[[float], int]] = {"int": int, "ceil": math.ceil, "floor": math.floor}
# Each of these yields as many items as its first argument.
_WRAPPERS = ("enumerate", "tqdm", "track", "progress_bar", "iter", "reversed", "sorted", "list")
_RANGES = ("range", "trange")
_TENSOR_SHAPE: Any = torch._C.TensorBase.shape


class Iterables:
    """Evaluates expressions on one frame's variables. What would need the user's code to run is None."""

    def __init__(self, variables: Mapping[str, Any], lengths: LengthFinder) -> None:
        self._variables = variables
        self._lengths = lengths

    def source(self, node: ast.expr) -> Any:
        """Return the object that the loop takes its items from, behind `enumerate` and progress bars."""
        if isinstance(node, ast.Call) and _name_of(node) in _WRAPPERS and node.args:
            return self.source(node.args[0])
        value = self._value(node)
        is_progress_bar = type(value).__module__.startswith("tqdm")
        return passive.attribute(value, "iterable") if is_progress_bar else value

    def is_loader(self, node: ast.expr) -> bool:
        return passive.is_a(self.source(node), DataLoader)

    def length(self, node: ast.expr) -> int | None:
        return self._length_of(self.source(node))

    def _length_of(self, value: Any) -> int | None:
        if passive.is_a(value, DataLoader):
            batches = passive.attribute(value, "batch_sampler")
            value = passive.attribute(value, "sampler") if batches is None else batches
        return None if value is None else self._lengths.find(value)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._variables.get(name)
            case ast.List(items) | ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                return range(len(items))
            case ast.Attribute(owner, name):
                return _attribute(self._value(owner), name)
            case ast.Subscript(container, key):
                return _item(self._value(container), self._value(key))
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                return _calculate(_OPERATORS[type(operation)], self._value(left), self._value(right))
            case ast.Call():
                return self._call(node)
        return None

    def _call(self, node: ast.Call) -> Any:
        name = _name_of(node)
        arguments = [self._value(argument) for argument in node.args]
        if name in _RANGES and arguments:
            return _calculate(lambda *bounds: range(*map(int, bounds)), *arguments)
        if len(arguments) != 1:
            return None
        if name == "len":
            return self._length_of(arguments[0])
        if name in _ROUNDINGS:
            return _calculate(_ROUNDINGS[name], *arguments)
        if not isinstance(node.func, ast.Attribute):
            return None
        shape = _attribute(self._value(node.func.value), "shape")
        if name == "size":
            return _item(shape, arguments[0])
        if name == "split" and not node.keywords:
            return _calculate(lambda rows, size: range(0, rows, size), _item(shape, 0), *arguments)
        return None


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "id", None) or getattr(call.func, "attr", ""))


def _attribute(owner: Any, name: str) -> Any:
    if name == "shape" and type(owner) is torch.Tensor:
        return tuple(_TENSOR_SHAPE.__get__(owner))
    return None if owner is None else passive.attribute(owner, name)


def _item(container: Any, key: Any) -> Any:
    if type(key) in (str, int) and passive.is_a(container, dict):
        return dict.get(container, key)
    if type(key) is int and type(container) in (list, tuple) and 0 <= key < len(container):
        return container[key]
    return None


def _calculate(function: Callable[..., Any], *numbers: Any) -> Any:
    if not all(type(number) in (int, float) for number in numbers):
        return None
    try:
        return function(*numbers)
    except (ArithmeticError, TypeError, ValueError):
        return None
