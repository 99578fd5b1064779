"""Finding the GPU storages that some objects keep alive, without running the user's code or allocating on the GPU."""

from __future__ import annotations

import gc
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any, NamedTuple

import torch

from nbgpudiag.measure.data.batches import without_subclass_code
from nbgpudiag.measure.memory import storages
from nbgpudiag.runtime import passive, user_code

# A walk's budget is counted in units of up to 0.5 µs, so that its result does not depend on the machine's load.
REFERENCES_PER_UNIT = 4
OBJECT_COST = 2
NAMED_COST = 15
TENSOR_COST = 10
NODE_COST = 20
TURN = 512  # objects of one root, before the next root has its turn
# Attributes and keys become part of a name up to this depth and width. Beyond them, an object is data.
MAX_NAME_DEPTH = 4
MAX_NAMED_KEYS = 32
MAX_NAMED_ATTRIBUTES = 128

# Through these packages' objects, everything can be reached.
_MACHINERY = re.compile(
    r"(nbgpudiag|IPython|ipykernel|ipywidgets|traitlets|jupyter_client|comm|zmq|tornado|asyncio|threading|logging"
    r"|_frozen_importlib\w*|typing|weakref|_pytest|pluggy|torch\.(_ops|_inductor|fx))(\.|$)"
)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
COLLECTIONS = (list, dict, tuple, deque, set)


class Use(IntEnum):
    """What a storage is held as. If it is held in several ways, the first of these counts."""

    WEIGHT = 0  # of a module
    PARAMETER = 1  # met outside any module, as in an optimizer
    GRADIENT = 2
    OPTIMIZER = 3
    VALUE = 4
    SAVED = 5  # by autograd, for a backward pass


class Hold(NamedTuple):
    """One storage, as a root holds it."""

    address: int
    use: Use
    name: str
    bytes: int
    has_graph: bool


class _Role(IntEnum):
    """How the objects of a class are visited. The first two are only asked for what they refer to."""

    PLAIN = 0
    COLLECTION = 1
    SKIPPED = 2
    TENSOR = 3
    MODULE = 4
    OPTIMIZER = 5
    NODE = 6
    OTHER = 7  # functions, frames and tracebacks


class _Entry(NamedTuple):
    """An entry of a root's queue: objects that are still to be visited, and the name that they are held under."""

    objects: list[Any]
    name: str
    depth: int  # of the name, or MAX_NAME_DEPTH once it is final
    use: Use = Use.VALUE


@dataclass
class Root:
    """A variable or another starting point, and what has been found from it."""

    name: str
    pending: deque[_Entry]
    holds: dict[int, Hold] = field(default_factory=dict)  # by the storage's address
    lengths: dict[str, int] = field(default_factory=dict)  # of the lists and dicts that have names
    is_complete: bool = True  # false if the budget left something out

    @classmethod
    def of(cls, name: str, value: object, *, named: bool = True) -> Root:
        """With `named`, what is found has names such as `name.attribute`."""
        return cls(name, deque([_Entry([value], name, 0 if named else MAX_NAME_DEPTH)]))


