"""Training on the CPU, for a model so small that the GPU mostly waits for Python."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from nbgpudiag.record.model import Location, Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif.changes.base import Button, Change, Setup
from nbgpudiag.whatif.changes.pin_memory import PinMemory
from nbgpudiag.whatif.source_edit import Snippet, Sources
from nbgpudiag.whatif.step_model import StepModel, cpu_arithmetic_s

TINY_PARAMETERS = 1_000_000  # up to about here a CPU can keep up with a GPU that waits for Python
# Estimates for the prediction.
# A kernel's time on the GPU may be all latency, or all arithmetic that the count of parameters misses.
LEAST_SLOWDOWN = 2
MOST_SLOWDOWN = 50
DISPATCH_SHARE = 0.6  # of the time to launch a kernel, the part that a CPU operator pays too

_DEVICE_ASSIGNMENT = re.compile(r"""\s*(\w*device\w*)\s*=.*["']cuda""", re.IGNORECASE)


class OnCpu(Change):
    key = "device"
    needs_gpu = True
    runs_on_cpu = True
    alters_random_numbers = True

    def check(self, value: Any) -> str:
        if str(value) != "cpu":
            raise self.invalid(value, "'cpu' or 'cuda'")
        return "cpu"

    def label(self, value: str, record: Record) -> str:
        return "on the CPU"

    def predict(self, value: str, step: StepModel, record: Record) -> StepModel:
        slowdown = LEAST_SLOWDOWN if step.best_case else MOST_SLOWDOWN
        arithmetic_s = max(cpu_arithmetic_s(record, step.samples), step.kernels_s * slowdown)
        return replace(step, on_gpu=False, kernels_s=arithmetic_s, launching_s=step.launching_s * DISPATCH_SHARE)

    def offer(self, report: Report) -> Button | None:
        if not report.record.on_gpu:
            return None
        is_tiny = (report.record.model.parameters or 0) <= TINY_PARAMETERS
        ignores_batches = any(loader.unused for loader in report.record.loaders)  # its speed is then beside the point
        answers = (FindingKind.LAUNCH_BOUND,) if is_tiny and not ignores_batches else ()
        return Button("On the CPU", "cpu", position=110, answers=answers)

    def apply(self, value: str, setup: Setup) -> None:
        """Wrap only the calls that name a device: a `TorchFunctionMode` would slow every operator."""
        setup.loaders.override(PinMemory.key, False)
        _move_to_cpu(setup.tensors)
        for name in _tensor_factories():
            setup.replace(torch, name, _with_cpu_keyword(getattr(torch, name)))
        to = _with_cpu_keyword(torch.Tensor.to)

        def to_cpu(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if args and _names_gpu(args[0]):
                args = ("cpu", *args[1:])
            return to(tensor, *args, **kwargs)

        setup.replace(torch.Tensor, "to", to_cpu)
        setup.replace(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor)

    def code(self, value: str, sources: Sources) -> list[Snippet]:
        for file, source in reversed(sources.texts.items()):
            for number, line in enumerate(source.splitlines(), 1):
                if found := _DEVICE_ASSIGNMENT.match(line):
                    return [Snippet(f'{found[1]} = torch.device("cpu")', Location(file, number, line.strip()))]
        return [Snippet('# use "cpu" wherever the model and the batches are moved to "cuda"')]

    def watch(self, value: str, setup: Setup) -> Callable[[Record], bool]:
        return lambda record: not record.on_gpu


def _move_to_cpu(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_cuda:
            if tensor.is_leaf:
                tensor.grad = None
            tensor.data = tensor.data.cpu()


def _tensor_factories() -> set[str]:
    """Return the names of the functions in `torch` that take a `device`."""
    from torch.utils._device import _device_constructors

    names = {factory.__name__ for factory in _device_constructors()}
    names |= {name for name in dir(torch) if name.endswith("_like")}
    return names & vars(torch).keys()


def _names_gpu(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (type(device) is str and device.startswith("cuda"))


def _with_cpu_keyword(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if _names_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return original(*args, **kwargs)

    return call
