"""Changes to the GPU's numerics: mixed precision, TF32 and cuDNN's search for algorithms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.matrix_share import saved_by_autocast_s, saved_by_tf32_s
from nbgpudiag.diagnose.memory_cause import smaller_step_helps
from nbgpudiag.diagnose.precision_advice import HALF_PRECISION_SPEEDUP
from nbgpudiag.diagnose.sizing import batch_size_of
from nbgpudiag.diagnose.thresholds import AMPERE, VOLTA
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.runtime import tf32
from nbgpudiag.whatif import autocast
from nbgpudiag.whatif.changes.base import Button, Changes, SearchState, Setup, Switch
from nbgpudiag.whatif.editing import forward_pass, loss_scaling
from nbgpudiag.whatif.editing.document import Rewrite
from nbgpudiag.whatif.source_edit import Code, Snippet, Sources
from nbgpudiag.whatif.step_changes import with_quicker_matrix_work, with_shorter_kernels
from nbgpudiag.whatif.step_model import StepModel

# A round figure for a model's kernels as a whole, on a GPU with tensor cores.
TF32_GAIN = 1.8
MOST_SAVING = 2.5  # times the batch that was found to fit: half the bytes, and that batch's margin
CAST_LAUNCHES = 1.15  # autocast's casts are kernels too, and the host must launch them

NO_FORWARD_PASS = "No statement of yours was found that holds the forward pass without the backward pass."
NEEDS_SCALER = "float16 also needs a GradScaler, and it is not plain where that belongs in your step."
_SCALING = """scaler = torch.amp.GradScaler("cuda")  # before the loop
scaler.scale(loss).backward()  # for loss.backward()
scaler.step(optimizer)  # for optimizer.step()
scaler.update()"""
_SETS_TF32 = r"[\w.]*(set_float32_matmul_precision\(|matmul\.(allow_tf32|fp32_precision)\s*=)"


class MixedPrecision(Switch):
    key = "amp"
    training_only = True
    noun = "mixed precision"
    alters_random_numbers = True  # dropout's kernel draws for more elements at a time
    needs_gpu = True
    opt_in = True
    group = "precision"

    def check(self, value: Any) -> Any:
        if isinstance(value, bool) or (isinstance(value, str) and value in ("float16", "bfloat16")):
            return value
        raise self.invalid(value, "True, False, 'float16' or 'bfloat16'")

    def caution(self, value: bool | str, record: Record) -> str | None:
        if not value:
            return None
        note = "Mixed precision changes the numerics."
        if record.on_gpu and _half_type(value, record) == torch.float16:
            note += " float16 also needs a GradScaler, whose small cost is not included."
        return note

    def predict(self, value: bool | str, step: StepModel, record: Record) -> StepModel:
        if not value or step.autocast:
            return step
        saved_s = saved_by_autocast_s(record)
        if saved_s is not None:
            step = with_shorter_kernels(step, saved_s)
        elif (compute_capability(record) or VOLTA) >= VOLTA:
            step = with_quicker_matrix_work(step, record, HALF_PRECISION_SPEEDUP, halves_tensors=True)
        return replace(step, autocast=True, launching_s=step.launching_s * CAST_LAUNCHES)

    def offer(self, report: Report) -> Button | None:
        if not report.record.on_gpu:
            return None
        if report.record.model.autocast:
            return Button("Mixed precision", True, position=80, useless="The model already runs in mixed precision.")
        return Button("Mixed precision", True, position=80, answers=(FindingKind.GPU_BOUND,))

    def remedy(self, report: Report) -> Button | None:
        record = report.record
        if record.model.autocast or not smaller_step_helps(record):
            return None
        searches = [one for one in report.experiments if one.verdict == "fits" and one.predicted_peak_bytes]
        if searches and batch_size_of(record) > MOST_SAVING * searches[-1].changes["batch_size"]:
            return Button("Mixed precision", True, position=10, useless="Half the activations would not fit either.")
        return Button("Mixed precision", True, position=10)

    def candidates(self, search: SearchState) -> list[bool]:
        return [True]

    def apply(self, value: bool | str, setup: Setup) -> None:
        if value:
            autocast.force_on(_half_type(value, setup.record), setup.replace, setup.stack)
        else:
            autocast.force_off(setup.replace)

    def code(self, value: bool | str, sources: Sources) -> Code:
        if not value:
            return [Snippet("# remove torch.autocast")]
        dtype = _half_type(value, sources.record)
        header = f'with torch.autocast("cuda", {dtype}):'
        scaling = _loss_scaling(sources) if dtype == torch.float16 else []
        general = Snippet(f"{header}\n    loss = ...  # your forward pass and loss", reason=NO_FORWARD_PASS)
        return [_around_forward_pass(header, sources, may_split=not scaling) or general, *scaling]

    def watch(self, value: bool | str, setup: Setup) -> Callable[[Record], bool]:
        passes = autocast.watch_backward(setup.replace)
        return lambda record: (any(passes) if passes else record.model.autocast) == bool(value)

    def framework_value(self, value: bool | str, record: Record) -> bool | str:
        if not value:
            return False
        return "bfloat16" if _half_type(value, record) == torch.bfloat16 else "float16"


class TF32(Switch):
    key = "tf32"
    noun = "TF32"
    needs_gpu = True
    opt_in = True
    group = "precision"
    caution_when_on = "TF32 changes the numerics."

    def obstacle(self, value: bool, record: Record, changes: Changes) -> str | None:
        if not value or not _lacks_tf32(record):
            return None
        return (
            f"TF32 needs a GPU of compute capability {AMPERE} or more, and this one has {compute_capability(record)}. "
            "Try amp=True instead."
        )

    def predict(self, value: bool, step: StepModel, record: Record) -> StepModel | None:
        if value and _lacks_tf32(record):
            return None
        if not value or step.autocast:
            return step
        saved_s = saved_by_tf32_s(record)
        if saved_s is not None:
            return with_shorter_kernels(step, saved_s)
        if not step.best_case:  # convolutions use TF32 by default
            return step
        return with_quicker_matrix_work(step, record, TF32_GAIN, halves_tensors=False)

    def offer(self, report: Report) -> Button | None:
        if not report.record.on_gpu or _lacks_tf32(report.record):
            return None
        useless = "The model already runs in half precision." if report.record.model.autocast else None
        return Button("TF32", True, position=90, useless=useless)

    def candidates(self, search: SearchState) -> list[bool]:
        return [] if _lacks_tf32(search.record) else [True]

    def apply(self, value: bool, setup: Setup) -> None:
        tf32.switch(value)
        setup.after_first_step.append(partial(tf32.switch, value))  # the cell may set the flags itself

    def code(self, value: bool, sources: Sources) -> Code:
        # PyTorch raises if its two interfaces disagree, so the code uses the one that the user does.
        if any("fp32_precision" in text for text in sources.texts.values()):
            line = f'torch.backends.cuda.matmul.fp32_precision = "{"tf32" if value else "ieee"}"'
        else:
            line = f'torch.set_float32_matmul_precision("{"high" if value else "highest"}")'
        return [sources.setting(line, _SETS_TF32)]

    def watch(self, value: bool, setup: Setup) -> Callable[[Record], bool]:
        return lambda record: tf32.is_on_for_products() == value


class CudnnBenchmark(Switch):
    key = "cudnn_benchmark"
    noun = "cuDNN benchmark"
    needs_gpu = True
    opt_in = True
    modelled = False
    caution_when_on = "cuDNN's search changes the numerics slightly."

    def offer(self, report: Report) -> Button | None:
        return Button("cuDNN benchmark", True, position=100) if report.record.on_gpu else None

    def candidates(self, search: SearchState) -> list[bool]:
        return [True]

    def apply(self, value: bool, setup: Setup) -> None:
        def set_flag() -> None:
            torch.backends.cudnn.benchmark = value

        set_flag()
        setup.after_first_step.append(set_flag)  # the cell may set the flag itself

    def code(self, value: bool, sources: Sources) -> Code:
        return [sources.setting(f"torch.backends.cudnn.benchmark = {value}", r"[\w.]*cudnn\.benchmark\s*=")]

    def watch(self, value: bool, setup: Setup) -> Callable[[Record], bool]:
        return lambda record: bool(torch.backends.cudnn.benchmark) == value


def _around_forward_pass(header: str, sources: Sources, *, may_split: bool) -> Rewrite | None:
    """Put the training's forward pass and loss under `header`, if the user's own code makes them.

    `may_split` says that no other edit touches the backward pass, so that the loss can be taken out of its statement.
    """
    place = sources.record.model.called_at
    document = sources.documents.get(place.file) if place else None
    if place is None or document is None:
        return None
    # Where a library calls the model, the user's line is the one that starts all of training.
    if any(sources.record.steps.training) and not sources.calls(r"\w*backward|grad"):
        return None
    header = sources.with_torch(document, header, document.indentation(place.line))
    rewrite = forward_pass.wrapped(document, place.line, header, sources.facts.models)
    if rewrite is None and may_split:
        return forward_pass.split_from_backward(document, place.line, header)
    return rewrite


def _loss_scaling(sources: Sources) -> Code:
    place = sources.record.model.called_at
    if place and place.file in sources.cells:
        document = sources.documents[place.file]
        if rewrites := loss_scaling.with_scaler(document, place.line, sources.facts.optimizers):
            return rewrites
    return [Snippet(_SCALING, reason=NEEDS_SCALER)]


def compute_capability(record: Record) -> float | None:
    """Return the recorded compute capability of the model's GPU. Asking PyTorch would initialize CUDA."""
    card = Context(record).card
    return card.capability if card else None


def _lacks_tf32(record: Record) -> bool:
    capability = compute_capability(record)
    return capability is not None and capability < AMPERE


def _half_type(amp: bool | str, record: Record) -> torch.dtype:
    """Return the type asked for, or else bfloat16 where the GPU is known to have it, as it needs no GradScaler."""
    if isinstance(amp, str):
        return torch.bfloat16 if amp == "bfloat16" else torch.float16
    capability = compute_capability(record)
    return torch.bfloat16 if capability is not None and capability >= AMPERE else torch.float16
