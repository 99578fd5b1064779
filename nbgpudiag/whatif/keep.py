"""The code that keeps a what-if's changes: exact replacements of the user's lines, or else a sketch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nbgpudiag import frameworks
from nbgpudiag.frameworks.framework import Arguments, Framework
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Location
from nbgpudiag.record.results import Edit, Experiment
from nbgpudiag.whatif.changes import Changes, selected
from nbgpudiag.whatif.editing.call_site import CallSite
from nbgpudiag.whatif.editing.document import MAGIC, Rewrite, merged
from nbgpudiag.whatif.source_edit import Facts, Snippet, Sources

_LOADER_POSITIONS = {"batch_size": 1, "num_workers": 5, "pin_memory": 7}  # in DataLoader's signature
NO_LOADER_CALL = "No call in your code was found to make the training loader. A library may make it."
HAS_MAGIC = "A line to change holds a magic or a shell command, so it is not shown as you typed it."


class CodeToKeep(NamedTuple):
    """Code to keep, before it has been run."""

    edits: tuple[Edit, ...]
    sketch: str | None  # why running it would prove nothing, if that is known already

    @property
    def code(self) -> str | None:
        """The new lines of all edits. Each after the first stands under a comment that names its place."""
        lines = []
        for index, edit in enumerate(self.edits):
            if index and edit.location:
                lines.append(f"# {edit.location}")
            lines.append(edit.new)
        return "\n".join(lines) if lines else None

    @property
    def code_at(self) -> Location | None:
        return self.edits[0].location if self.edits else None


def with_code(experiment: Experiment, kept: CodeToKeep, run_again: Sequence[str] = ()) -> Experiment:
    """Give an experiment its code, which counts as checked unless it is a sketch."""
    code = f"# A sketch, not checked.\n{kept.code}" if kept.sketch else kept.code
    return replace(
        experiment,
        code=code,
        code_at=kept.code_at,
        edits=kept.edits,
        checked=not kept.sketch,
        sketch=kept.sketch,
        run_again=tuple(run_again),
    )


def code_to_keep(facts: Facts, changes: Changes) -> CodeToKeep:
    """Write the edits that make these changes. Those with a place come first."""
    sources = Sources(facts)
    settings, rest = _edit_framework_settings(sources, changes)
    parts: list[Snippet | Rewrite] = [*settings, *_edit_loader(sources, rest)]
    for change, value in selected(rest):
        parts += change.code(value, sources)
    parts = [(sources.replacing(part) or part) if isinstance(part, Snippet) else part for part in parts]

    placed = merged(part for part in parts if isinstance(part, Rewrite))
    unplaced = [Edit(None, "", part.text) for part in parts if isinstance(part, Snippet)]
    reasons = [part.reason for part in parts if isinstance(part, Snippet)]
    if any(MAGIC in edit.old for edit in placed):
        reasons.append(HAS_MAGIC)
    return CodeToKeep((*placed, *unplaced), " ".join(dict.fromkeys(reasons)) or None)


def _edit_framework_settings(sources: Sources, changes: Changes) -> tuple[list[Rewrite], Changes]:
    """Put changes into the settings of the framework that runs the loop. Also returns those that it lacks."""
    found = _find_settings_call(sources)
    if found is None:
        return [], changes
    framework, call = found

    arguments: Arguments = {}
    remaining = dict(changes)
    loader = main_loader(sources.record)
    for change, value in selected(changes):
        if change.needs_loader and loader and not framework.made(loader):
            continue  # the user has passed it a DataLoader, which its settings do not reach
        setting = framework.arguments_for(change.key, change.framework_value(value, sources.record))
        if setting:
            arguments.update(setting)
            del remaining[change.key]
    if not arguments:
        return [], changes
    return [call.edited(arguments)], remaining


def _find_settings_call(sources: Sources) -> tuple[Framework, CallSite] | None:
    """Find the user's call that configures a framework which runs the loop, such as `Trainer(...)`."""
    for framework in frameworks.in_use(sources.facts.packages):
        if framework.settings_call is None:
            continue
        call = sources.latest_call(framework.settings_call)
        if call is not None:
            return framework, call
    return None


def _edit_loader(sources: Sources, changes: Changes) -> list[Snippet | Rewrite]:
    """Put all of the changes' arguments into one DataLoader call."""
    arguments: Arguments = {}
    for change, value in selected(changes):
        for name, text in change.loader_arguments(value, sources).items():
            arguments.setdefault(name, text)  # an argument that an earlier change removed stays removed
    if not arguments:
        return []
    call = sources.loader_call
    if call is None:
        written = ", ".join(f"{name}={text}" for name, text in arguments.items() if text is not None)
        return [Snippet(f"DataLoader(..., {written})", reason=NO_LOADER_CALL)]
    return [call.edited(arguments, _LOADER_POSITIONS if sources.imported_name(call) == "DataLoader" else None)]
