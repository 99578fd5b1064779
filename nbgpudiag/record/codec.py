"""The record's dataclasses to and from JSON values, driven by their type hints.

A field that a file lacks takes its default and an unknown one is skipped, so a new field needs no new format version.
"""

from __future__ import annotations

import base64
import dataclasses
import math
import sys
import zlib
from array import array
from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Generic, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from nbgpudiag.record.vocabulary import FindingKind, PlainStrEnum

T = TypeVar("T")
Decoder = Callable[[Any], Any]

MAX_ROWS = 20_000_000  # in one column: 80 MB unpacked
_TYPECODES = {int: "bBhHiIqQ", float: "fd"}
_NOT_FINITE = ("inf", "-inf", "nan")  # JSON has no such numbers, so they are written as strings


class Mismatch(ValueError):
    """A JSON value is not what its field holds. `path` leads to it."""

    def __init__(self, expected: str, value: object) -> None:
        found = {dict: "an object", list: "a list", NoneType: "missing"}.get(type(value)) or f"{value!r:.40}"
        super().__init__(f"should be {expected}, but is {found}")
        self.path: list[str] = []

    def __str__(self) -> str:
        return f"{'.'.join(self.path) or 'it'} {self.args[0]}"


def encode(value: Any) -> Any:
    """What JSON cannot hold, such as an object given to `what_if(variables=...)`, becomes its `repr`."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, PlainStrEnum):
        return str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, array):
        return _pack(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {name: encode(item) for name in _names(type(value)) if (item := getattr(value, name)) is not None}
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        return encode(value.item())
    return f"{value!r:.200}"


def decode(kind: type[T], value: Any) -> T:
    """Raises `Mismatch` unless `value` fits `kind` throughout."""
    return cast(T, _decoder(cast(Any, kind))(value))


class _Column(Generic[T]):
    """Stands for `array` in type hints, which takes no subscript before Python 3.12."""


@cache
def _names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


@cache
def _fields(kind: type) -> list[tuple[str, Decoder, bool]]:
    """Each field's name and decoder, and whether it has a default."""
    hints = get_type_hints(kind, localns={"array": _Column})
    return [
        (field.name, _decoder(hints[field.name]), field.default is not field.default_factory)
        for field in dataclasses.fields(kind)
    ]


@cache
def _decoder(hint: Any) -> Decoder:
    origin, args = get_origin(hint), get_args(hint)
    if hint is Any:
        return lambda value: value
    if hint is float:
        return _number
    if hint is int:
        return _whole_number
    if hint in (str, bool):
        return lambda value: _expect(hint, value)
    if hint is FindingKind:
        known = {kind.value: kind for kind in FindingKind}
        return lambda value: known.get(_expect(str, value), value)
    if origin is Literal:
        return lambda value: _choice(args, value)
    if origin in (Union, UnionType):
        options = [_decoder(arg) for arg in args if arg is not NoneType]
        return lambda value: None if value is None and NoneType in args else _first_fit(options, value)
    if origin is dict:
        each = _decoder(args[1])
        return lambda value: {key: _at(key, each, item) for key, item in _expect(dict, value).items()}
    if origin is list or (origin is tuple and args[-1] is ...):
        each = _decoder(args[0])
        return lambda value: origin([_at(row, each, item) for row, item in enumerate(_expect(list, value))])
    if origin is tuple:
        return lambda value: _row([_decoder(arg) for arg in args], value)
    if origin is _Column:
        return lambda value: _unpack(_TYPECODES[args[0]], value)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return lambda value: _build(hint, _expect(dict, value))
    raise TypeError(f"A field of type {hint} cannot be saved.")


def _build(kind: type, value: dict[str, Any]) -> Any:
    wanted = [(name, decoder) for name, decoder, optional in _fields(kind) if name in value or not optional]
    return kind(**{name: _at(name, decoder, value.get(name)) for name, decoder in wanted})


def _at(key: object, decoder: Decoder, value: Any) -> Any:
    try:
        return decoder(value)
    except Mismatch as mismatch:
        mismatch.path.insert(0, f"{key!s:.40}")
        raise


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise Mismatch({dict: "an object", list: "a list", str: "text", bool: "true or false"}[kind], value)
    return value


def _number(value: Any) -> float:
    if type(value) is float:
        return value
    if value in _NOT_FINITE or (type(value) is int and value.bit_length() < 1000):
        return float(value)
    raise Mismatch("a number", value)


def _whole_number(value: Any) -> int:
    if type(value) in (int, float) and abs(value) < 2**63 and value == int(value):
        return int(value)
    raise Mismatch("a whole number", value)


def _choice(choices: tuple[Any, ...], value: Any) -> Any:
    if value not in choices:
        raise Mismatch(f"one of {', '.join(map(str, choices))}", value)
    return value


def _first_fit(options: list[Decoder], value: Any) -> Any:
    for option in options[:-1]:
        try:
            return option(value)
        except Mismatch:
            continue
    return options[-1](value)


def _row(decoders: list[Decoder], value: Any) -> tuple[Any, ...]:
    if len(_expect(list, value)) != len(decoders):
        raise Mismatch(f"a list of {len(decoders)}", value)
    return tuple(_at(place, decoder, item) for place, (decoder, item) in enumerate(zip(decoders, value)))


def _pack(column: array[Any]) -> dict[str, Any]:
    """Little-endian, deflated, in base 64: a million steps take a few megabytes and no parsing."""
    if sys.byteorder == "big":
        column = column[:]
        column.byteswap()
    packed = base64.b64encode(zlib.compress(column.tobytes(), 1)).decode()
    return {"type": column.typecode, "rows": len(column), "zlib": packed}


def _unpack(typecodes: str, value: Any) -> array[Any]:
    column = array(_at("type", lambda code: _choice(tuple(typecodes), code), _expect(dict, value).get("type")))
    rows = _at("rows", _whole_number, value.get("rows"))
    if not 0 <= rows <= MAX_ROWS:
        raise Mismatch(f"a column of at most {MAX_ROWS:,} rows", rows)
    inflater, length = zlib.decompressobj(), rows * column.itemsize
    try:
        raw = inflater.decompress(base64.b64decode(value.get("zlib")), length + 1)
    except (TypeError, ValueError, zlib.error):
        raw = b""
    if len(raw) != length or not inflater.eof:
        raise Mismatch(f"a packed column of {rows:,} rows", value.get("zlib"))
    column.frombytes(raw)
    if sys.byteorder == "big":
        column.byteswap()
    return column
