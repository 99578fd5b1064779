"""The steps of a trace, and the phase that the host was in at each moment."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nbgpudiag.record.model import PHASES
from nbgpudiag.traces.cover import Cover, Times
from nbgpudiag.traces.events import Op, Trace, Work

# Python takes tens of microseconds between a model's operators. A longer pause is the user's own code.
_DISPATCH_S = 1e-3
_ROLES = re.compile(
    r"(?P<step>ProfilerStep#\d+)|(?P<data>enumerate\(Data(Loader|Pipe)\)#.*)"
    r"|(?P<update>Optimizer\.step#.*)|(?P<reset>Optimizer\.zero_grad#.*)"
    r"|(?P<backward>autograd::engine::evaluate_function.*|torch::autograd::AccumulateGrad|[A-Z]\w*Backward\d*)"
    r"|(?P<collective>(gloo|nccl):\w+|_?c10d\w*::\w+)|(?P<item>aten::(item|is_nonzero))"
    r"|(?P<layer>aten::(linear|_?conv.*|\w*mm|matmul|einsum|embedding\w*|lstm|gru|rnn_\w+)|CompiledFunction|triton_.*)"
)


@cache
def role(name: str) -> str | None:
    match = _ROLES.fullmatch(name)
    return match.lastgroup if match else None


def nested(ops: Iterable[Op]) -> Iterator[tuple[Op, list[Op]]]:
    """Each op with those of its thread that enclose it, outermost first. The list is reused."""
    stacks: defaultdict[str, list[Op]] = defaultdict(list)
    for op in sorted(ops, key=lambda op: (op.start, -op.end)):
        stack = stacks[op.thread]
        while stack and stack[-1].end <= op.start:
            stack.pop()
        yield op, stack
        if len(stack) < 200:  # keeps the work linear whatever the file holds
            stack.append(op)


class Launch(NamedTuple):
    """A CUDA call, and the outermost operator that made it."""

    call: Op
    operator: Op | None


class Timeline:
    """`bounds` are the steps' edges, and `phases[n]` indexes PHASES for the time from `edges[n]` to the next."""

    def __init__(self, trace: Trace, steps: int | None = None) -> None:
        self.trace = trace
        self.operators: list[Op] = []  # outermost ones, of all threads, in order of starting
        self.launches: dict[int | None, Launch] = {}
        self.waits: list[Launch] = []
        self._by_role: defaultdict[str | None, list[Op]] = defaultdict(list)
        self._nest()
        if self.waits and self.waits[-1].call.name == "cudaDeviceSynchronize":
            self.waits.pop()  # the profiler's own, as it stops
        self.thread = self._training_thread()
        self.fetches = self._own("data")
        self._backward = self._backward_passes()
        bounds, self.from_start = self._step_bounds()
        self.bounds: Times = np.array(bounds[: None if steps is None else steps + 1], float)
        self.steps = max(0, len(self.bounds) - 1)
        self.training = self._count([*self._by_role["backward"], *self._by_role["update"]], self.bounds) > 0
        self.start, self.end = self._window(to_the_end=steps is None)
        self.edges, self.phases = self._paint()

    @property
    def backward_elsewhere(self) -> bool | None:
        """Autograd gives each GPU a thread, and runs the CPU's work on the caller's. None with no backward pass."""
        return any(op.thread != self.thread for op in ops) if (ops := self._by_role["backward"]) else None

    def step_at(self, times: ArrayLike) -> NDArray[np.intp]:
        """-1 before the first step, and `steps` after the last."""
        return np.minimum(np.searchsorted(self.bounds, times, "right") - 1, self.steps)

    def phase_at(self, times: ArrayLike) -> NDArray[np.intp]:
        return self.phases[np.clip(np.searchsorted(self.edges, times, "right") - 1, 0, len(self.phases) - 1)]

    def launched_at(self, work: Work) -> float:
        launch = self.launches.get(work.correlation)
        return min(launch.call.start, work.start) if launch else work.start

    def copies(self, direction: str) -> list[tuple[Work, Op]]:
        """Each copy "HtoD" or "DtoH" of the training thread, with the operator or else the call that made it."""
        return [
            (work, launch.operator or launch.call)
            for work in self.trace.work
            if work.kind == "copy" and direction in work.name
            if (launch := self.launches.get(work.correlation)) and launch.call.thread == self.thread
        ]

    def _nest(self) -> None:
        for op, stack in nested([*self.trace.ops, *self.trace.cuda_calls]):
            outer = next((parent for parent in stack if _is_operator(parent)), None)
            if op.correlation is None:
                self._by_role[role(op.name)].append(op)
                if outer is None and _is_operator(op):
                    self.operators.append(op)
                continue
            inner = next((p for p in reversed(stack) if not p.annotation and p.correlation is None), None)
            if "Synchronize" in op.name:
                self.waits.append(Launch(op, outer))
            else:
                self.launches[op.correlation] = Launch(op, outer or inner)

    def _training_thread(self) -> str:
        counts = Counter(op.thread for op in self.trace.ops if not op.annotation)
        marked = [op.thread for name in ("step", "update", "data") for op in self._by_role[name] if counts[op.thread]]
        return marked[0] if marked else max(counts, key=counts.__getitem__, default="")

    def _own(self, *roles: str | None) -> list[Op]:
        return sorted(op for name in roles for op in self._by_role[name] if op.thread == self.thread)

    def _backward_passes(self) -> Cover:
        """Autograd's nodes, joined wherever the training thread did nothing between two."""
        nodes = Cover(self._by_role["backward"])
        own = np.array([op.start for op in self._own(None, "layer", "data", "update", "item")])
        own = own[~nodes.holds(own)]
        joined = np.diff(np.searchsorted(own, nodes.starts)) == 0
        return Cover([*zip(nodes.starts, nodes.ends), *zip(nodes.starts[:-1][joined], nodes.ends[1:][joined])])

    def _step_bounds(self) -> tuple[list[float], bool]:
        """The profiler's own marks, unless each spans several batches. Also: the first step may be the job's first."""
        marks = sorted(self._by_role["step"])
        ends = [self.trace.stopped if mark.start < self.trace.stopped < mark.end else mark.end for mark in marks[-1:]]
        marked = self._drop_empty([*(mark.start for mark in marks), *ends], ends_only=True)
        if self.fetches:
            last = max(op.end for op in self._own(None, "layer", "data", "update", "backward"))
            turns = self._drop_empty([*(op.start for op in self.fetches), max([last, *self._backward.ends[-1:]])])
        else:
            ends = [op.end for op in self._own("update")] or list(self._backward.ends)
            turns = self._drop_empty([self.operators[0].start, *ends]) if ends and self.operators else []
        if marked and len(turns) - 1 < (2 if self.fetches else 3) * (len(marked) - 1):
            return marked, marks[0].name.endswith("#0")
        return turns, not marks or marks[0].name.endswith("#0")

    def _drop_empty(self, bounds: list[float], *, ends_only: bool = False) -> list[float]:
        """A stretch in which no model ran (the fetch that ends an epoch, say) joins the next step."""
        ran = self._count([*self._by_role["layer"], *self._by_role["backward"]], np.array(bounds)) > 0
        if not ran.any():
            return bounds if ends_only else []
        if ends_only:
            ran[: np.flatnonzero(ran)[-1]] = True
        return [bounds[0], *np.array(bounds[1:])[ran]]

    @staticmethod
    def _count(ops: list[Op], bounds: Times) -> NDArray[np.intp]:
        return np.diff(np.searchsorted(np.sort([op.start for op in ops]), bounds))

    def _window(self, *, to_the_end: bool) -> tuple[float, float]:
        """From the first step until the card has done all work, or the steps' work. With no steps, everything."""
        trace = self.trace
        if not self.steps:
            everything = [*trace.ops, *trace.cuda_calls, *trace.work]
            start = min(event[0] for event in everything)
            return start, max(start + 1e-9, *(event[1] for event in everything))
        start, last = float(self.bounds[0]), float(self.bounds[-1])
        ends = (work.end for work in trace.work if to_the_end or self.launched_at(work) < last)
        return start, max(last, start + 1e-9, max(ends, default=last))

    def _paint(self) -> tuple[Times, NDArray[np.intp]]:
        """Later layers cover earlier ones: a copy inside the optimizer is the optimizer's time."""
        on_card = bool(self.trace.work or self.backward_elsewhere)
        waits = [wait.operator or wait.call for wait in self.waits if wait.call.thread == self.thread]
        plain = [op for op in self._own(None, "layer", "item") if not op.annotation]
        background = [op for op in self._by_role["collective"] if op.name.startswith("gloo")]
        passes = zip(self._backward.starts, self._backward.ends)
        layers = [
            ("communication", Cover(background)),
            ("forward", Cover([*plain, *self._own("update"), *passes]).bridged(_DISPATCH_S)),
            ("sync", Cover([*waits, *(op for _, op in self.copies("DtoH")), *self._own("item") * on_card])),
            ("transfer", Cover(op for _, op in self.copies("HtoD"))),
            ("communication", Cover(self._own("collective"))),
            ("backward", self._backward),
            ("optimizer", Cover(self._own("update", "reset"))),
            ("data", Cover(self.fetches)),
        ]
        moments = [np.append(self.bounds, [self.start, self.end]), *(np.append(c.starts, c.ends) for _, c in layers)]
        edges = np.unique(np.clip(np.concatenate(moments), self.start, self.end))
        middles = (edges[:-1] + edges[1:]) / 2
        phases = np.full(len(middles), PHASES.index("other"))
        for phase, cover in layers:
            phases[cover.holds(middles)] = PHASES.index(phase)
        # Operators after a step's last backward pass prepare the update (clipping, unscaling), or are the user's own.
        step = self.step_at(middles)
        in_step = (step >= 0) & (step < self.steps)
        late = phases == PHASES.index("forward")
        phases[late & ~in_step] = PHASES.index("other")
        if self.steps:
            step = np.clip(step, 0, self.steps - 1)
            late &= in_step & self.training[step] & ~self._is_ahead(self._backward.starts, middles, step)
            update_ahead = self._is_ahead(np.array([op.start for op in self._own("update")]), middles, step)
            phases[late] = np.where(update_ahead, PHASES.index("optimizer"), PHASES.index("other"))[late]
        return edges, phases

    def _is_ahead(self, events: Times, times: Times, step: NDArray[np.intp]) -> NDArray[np.bool_]:
        """For each time, one of `events` is still to come in its step."""
        return np.asarray(np.searchsorted(events, times) < np.searchsorted(events, self.bounds[step + 1]))


def _is_operator(op: Op) -> bool:
    return not op.annotation and op.correlation is None and "::" in op.name and "autograd::" not in op.name
