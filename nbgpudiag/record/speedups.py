"""Formatting a speed-up, its interval and the two speeds that it compares, so that a reader finds them to agree."""

from __future__ import annotations

from nbgpudiag.record.units import number

# An interval whose ends differ by more than this factor, such as one from half to double the speed, tells nothing.
WIDEST_RATIO = 4
# The larger a speed-up, the wider its interval and the fewer of its decimals mean anything.
TWO_DECIMALS_BELOW = 1.5
ONE_DECIMAL_BELOW = 20
TWO_DECIMALS_FROM = 0.1  # two decimals of a smaller one would be a single digit, or none
COMPARED_DIGITS = 3  # of two figures side by side; with two, a gain of 7 % could read "11 → 11"


def times(speedup: float) -> str:
    """Format a speed-up, such as "1.07×" or "5.2×"."""
    return f"{_round_like(speedup, speedup)}×"


def is_too_wide(low: float | None, high: float | None) -> bool:
    """Whether an interval is so wide that neither it nor the figure within it should be shown."""
    return low is not None and high is not None and high > WIDEST_RATIO * low


def with_interval(speedup: float, low: float | None, high: float | None) -> str:
    """Such as "5.2× (4.9–5.5)". Of too wide an interval, it says in words what is sure."""
    if low is None or high is None:
        return times(speedup)
    if not is_too_wide(low, high):
        return f"{times(speedup)} ({_round_like(low, speedup)}–{_round_like(high, speedup)})"
    if low > 1:
        return f"at least {times(low)}"
    if high < 1:
        return f"at most {times(high)}"
    return "too uncertain for a figure"


def compare_rates(before: float, after: float, unit: str = "sample") -> str:
    """Such as "84 → 437 samples/s"."""
    return f"{number(before, COMPARED_DIGITS)} → {number(after, COMPARED_DIGITS)} {unit}s/s"


def _round_like(value: float, speedup: float) -> str:
    if speedup < TWO_DECIMALS_FROM:
        return number(value)
    if speedup < TWO_DECIMALS_BELOW:
        return f"{value:.2f}"
    if speedup < ONE_DECIMAL_BELOW:
        return f"{value:.1f}"
    return f"{value:.0f}"
