"""Settings of the whole process that shape a training run: PyTorch's switches, random state, the environment."""

from __future__ import annotations

import functools
import multiprocessing
import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

_BACKEND_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "mkldnn.enabled",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
# The older TF32 switches raise once the newer `fp32_precision` contradicts them. They then still have these values.
_OLDER_DEFAULTS = {"matmul precision": "highest", "cudnn.allow_tf32": True}
# Parents come first. One that is not "none" shows through each child that is.
_PRECISION_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_PRECISION_CHILDREN = tuple((backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn"))


class Setting(NamedTuple):
    """How to read and write one setting. Either may raise one of `_UNAVAILABLE`."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _backend_flag(path: str) -> Setting:
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, torch.backends)
    return Setting(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _attention_kernel(name: str) -> Setting:
    cuda = torch.backends.cuda
    return Setting(lambda: getattr(cuda, f"{name}_sdp_enabled")(), lambda on: getattr(cuda, f"enable_{name}_sdp")(on))


def _list_in_sys(name: str) -> Setting:
    def refill(items: list[str]) -> None:
        getattr(sys, name)[:] = items  # in place, since libraries keep the list

    return Setting(lambda: list(getattr(sys, name)), refill)


def _own_precisions() -> dict[tuple[str, str], str]:
    """Each `fp32_precision` as it was set. The getter gives inherited values, so the parents step aside meanwhile."""
    native: Any = torch._C
    found = {}
    try:
        for key in (*_PRECISION_PARENTS, *_PRECISION_CHILDREN):
            found[key] = native._get_fp32_precision_getter(*key)
            if key in _PRECISION_PARENTS and found[key] != "none":
                native._set_fp32_precision_setter(*key, "none")
    finally:
        _set_precisions({key: found[key] for key in _PRECISION_PARENTS if found.get(key, "none") != "none"})
    return found


def _set_precisions(precisions: dict[tuple[str, str], str]) -> None:
    native: Any = torch._C
    for key, precision in precisions.items():
        native._set_fp32_precision_setter(*key, precision)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(mode: tuple[bool, bool]) -> None:
    is_enabled, warn_only = mode
    torch.use_deterministic_algorithms(is_enabled, warn_only=warn_only)


def _default_device() -> torch.device | None:
    """None unless one was set. PyTorch's own getter would make a tensor there to find out."""
    context = getattr(vars(torch).get("_GLOBAL_DEVICE_CONTEXT"), "device_context", None)
    return context.device if context else None


def _library(module: str, getter: str, setter: str) -> Setting:
    """A setting of a library that may not be imported."""
    return Setting(
        lambda: getattr(sys.modules.get(module), getter)(),
        lambda value: getattr(sys.modules.get(module), setter)(value),
    )


_SETTINGS = {
    "matmul precision": Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{path: _backend_flag(path) for path in _BACKEND_FLAGS},
    "fp32 precisions": Setting(_own_precisions, _set_precisions),  # after the older switches, which also set these
    **{f"{name} attention": _attention_kernel(name) for name in _ATTENTION_KERNELS},
    "gradients": Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "default dtype": Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default device": Setting(_default_device, torch.set_default_device),
    "threads": Setting(torch.get_num_threads, torch.set_num_threads),
    "anomaly detection": Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "determinism": Setting(_determinism, _set_determinism),
    "swapping": _library(
        "torch.__future__", "get_swap_module_params_on_conversion", "set_swap_module_params_on_conversion"
    ),
    "sharing strategy": _library("torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy"),
    "OpenCV's threads": _library("cv2", "getNumThreads", "setNumThreads"),
    "start method": Setting(
        lambda: multiprocessing.get_start_method(allow_none=True),
        lambda method: multiprocessing.set_start_method(method, force=True),
    ),
    "recursion limit": Setting(sys.getrecursionlimit, sys.setrecursionlimit),
    "working folder": Setting(lambda: os.getcwd(), lambda folder: os.chdir(folder)),  # noqa: PTH109
    "environment": Setting(lambda: dict(os.environ), _set_environment),
    "import path": _list_in_sys("path"),
    "arguments": _list_in_sys("argv"),
}
_UNAVAILABLE = (AttributeError, RuntimeError, OSError)  # not in this version, or the working folder is gone


@dataclass(frozen=True)
class Settings:
    """The values of the process's settings at one moment. They can be sent to another process."""

    values: dict[str, Any]
    python_random: tuple[Any, ...]
    numpy_random: Any
    torch_random: bytes

    @classmethod
    def current(cls) -> Settings:
        values = {}
        for name, setting in _SETTINGS.items():
            try:
                values[name] = setting.get()
            except _UNAVAILABLE:
                if name in _OLDER_DEFAULTS:
                    values[name] = _OLDER_DEFAULTS[name]
        return cls(
            values,
            python_random=random.getstate(),
            numpy_random=np.random.get_state(),
            torch_random=torch.get_rng_state().numpy().tobytes(),
        )

    def apply(self) -> None:
        """Set the settings that differ, and the random state."""
        for name, value in self.values.items():
            setting = _SETTINGS[name]
            with suppress(*_UNAVAILABLE):
                if setting.get() == value:
                    continue
            with suppress(*_UNAVAILABLE):
                setting.set(value)
        self.apply_random_state()

    def apply_random_state(self) -> None:
        random.setstate(self.python_random)
        np.random.set_state(self.numpy_random)
        torch.set_rng_state(torch.frombuffer(bytearray(self.torch_random), dtype=torch.uint8))
