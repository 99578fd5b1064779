"""Adding compiles up into the record's `Compiling`, which tells first compiles from repeated ones."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from nbgpudiag.measure.model.dynamo import Compile, Function, GraphBreak, cause_of
from nbgpudiag.record.model import Compiling, Location, RecompileCause
from nbgpudiag.runtime import user_code


class CompileTotals:
    """The totals of one run's compiles, which must be added in order."""

    def __init__(self) -> None:
        self._totals: Compiling | None = None
        self._latest_step: dict[Function, int] = {}  # in which each function was compiled
        self._recompiles: Counter[Function] = Counter()
        self._causes: Counter[RecompileCause | None] = Counter()
        self._repeating: set[Function] = set()  # those for which that step was a recompile

    def add(self, attempt: Compile, step: int, called_at: Location | None) -> None:
        """Add a compile, which was made in the step with this number.

        A function that serves several layers may be compiled for each, so its compiles in one step count as one.
        """
        function = attempt.function
        totals = self._totals or Compiling()
        totals = replace(totals, seconds=totals.seconds + attempt.seconds)
        cause = cause_of(attempt.guard) if attempt.guard else None
        if self._latest_step.get(function) != step:
            # After `reset()`, only this object knows that a function was compiled before.
            is_repeat = function in self._latest_step or attempt.has_earlier_version
            self._latest_step[function] = step
            self._repeating.discard(function)
            if is_repeat and cause != "mode":
                self._repeating.add(function)
                totals = self._count_recompile(totals, attempt, cause, called_at)

        if function in self._repeating:
            totals = replace(totals, recompile_s=totals.recompile_s + attempt.seconds)
        elif attempt.failed:
            totals = replace(totals, skipped_functions=totals.skipped_functions + 1)
        elif attempt.operations and not attempt.has_earlier_version:
            operations = totals.graph_operations + attempt.operations
            totals = replace(totals, graphs=totals.graphs + 1, graph_operations=operations)
        self._totals = totals

    def result(self, breaks: list[GraphBreak], limit_reached: bool) -> Compiling | None:
        """Return the totals with these graph breaks, or None if nothing was compiled."""
        if self._totals is None and not limit_reached:
            return None
        totals = replace(self._totals or Compiling(), limit_reached=limit_reached, breaks=len(set(breaks)))
        if not breaks:
            return totals
        first = next((entry for entry in breaks if entry.line), breaks[0])
        return replace(totals, break_reason=first.reason, break_at=user_code.location(first.line))

    def _count_recompile(
        self, totals: Compiling, attempt: Compile, cause: RecompileCause | None, called_at: Location | None
    ) -> Compiling:
        """One new shape compiles each part of a broken graph again, so the most compiled function gives the count."""
        self._recompiles[attempt.function] += 1
        self._causes[cause] += 1
        totals = replace(totals, recompiles=max(self._recompiles.values()))
        if self._causes[cause] == max(self._causes.values()):
            totals = replace(totals, cause=cause, reason=attempt.guard, called_at=called_at or totals.called_at)
        return totals
