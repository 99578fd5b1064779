"""Training on the GPU, for a loop that was left on the CPU beside one."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Location, Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.runtime import optimizers
from nbgpudiag.whatif.changes.base import NO_MODULE, Button, Change, Changes, Setup, has_finding
from nbgpudiag.whatif.changes.on_cpu import DISPATCH_SHARE, OnCpu
from nbgpudiag.whatif.editing.document import Document, Rewrite
from nbgpudiag.whatif.first_step import before_first_update
from nbgpudiag.whatif.moving import Mover
from nbgpudiag.whatif.source_edit import Code, Snippet, Sources
from nbgpudiag.whatif.step_model import StepModel

# A GPU's arithmetic against a few cores', from a small card on thin layers to a large one on wide layers.
WORST_GAIN = 5
BEST_GAIN = 100
LEAST_LAUNCHING_S = 5e-4  # for a step of a few layers
PAGEABLE_BYTES_PER_S = 5e9  # a round figure for a copy to the GPU

NO_LOOP = "No loop of yours over the batches was found, at whose top they could be moved."
_MOVE = 'to("cuda")'
_DEVICE_ASSIGNMENT = re.compile(r"""\s*(\w*device\w*)\s*=\s*(torch\.device\()?["']cpu["']""", re.IGNORECASE)


class OnGpu(Change):
    key = "device"
    runs_on_gpu = True
    alters_random_numbers = True

    def check(self, value: Any) -> str:
        if str(value) != "cuda":
            raise self.invalid(value, "'cpu' or 'cuda'")
        return "cuda"

    def label(self, value: str, record: Record) -> str:
        return "on the GPU"

    def obstacle(self, value: str, record: Record, changes: Changes) -> str | None:
        if record.on_gpu:
            return "The model is already on the GPU."
        if record.machine.no_cuda_reason:
            return f"This machine has a GPU, but {record.machine.no_cuda_reason}. Mend that, and restart the kernel."
        if not record.cards:
            return "This machine has no GPU that PyTorch can use. Try it on a machine with one."
        return None if record.model.parts else NO_MODULE

    def advice_on(self, error: str) -> str | None:
        if re.search(r"device|cuda", error, re.IGNORECASE):
            return 'That line mixes tensors of the CPU and the GPU. Move them there by hand, with .to("cuda").'
        return None

    def predict(self, value: str, step: StepModel, record: Record) -> StepModel:
        # On the CPU, Python's part of the model's time is only a guess.
        launching_s = min(step.launching_s, LEAST_LAUNCHING_S) if step.best_case else step.launching_s / DISPATCH_SHARE
        return replace(
            step,
            on_gpu=True,
            kernels_s=step.kernels_s / (BEST_GAIN if step.best_case else WORST_GAIN),
            launching_s=launching_s,
            copying_s=step.batch_bytes / PAGEABLE_BYTES_PER_S,
            blocking=True,
        )

    def offer(self, report: Report) -> Button | None:
        if not has_finding(report, FindingKind.GPU_UNUSED):
            return None
        return Button("On the GPU", "cuda", position=5, answers=(FindingKind.GPU_UNUSED,), is_the_fix=True)

    def apply(self, value: str, setup: Setup) -> None:
        mover = Mover()
        mover.wrap_usual_places(setup.replace)
        setup.on_first_call(mover.move)
        setup.after_first_step.append(mover.leave_unless_needed)
        setup.stack.callback(mover.leave)
        setup.stack.callback(before_first_update(optimizers.align_state))

    def code(self, value: str, sources: Sources) -> Code:
        for file, source in reversed(sources.texts.items()):
            for number, line in enumerate(source.splitlines(), 1):
                if (found := _DEVICE_ASSIGNMENT.match(line)) and sources.history.is_current(file, number):
                    return [Snippet(f'{found[1]} = "cuda"', Location(file, number, line.strip()))]
        general = Snippet(f"x, y = x.{_MOVE}, y.{_MOVE}  # in the loop", reason=NO_LOOP)
        return [*sources.converting(sources.record.model.parts, _MOVE), _moving_batches(sources) or general]

    def watch(self, value: str, setup: Setup) -> Callable[[Record], bool]:
        return lambda record: record.on_gpu


class Device(Change):
    """The key `device`, whose two values are two changes."""

    key = "device"

    def for_value(self, value: Any) -> Change:
        return OnCpu() if str(value) == "cpu" else OnGpu()

    def check(self, value: Any) -> Any:
        return self.for_value(value).check(value)

    def label(self, value: str, record: Record) -> str:
        return self.for_value(value).label(value, record)

    def offer(self, report: Report) -> Button | None:
        return OnCpu().offer(report) or OnGpu().offer(report)


def _moving_batches(sources: Sources) -> Rewrite | None:
    """Put a line at the top of the loop over the training loader, which moves the loop's variables."""
    loader = main_loader(sources.record)
    place = loader.used_at if loader else None
    document = sources.documents.get(place.file) if place else None
    if place is None or document is None:
        return None
    loops = [node for node in ast.walk(document.tree) if isinstance(node, ast.For) and node.lineno == place.line]
    if not loops or not document.begins_line(loops[0].body[0]):
        return None
    loop = loops[0]
    batch = loop.target
    if isinstance(batch, ast.Tuple) and "enumerate(" in document.segment(loop.iter):
        batch = batch.elts[-1]
    line = _moving(batch, loop, document)
    first = loop.body[0]
    return document.inserting_before(first, document.indentation(first.lineno) + line) if line else None


def _moving(batch: ast.expr, loop: ast.For, document: Document) -> str | None:
    """Return the statement that moves a batch. How the loop uses it tells a dict or a list from a tensor."""
    if isinstance(batch, ast.Tuple | ast.List):
        names = [node.id for node in ast.walk(batch) if isinstance(node, ast.Name) and node.id != "_"]
        return f"{', '.join(names)} = {', '.join(f'{name}.{_MOVE}' for name in names)}" if names else None
    if not isinstance(batch, ast.Name):
        return None
    name = batch.id
    text = document.segment(loop)
    if re.search(rf"""\*\*{name}\b|\b{name}(\[["']|\.items\()""", text):
        return f"{name} = {{key: value.{_MOVE} for key, value in {name}.items()}}"
    if re.search(rf"[(,] *\*{name}\b|\b{name}\[\d+\]|,.*= *{name} *$", text, re.MULTILINE):
        return f"{name} = [part.{_MOVE} for part in {name}]"
    return f"{name} = {name}.{_MOVE}"
