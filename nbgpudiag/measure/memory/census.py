"""Counting the tensors on one GPU, and giving each storage to one owner."""

from __future__ import annotations

import gc
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.failure import is_module_call
from nbgpudiag.measure.memory.cell_variables import CellVariables
from nbgpudiag.measure.memory.walk import Hold, Root, Use, Walker
from nbgpudiag.record.memory import MemoryOwner, OwnerKind
from nbgpudiag.runtime import shell_memory, user_code

# Budgets for each group of roots, in the walk's units.
IN_LOOP_BUDGET = 40_000  # covers a model of some hundred weights with its optimizer
AFTER_RUN_BUDGET = 150_000
THOROUGH_BUDGET = 1_000_000  # half a second, for a user who is stuck
ENOUGH_SHARE = 0.95  # of the allocated bytes; the rest is about what workspaces and rounding take
MAX_CODE_ROUNDS = 4  # of functions that name variables that hold more functions

_KIND_OF_USE = {
    Use.WEIGHT: OwnerKind.WEIGHTS,
    Use.PARAMETER: OwnerKind.WEIGHTS,
    Use.GRADIENT: OwnerKind.GRADIENTS,
    Use.OPTIMIZER: OwnerKind.OPTIMIZER,
}
_Key = tuple[OwnerKind, str | None, bool]  # an owner's kind, its name, and whether it is a leftover


