"""GPU memory by owner, as one stacked bar against the card's size."""

from __future__ import annotations

from collections import Counter
from itertools import cycle
from typing import NamedTuple

from nbgpudiag.record.memory import FREE_CALL, GpuMemory, MemoryOwner, OwnerKind, deletion_line
from nbgpudiag.record.units import size

MIN_LISTED_SHARE = 0.005  # of the memory in use; smaller owners would crowd the legend, and are in `run.memory`
WORTH_DELETING_SHARE = 0.1  # of the allocated memory
TEXT_BAR_WIDTH = 60
FREE_SYMBOL = "·"
_SYMBOLS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
# Blues for the model, warm colours for the user's own, and greys for what is not tensors. The hues are Okabe and Ito's.
_COLOURS = {
    OwnerKind.WEIGHTS: "#0072b2",
    OwnerKind.GRADIENTS: "#56b4e9",
    OwnerKind.OPTIMIZER: "#7b5ce5",
    OwnerKind.ACTIVATIONS: "#009e73",
    OwnerKind.TRACEBACKS: "#cc79a7",
    OwnerKind.OUTPUT_HISTORY: "#8e4a70",
    OwnerKind.CACHE: "#c4c8cc",
    OwnerKind.OTHER_PROCESSES: "#5f6368",
}
_VARIABLE_COLOURS = ("#d55e00", "#e69f00", "#c9b916")  # in turn
_OTHER_COLOUR = "#9aa0a6"
_MOMENTS = {"failure": "when it ran out", "peak": "at the peak", "now": "now"}


class BarSegment(NamedTuple):
    """One part of the bar. `share` is of the card."""

    label: str
    size: str
    share: float
    colour: str
    remark: str


class MemoryBar(NamedTuple):
    """A bar with its caption, and the sentences below it."""

    title: str
    summary: str
    segments: list[BarSegment]
    notes: list[str]


def build_bar(memory: GpuMemory) -> MemoryBar:
    """Describe one GPU's memory. Owners with one label, such as counted and remaining activations, form one segment."""
    by_label: dict[tuple[str, bool], list[MemoryOwner]] = {}
    for owner in memory.owners:
        by_label.setdefault((owner.label, owner.leftover), []).append(owner)
    whole_bytes = max(memory.total_bytes or 0, memory.used_bytes, 1)
    segments = []
    variable_colours = cycle(_VARIABLE_COLOURS)
    for (label, _), owners in by_label.items():
        held_bytes = sum(owner.bytes for owner in owners)
        if held_bytes < MIN_LISTED_SHARE * memory.used_bytes:
            continue
        colour = _COLOURS.get(owners[0].kind, _OTHER_COLOUR)
        if owners[0].kind == OwnerKind.VARIABLE:
            colour = next(variable_colours)
        segments.append(BarSegment(label, size(held_bytes), held_bytes / whole_bytes, colour, _remark(owners)))
    title = f"Memory of GPU {memory.gpu} {_MOMENTS[memory.moment]}"
    return MemoryBar(title, _summarize(memory), segments, _list_notes(memory))


def _summarize(memory: GpuMemory) -> str:
    if memory.allocated_bytes is None and not memory.owners:
        return f"none known to be in use, of {size(memory.total_bytes)}"
    summary = f"{size(memory.used_bytes)} in use, of {size(memory.total_bytes)}"
    if memory.moment != "now" and memory.peak_bytes and size(memory.peak_bytes) != size(memory.used_bytes):
        summary += f"; the run's tensors peaked at {size(memory.peak_bytes)}"  # which is the headline figure
    return summary


def _remark(owners: list[MemoryOwner]) -> str:
    owner = owners[0]
    remarks = []
    if owner.grows:
        remarks.append("grows")
    if owner.leftover and owner.kind == OwnerKind.VARIABLE:
        remarks.append("left by an earlier cell")
    if owner.kind == OwnerKind.VARIABLE and owner.graph_bytes > owner.bytes / 2:
        remarks.append("with its graph")
    held_bytes = sum(part.bytes for part in owners)
    uncounted_bytes = sum(part.bytes for part in owners if not part.counted)
    if uncounted_bytes and owner.kind == OwnerKind.GRADIENTS:
        remarks.append("from the weights' size")
    elif uncounted_bytes >= (1 - MIN_LISTED_SHARE) * held_bytes:
        remarks.append("a remainder")
    elif uncounted_bytes >= MIN_LISTED_SHARE * held_bytes:
        remarks.append(f"{size(uncounted_bytes)} of it a remainder")
    return ", ".join(remarks)


def _list_notes(memory: GpuMemory) -> list[str]:
    notes = []
    if memory.moment == "peak" and memory.peak_bytes and not memory.peak_is_exact:
        notes.append("An earlier cell's peak was at least as high, so this run's is taken from a few of its steps.")
    if memory.limit_bytes:
        notes.append(f"This process is allowed {size(memory.limit_bytes)}.")
    if memory.moment == "now" and memory.other_pids:
        notes.append(f"Other processes on this GPU, by id: {', '.join(map(str, memory.other_pids))}.")
    return notes


def suggest_freeing(memories: list[GpuMemory]) -> list[tuple[str, str]]:
    """Sentences, each with its code, on how to get memory back in the kernel as it stands."""
    suggestions = []
    owners = [owner for memory in memories for owner in memory.owners]
    if kept_bytes := sum(owner.bytes for owner in owners if owner.leftover):
        sentence = f"Old tracebacks and the output history hold {size(kept_bytes)}. Freeing that ends %debug:"
        suggestions.append((sentence, FREE_CALL))
    allocated_bytes = sum(memory.allocated_bytes or 0 for memory in memories)
    bytes_by_deletion: Counter[str] = Counter()
    for owner in owners:
        if line := deletion_line([owner]):
            bytes_by_deletion[line] += owner.bytes
    lines = []
    for line, freed_bytes in bytes_by_deletion.most_common():
        if freed_bytes >= WORTH_DELETING_SHARE * allocated_bytes:
            lines.append(f"{line}  # {size(freed_bytes)}")
    if lines:
        suggestions.append(("Your variables are never deleted for you. For any that you can spare:", "\n".join(lines)))
    return suggestions


def format_bar(bar: MemoryBar) -> list[str]:
    """The bar in letters, and a legend, as lines of text."""
    drawn = ""
    legend = []
    filled_share = 0.0
    width = max((len(segment.label) for segment in bar.segments), default=0)
    for symbol, segment in zip(_SYMBOLS, bar.segments):
        filled_share += segment.share
        drawn += symbol * (round(filled_share * TEXT_BAR_WIDTH) - len(drawn))
        legend.append(f"{symbol}  {segment.label:<{width}}  {segment.size:>8}  {segment.remark}".rstrip())
    body = [f"[{drawn.ljust(TEXT_BAR_WIDTH, FREE_SYMBOL)}]", *legend] if legend else []
    return [f"{bar.title}: {bar.summary}", *(f"  {line}" for line in [*body, *bar.notes])]
