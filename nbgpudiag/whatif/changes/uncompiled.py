"""Running as plain Python what the user gave to `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.totals import whole
from nbgpudiag.record.units import counted, duration
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif.changes.base import Button, Change, Changes, Setup, has_finding
from nbgpudiag.whatif.source_edit import Code, Sources


class Uncompiled(Change):
    """The value False of the key `compile`."""

    key = "compile"
    modelled = False
    alters_random_numbers = True
    ends_recompiles = True

    def check(self, value: Any) -> bool:
        return False

    def label(self, value: bool, record: Record) -> str:
        return "without torch.compile"

    def caution(self, value: bool, record: Record) -> str:
        if not record.compiling or not record.compiling.recompile_s:
            return "Compiled code without graph breaks may be faster than either."
        steps = counted(whole(record).steps, "step")
        return (
            f"For a run of {steps} with {duration(record.compiling.recompile_s)} of recompiles. "
            "A longer one may gain less."
        )

    def obstacle(self, value: bool, record: Record, changes: Changes) -> str | None:
        if not is_compiled(record):
            return "The cell does not use torch.compile."
        if not can_run_eagerly():
            return "This needs PyTorch 2.6. Remove torch.compile with what_if(edit={...})."
        return None

    def offer(self, report: Report) -> Button | None:
        if not has_finding(report, FindingKind.RECOMPILING):
            return None
        return Button("Without compile", False, position=0, answers=(FindingKind.RECOMPILING,), is_the_fix=True)

    def apply(self, value: bool, setup: Setup) -> None:
        setup.stack.enter_context(torch.compiler.set_stance("force_eager"))

    def code(self, value: bool, sources: Sources) -> Code:
        line = 'torch.compiler.set_stance("force_eager")  # for all later cells too, until "default"'
        return [sources.setting(line, r"torch\.compiler\.set_stance")]

    def watch(self, value: bool, setup: Setup) -> Callable[[Record], bool]:
        setup.stack.enter_context(torch.compiler.set_stance("default"))  # its exit undoes what the code sets
        return lambda record: not (record.compiling and record.compiling.graphs)


def can_run_eagerly() -> bool:
    """Whether this PyTorch can be told to run compiled code as plain Python."""
    return hasattr(torch.compiler, "set_stance")


def is_compiled(record: Record) -> bool:
    return record.model.compiled or record.compiling is not None
