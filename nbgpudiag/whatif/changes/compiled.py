"""`torch.compile` on each model that the loop calls."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from nbgpudiag.diagnose.thresholds import VOLTA
from nbgpudiag.record.model import COMPUTE_PHASES, Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.totals import steady
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif.changes.base import NO_MODULE, Button, Change, Changes, SearchState, Setup, has_finding
from nbgpudiag.whatif.changes.precision import compute_capability
from nbgpudiag.whatif.changes.uncompiled import Uncompiled, is_compiled
from nbgpudiag.whatif.editing import model_lines
from nbgpudiag.whatif.source_edit import Code, Snippet, Sources
from nbgpudiag.whatif.step_model import StepModel

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
WITH_GRAPHS = ("reduce-overhead", "max-autotune")  # these replay CUDA graphs
# Added to the time limit: one compile from cold, and a few that find its kernels in the cache and only trace again.
# A small model takes half a minute from cold on two cores, and a ResNet-50 or BERT some minutes.
SMALL_MODEL_S = 120.0
LARGE_MODEL_S = 420.0
LARGE_PARAMETERS = 5_000_000
AUTOTUNING = 3  # times as long, as it times many kernels for each matrix product

# The gains of the forward and backward passes, in the worst case and the best. PyTorch reports a mean of 21 % in
# single precision and 51 % in mixed precision for 163 models on an A100, with many that gain nothing.
SINGLE_GAINS = (1.0, 1.45)
HALF_GAINS = (1.0, 2.0)
FUSION_GAINS = (1.3, 2.5)  # of the kernels that are no matrix work, where a trace tells their share
LAUNCHING_GAINS = (0.9, 1.8)  # fewer kernels, but guards to check
GRAPH_GAINS = (1.5, 6.0)  # one launch for each pass

_COMPILER_ERRORS = ("BackendCompilerFailed", "InductorError", "CppCompileError", "torch._dynamo", "Triton", "triton")
_ANSWERS = (FindingKind.GPU_BOUND, FindingKind.LAUNCH_BOUND)


class Compile(Change):
    key = "compile"
    alters_random_numbers = True
    kernel_obstacle = "compiling there would alter your own compile caches. Try model.compile() by hand."

    def for_value(self, value: Any) -> Change:
        return Uncompiled() if value is False else self

    def check(self, value: Any) -> Any:
        if isinstance(value, bool) or (isinstance(value, str) and value in MODES):
            return value
        raise self.invalid(value, f"True, False or a mode of torch.compile ({', '.join(map(repr, MODES))})")

    def label(self, value: bool | str, record: Record) -> str:
        if value is False:
            return Uncompiled().label(value, record)
        return "compiled" if value is True else f"compiled ({value})"

    def detail(self, value: bool | str, record: Record) -> str:
        return value if isinstance(value, str) else ""

    def obstacle(self, value: bool | str, record: Record, changes: Changes) -> str | None:
        if is_compiled(record):
            return "The cell already uses torch.compile. To try another mode, use what_if(edit={...})."
        if not record.model.parts:
            return NO_MODULE
        if changes.get("device"):
            return "`compile` cannot be combined with `device`. Move the model first, and profile the cell again."
        return _missing_tool(record)

    def advice_on(self, error: str) -> str | None:
        if "overwritten by a subsequent run" in error:
            return "CUDA graphs reuse their outputs' memory, and your loop keeps an output. Try compile=True."
        if any(words in error for words in _COMPILER_ERRORS):
            return "torch.compile cannot build or run kernels for this model on this machine, so leave it uncompiled."
        return None

    def extra_s(self, value: bool | str, record: Record) -> float:
        is_large = (record.model.parameters or 0) >= LARGE_PARAMETERS
        seconds = LARGE_MODEL_S if is_large else SMALL_MODEL_S
        return seconds * AUTOTUNING if "autotune" in str(value) else seconds

    def predict(self, value: bool | str, step: StepModel, record: Record) -> StepModel | None:
        loop = steady(record)
        computing_s = loop.seconds_in(*COMPUTE_PHASES)
        if not step.on_gpu or not computing_s or is_compiled(record):
            return None
        share = loop.seconds_in("forward", "backward") / computing_s
        case = 1 if step.best_case else 0
        launching_gain = (GRAPH_GAINS if value in WITH_GRAPHS else LAUNCHING_GAINS)[case]
        kernels_gain = (HALF_GAINS if step.autocast else SINGLE_GAINS)[case]
        if (kernels := record.kernels) and kernels.kernel_s:
            matrix_share = min(1.0, (kernels.single_s + kernels.half_s) / kernels.kernel_s)
            kernels_gain = 1 / (matrix_share + (1 - matrix_share) / FUSION_GAINS[case])
        return replace(
            step,
            kernels_s=step.kernels_s * (1 - share + share / kernels_gain),
            launching_s=step.launching_s * (1 - share + share / launching_gain),
        )

    def offer(self, report: Report) -> Button | None:
        record = report.record
        if is_compiled(record):
            return Uncompiled().offer(report)
        if not record.model.parts:
            return None
        if not any(has_finding(report, kind) for kind in (*_ANSWERS, FindingKind.PYTHON_LOOP, FindingKind.CPU_BOUND)):
            return None
        value = "reduce-overhead" if has_finding(report, FindingKind.LAUNCH_BOUND) else True
        answers = () if _missing_tool(record) else _ANSWERS
        return Button("Compile", value, position=115, answers=answers, needs_room=True)

    def candidates(self, search: SearchState) -> list[bool]:
        return [True] if search.left_s >= self.extra_s(True, search.record) else []

    def apply(self, value: bool | str, setup: Setup) -> None:
        options: dict[str, Any] = {} if value is True else {"mode": value}

        def compile_model(model: Any, by_forward: bool) -> None:
            if not by_forward:
                model.compile(**options)
                return
            forward = model.forward  # it is running, so its next call is the first that can be compiled

            def compile_forward(*args: Any, **kwargs: Any) -> Any:
                setup.first_calls.stop()
                model.forward = torch.compile(forward, **options)
                return model.forward(*args, **kwargs)

            model.forward = compile_forward

        setup.on_first_call(compile_model)

    def code(self, value: bool | str, sources: Sources) -> Code:
        mode = "" if value is True else f'mode="{value}"'
        lines: dict[str, list[str]] = {}  # by variable
        for variable, path, part in sources.named(sources.record.model.parts):
            line = f"{path}.compile({mode})"
            if part.by_forward:
                arguments = ", ".join(filter(None, [f"{path}.forward", mode]))
                line = f"{path}.forward = torch.compile({arguments})"
            lines.setdefault(variable, []).append(line)
        if not lines:
            return [Snippet(f"model.compile({mode})", reason=model_lines.NO_MODEL)]
        return [sources.once_defined(variable, "\n".join(own)) for variable, own in lines.items()]

    def watch(self, value: bool | str, setup: Setup) -> Callable[[Record], bool]:
        return lambda record: record.compiling is not None


def _missing_tool(record: Record) -> str | None:
    """Say what Inductor lacks for the model's device, if anything."""
    if not record.on_gpu:
        compiler = os.environ.get("CXX", "g++")
        if not shutil.which(compiler):
            return f"torch.compile needs a C++ compiler, and `{compiler}` was not found. Install one, or set CXX."
        return None
    capability = compute_capability(record)
    if capability and capability < VOLTA:
        return f"torch.compile needs a GPU of compute capability {VOLTA} or more, and this one has {capability}."
    if importlib.util.find_spec("triton") is None:
        return "torch.compile needs the package `triton` for a GPU, and it is not installed."
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"torch.compile needs a C compiler, and `{compilers[0]}` was not found. Install one, or set CC."
    return None
