"""The code that keeps a what-if's changes."""

from __future__ import annotations

from nbgpudiag import frameworks
from nbgpudiag.frameworks.framework import Arguments, Framework
from nbgpudiag.record.model import Location
from nbgpudiag.whatif.changes import Changes, selected
from nbgpudiag.whatif.source_edit import CallSite, Facts, Snippet, Sources

__all__ = ["Facts", "code_to_keep"]

_LOADER_POSITIONS = {"batch_size": 1, "num_workers": 5, "pin_memory": 7}  # in DataLoader's signature


def code_to_keep(facts: Facts, changes: Changes) -> tuple[str | None, Location | None]:
    """Return the lines to copy and the first one's place. Each later one stands under a comment naming its own."""
    sources = Sources(facts)
    snippets, rest = _edit_framework_settings(sources, changes)
    snippets += _edit_loader(sources, rest)
    for change, value in selected(rest):
        snippets += change.code(value, sources)
    if not snippets:
        return None, None

    first, *others = snippets
    lines = [first.text]
    for snippet in others:
        if snippet.place:
            lines.append(f"# {snippet.place}")
        lines.append(snippet.text)
    return "\n".join(lines), first.place


def _edit_framework_settings(sources: Sources, changes: Changes) -> tuple[list[Snippet], Changes]:
    """Put changes into the settings of the framework that runs the loop. Also returns those that it lacks."""
    found = _find_settings_call(sources)
    if found is None:
        return [], changes
    framework, call = found

    arguments: Arguments = {}
    remaining = dict(changes)
    for change, value in selected(changes):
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


def _edit_loader(sources: Sources, changes: Changes) -> list[Snippet]:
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
        return [Snippet(f"DataLoader(..., {written})")]
    return [call.edited(arguments, _LOADER_POSITIONS if call.name == "DataLoader" else None)]
