"""Formatting figures for people to read. An unknown figure, `None`, is shown as "n/a"."""

from __future__ import annotations

from typing import NamedTuple

UNKNOWN = "n/a"
MAX_SHARE = 1.0


class _TimeUnit(NamedTuple):
    symbol: str
    seconds: float
    used_from_s: float


# Largest first. Hours and minutes start at two, since "90 min" is easier to read than "1.5 h".
_TIME_UNITS = (
    _TimeUnit("h", seconds=3600, used_from_s=7200),
    _TimeUnit("min", seconds=60, used_from_s=120),
    _TimeUnit("s", seconds=1, used_from_s=0.9995),  # from here, milliseconds would round to "1,000 ms"
    _TimeUnit("ms", seconds=1e-3, used_from_s=1e-4),
)
_SHORTEST_SHOWN_S = 1e-7  # anything shorter is rounding error
_BYTES_IN_UNIT = {"GB": 2**30, "MB": 2**20, "KB": 2**10}  # largest first
_FLOPS_IN_UNIT = {"PFLOP": 1e15, "TFLOP": 1e12, "GFLOP": 1e9, "MFLOP": 1e6, "kFLOP": 1e3}  # largest first


def percent(share: float | None) -> str:
    """Format a share from 0 to 1 as a whole percentage, such as "42 %".

    A part and its whole may come from different clocks, so that the part is a little the larger. It is shown as all.
    """
    if share is None:
        return UNKNOWN
    return f"{100 * min(share, MAX_SHARE):.0f} %"


def number(value: float | None, digits: int = 2) -> str:
    """Format a value with this many significant digits, or as a whole number if that has as many."""
    if value is None:
        return UNKNOWN
    rounded = f"{value:.{digits}g}"
    if abs(float(rounded)) >= 10 ** (digits - 1):
        return f"{value:,.0f}"
    return rounded


def duration(seconds: float | None, digits: int = 2) -> str:
    """Format a length of time in the unit that suits it, from µs to hours. `digits` is as for `number`."""
    if seconds is None:
        return UNKNOWN
    for unit in _TIME_UNITS:
        if seconds >= unit.used_from_s:
            return f"{number(seconds / unit.seconds, digits)} {unit.symbol}"
    if seconds >= _SHORTEST_SHOWN_S:
        return f"{number(seconds * 1e6, digits)} µs"
    return "0 s"


def size(count: float | None) -> str:
    """Format a count of bytes in the unit that suits it. A KB is 1,024 bytes."""
    if count is None:
        return UNKNOWN
    for symbol, unit_bytes in _BYTES_IN_UNIT.items():
        if count >= unit_bytes:
            return f"{number(count / unit_bytes)} {symbol}"
    return f"{count:.0f} bytes"


def arithmetic(flops: float | None) -> str:
    """Format a count of floating-point operations in the unit that suits it, such as "8.2 GFLOP"."""
    if flops is None:
        return UNKNOWN
    for symbol, unit_flops in _FLOPS_IN_UNIT.items():
        if flops >= unit_flops:
            return f"{number(flops / unit_flops)} {symbol}"
    return f"{flops:.0f} FLOP"


def energy(joules: float) -> str:
    """Format energy in watt-hours, or from a thousand of those in kilowatt-hours."""
    watt_hours = joules / 3600
    if watt_hours >= 1000:
        return f"{number(watt_hours / 1000)} kWh"
    return f"{number(watt_hours)} Wh"


def counted(count: float, noun: str) -> str:
    """Format a count with its noun, such as "1 core" or "2 cores"."""
    if count == 1:
        return f"1 {noun}"
    return f"{number(count)} {noun}s"
