"""How much GPU memory has grown from step to step, and which variables hold the growth."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from nbgpudiag.measure.memory.census import Census
from nbgpudiag.measure.model.growth import find_carrying_line, find_growing_line
from nbgpudiag.record.memory import MemoryOwner, OwnerKind
from nbgpudiag.record.model import Location, Observation

MIN_RISE_BYTES = 2**20  # smaller ones are the allocator's rounding
MIN_RISES = 2  # one may be the optimizer's first update, or a change of stage
MIN_ITEMS_GAINED = 2  # a container with one more item may just hold the step under way
MIN_GROWTH_SHARE = 0.25  # of all growth, for a variable to be named
MAX_SUSPECTS = 16  # each costs a search of the source, and smaller variables cannot reach that share


class Levels:
    """The allocated bytes between steps, from the end of the first step."""

    def __init__(self) -> None:
        self._first_bytes: int | None = None
        self._latest_bytes = 0
        self._highest_bytes = 0
        self._rises = 0

    def add(self, level_bytes: int) -> None:
        if self._first_bytes is None:
            self._first_bytes = level_bytes
        elif level_bytes >= self._highest_bytes + MIN_RISE_BYTES:
            self._rises += 1
        self._highest_bytes = max(self._highest_bytes, level_bytes)
        self._latest_bytes = level_bytes

    @property
    def risen_bytes(self) -> int:
        """The rise from the first level to the latest, or 0 unless it came in several steps."""
        if self._first_bytes is None or self._rises < MIN_RISES:
            return 0
        return max(0, self._latest_bytes - self._first_bytes)


class Growth(NamedTuple):
    """The bytes by which memory has grown, the census's owners with `grows` set, and the variables that grew."""

    bytes: int
    owners: list[MemoryOwner]
    observations: list[Observation]


class _Suspect(NamedTuple):
    """A variable that may hold the growth."""

    name: str
    bytes: int  # gained since the baseline
    line: Location | None  # that adds to it, or computes it from its old value
    is_added_to: bool = False  # it has gained items, or a line adds to it
    is_certain: bool = False  # both of those, and it is not mostly an autograd graph


class Baseline(NamedTuple):
    """What was known before the growth."""

    census: Census | None  # from the first steps
    lengths: dict[str, int]  # of the notebook's own containers when the run began


def find_growth(census: Census, baseline: Baseline, risen_bytes: int, filenames: list[str]) -> Growth:
    """Compare a census at the run's end with the baseline. `risen_bytes` is the rise between steps."""
    owners = census.owners()
    early = baseline.census

    def gained_bytes(kind: OwnerKind, name: str | None = None) -> int:
        return max(0, census.bytes_of(kind, name) - (early.bytes_of(kind, name) if early else 0))

    risen_bytes -= gained_bytes(OwnerKind.OPTIMIZER) + gained_bytes(OwnerKind.WEIGHTS)
    suspects = []
    variables = [owner for owner in owners if owner.kind == OwnerKind.VARIABLE and not owner.leftover]
    for owner in variables[:MAX_SUSPECTS]:
        name = owner.name or ""
        gained = gained_bytes(owner.kind, name)
        has_gained_items = _has_gained_items(name, census, baseline)
        line = find_growing_line(name, filenames)
        if has_gained_items or line:
            # A container with a graph may be the result of a single step, so it needs a rise between steps as well.
            is_certain = has_gained_items and line is not None and census.in_graph_bytes[name] < owner.bytes / 2
            suspects.append(_Suspect(name, gained, line, is_added_to=True, is_certain=is_certain))
        else:  # its own tensor is as large as the last batch made it, but a graph behind it can grow
            risen_bytes -= min(gained, owner.bytes - owner.graph_bytes)
            suspects.append(_Suspect(name, min(gained, owner.graph_bytes), find_carrying_line(name, filenames)))

    grown_bytes = max(risen_bytes, sum(suspect.bytes for suspect in suspects if suspect.is_certain))
    if grown_bytes < MIN_RISE_BYTES:
        return Growth(0, owners, [])
    growing = [suspect for suspect in suspects if _explains(suspect, grown_bytes, census)]
    if growing:  # the last level was read some steps before the end
        grown_bytes = max(grown_bytes, sum(suspect.bytes for suspect in growing if suspect.is_added_to))
    else:  # accumulated gradients come and go
        grown_bytes = max(0, grown_bytes - census.trainable_bytes)
    names = {suspect.name for suspect in growing}
    return Growth(
        grown_bytes,
        [replace(owner, grows=True) if owner.name in names and not owner.leftover else owner for owner in owners],
        [Observation("grows", suspect.name, suspect.line) for suspect in growing],
    )


def _explains(suspect: _Suspect, grown_bytes: int, census: Census) -> bool:
    """Whether a variable has gained about what memory has. One that has gained far more holds the step under way."""
    was_cut_short = suspect.is_added_to and suspect.name in census.unfinished
    is_large_enough = was_cut_short or suspect.bytes >= MIN_GROWTH_SHARE * grown_bytes
    return is_large_enough and (suspect.is_certain or grown_bytes >= MIN_GROWTH_SHARE * suspect.bytes)


def _has_gained_items(name: str, census: Census, baseline: Baseline) -> bool:
    early = baseline.census
    before = baseline.lengths.get(name)
    if early and (not early.unfinished or name in early.lengths):
        before = early.lengths.get(name, 0)
    elif before is None and name.isidentifier():  # the cell has made it
        before = 0
    if before is None or name not in census.lengths:
        return False
    return census.lengths[name] - before >= MIN_ITEMS_GAINED
