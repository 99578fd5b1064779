"""A trace's host events, indexed by their role in a training loop, their nesting and their thread."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from nbgpudiag.traces.events import CopyDirection, GpuEvent, HostEvent, Trace
from nbgpudiag.traces.interval_set import IntervalSet

Role = Literal["step_mark", "fetch", "update", "zero_grad", "backward", "collective", "item", "layer", "other"]

# An event has the first role whose pattern matches its whole name, or else "other".
_ROLE_PATTERNS: dict[Role, str] = {
    "step_mark": r"ProfilerStep#\d+",
    "fetch": r"enumerate\(Data(Loader|Pipe)\)#.*",
    "update": r"Optimizer\.step#.*",
    "zero_grad": r"Optimizer\.zero_grad#.*",
    "backward": r"autograd::engine::evaluate_function.*|torch::autograd::AccumulateGrad|[A-Z]\w*Backward\d*",
    "collective": r"(gloo|nccl):\w+|_?c10d\w*::\w+",
    "item": r"aten::(item|is_nonzero)",
    "layer": r"aten::(linear|_?conv.*|\w*mm|matmul|einsum|embedding\w*|lstm|gru|rnn_\w+)|CompiledFunction|triton_.*",
}
_ROLE_MATCHERS = {role: re.compile(pattern) for role, pattern in _ROLE_PATTERNS.items()}
_MAX_DEPTH = 200  # deeper events are not treated as parents, which keeps the work linear whatever the file holds


class CudaCall(NamedTuple):
    """A CUDA call, and the outermost operator that made it, if one did."""

    call: HostEvent
    operator: HostEvent | None

    @property
    def outermost(self) -> HostEvent:
        """The operator, or else the call itself."""
        return self.operator or self.call


class TracedCopy(NamedTuple):
    """A copy between the host and a GPU, with the operator, or else the CUDA call, that made it."""

    copy: GpuEvent
    made_by: HostEvent


class EventIndex:
    """Look-ups over one trace's host events."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.outermost_operators: list[HostEvent] = []  # of all threads, in order of starting
        self.launches: dict[int | None, CudaCall] = {}  # by correlation id
        self._synchronizations: list[CudaCall] = []
        self._by_role: defaultdict[Role, list[HostEvent]] = defaultdict(list)
        self._index_events()
        self._drop_profilers_synchronization()
        self.training_thread = self._find_training_thread()
        self.fetches = self.on_training_thread("fetch")
        self.backward_passes = self._find_backward_passes()

    def on_any_thread(self, *roles: Role) -> list[HostEvent]:
        """Return the events with these roles, role by role."""
        events = []
        for role in roles:
            events += self._by_role[role]
        return events

    def on_training_thread(self, *roles: Role) -> list[HostEvent]:
        """Return the training thread's events with these roles, in order of starting."""
        events = self.on_any_thread(*roles)
        return sorted(event for event in events if event.thread == self.training_thread)

    def used_gpu(self) -> bool | None:
        """Return whether the model ran on a GPU, or None if the trace has neither GPU events nor a backward pass."""
        if self.trace.gpu_events:
            return True
        nodes = self._by_role["backward"]
        if not nodes:
            return None
        # Autograd gives each GPU a thread, and runs the CPU's work on the caller's thread.
        return any(node.thread != self.training_thread for node in nodes)

    def launch_time_s(self, event: GpuEvent) -> float:
        """Return when the host queued a GPU event, or the event's own start if the trace lacks the launch."""
        launch = self.launches.get(event.correlation)
        if launch is None:
            return event.start_s
        return min(launch.call.start_s, event.start_s)

    def waits(self) -> list[HostEvent]:
        """Return the operators, or else CUDA calls, in which the training thread waited for a GPU."""
        thread = self.training_thread
        return [wait.outermost for wait in self._synchronizations if wait.call.thread == thread]

    def copies(self, direction: CopyDirection) -> list[TracedCopy]:
        """Return the copies that the training thread made in one direction."""
        copies = []
        for event in self.trace.gpu_events:
            if event.kind != "copy" or direction not in event.name:
                continue
            launch = self.launches.get(event.correlation)
            if launch and launch.call.thread == self.training_thread:
                copies.append(TracedCopy(event, launch.outermost))
        return copies

    def _index_events(self) -> None:
        for event, parents in walk_nested(self.trace.operators + self.trace.cuda_calls):
            operator = next(filter(_is_operator, parents), None)
            if event.correlation is None:
                self._by_role[_role_of(event.name)].append(event)
                if operator is None and _is_operator(event):
                    self.outermost_operators.append(event)
            elif "Synchronize" in event.name:
                self._synchronizations.append(CudaCall(event, operator))
            else:
                launcher = operator or _innermost_launcher(parents)
                self.launches[event.correlation] = CudaCall(event, launcher)

    def _drop_profilers_synchronization(self) -> None:
        """The profiler synchronizes the device as it stops, which is no part of the loop."""
        if self._synchronizations and self._synchronizations[-1].call.name == "cudaDeviceSynchronize":
            self._synchronizations.pop()

    def _find_training_thread(self) -> str:
        """Return the thread that runs operators and has the loop's annotations, or else the one with most operators."""
        operator_counts = Counter(event.thread for event in self.trace.operators if not event.is_annotation)
        for event in self.on_any_thread("step_mark", "update", "fetch"):
            if event.thread in operator_counts:
                return event.thread
        if not operator_counts:
            return ""
        thread, _ = operator_counts.most_common(1)[0]
        return thread

    def _find_backward_passes(self) -> IntervalSet:
        """Join autograd's nodes into passes. Two share a pass if the training thread started nothing between them."""
        nodes = IntervalSet.of(self._by_role["backward"])
        other_work = self.on_training_thread("other", "layer", "fetch", "update", "item")
        starts_s = np.array([event.start_s for event in other_work])
        starts_outside_nodes_s = starts_s[~nodes.contains(starts_s)]
        starts_per_gap = np.diff(np.searchsorted(starts_outside_nodes_s, nodes.starts_s))
        return nodes.with_gaps_filled(starts_per_gap == 0)


def walk_nested(events: Iterable[HostEvent]) -> Iterator[tuple[HostEvent, list[HostEvent]]]:
    """Yield each event, in order of starting, with the events of its thread that enclose it, outermost first.

    The list of enclosing events is valid only until the next event is yielded.
    """
    open_events: defaultdict[str, list[HostEvent]] = defaultdict(list)
    for event in sorted(events, key=_parents_first):
        parents = open_events[event.thread]
        while parents and parents[-1].end_s <= event.start_s:
            parents.pop()
        yield event, parents
        if len(parents) < _MAX_DEPTH:
            parents.append(event)


def _parents_first(event: HostEvent) -> tuple[float, float]:
    """Sort by start, and of two events that start together put the longer first."""
    return event.start_s, -event.end_s


@cache
def _role_of(name: str) -> Role:
    for role, matcher in _ROLE_MATCHERS.items():
        if matcher.fullmatch(name):
            return role
    return "other"


def _is_operator(event: HostEvent) -> bool:
    """Return whether this is an operator such as "aten::mm", and not an annotation, CUDA call or autograd wrapper."""
    if event.is_annotation or event.correlation is not None:
        return False
    return "::" in event.name and "autograd::" not in event.name


def _innermost_launcher(parents: list[HostEvent]) -> HostEvent | None:
    """Return what made a launch outside any operator: an autograd node or a compiled function, for example."""
    for parent in reversed(parents):
        if not parent.is_annotation and parent.correlation is None:
            return parent
    return None
