"""Counting and timing a step's matrix operations, with a dispatch mode that passes each operation on unchanged."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from nbgpudiag.measure.hooks.install import RUN_BACKWARD
from nbgpudiag.measure.layers.formulas import FORMULAS, Formula, Kind, may_be_heavy
from nbgpudiag.measure.layers.timeline import Owner, Stopwatch
from nbgpudiag.measure.layers.tracker import Tracker
from nbgpudiag.runtime import tf32
from nbgpudiag.runtime.patches import Patches


class Work(NamedTuple):
    """A class of matrix operations that run at about one rate."""

    kind: Kind
    dtype: str  # such as "bfloat16", or "tf32"


@dataclass(frozen=True)
class _Operation:
    work: Work
    owner: Owner | None  # None if it is recomputed
    flops: int
    began: Any
    ended: Any
    launch_s: float  # in which an idle GPU waited for it


@dataclass(frozen=True)
class Arithmetic:
    """The matrix operations of one step."""

    by_owner: Counter[Owner]  # without recomputation
    useful: Counter[Work]  # likewise
    flops: Counter[Work]  # with it
    seconds: dict[Work, float]  # likewise
    uncounted: frozenset[str]


class ArithmeticCounter(TorchDispatchMode):
    """Counts one step's matrix operations. It slows the host down too much for that step to be timed by layer."""

    supports_higher_order_operators = True  # such as `flex_attention`, which would otherwise raise

    def __init__(self, tracker: Tracker, stopwatch: Stopwatch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracker = tracker
        self._stopwatch = stopwatch
        self._operations: list[_Operation] = []
        self._uncounted: set[str] = set()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count inside. It may be entered and left within different `with` blocks of the user's."""
        with self, Patches() as patches:
            for name in ("__enter__", "__exit__"):
                patches.set(torch.inference_mode, name, _without_modes(getattr(torch.inference_mode, name)))
            patches.set(torch.autograd, RUN_BACKWARD, _with_modes(getattr(torch.autograd, RUN_BACKWARD)))
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, _, _overload = func.__name__.partition(".")
        formula = FORMULAS.get(name) if func.namespace == "aten" else None
        if formula and _is_countable(args):
            if args[formula.operand].device != self._stopwatch.device:
                return func(*args, **kwargs)
            return self._count(formula, func, args, kwargs)
        if isinstance(func, torch._ops.OpOverload) and torch.is_inference_mode_enabled():
            with self:  # this mode hands on operators such as `linear` whole, where any other hands on their parts
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if may_be_heavy(func.namespace, name):
            self._uncounted.add(f"{func.namespace}::{name}")
        return func(*args, **kwargs)

    def read(self) -> Arithmetic:
        """Add the operations up. This waits for the GPU."""
        total = Arithmetic(Counter(), Counter(), Counter(), {}, frozenset(self._uncounted))
        for operation in self._operations:
            work = operation.work
            seconds = self._stopwatch.between_s(operation.began, operation.ended) - operation.launch_s
            total.seconds[work] = total.seconds.get(work, 0.0) + max(0.0, seconds)
            total.flops[work] += operation.flops
            if operation.owner:
                total.useful[work] += operation.flops
                total.by_owner[operation.owner] += operation.flops
        return total

    def _count(self, formula: Formula, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        stopwatch = self._stopwatch
        waits_for_launch = stopwatch.is_idle_gpu()
        began = stopwatch.stamp()
        launch_began = time.perf_counter()
        result = func(*args, **kwargs)
        launch_s = time.perf_counter() - launch_began if waits_for_launch else 0.0
        ended = stopwatch.stamp()
        work = Work(formula.kind, _precision(formula.kind, args[formula.operand]))
        owner = None if self._tracker.is_recomputing() else self._tracker.owner
        self._operations.append(_Operation(work, owner, formula.flops(args, result), began, ended, launch_s))
        return result


def _without_modes(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of `inference_mode`, so that it runs with dispatch modes off.

    On exit, `inference_mode` restores the dispatcher's state from its entry, which says whether a mode is on.
    """

    def call(*args: Any) -> Any:
        with _disable_current_modes():
            return method(*args)

    return call


def _with_modes(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the backward pass, so that it runs with dispatch modes on.

    A compiled function restores the dispatcher's state too, and so turns the mode off if the step began inside it.
    """
    keys = torch._C.DispatchKey
    guard: Any = torch._C._IncludeDispatchKeyGuard

    def call(*args: Any, **kwargs: Any) -> Any:
        with guard(keys.Python), guard(keys.PythonTLSSnapshot):
            return run_backward(*args, **kwargs)

    return call


def dispatcher_restored() -> AbstractContextManager[None]:
    """On exit, this thread's dispatcher is as it was, wherever the counter was entered and left."""
    included = torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set()
    return torch._C._ForceDispatchKeyGuard(included, excluded)


def _is_countable(args: Any) -> bool:
    """A nested tensor has no single shape."""
    return not any(isinstance(argument, torch.Tensor) and argument.is_nested for argument in args)


def _precision(kind: Kind, operand: torch.Tensor) -> str:
    if operand.dtype == torch.float32 and kind != "attention" and tf32.is_supported(operand.device):
        is_on = tf32.is_on_for_products() if kind == "product" else tf32.is_on_for_cudnn()
        if is_on:
            return "tf32"
    return str(operand.dtype).removeprefix("torch.")
