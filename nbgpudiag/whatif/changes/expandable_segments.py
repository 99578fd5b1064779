"""Expandable segments: PyTorch's allocator grows its segments in place, and so leaves fewer gaps between tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch

from nbgpudiag.diagnose.memory_cause import MemoryCause, find_cause
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.runtime import allocator
from nbgpudiag.whatif.changes.base import Button, Setup, Switch
from nbgpudiag.whatif.source_edit import Code, Sources


class ExpandableSegments(Switch):
    key = "expandable_segments"
    noun = "expandable segments"
    needs_gpu = True
    modelled = False
    caution_when_on = "For a new kernel, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True instead."
    advice_on_error = "This GPU or its driver may not support expandable segments."

    def remedy(self, report: Report) -> Button | None:
        if find_cause(report.record) != MemoryCause.FRAGMENTATION:
            return None
        return Button("Expandable segments", True, position=0, answers=(FindingKind.OUT_OF_MEMORY,))

    def apply(self, value: bool, setup: Setup) -> None:
        _restore_afterwards(setup)
        torch.cuda.empty_cache()  # the segments that exist stay as they are
        allocator.set_expandable(value)

    def code(self, value: bool, sources: Sources) -> Code:
        return [sources.setting(allocator.code_for_expandable(value), r".*expandable_segments:")]

    def watch(self, value: bool, setup: Setup) -> Callable[[Record], bool]:
        _restore_afterwards(setup)
        return lambda record: allocator.is_expandable() == value


def _restore_afterwards(setup: Setup) -> None:
    setup.stack.callback(allocator.set_expandable, allocator.is_expandable())
