"""The tensor operations of one step, added up by the stack of the user's calls that led to each."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple

from nbgpudiag.runtime import user_code

_MODULE_CALL = "_call_impl"  # the method of `nn.Module` that runs `forward`


class Operation(NamedTuple):
    """What is kept of one call of a PyTorch function."""

    shape: tuple[int, ...]  # of its result
    on_gpu: bool
    graph_nodes: int  # that it added to the autograd graph
    parameter: int | None  # the id of a parameter among its arguments
    is_layer: bool  # it applies that parameter to the result of earlier operations


@dataclass(eq=False)
class CallNode:
    """One instruction of the user's code, reached by one stack. Apart from `runs`, sums cover its own operations."""

    code: CodeType
    offset: int
    line: user_code.Line
    children: dict[tuple[int, int], CallNode] = field(default_factory=dict)  # by their code's id and their offset
    runs: int = 0
    layers: set[int] = field(default_factory=set)  # the id of the first module or weight that each run applied
    operations: int = 0
    gpu_operations: int = 0
    elements: int = 0
    graph_nodes: int = 0
    lengths: Counter[int] = field(default_factory=Counter)  # operations by their result's first two dimensions
    parameters: set[int] = field(default_factory=set)  # ids of those that it touched outside any layer
    run_has_layer: bool = False

    def subtree(self) -> Iterator[CallNode]:
        """Yield this site, and all that were reached through it."""
        yield self
        for child in self.children.values():
            yield from child.subtree()


class _Call(NamedTuple):
    """A frame of the user's, and what runs below it."""

    frame: FrameType
    callee: FrameType | None  # None if it calls the operation itself
    module_call: FrameType | None  # the outermost one


class CallTree:
    """A tree of `CallNode`s. `add` the operations in order, and `release` it afterwards."""

    def __init__(self) -> None:
        self.roots: dict[tuple[int, int], CallNode] = {}
        self.operations = 0
        # Of the previous operation. Only a frame's identity tells a second call from more of the same one.
        self._path: list[tuple[CallNode, FrameType | None]] = []
        self._outermost: FrameType | None = None  # of the user's frames

    def add(self, caller: FrameType | None, operation: Operation) -> None:
        """Count an operation that the frame `caller` has made."""
        self.operations += 1
        calls = _users_calls(self._stack(caller))
        path = []
        siblings = self.roots
        is_new_run = False
        for depth, call in enumerate(calls):
            site = _site_of(call.frame, siblings)
            step = (site, call.callee)
            is_new_run = is_new_run or call.callee is None or self._path[depth : depth + 1] != [step]
            if is_new_run:
                site.runs += 1
                site.run_has_layer = False
            if not site.run_has_layer:
                _note_layer(site, call, operation)
            path.append(step)
            siblings = site.children
        self._path = path
        if calls:
            _add_to_site(site, calls[-1], operation)

    def release_returned(self, caller: FrameType) -> None:
        """Let go of the frames that have returned, so that their tensors are freed before the next operation runs."""
        if not any(callee for _, callee in self._path):
            return
        running = set(self._stack(caller))
        self._path = [(site, callee if callee in running else None) for site, callee in self._path]

    def release(self) -> None:
        """Let go of the latest operation's frames, and with them of their variables."""
        self._path = []
        self._outermost = None

    def _stack(self, innermost: FrameType | None) -> Iterator[FrameType]:
        """Yield the frames up to the user's outermost one. A kernel has dozens more above it."""
        if self._outermost is None and (users := user_code.user_frames(innermost)):
            self._outermost = users[-1]
        frame = innermost
        while frame is not None:
            yield frame
            frame = None if frame is self._outermost else frame.f_back


def _users_calls(frames: Iterator[FrameType]) -> list[_Call]:
    """The user's frames among these, which come innermost first. The result is outermost first."""
    calls = []
    callee: FrameType | None = None
    module_call: FrameType | None = None
    for frame in frames:
        code = frame.f_code
        if user_code.package_of(code.co_filename) is None:
            calls.append(_Call(frame, callee, module_call))
        elif code.co_name == _MODULE_CALL:
            module_call = frame
        callee = frame
    calls.reverse()
    return calls


def _site_of(frame: FrameType, siblings: dict[tuple[int, int], CallNode]) -> CallNode:
    code = frame.f_code
    key = (id(code), frame.f_lasti)
    if key not in siblings:
        line = user_code.user_line(frame) or (code.co_filename, code.co_firstlineno)
        siblings[key] = CallNode(code, frame.f_lasti, line)
    return siblings[key]


def _note_layer(site: CallNode, call: _Call, operation: Operation) -> None:
    if call.module_call:
        site.layers.add(id(user_code.local_variables(call.module_call).get("self")))
        site.run_has_layer = True
    elif operation.is_layer and operation.parameter:
        site.layers.add(operation.parameter)
        site.run_has_layer = True


def _add_to_site(site: CallNode, call: _Call, operation: Operation) -> None:
    site.operations += 1
    if operation.on_gpu:
        site.gpu_operations += 1
    site.elements += math.prod(operation.shape)
    site.graph_nodes += operation.graph_nodes
    site.lengths.update(set(operation.shape[:2]))
    if operation.parameter and not operation.is_layer and not call.module_call:
        site.parameters.add(operation.parameter)
