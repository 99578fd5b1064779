"""Pinning batches in host memory, so that their copies to the GPU are quicker and need not block."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.totals import main_stage
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif.changes.base import (
    Button,
    LoaderArgument,
    SearchState,
    Setup,
    Switch,
)
from nbgpudiag.whatif.editing.call_site import CallSite
from nbgpudiag.whatif.obstacles import Blocked
from nbgpudiag.whatif.prediction import is_worthwhile, predict_step
from nbgpudiag.whatif.source_edit import Code, Sources
from nbgpudiag.whatif.step_changes import with_pinning
from nbgpudiag.whatif.step_model import StepModel


class PinMemory(Switch, LoaderArgument):
    """Pinned batches, together with the non-blocking copies that make them pay."""

    key = "pin_memory"
    noun = "pinned memory"
    needs_gpu = True

    def blocked_by(self, value: bool, workers_now: int) -> set[Blocked]:
        return {Blocked.PINNING} if value else set()

    def predict(self, value: bool, step: StepModel, record: Record) -> StepModel:
        return with_pinning(step, record) if value else step

    def offer(self, report: Report) -> Button:
        answers = (FindingKind.SLOW_TRANSFER,)
        if not self.current(report.record):
            return Button("Pinned memory", True, position=20, answers=answers)
        if is_worthwhile(predict_step(report.record, partial(with_pinning, record=report.record))):
            return Button("Non-blocking copies", True, position=20, answers=answers)
        return Button("Pinned memory", True, position=20, useless="The loader already pins its batches.")

    def candidates(self, search: SearchState) -> list[bool]:
        loader = main_loader(search.record)
        if loader is None:
            return []
        return [True, False] if loader.pin_memory else [True]

    def changes_nothing(self, value: bool, record: Record) -> bool:
        return False  # a loader that pins already may still be followed by blocking copies

    def apply(self, value: bool, setup: Setup) -> None:
        super().apply(value, setup)
        if value:
            for name in ("to", "cuda"):
                setup.replace(torch.Tensor, name, _non_blocking(getattr(torch.Tensor, name)))

    def code(self, value: bool, sources: Sources) -> Code:
        if not value:
            return []
        stages = (main_stage(sources.record), None)  # None in an older record
        transfers = [call for call in sources.record.calls if call.phase == "transfer" and call.stage in stages]
        places = [call.location for call in transfers if call.location and not call.non_blocking]
        calls = {call.node: call for place in places for call in sources.calls_at(place)}
        copies = [call for call in calls.values() if _copies_to_gpu(call)]
        return [call.edited({"non_blocking": "True"}, {"non_blocking": _flag_position(call)}) for call in copies]


def _non_blocking(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `Tensor.to` or `Tensor.cuda`. Copies from the host are safe to unblock: CUDA stages what is not pinned."""

    def copy_tensor(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        given_by_position = any(isinstance(arg, bool) for arg in args)
        if tensor.is_cpu and not given_by_position:
            kwargs["non_blocking"] = True
        return original(tensor, *args, **kwargs)

    return copy_tensor


def _copies_to_gpu(call: CallSite) -> bool:
    """Whether a call is `.cuda()`, or a `.to()` that names neither the CPU nor only a type.

    A copy to the CPU must go on blocking, or its result would be read too soon.
    """
    if not isinstance(call.node.func, ast.Attribute) or call.name not in ("to", "cuda"):
        return False
    target = call.argument("device", 0)
    if target is None:
        return call.name == "cuda"
    is_type = isinstance(target, ast.Attribute) and isinstance(vars(torch).get(target.attr), torch.dtype)
    names_cpu = any(isinstance(node, ast.Constant) and node.value == "cpu" for node in ast.walk(target))
    return not is_type and not names_cpu


def _flag_position(call: CallSite) -> int:
    """Return where `non_blocking` would be by position: after the device, and after the type if one is given."""
    second = call.argument("non_blocking", 1)
    return 1 if call.name == "cuda" or isinstance(getattr(second, "value", None), bool) else 2
