"""A layer profile as a tree of bounded size, in which repeated blocks share a row."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median_low

from nbgpudiag.record.layers import Layer, LayerProfile
from nbgpudiag.record.location import Location
from nbgpudiag.record.units import counted

MAX_ROWS = 110  # all of a ResNet-50 fits, and takes under half of the size that a saved report may have
MAX_SIBLINGS = 20  # about half a screen
MAX_DEPTH = 10  # deeper rows would be indented out of their column
MIN_NAMED_REPEATS = 3  # "norm1" and "norm2" have roles of their own; "block1" to "block3" are repeats
# A block leaves its group if it takes this many times the usual time, and this share of the step more. Noise does less.
OUTLIER_FACTOR = 2.0
OUTLIER_SHARE = 0.05
OWN_WORK_SHARE = 0.01  # of the step; below it, a row for what a layer does besides calling its children is clutter

_PLAIN_CONTAINERS = ("Sequential", "ModuleList")
_NUMBER = re.compile(r"\d+")


@dataclass(eq=False)
class Row:
    """A layer, a group of like layers, or other work. Its figures are sums over all that it stands for."""

    label: str  # within its parent: "attention", or "layers.0 to layers.11"
    kind: str  # "Block", or "12 × Block"; for other work, what that is
    seconds: float
    total: Layer | None = None  # the sums; None for work that is not split into passes
    members: Sequence[Layer] = ()  # empty unless it is a layer or a group of like layers
    path: str = ""  # the label with its ancestors' names: "encoder.layers.*.attention"
    depth: int = 0
    defined_at: Location | None = None  # None where it is the same as its parent's
    marks: list[str] = field(default_factory=list)  # such as "frozen"
    children: list[Row] = field(default_factory=list)
    is_open: bool = False

    @property
    def costliest_child(self) -> Row | None:
        return max(self.children, key=lambda child: child.seconds, default=None)


def walk(rows: Iterable[Row], *, only_open: bool = False) -> Iterator[Row]:
    """Yield the rows and their descendants, from top to bottom."""
    for row in rows:
        yield row
        if row.is_open or not only_open:
            yield from walk(row.children, only_open=only_open)


def build_tree(profile: LayerProfile) -> list[Row]:
    """A row for each model. The costliest rows get their children first, and the costliest path is open."""
    index = _Index(profile)
    models = _fold_smallest([index.make_row([[model]], parent=None) for model in profile.models])
    room = MAX_ROWS - len(models)
    waiting = list(models)
    while waiting:
        row = max(waiting, key=lambda row: row.seconds)
        waiting.remove(row)
        children = index.make_children(row)
        if len(children) <= room and row.depth < MAX_DEPTH:
            row.children = children
            room -= len(children)
            waiting += children
        elif children:
            row.marks.append("inner layers not shown")

    costliest = max(models, key=lambda row: row.seconds, default=None)
    while costliest and costliest.children:
        costliest.is_open = True
        costliest = costliest.costliest_child
    return models


# The layers at one place in each block of a group, such as every block's "attention". Outside a group, just one.
_Place = Sequence[Layer]


class _Index:
    """Which layers each one holds, and which are alike."""

    def __init__(self, profile: LayerProfile) -> None:
        self._step_s = profile.step_s
        self._children: dict[str | None, list[Layer]] = defaultdict(list)
        for layer in profile.layers:
            self._children[layer.parent].append(layer)

        self._structure: dict[str, int] = {}  # equal for layers that are alike, all the way down
        self._holds_frozen: set[str | None] = set()
        numbers: dict[object, int] = {}
        for layer in reversed(profile.layers):
            inner = tuple((_local_name(child), self._structure[child.name]) for child in self._children[layer.name])
            sizes = (layer.parameter_bytes, layer.calls)  # not `flops`: a first block often needs fewer gradients
            traits = (layer.kind, layer.defined_at, layer.frozen, bool(layer.recompute_s), sizes, inner)
            self._structure[layer.name] = numbers.setdefault(traits, len(numbers))
            if layer.frozen or layer.name in self._holds_frozen:
                self._holds_frozen.add(layer.parent)

    def make_children(self, row: Row) -> list[Row]:
        """The rows one level below; none if no inner layer ran."""
        children = [self.make_row(group, row) for group in self._group_children(row.members)]
        if not row.total or not any(child.seconds for child in children):
            return []
        children = _fold_smallest(children)
        own = _subtract(row.total, _add_up([child.total for child in children if child.total]))
        if own.seconds >= OWN_WORK_SHARE * self._step_s:
            label = f"the rest of {row.total.kind}"
            children.append(Row(label, "its own operations", own.seconds, own, path=label, depth=row.depth + 1))
        return children

    def make_row(self, group: Sequence[_Place], parent: Row | None) -> Row:
        """The row of some like siblings. A container that holds only one group gives way to that group."""
        members = [layer for place in group for layer in place]
        first = members[0]
        if parent and len(group) == 1 and first.kind in _PLAIN_CONTAINERS:
            inner = self._group_children(members)
            if len(inner) == 1 and len(inner[0]) > 1:
                return self.make_row(inner[0], parent)

        total = _add_up(members)
        row = Row(
            label=self._name_group([place[0] for place in group]),
            kind=first.kind if len(group) == 1 else f"{len(group)} × {first.kind}",
            seconds=total.seconds,
            total=total,
            members=members,
            depth=parent.depth + 1 if parent else 0,
            marks=self._list_marks(first, total),
        )
        row.path = _common_path(members) or row.label
        if not parent or first.defined_at != parent.members[0].defined_at:
            row.defined_at = first.defined_at
        return row

    def _group_children(self, members: Sequence[Layer]) -> list[list[_Place]]:
        """The children of like layers, merged by their place and then grouped, in the model's order."""
        places = list(zip(*(self._children[member.name] for member in members)))
        alike: dict[object, list[_Place]] = defaultdict(list)
        for place in places:
            pattern = _NUMBER.sub("#", _local_name(place[0]))
            alike[pattern, self._structure[place[0].name]].append(place)

        groups = []
        for candidates in alike.values():
            usual_s = median_low(map(_seconds, candidates))
            limit_s = max(OUTLIER_FACTOR * usual_s, usual_s + OUTLIER_SHARE * self._step_s)
            repeats = [place for place in candidates if _seconds(place) <= limit_s]
            groups += [[place] for place in candidates if _seconds(place) > limit_s]
            if len(repeats) >= MIN_NAMED_REPEATS or _local_name(repeats[0][0]).isdigit():
                groups.append(repeats)
            else:
                groups += [[place] for place in repeats]
        position = {place[0].name: number for number, place in enumerate(places)}
        return sorted(groups, key=lambda group: position[group[0][0].name])

    def _name_group(self, layers: Sequence[Layer]) -> str:
        """Such as "layers.0 to layers.11", or "net.0, net.2, … net.8" where others lie between them."""
        names = [_short_name(layer) for layer in layers]
        if len(names) <= 2:
            return ", ".join(names)
        siblings = [sibling.name for sibling in self._children[layers[0].parent]]
        if siblings.index(layers[-1].name) - siblings.index(layers[0].name) == len(layers) - 1:
            return f"{names[0]} to {names[-1]}"
        gap = "… " if len(names) > 3 else ""
        return f"{names[0]}, {names[1]}, {gap}{names[-1]}"

    def _list_marks(self, layer: Layer, total: Layer) -> list[str]:
        marks = []
        if layer.frozen:
            marks.append("frozen")
        elif layer.name in self._holds_frozen:
            marks.append("partly frozen")
        if layer.calls > 1:
            marks.append(counted(layer.calls, "call"))
        elif not layer.calls and not total.seconds:
            marks.append("not called")
        return marks


