"""The words for a sequence model's tokens a second."""

from __future__ import annotations

from nbgpudiag.record.model import Record
from nbgpudiag.record.token_rates import token_rates
from nbgpudiag.record.units import number


def main_rate(record: Record) -> str | None:
    """Such as "5,200 tokens/s": the real ones, if those are known. None unless the model works on sequences."""
    rates = token_rates(record)
    if rates.padded is None:
        return None
    return f"{number(rates.real or rates.padded)} {_unit(record)}/s"


def describe_rates(record: Record) -> str | None:
    """Such as "5,200 tokens/s, or 98,000 with the padding"."""
    rates = token_rates(record)
    if rates.padded is None:
        return None
    if rates.real is None:
        return f"{main_rate(record)}, with any padding"
    if rates.real == rates.padded:
        return f"{main_rate(record)}, and no padding was found"
    return f"{main_rate(record)}, or {number(rates.padded)} with the padding"


def _unit(record: Record) -> str:
    padding = record.sequences.padding if record.sequences else None
    return "frames" if padding and padding.sign == "frames" else "tokens"
