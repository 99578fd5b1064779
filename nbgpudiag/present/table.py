"""A table and its kinds of cell, described once and drawn as text or as HTML."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbgpudiag.record.units import duration, percent


class Code(str):
    """Source code or a path: shown in a fixed-width font."""


@dataclass(frozen=True)
class Bar:
    """A figure with a bar beside it. `shares` fill the bar, each in its phase's colour; other keys are neutral."""

    text: str
    shares: Mapping[str, float]

    @classmethod
    def from_seconds(cls, seconds_by_phase: Mapping[str, float], whole_s: float) -> Bar:
        """A bar such as "3 s · 15 %", which `whole_s` would fill."""
        shares = {}
        if whole_s:
            shares = {phase: seconds / whole_s for phase, seconds in seconds_by_phase.items()}
        total_s = sum(seconds_by_phase.values())
        total_share = sum(shares.values())
        return cls(f"{duration(total_s)} · {percent(total_share)}", shares)

    def __str__(self) -> str:
        return self.text


Row = Sequence[str | Bar]
NamedValues = dict[str, str | Bar | None]  # values by name; one that is None or empty is absent or does not apply


@dataclass(frozen=True)
class Table:
    """Rows of cells, between a title and a note.

    With no `head`, the first column names each row. With no `rows`, only the title and the note are shown.
    """

    title: str = ""
    head: Sequence[str] = ()
    rows: Sequence[Row] = ()
    note: str = ""
    lead: Sequence[str] = ()  # sentences above the rows, with code in backticks

    @classmethod
    def from_facts(cls, title: str, facts: NamedValues, note: str = "") -> Table:
        """A table of names and values, without the facts that are absent."""
        rows = [(name, value) for name, value in facts.items() if value]
        return cls(title, rows=rows, note=note)