def _fold_smallest(rows: list[Row]) -> list[Row]:
    """Keep the costliest of too many siblings, and give the others one row."""
    if len(rows) <= MAX_SIBLINGS:
        return rows
    smallest = sorted(rows, key=lambda row: row.seconds, reverse=True)[MAX_SIBLINGS - 1 :]
    folded = set(smallest)
    total = _add_up([row.total for row in smallest if row.total])
    label = f"{len(smallest):,} smaller parts"
    rest = Row(label, "together", total.seconds, total, path=label, depth=rows[0].depth)
    return [*(row for row in rows if row not in folded), rest]


def _seconds(layers: Iterable[Layer]) -> float:
    return sum(layer.seconds for layer in layers)


def _local_name(layer: Layer) -> str:
    return layer.name.removeprefix(f"{layer.parent}.") if layer.parent else layer.name


def _short_name(layer: Layer) -> str:
    """The name within its parent. A bare index keeps the container's name, as in "layers.3"."""
    name = _local_name(layer)
    if name.isdigit():
        return ".".join(layer.name.split(".")[-2:])
    return name or "model"


def _common_path(layers: Sequence[Layer]) -> str:
    """The layers' name, with a star for each part in which they differ."""
    parts = zip(*(layer.name.split(".") for layer in layers))
    return ".".join(part[0] if len(set(part)) == 1 else "*" for part in parts)


def _add_up(layers: Sequence[Layer]) -> Layer:
    return Layer(
        name="",
        kind=layers[0].kind,
        forward_s=sum(layer.forward_s for layer in layers),
        backward_s=sum(layer.backward_s for layer in layers),
        recompute_s=sum(layer.recompute_s for layer in layers),
        flops=_sum_if_known([layer.flops for layer in layers]),
        parameter_bytes=sum(layer.parameter_bytes for layer in layers),
        activation_bytes=_sum_if_known([layer.activation_bytes for layer in layers]),
    )


def _sum_if_known(amounts: Sequence[int | None]) -> int | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if len(known) == len(amounts) else None


def _subtract(whole: Layer, part: Layer) -> Layer:
    """What is left of a layer without its children. A shared child or weight can make the part the larger one."""
    return Layer(
        name="",
        kind=whole.kind,
        forward_s=max(0.0, whole.forward_s - part.forward_s),
        backward_s=max(0.0, whole.backward_s - part.backward_s),
        recompute_s=max(0.0, whole.recompute_s - part.recompute_s),
        flops=_subtract_if_known(whole.flops, part.flops),
        parameter_bytes=max(0, whole.parameter_bytes - part.parameter_bytes),
        activation_bytes=_subtract_if_known(whole.activation_bytes, part.activation_bytes),
    )


def _subtract_if_known(whole: int | None, part: int | None) -> int | None:
    if whole is None or part is None:
        return None
    return max(0, whole - part)
