"""Other values for the user's own variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from nbgpudiag.record.model import Location, Record
from nbgpudiag.sandbox.effects.scope import refuse
from nbgpudiag.whatif.changes.base import Change, Setup
from nbgpudiag.whatif.source_edit import Snippet, Sources
from nbgpudiag.whatif.step_model import StepModel

LONGEST_VALUE = 40  # characters, so that a label fits on a line


class Variables(Change):
    key = "variables"
    may_resize_batches = True

    def check(self, value: Any) -> dict[str, Any]:
        names = list(value) if isinstance(value, Mapping) else []
        if not names or not all(isinstance(name, str) and name.isidentifier() for name in names):
            raise self.invalid(value, "a dict of your variables' names and their new values, such as {'BATCH': 256}")
        return dict(value)

    def label(self, value: dict[str, Any], record: Record) -> str:
        return ", ".join(f"{name} = {_short(given)}" for name, given in value.items())

    def predict(self, value: dict[str, Any], step: StepModel, record: Record) -> None:
        return None

    def values(self, value: dict[str, Any]) -> dict[str, Any]:
        return value

    def with_values(self, value: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: values[name] for name in value}

    def apply(self, value: dict[str, Any], setup: Setup) -> None:
        setup.namespace.update(value)
        setup.pinned.update(value)
        setup.after_first_step.append(partial(_refuse_if_reassigned, value, setup.namespace))

    def code(self, value: dict[str, Any], sources: Sources) -> list[Snippet]:
        return [Snippet(f"{name} = {given!r}", _last_assignment(name, sources)) for name, given in value.items()]


def _short(value: Any) -> str:
    if isinstance(value, int | float | str | tuple | None):
        return repr(value)[:LONGEST_VALUE]
    return type(value).__name__


def _refuse_if_reassigned(pinned: dict[str, Any], namespace: dict[str, Any]) -> None:
    for name, value in pinned.items():
        now = namespace.get(name)
        unchanged = now is value or (type(value) in (int, float, str) and now == value)
        if not unchanged:
            refuse(
                f"The cell assigns `{name}` inside a loop, a block or a function, so it cannot be overridden. "
                "Assign it on a line of its own, at the top of the cell."
            )


def _last_assignment(name: str, sources: Sources) -> Location | None:
    """Find the latest top-level line of a cell that assigns the variable."""
    assignment = re.compile(rf"{name}\s*(:[^=]+)?=[^=]")
    for cell, source in reversed(sources.cells.items()):
        for number, line in reversed(list(enumerate(source.splitlines(), 1))):
            if assignment.match(line):
                return Location(cell, number, line)
    return None
