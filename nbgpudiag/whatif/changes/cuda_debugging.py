"""Turning off CUDA's debugging variables. They are read once, so each side of the comparison needs its own process."""

from __future__ import annotations

import os
from typing import Any

from nbgpudiag.measure.model.debug_flags import CUDA_VARIABLES
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif.changes.base import Button, Change, Changes, Setup
from nbgpudiag.whatif.source_edit import Code, Snippet, Sources

RESTARTS_S = 35.0  # a process starts for each of about five rounds
NEEDS_RESTART = "It takes effect only in a new kernel, before CUDA starts."


class CudaDebugging(Change):
    key = "cuda_debugging"
    modelled = False
    unset_at_start = CUDA_VARIABLES
    kernel_obstacle = "CUDA has already read its variables there. Remove them, and restart the kernel."

    def check(self, value: Any) -> bool:
        if value is not False:
            raise self.invalid(value, "False")
        return value

    def label(self, value: bool, record: Record) -> str:
        return f"without {' and '.join(_variables_on(record)) or 'CUDA debugging'}"

    def caution(self, value: bool, record: Record) -> str:
        return "A CUDA error may then be raised at a later line."

    def obstacle(self, value: bool, record: Record, changes: Changes) -> str | None:
        if not _variables_on(record):
            return f"The run had neither {' nor '.join(CUDA_VARIABLES)} on."
        if not all(os.environ.get(name) for name in _variables_on(record)):
            return "The variable has been removed since the run. Restart the kernel, and profile the cell again."
        return None

    def extra_s(self, value: bool, record: Record) -> float:
        return RESTARTS_S

    def offer(self, report: Report) -> Button | None:
        if not _variables_on(report.record):
            return None
        return Button("No CUDA debugging", False, position=0, answers=(FindingKind.DEBUG_MODE,), is_the_fix=True)

    def apply(self, value: bool, setup: Setup) -> None:
        for name in CUDA_VARIABLES:  # each rerun gets the kernel's variables back, and would report the mode as on
            os.environ.pop(name, None)

    def code(self, value: bool, sources: Sources) -> Code:
        lines = [f'os.environ.pop("{name}", None)' for name in _variables_on(sources.record)]
        return [Snippet("\n".join(lines), reason=NEEDS_RESTART)]


def _variables_on(record: Record) -> list[str]:
    return [name for name in CUDA_VARIABLES if any(clue.name == name for clue in record.clues)]
