"""Tokens a second, from the batches that were looked at and the time of a steady step."""

from __future__ import annotations

from typing import NamedTuple

from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import stage_totals


class TokenRates(NamedTuple):
    """Each is None if unknown. For audio and other real-valued sequences, a token is a frame."""

    real: float | None
    padded: float | None  # with the padding


def token_rates(record: Record) -> TokenRates:
    """Return the rates at steady state. Ranks are taken to have batches like those of this record."""
    sequences = record.sequences
    if sequences is None:
        return TokenRates(None, None)
    step_s = stage_totals(record, "training" if sequences.training else "evaluation").step_s
    if not step_s:
        return TokenRates(None, None)
    steps_per_s = sum(1 / rank.step_s for rank in record.ranks if rank.step_s) or 1 / step_s
    real = None if sequences.tokens is None else sequences.tokens * steps_per_s
    return TokenRates(real, sequences.positions * steps_per_s)
