"""Converting the record's dataclasses to and from JSON values, driven by their type hints.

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
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, Generic, Literal, NamedTuple, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from nbgpudiag.errors import Error
from nbgpudiag.record.vocabulary import PlainStrEnum

T = TypeVar("T")
Decoder = Callable[[Any], Any]

MAX_ROWS = 20_000_000  # in one column: 80 MB unpacked
_MAX_WHOLE_NUMBER = 2**63  # NumPy and pandas hold integers in 64 bits
_MAX_FLOAT_BITS = 1000  # `float()` overflows on an integer of more than 1,024 bits
_ZLIB_LEVEL = 1  # the fastest, since a running job saves its report again and again
_TYPECODES = {int: tuple("bBhHiIqQ"), float: tuple("fd")}  # the `array` types that a column may have
_NOT_FINITE = ("inf", "-inf", "nan")  # JSON has no such numbers, so they are written as strings
_EXPECTED_WORDS = {dict: "an object", list: "a list", str: "text", bool: "true or false"}
_FOUND_WORDS = {dict: "an object", list: "a list", NoneType: "missing"}


class Mismatch(Error, ValueError):
    """A JSON value does not fit its field's type. `path` lists the keys that lead to the value."""

    def __init__(self, expected: str, value: object) -> None:
        found = _FOUND_WORDS.get(type(value)) or f"{value!r:.40}"
        super().__init__(f"should be {expected}, but is {found}")
        self.path: list[str] = []

    def __str__(self) -> str:
        subject = ".".join(self.path) or "it"
        return f"{subject} {super().__str__()}"


