"""Choosing the spans in which to look for a trend, and splitting them into quarters to tell it from a single change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from itertools import chain, pairwise
from typing import TypeVar

from nbgpudiag.record.model import Record, Span

T = TypeVar("T")
Level = Callable[[Span], float | None]  # the figure that may be rising, or None where a span lacks it

QUARTERS = 4
# Of a rise over several models, the share that must be seen while one of them trains. A steady rise shows about half
# there, since a model's first and last readings lie well inside its time.
MIN_INNER_RISE_SHARE = 0.25


def comparable_spans(record: Record, level: Level) -> list[list[Span]]:
    """Return the spans of steady training that have a `level`, as series in order of time.

    One model gives one series. In a sweep each model has its own, since the next may simply be larger. Models of one
    size share a series where the level rises within them and carries over from one to the next.
    """
    spans = [span for span in record.spans if span.stage == "training" and level(span)]
    if len(record.models) < 2:
        return [spans]

    by_model: dict[int, list[Span]] = defaultdict(list)
    for span in spans:
        if span.model is not None and record.models[span.model].count == 1:
            by_model[span.model].append(span)
    by_size: dict[tuple[int | None, int | None], list[list[Span]]] = defaultdict(list)
    for index, own_spans in by_model.items():
        model = record.models[index]
        by_size[model.parameters, model.batch_size].append(own_spans)

    series = []
    for alike in by_size.values():
        if _rise_carries_over([[level(span) or 0.0 for span in own_spans] for own_spans in alike]):
            series.append(list(chain.from_iterable(alike)))
        else:
            series += alike
    return series


def _rise_carries_over(levels_by_model: list[list[float]]) -> bool:
    first = levels_by_model[0]
    last = levels_by_model[-1]
    inner_rises = [levels[-1] - levels[0] for levels in levels_by_model if len(levels) > 1]
    most_rise = sum(rise > 0 for rise in inner_rises) > len(inner_rises) / 2
    rises_inside = sum(inner_rises) >= MIN_INNER_RISE_SHARE * (last[-1] - first[0])
    return last[0] > first[-1] and most_rise and rises_inside


def split_into_quarters(items: list[T]) -> list[list[T]]:
    """Return four consecutive parts of nearly equal length. None is empty if there are four items or more."""
    bounds = [round(quarter * len(items) / QUARTERS) for quarter in range(QUARTERS + 1)]
    return [items[start:end] for start, end in pairwise(bounds)]