class Census:
    """One count of a GPU's tensors by owner.

    Call the `count_` methods in order of priority, and then `close`. It keeps the user's objects until then.
    """

    def __init__(self, gpu: int, budget: int, namespace: dict[str, Any]) -> None:
        self.lengths: dict[str, int] = {}  # of the containers in use
        self.unfinished: set[str] = set()  # the names in use below which the budget left something out
        self.trainable_bytes = 0
        self.training_modes: set[bool] = set()
        self.met_optimizer = False
        self.in_graph_bytes: Counter[str | None] = Counter()  # by name: saved by autograd, or results that it tracks
        self._namespace = namespace
        self._walker: Walker | None = Walker(gpu, budget, namespace)
        self._claimed: set[int] = set()
        self._bytes: Counter[_Key] = Counter()
        self._saved_bytes: Counter[_Key] = Counter()
        self._held_by: dict[_Key, dict[str, None]] = defaultdict(dict)

    def count_in_use(self, variables: CellVariables, frames: list[FrameType], *, in_first_step: bool) -> set[str]:
        """Count what the measured code holds, and return the names of its variables. `frames` begin outermost."""
        walker = self._open_walker()
        variables.follow(frames)
        loop_locals, step_locals = _split_locals(frames, self._namespace)
        in_use = variables.in_use(in_first_step=in_first_step)
        names = set(in_use)
        roots = [Root.of(name, value) for name, value in [*in_use.items(), *loop_locals]]
        walker.walk(roots)
        for _ in range(MAX_CODE_ROUNDS):
            while walker.codes:
                variables.add_code(walker.codes.pop())
            in_use = variables.in_use(in_first_step=in_first_step)
            further = [Root.of(name, value) for name, value in in_use.items() if name not in names]
            if not further:
                break
            names.update(in_use)
            walker.walk(further)
            roots += further
        step = Root.of("", step_locals, named=False)
        walker.walk([step])

        for root, hold in self._claim([*roots, step]):
            # Such as the list in which a cross-validation keeps each fold's model.
            items_gained = root.lengths.get(root.name, 0) - variables.start_lengths.get(root.name, 0)
            is_collected = hold.name == root.name and hold.use is not Use.PARAMETER and items_gained > 1
            if hold.use in _KIND_OF_USE and not is_collected:
                self._add((_KIND_OF_USE[hold.use], None, False), hold)
            elif root is step:
                self._add((OwnerKind.ACTIVATIONS, None, False), hold)
            else:
                self._add((OwnerKind.VARIABLE, hold.name, False), hold)
        for root in roots:
            self.lengths.update(root.lengths)
            if not root.is_complete:
                self.unfinished.update([root.name], (hold.name for hold in root.holds.values()))
        self.trainable_bytes = walker.trainable_bytes
        self.training_modes = set(walker.training_modes)
        self.met_optimizer = walker.met_optimizer
        return names

    def count_variables(self, *, but: Iterable[str] = (), leftover: bool) -> None:
        """Count the notebook's other variables, and note all that hold each one's storages."""
        variables = shell_memory.users_variables(self._namespace)
        for name in but:
            variables.pop(name, None)
        roots = [Root.of(name, value, named=not leftover) for name, value in variables.items()]
        self._open_walker().walk(roots, separately=True)
        holders = defaultdict(list)
        for root in roots:
            for address in root.holds:
                holders[address].append(root.name)
        for _, hold in self._claim(roots):
            kind = OwnerKind.VARIABLE if leftover else _KIND_OF_USE.get(hold.use, OwnerKind.VARIABLE)
            key = (kind, hold.name, leftover)
            self._add(key, hold)
            self._held_by[key].update(dict.fromkeys(holders[hold.address]))

    def count_shell(self) -> None:
        """Count what only the output history or an old traceback holds."""
        self._count_as(OwnerKind.OUTPUT_HISTORY, shell_memory.outputs())
        self._count_as(OwnerKind.TRACEBACKS, shell_memory.old_errors())

    def count_unnamed(self, allocated_bytes: int) -> None:
        """If much is still missing, count every other tensor. That lists all objects, at about 0.1 s a million."""
        if self.counted_bytes < ENOUGH_SHARE * allocated_bytes:
            tensors = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
            self._count_as(OwnerKind.UNNAMED, tensors)

    def close(self) -> None:
        """Let go of the objects that were met."""
        self._walker = None
        self._claimed = set()

    @property
    def counted_bytes(self) -> int:
        return sum(self._bytes.values())

    def bytes_of(self, kind: OwnerKind, name: str | None = None) -> int:
        """What one owner in use holds."""
        return self._bytes[kind, name, False]

    def owners(self) -> list[MemoryOwner]:
        """The owners, with the largest first."""
        owners = []
        for key, size_bytes in self._bytes.most_common():
            kind, name, leftover = key
            owner = MemoryOwner(
                kind,
                size_bytes,
                name,
                graph_bytes=self._saved_bytes[key],
                leftover=leftover,
                held_by=tuple(self._held_by.get(key, ())),
            )
            owners.append(owner)
        return owners

    def _open_walker(self) -> Walker:
        assert self._walker, "the census is closed"
        return self._walker

    def _count_as(self, kind: OwnerKind, values: list[Any]) -> None:
        root = Root.of("", values, named=False)
        self._open_walker().walk([root])
        for _, hold in self._claim([root]):
            self._add((kind, None, kind != OwnerKind.UNNAMED), hold)

    def _claim(self, roots: list[Root]) -> list[tuple[Root, Hold]]:
        """Give each storage that has no owner yet to the root with the best claim, or else to the first."""
        best: dict[int, tuple[Root, Hold]] = {}
        for root in roots:
            for address, hold in root.holds.items():
                if address not in self._claimed and (address not in best or hold.use < best[address][1].use):
                    best[address] = (root, hold)
        self._claimed.update(best)
        return list(best.values())

    def _add(self, key: _Key, hold: Hold) -> None:
        self._bytes[key] += hold.bytes
        if hold.use is Use.SAVED:
            self._saved_bytes[key] += hold.bytes
        if hold.has_graph:
            _kind, name, _leftover = key
            self.in_graph_bytes[name] += hold.bytes


def _split_locals(frames: list[FrameType], namespace: dict[str, Any]) -> tuple[list[tuple[str, Any]], list[Any]]:
    """The variables of the user's loop, with their names; and the values in libraries and within the model's call."""
    loop_locals: list[tuple[str, Any]] = []
    step_locals: list[Any] = []
    in_model = False
    for frame in frames:
        in_model = in_model or is_module_call(frame)
        package = user_code.package_of(frame.f_code.co_filename)
        if package is None and not in_model:
            loop_locals += user_code.local_variables(frame).items()
        elif package != user_code.OURS:
            step_locals += user_code.local_variables(frame).values()
        if package is None and frame.f_globals is not namespace:  # a module of the user's
            names = (name for name in frame.f_code.co_names if name in frame.f_globals)
            loop_locals += [(name, frame.f_globals[name]) for name in names]
    return loop_locals, step_locals


def find_assignment(name: str) -> str | None:
    """The latest line of a cell that assigns a variable, such as "Cell 3, line 2"."""
    location = user_code.search(rf"^\s*(\w+\s*,\s*)*{re.escape(name)}\s*(,[\w\s,]*)?=(?!=)", [])
    return str(location) if location else None
