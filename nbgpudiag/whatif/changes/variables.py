"""Other values for the user's own variables, in the notebook or in a script under `%run`."""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping
from typing import Any

from nbgpudiag.record.model import Location, Record
from nbgpudiag.sandbox import pinning, scripts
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
        if not names or not all(_is_name(name) for name in names):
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
        for name in value:
            original = pinning.read(setup.namespace, name)
            if "." in name and original is not pinning.MISSING:  # its owner may be an object that has no copy
                setup.stack.callback(pinning.pin, setup.namespace, {name: original})
        overrides = _Overrides(value, setup.namespace)
        pinning.pin(setup.namespace, value)
        setup.pinned.update(value)
        scripts.override_in_scripts(value, overrides.in_script, setup.replace)
        setup.after_first_step.append(overrides.refuse_unless_kept)

    def code(self, value: dict[str, Any], sources: Sources) -> list[Snippet]:
        return [_assigning(name, given, sources) for name, given in value.items()]


class _Overrides:
    """One rerun's new values, and the namespace in which each one was last set."""

    def __init__(self, values: dict[str, Any], notebook: dict[str, Any]) -> None:
        self._values = values
        self._namespaces = dict.fromkeys(values, notebook)

    def in_script(self, name: str, assigned: Any) -> Any:
        """Called by a script that has just assigned the first part of `name`. Returns the value to go on with."""
        root = pinning.root_of(name)
        variables = {root: assigned}
        pinning.pin(variables, {name: self._values[name]})
        caller = sys._getframe(1)
        is_top_level = caller.f_code.co_name == "<module>"
        self._namespaces[name] = caller.f_globals if is_top_level else variables
        return variables[root]

    def refuse_unless_kept(self) -> None:
        for name, value in self._values.items():
            now = pinning.read(self._namespaces[name], name)
            if now is pinning.MISSING and "." in name:
                refuse(f"There is no `{name}` when the loop runs. Check the spelling.")
            unchanged = now is value or (type(value) in (int, float, str) and now == value)
            if not unchanged:
                refuse(
                    f"The cell assigns `{name}` inside a loop, a block or a function, so it cannot be overridden. "
                    "Assign it on a line of its own, at the top of the cell or script."
                )


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and all(part.isidentifier() for part in name.split("."))


def _short(value: Any) -> str:
    if isinstance(value, int | float | str | tuple | None):
        return repr(value)[:LONGEST_VALUE]
    return type(value).__name__


def _assigning(name: str, value: Any, sources: Sources) -> Snippet:
    """Replace the variable's last assignment. If that also assigns something else, add a line after it instead."""
    line = f"{name} = {value!r}"
    latest_first = [*scripts.scripts_of(sources.facts.source).items(), *reversed(sources.cells.items())]
    for file, source in latest_first:
        found = scripts.assignments_in(source, name) if pinning.root_of(name) in source else []
        if file in sources.cells:  # a rerun overrides nothing inside a cell's blocks and functions
            found = [assignment for assignment in found if assignment.is_top_level]
        if not found:
            continue
        statement = found[-1].statement
        first_line = source.split("\n")[statement.lineno - 1]
        place = Location(file, statement.lineno, first_line.strip())
        if scripts.targets(statement) == [name] and isinstance(statement, ast.Assign | ast.AnnAssign):
            return Snippet(line, place)
        indent = first_line.removesuffix(first_line.lstrip())
        return Snippet(f"{ast.get_source_segment(source, statement)}\n{indent}{line}", place)
    return Snippet(line)
