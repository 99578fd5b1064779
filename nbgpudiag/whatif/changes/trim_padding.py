"""Trimming each batch to its longest sequence, so that the model does not compute on columns of padding."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from nbgpudiag.diagnose.padding_waste import find_waste
from nbgpudiag.frameworks.framework import Arguments
from nbgpudiag.measure.data import batches
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.sequences import Padding
from nbgpudiag.record.totals import steady
from nbgpudiag.record.units import number
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif.changes.base import Button, Changes, SearchState, Setup, Switch, has_finding
from nbgpudiag.whatif.changes.uncompiled import is_compiled
from nbgpudiag.whatif.editing.call_site import CallSite
from nbgpudiag.whatif.editing.document import Rewrite, Splice, first_line
from nbgpudiag.whatif.editing.trimming_code import COLLATE_NAME, collate_function
from nbgpudiag.whatif.source_edit import Code, Snippet, Sources
from nbgpudiag.whatif.step_model import StepModel
from nbgpudiag.whatif.trimming import CallTrimmer, TrimmingCollate

NO_PADDING = (
    "No padding was found in the batches that were looked at. If you know of some, try its fix with edit={...}."
)
NOT_ON_HOST = (
    "The batches were on the GPU already, where their padding cannot be read without waiting. Trim them yourself, and "
    "try that with edit={...}."
)
NOTHING_TO_TRIM = (
    "The batches are hardly wider than their longest sequence. Only grouping by length would help, which changes "
    "the batches: try a batch sampler with edit={...}."
)
ONLY_ON = "Padding that your code has trimmed cannot be put back. Try that with edit={...}."
COMPILED = "A compiled model would be compiled again for the new lengths. Try trimming without torch.compile."
NO_COLLATE = "No DataLoader call or tokenizer call of yours was found in which the batches could be trimmed."
LEAST_TRIMMED_SHARE = 0.03  # of the positions; a smaller gain cannot be told from none
# In doubt, a module's call takes the host this much less or more than `padding_waste.MODULE_CALL_S`.
FIXED_COST_SPREAD = 1.15

_BY_HAND = (
    "end = mask.any(0).nonzero().max() + 1  # mask is true for the real tokens\n"
    "ids, mask = ids[:, :end], mask[:, :end]  # and the labels, if there is one for each token"
)
_COLLATE_POSITION = 6  # in DataLoader's signature


class TrimPadding(Switch):
    key = "trim_padding"
    noun = "trimmed padding"
    may_edit_loader = True
    alters_random_numbers = True  # dropout draws a number for each position
    caution_when_on = "The results stay the same only if the model and the loss ignore the padding."
    advice_on_error = "The model or the loop may rely on a fixed length, or hold a tensor that was not trimmed."

    def obstacle(self, value: bool, record: Record, changes: Changes) -> str | None:
        if not value:
            return ONLY_ON
        sequences = record.sequences
        if sequences is None or sequences.padding is None:
            return NOT_ON_HOST if sequences and not sequences.values_seen else NO_PADDING
        if sequences.padding.trimmed > (1 - LEAST_TRIMMED_SHARE) * sequences.positions:
            return NOTHING_TO_TRIM
        return COMPILED if is_compiled(record) else None

    def predict(self, value: bool, step: StepModel, record: Record) -> StepModel | None:
        """The passes shrink with the positions, until the host's calls are the limit. The optimizer's time stays."""
        waste = find_waste(record)
        loop = steady(record)
        passes_s = loop.seconds_in("forward", "backward")
        if waste is None or not passes_s:
            return None
        passes_share = passes_s / (passes_s + loop.phases["optimizer"])
        fixed_s = waste.fixed_s / FIXED_COST_SPREAD if step.best_case else waste.fixed_s * FIXED_COST_SPREAD
        if not step.on_gpu:
            arithmetic_s = max(0.0, (step.launching_s + step.kernels_s) * passes_share - fixed_s)
            return replace(step, kernels_s=max(0.0, step.kernels_s - waste.by_trimming * arithmetic_s))
        launching_s = min(max(step.launching_s, fixed_s), max(step.launching_s, step.kernels_s))
        return replace(step, kernels_s=step.kernels_s * (1 - waste.by_trimming * passes_share), launching_s=launching_s)

    def offer(self, report: Report) -> Button | None:
        waste = find_waste(report.record)
        if waste is None or not waste.removable:
            return None
        useless = self.obstacle(True, report.record, {})
        if not waste.trimming_helps and has_finding(report, FindingKind.PADDING):
            useless = useless or NOTHING_TO_TRIM
        return Button("Trim padding", True, position=45, answers=(FindingKind.PADDING,), useless=useless)

    def detail(self, value: bool, record: Record) -> str:
        sequences = record.sequences
        if sequences is None or sequences.padding is None:
            return ""
        width = sequences.padding.width
        return f"{number(width)} → {number(width * sequences.padding.trimmed / sequences.positions)} long"

    def candidates(self, search: SearchState) -> list[bool]:
        waste = find_waste(search.record)
        return [True] if waste and waste.trimming_helps else []

    def apply(self, value: bool, setup: Setup) -> None:
        padding = _padding(setup.record)
        if padding and padding.in_loader:
            setup.loaders.edits.append(_trim_in_collate)
        else:
            CallTrimmer().install(setup.replace)

    def loader_arguments(self, value: bool, sources: Sources) -> Arguments:
        needs_collate = _groups_known(sources) and sources.loader_call and not _tokenizer_call(sources)
        return {"collate_fn": COLLATE_NAME} if needs_collate else {}

    def code(self, value: bool, sources: Sources) -> Code:
        if call := _tokenizer_call(sources):
            return [call.edited({"padding": '"longest"'})]
        if not _groups_known(sources):
            return [Snippet(_BY_HAND, reason=NO_COLLATE)]
        if call := sources.loader_call:
            return [_defining_collate(sources, call, call.argument("collate_fn", _COLLATE_POSITION))]
        if call := sources.latest_call(r"\w*Trainer"):
            collate = call.argument("data_collator", 2)
            if collate or call.argument("train_dataset", 3):
                definition = _defining_collate(sources, call, collate, of_trainer=True)
                return [definition, call.edited({"data_collator": COLLATE_NAME}, {"data_collator": 2})]
        return [Snippet(_BY_HAND, reason=NO_COLLATE)]

    def watch(self, value: bool, setup: Setup) -> Callable[[Record], bool]:
        """The code has trimmed if most calls of a module have lost the old width. A long row may keep it in some."""
        padding = _padding(setup.record)
        calls: Counter[bool] = Counter()  # by whether an input has that width
        is_inside = False
        original: Any = torch.nn.Module._call_impl

        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            if is_inside or isinstance(module, torch.nn.modules.loss._Loss):
                return original(module, *args, **kwargs)
            shapes = [batches.shape_of(tensor) or () for tensor in batches.tensors((args, kwargs))]
            has_old_width = any(padding and round(padding.width) in shape for shape in shapes)
            calls[has_old_width] += 1
            is_inside = True
            try:
                return original(module, *args, **kwargs)
            finally:
                is_inside = False

        setup.replace(torch.nn.Module, "_call_impl", call)
        return lambda record: calls[False] > calls[True]


def _padding(record: Record) -> Padding | None:
    return record.sequences.padding if record.sequences else None


def _trim_in_collate(loader: Any) -> None:
    vars(loader)["collate_fn"] = TrimmingCollate(loader.collate_fn)


def _groups_known(sources: Sources) -> bool:
    padding = _padding(sources.record)
    return bool(padding and padding.groups)


def _tokenizer_call(sources: Sources) -> CallSite | None:
    """The call that pads whole batches to the maximum. One that pads single samples must go on doing so."""
    record = sources.record
    padding = _padding(record)
    if padding is None or record.padded_at is None:
        return None
    for call in sources.calls_at(record.padded_at):
        written = call.argument("padding")
        if isinstance(written, ast.Constant) and written.value == "max_length" and _pads_each_batch(call, padding):
            return call
    return None


def _pads_each_batch(call: CallSite, padding: Padding) -> bool:
    around = [
        node
        for node in ast.walk(call.document.tree)
        if isinstance(node, ast.For | ast.While | ast.FunctionDef) and call.statement in ast.walk(node)
    ]
    if padding.in_loader:
        return "Collator" in call.name or any("collat" in getattr(node, "name", "") for node in around)
    return bool(around)


def _defining_collate(sources: Sources, call: CallSite, collate: ast.expr | None, of_trainer: bool = False) -> Rewrite:
    """Define the collate function above the call's statement, on top of the one that the call has."""
    document = call.document
    padding = _padding(sources.record)
    assert padding
    if collate and not isinstance(collate, ast.Constant):
        written = document.segment(collate)
        lines = collate_function(padding.groups, f"({written})" if isinstance(collate, ast.Lambda) else written)
    elif of_trainer:
        lines = ["from transformers import default_data_collator"]
        lines += collate_function(padding.groups, "default_data_collator")
    else:
        lines = ["from torch.utils.data import default_collate", *collate_function(padding.groups, "default_collate")]
    line = first_line(call.statement)
    start = document.line_start(line)
    text = "".join(f"{document.indentation(line)}{one}\n" for one in lines)
    return Rewrite(document, line, line, (Splice(start, start, text),))