def encode(value: Any) -> Any:
    """Return `value` as JSON values. Fields that are None are left out.

    What JSON cannot hold, such as an object given to `what_if(variables=...)`, becomes its shortened `repr`.
    """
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
        return _encode_column(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _encode_dataclass(value)
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        return encode(value.item())
    return f"{value!r:.200}"


def decode(kind: type[T], value: Any) -> T:
    """Build a `kind` from JSON values. Raises `Mismatch` unless `value` fits it throughout."""
    decoder = _make_decoder(cast(Any, kind))
    return cast(T, decoder(value))


def _encode_dataclass(instance: Any) -> dict[str, Any]:
    kind: type = type(instance)
    encoded = {}
    for name in _field_names(kind):
        item = getattr(instance, name)
        if item is not None:
            encoded[name] = encode(item)
    return encoded


def _encode_column(column: array[Any]) -> dict[str, Any]:
    """Pack a column little-endian, deflated and in base 64: a million steps take a few megabytes and no parsing."""
    if sys.byteorder == "big":
        column = column[:]
        column.byteswap()
    deflated = zlib.compress(column.tobytes(), _ZLIB_LEVEL)
    return {
        "type": column.typecode,
        "rows": len(column),
        "zlib": base64.b64encode(deflated).decode(),
    }


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


class _Column(Generic[T]):
    """Stands for `array` in type hints, since `array` takes no subscript before Python 3.12."""


class _FieldDecoder(NamedTuple):
    name: str
    decoder: Decoder
    has_default: bool


@cache
def _field_decoders(kind: type) -> list[_FieldDecoder]:
    hints = get_type_hints(kind, localns={"array": _Column})
    decoders = []
    for field in dataclasses.fields(kind):
        is_required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        decoder = _make_decoder(hints[field.name])
        decoders.append(_FieldDecoder(field.name, decoder, has_default=not is_required))
    return decoders


@cache
def _make_decoder(hint: Any) -> Decoder:
    """Return the function that checks a JSON value against a type hint and converts it."""
    if get_origin(hint) is not None:
        return _make_generic_decoder(hint)
    if hint is Any:
        return lambda value: value
    if hint is float:
        return _decode_float
    if hint is int:
        return _decode_int
    if hint in (str, bool):
        return partial(_expect, hint)
    if isinstance(hint, type) and issubclass(hint, PlainStrEnum):
        return partial(_decode_enum, hint)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        # Its fields' decoders are made on first use, since a `Record` holds a `Rank` that holds a `Record`.
        return partial(_decode_dataclass, hint)
    raise TypeError(f"A field of type {hint} cannot be saved.")


def _make_generic_decoder(hint: Any) -> Decoder:
    """Return the decoder for a hint with parameters, such as `dict[str, float]` or `int | None`."""
    origin = get_origin(hint)
    args = get_args(hint)
    if origin is Literal:
        return partial(_decode_choice, args)
    if origin in (Union, UnionType):
        options = [_make_decoder(arg) for arg in args if arg is not NoneType]
        return partial(_decode_union, options, NoneType in args)
    if origin is dict:
        _, item_hint = args
        return partial(_decode_dict, _make_decoder(item_hint))
    if origin is tuple and args[-1] is not Ellipsis:
        return partial(_decode_fixed_tuple, [_make_decoder(arg) for arg in args])
    item_hint, *_ = args
    if origin in (list, tuple):
        return partial(_decode_sequence, origin, _make_decoder(item_hint))
    if origin is _Column:
        return partial(_decode_column, _TYPECODES[item_hint])
    raise TypeError(f"A field of type {hint} cannot be saved.")


def _decode_item(key: object, decoder: Decoder, value: Any) -> Any:
    """Decode one item of a container, and add its key to the path of any `Mismatch`."""
    try:
        return decoder(value)
    except Mismatch as mismatch:
        mismatch.path.insert(0, f"{key!s:.40}")
        raise


def _expect(kind: type, value: Any) -> Any:
    """Return `value` if its type is exactly `kind`."""
    if type(value) is not kind:
        raise Mismatch(_EXPECTED_WORDS[kind], value)
    return value


def _decode_float(value: Any) -> float:
    if type(value) is float:
        return value
    if value in _NOT_FINITE:
        return float(value)
    if type(value) is int and value.bit_length() < _MAX_FLOAT_BITS:
        return float(value)
    raise Mismatch("a number", value)


def _decode_int(value: Any) -> int:
    is_in_range = type(value) in (int, float) and abs(value) < _MAX_WHOLE_NUMBER
    if is_in_range and value == int(value):
        return int(value)
    raise Mismatch("a whole number", value)


def _decode_choice(choices: tuple[Any, ...], value: Any) -> Any:
    if value not in choices:
        listed = ", ".join(map(str, choices))
        raise Mismatch(f"one of {listed}", value)
    return value


def _decode_enum(kind: type[PlainStrEnum], value: Any) -> str:
    """Return the member, or the plain string if there is none: a later version may have added it."""
    text: str = _expect(str, value)
    try:
        return kind(text)
    except ValueError:
        return text


def _decode_union(options: list[Decoder], allows_none: bool, value: Any) -> Any:
    """Decode with the first option that fits. If none does, the last one's `Mismatch` is raised."""
    if value is None and allows_none:
        return None
    for option in options[:-1]:
        try:
            return option(value)
        except Mismatch:
            continue
    return options[-1](value)


def _decode_dict(decoder: Decoder, value: Any) -> dict[str, Any]:
    _expect(dict, value)
    return {key: _decode_item(key, decoder, item) for key, item in value.items()}


def _decode_sequence(kind: type, decoder: Decoder, value: Any) -> Any:
    _expect(list, value)
    items = [_decode_item(index, decoder, item) for index, item in enumerate(value)]
    return kind(items)


def _decode_fixed_tuple(decoders: list[Decoder], value: Any) -> tuple[Any, ...]:
    _expect(list, value)
    if len(value) != len(decoders):
        raise Mismatch(f"a list of {len(decoders)}", value)
    items = [_decode_item(index, decoder, value[index]) for index, decoder in enumerate(decoders)]
    return tuple(items)


def _decode_dataclass(kind: type, value: Any) -> Any:
    _expect(dict, value)
    arguments = {}
    for name, decoder, has_default in _field_decoders(kind):
        # A required field that is absent is decoded as None, since `encode` leaves None out.
        if name in value or not has_default:
            arguments[name] = _decode_item(name, decoder, value.get(name))
    return kind(**arguments)


def _decode_column(typecodes: tuple[str, ...], value: Any) -> array[Any]:
    _expect(dict, value)
    typecode = _decode_item("type", partial(_decode_choice, typecodes), value.get("type"))
    rows = _decode_item("rows", _decode_int, value.get("rows"))
    if not 0 <= rows <= MAX_ROWS:
        raise Mismatch(f"a column of at most {MAX_ROWS:,} rows", rows)
    column = array(typecode)
    content = _inflate(value.get("zlib"), rows * column.itemsize)
    if content is None:
        raise Mismatch(f"a packed column of {rows:,} rows", value.get("zlib"))
    column.frombytes(content)
    if sys.byteorder == "big":
        column.byteswap()
    return column


def _inflate(packed: Any, expected_bytes: int) -> bytes | None:
    """Return the content of a packed column, or None unless it is valid and has exactly the expected length."""
    inflater = zlib.decompressobj()
    try:
        # One byte more shows that the content is too long, without unpacking all of it.
        content = inflater.decompress(base64.b64decode(packed), expected_bytes + 1)
    except (TypeError, ValueError, zlib.error):
        return None
    if len(content) != expected_bytes or not inflater.eof:
        return None
    return content
