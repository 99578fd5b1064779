"""The code that keeps a what-if's changes."""

from __future__ import annotations

from nbgpudiag.record.model import Location
from nbgpudiag.whatif.changes import Changes, selected
from nbgpudiag.whatif.source_edit import Arguments, Facts, Snippet, Sources

__all__ = ["Facts", "code_to_keep"]

_LOADER_POSITIONS = {"batch_size": 1, "num_workers": 5, "pin_memory": 7}  # in DataLoader's signature


def code_to_keep(facts: Facts, changes: Changes) -> tuple[str | None, Location | None]:
    """Return the lines to copy and the first one's place. Each later one stands under a comment naming its own."""
    sources = Sources(facts)
    snippets, rest = _edit_trainer(sources, changes)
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


def _edit_trainer(sources: Sources, changes: Changes) -> tuple[list[Snippet], Changes]:
    """Put changes into the settings of the framework that runs the loop. Also returns those that it lacks."""
    packages = set(sources.facts.packages)
    record = sources.record
    if "transformers" in packages and (call := sources.latest_call(".*TrainingArguments")):
        by_key = {change.key: change.hugging_face_arguments(value, record) for change, value in selected(changes)}
    elif packages & {"lightning", "pytorch_lightning"} and (call := sources.latest_call("Trainer")):
        by_key = {change.key: change.lightning_arguments(value, record) for change, value in selected(changes)}
    else:
        return [], changes
    arguments = {name: text for own in by_key.values() for name, text in own.items()}
    if not arguments:
        return [], changes
    return [call.edited(arguments)], {key: value for key, value in changes.items() if not by_key[key]}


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