class Walker:
    """Walks from groups of roots. An object that an earlier group has reached is not visited again."""

    def __init__(self, gpu: int, budget: int, namespace: dict[str, Any]) -> None:
        """`budget` is for each group. `namespace` holds the variables, and is not itself entered."""
        self.codes: list[CodeType] = []  # of the user's functions and classes that were met
        self.trainable_bytes = 0  # of the weights that get gradients
        self.training_modes: set[bool] = set()  # of the modules that have such weights
        self.met_optimizer = False
        self._gpu = gpu
        self._budget = budget
        self._left = budget
        self._roles: dict[int, _Role] = {}  # by the class's id, since a metaclass may define `__hash__`
        self._alive: list[Any] = []  # keeps the ids in `_seen` valid
        self._seen = {id(namespace)}

    def walk(self, roots: list[Root], *, separately: bool = False) -> None:
        """Fill in the roots, in turns and within the budget. If `separately`, each finds what it shares with others."""
        self._left = self._budget
        turns = deque((root, set() if separately else self._seen) for root in roots)
        all_seen = [seen for _, seen in turns if separately]
        with without_subclass_code():
            while turns and self._left > 0:
                root, seen = turns.popleft()
                self._take_turn(root, seen)
                if root.pending:
                    turns.append((root, seen))
        for root, _ in turns:
            root.is_complete = False
            root.pending.clear()
        self._seen.update(*all_seen)

    def _take_turn(self, root: Root, seen: set[int]) -> None:
        entry = root.pending[0]
        objects = entry.objects[-TURN:]
        del entry.objects[-TURN:]
        if not entry.objects:
            root.pending.popleft()
        self._alive.append(objects)
        self._left -= OBJECT_COST * len(objects)
        plain = []
        for value in objects:
            address = id(value)
            if address in seen or address in self._seen:
                continue
            seen.add(address)
            role = self._roles.get(id(type(value)))
            if role is None:
                role = self._learn_role(type(value))
            if role is _Role.COLLECTION and length(value) > max(TURN, self._left * REFERENCES_PER_UNIT):
                root.is_complete = False
            elif role > _Role.COLLECTION:
                self._visit(value, role, root, entry, seen)
            else:
                plain.append(value)
        if entry.depth < MAX_NAME_DEPTH:
            for value in plain:
                self._name_parts(value, root, entry)
        self._follow(gc.get_referents(*plain), root, entry.name, entry.use)

    def _follow(self, values: Iterable[Any], root: Root, name: str, use: Use = Use.VALUE) -> None:
        """Queue objects under a final name. What the garbage collector does not track holds no tensor."""
        values = list(values)
        self._left -= len(values) // REFERENCES_PER_UNIT
        if tracked := list(filter(gc.is_tracked, values)):
            root.pending.append(_Entry(tracked, name, MAX_NAME_DEPTH, use))

    def _follow_named(self, value: Any, root: Root, name: str, depth: int) -> None:
        if gc.is_tracked(value):
            self._left -= NAMED_COST
            root.pending.append(_Entry([value], name, min(depth, MAX_NAME_DEPTH - 1)))

    def _name_parts(self, value: Any, root: Root, entry: _Entry) -> None:
        """Queue an object's attributes, or a small dict's containers, under names of their own."""
        parts = {}
        if not passive.is_a(value, COLLECTIONS):
            attributes = passive.attributes(value)
            if len(attributes) <= MAX_NAMED_ATTRIBUTES:
                parts = {f".{key}": item for key, item in list(attributes.items()) if type(key) is str}
        elif not passive.is_a(value, tuple):
            root.lengths[entry.name] = length(value)
            if passive.is_a(value, dict) and length(value) <= MAX_NAMED_KEYS:
                for key, item in list(dict.items(value)):
                    if type(key) is str and not passive.is_a(item, torch.Tensor):
                        parts[f"[{key!r}]"] = item
        if entry.depth + 1 < MAX_NAME_DEPTH:
            for suffix, item in parts.items():
                self._follow_named(item, root, entry.name + suffix, entry.depth + 1)

    def _learn_role(self, kind: type) -> _Role:
        role = _role_of(kind)
        self._roles[id(kind)] = role
        self._alive.append(kind)
        if role is not _Role.SKIPPED:
            self._add_methods(kind)
        return role

    def _add_methods(self, kind: type) -> None:
        for base in filter(user_code.is_users_class, kind.__mro__):
            self.codes += [member.__code__ for member in vars(base).values() if type(member) is FunctionType]

    def _visit(self, value: Any, role: _Role, root: Root, entry: _Entry, seen: set[int]) -> None:
        if role is _Role.TENSOR:
            self._visit_tensor(value, root, entry.name, entry.use)
        elif role is _Role.NODE:
            self._visit_graph(value, root, entry.name, seen)
        elif role is _Role.MODULE:
            self._visit_model(value, root, entry, seen)
        elif role is _Role.OPTIMIZER:
            self.met_optimizer = True
            attributes = dict(passive.attributes(value))
            self._follow([attributes.pop("state", None)], root, entry.name, Use.OPTIMIZER)
            self._follow(attributes.values(), root, entry.name)
        elif role is _Role.OTHER:
            self._follow(self._contents_of(value), root, entry.name, entry.use)

    def _contents_of(self, value: Any) -> Iterable[Any]:
        """What a traceback, a frame, a function or a class holds, without the globals, which lead everywhere."""
        if type(value) is TracebackType:
            return [value.tb_frame, value.tb_next]
        if type(value) is FrameType:
            return user_code.local_variables(value).values()
        if type(value) is FunctionType:
            if user_code.is_users_file(value.__code__.co_filename):
                self.codes.append(value.__code__)
            return [value.__closure__, value.__defaults__, value.__kwdefaults__]
        self._add_methods(value)  # a class
        return vars(value).values() if user_code.is_users_class(value) else []

    def _visit_model(self, model: torch.nn.Module, root: Root, entry: _Entry, seen: set[int]) -> None:
        """Take the whole tree at once, so that the weights are named after the model and not after an optimizer."""
        pending = [(entry.name, model)]
        is_named = entry.depth < MAX_NAME_DEPTH
        while pending:
            name, module = pending.pop()
            attributes = dict(passive.attributes(module))
            parameters, buffers, children = (_table(attributes.pop(table, None)) for table in _MODULE_TABLES)
            for tensor in [*parameters.values(), *buffers.values()]:
                if passive.is_a(tensor, torch.Tensor) and id(tensor) not in seen:
                    seen.add(id(tensor))
                    self._visit_weight(tensor, attributes.get("training") is True, root, entry.name)
            for key, child in children.items():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    if id(type(child)) not in self._roles:
                        self._learn_role(type(child))
                    pending.append((f"{name}.{key}", child))
            for key, item in attributes.items():
                if not gc.is_tracked(item) or (passive.is_a(item, COLLECTIONS) and not length(item)):
                    continue
                if is_named:
                    self._follow_named(item, root, f"{name}.{key}", entry.depth + 1)
                else:
                    self._follow([item], root, entry.name)

    def _visit_weight(self, tensor: torch.Tensor, training: bool, root: Root, name: str) -> None:
        size_bytes = self._visit_tensor(tensor, root, name, Use.WEIGHT)
        if size_bytes and storages.requires_grad(tensor):
            self.trainable_bytes += torch.Tensor.numel(tensor) * torch.Tensor.element_size(tensor)
            self.training_modes.add(training)

    def _visit_tensor(self, tensor: torch.Tensor, root: Root, name: str, use: Use) -> int:
        """Returns the size of the tensor's storage, or 0 if that is not on the GPU."""
        self._left -= TENSOR_COST
        node = storages.node_of(tensor)
        if node is not None:
            root.pending.append(_Entry([node], name, MAX_NAME_DEPTH))
        elif storages.requires_grad(tensor):
            if passive.is_a(tensor, torch.nn.Parameter):
                use = min(use, Use.PARAMETER)
            self._hold(storages.gradient_of(tensor), root, name, Use.GRADIENT)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):  # a quantized or sharded tensor wraps others
            self._follow(passive.attributes(tensor).values(), root, name, use)
        return self._hold(tensor, root, name, use, has_graph=node is not None)

    def _visit_graph(self, first: Any, root: Root, name: str, seen: set[int]) -> None:
        pending = [first]
        while pending and self._left > 0:
            node = pending.pop()
            self._left -= NODE_COST
            self._alive.append(node)
            for saved in storages.saved_by(node):
                if passive.is_a(saved, torch.Tensor):
                    self._hold(saved, root, name, Use.SAVED, has_graph=True)
                else:
                    self._follow([saved], root, name, Use.SAVED)
            if passive.is_a(variable := passive.attribute(node, "variable"), torch.Tensor):
                self._follow([variable], root, name)
            for following, _ in passive.attribute(node, "next_functions") or ():
                if following is not None and id(following) not in seen and id(following) not in self._seen:
                    seen.add(id(following))
                    pending.append(following)
        if pending:
            root.is_complete = False

    def _hold(self, tensor: torch.Tensor | None, root: Root, name: str, use: Use, *, has_graph: bool = False) -> int:
        block = None if tensor is None else storages.block_of(tensor, self._gpu)
        if block is None:
            return 0
        earlier = root.holds.get(block.address)
        if earlier is None or use < earlier.use:
            root.holds[block.address] = Hold(block.address, use, name, block.bytes, has_graph)
        return block.bytes


def _role_of(kind: type) -> _Role:
    if issubclass(kind, torch.Tensor):
        return _Role.TENSOR
    if issubclass(kind, torch.nn.Module):
        return _Role.MODULE
    if issubclass(kind, torch.optim.Optimizer):
        return _Role.OPTIMIZER
    if issubclass(kind, COLLECTIONS):
        return _Role.COLLECTION
    if issubclass(kind, (type, FunctionType, FrameType, TracebackType)):
        return _Role.OTHER
    if passive.class_attribute(kind, "next_functions") is not None:
        return _Role.NODE
    is_machinery = issubclass(kind, ModuleType) or _MACHINERY.match(str(passive.class_attribute(kind, "__module__")))
    return _Role.SKIPPED if is_machinery else _Role.PLAIN


def length(collection: Any) -> int:
    """The length of one of `COLLECTIONS`, whatever a subclass overrides."""
    base: Any
    for base in COLLECTIONS:
        if issubclass(type(collection), base):
            return int(base.__len__(collection))
    return 0


def _table(table: Any) -> dict[str, Any]:
    """One of a module's tables. A scripted module has wrappers in their place, which are left alone."""
    return dict(dict.items(table)) if passive.is_a(table, dict) else {}
