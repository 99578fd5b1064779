"""Splitting a run into quarters, by which the rules tell a steady trend from a single change."""

from __future__ import annotations

from itertools import pairwise
from typing import TypeVar

from nbgpudiag.record.model import Record, Span

T = TypeVar("T")

QUARTERS = 4


def training_spans(record: Record) -> list[Span]:
    """Return the spans of steady training, in order of time."""
    return [span for span in record.spans if span.stage == "training"]


def split_into_quarters(items: list[T]) -> list[list[T]]:
    """Return four consecutive parts of nearly equal length. None is empty if there are four items or more."""
    bounds = [round(quarter * len(items) / QUARTERS) for quarter in range(QUARTERS + 1)]
    return [items[start:end] for start, end in pairwise(bounds)]
