"""What a stack is doing below the user's line, in words."""

from __future__ import annotations

import inspect
import re
from functools import lru_cache
from types import CodeType, FrameType

import torch

from nbgpudiag.runtime.user_code import OURS, local_variables, package_of, stack

# Matched against "path:function", innermost frame first.
_LOADING = {
    "decode": r"/PIL/(ImageFile|\w+Plugin)\.py:_?load|/PIL/Image\.py:convert|/io/image\.py:decode"
    r"|/(imageio|soundfile|av|librosa|json)\b",
    "read": r"/PIL/Image\.py:open|/io/image\.py:read_file|/(h5py|zarr|lmdb|tarfile|zipfile|pathlib|fsspec|netCDF4)\b"
    r"|/numpy/.*(npyio|memmap|format)\w*\.py|/torch/serialization\.py|/datasets/folder\.py:\w*loader",
    "network": r"/(socket|ssl|http|urllib3?|requests|botocore)\b",
    "tokenize": r"/tokenization_\w+\.py",
    "collate": r"/_utils/collate\.py|/data_collator\.py",
    "pin": r"/_utils/pin_memory\.py",
    "sampler": r"/(utils/data|stateful_dataloader)/sampler\.py",
    "start workers": r"(/data/|/stateful_)dataloader\.py:(__init__|_shutdown_workers|_reset)",
    "wait for workers": r"(/data/|/stateful_)dataloader\.py:(_get_data|_try_put_index)",
    "index": r"/utils/data/(dataset|_utils/fetch)\.py",
}
TRANSFORM_PACKAGES = ("torchvision.transforms", "torchaudio.transforms", "albumentations", "kornia", "monai.transforms")
_ERRANDS = (
    "checkpoint",
    "tqdm",
    "rich",
    "tensorboard",
    "tensorboardX",
    "wandb",
    "mlflow",
    "matplotlib",
    "torchmetrics",
)
_READERS = ("PIL", "numpy", "h5py", "torch", "torchvision", "zarr")
_FUNCTIONAL, _OPTIMIZER = torch.nn.functional.__file__, torch.optim.Optimizer.__init__.__code__.co_filename
_CALLS = ("__call__", "forward")


@lru_cache(maxsize=4096)
def _loading_label(filename: str, function: str) -> str | None:
    text = filename.replace("\\", "/") + ":" + function
    return next((label for label, pattern in _LOADING.items() if re.search(pattern, text)), None)


def library(leaf: FrameType | None, user: FrameType | None) -> str:
    """The package that the user's line called into, or "" if the time is the line's own.

    A trainer's own work goes by the trainer's name, and what it hands to a logger or a writer by theirs.
    """
    found = ""
    for frame in stack(leaf):
        if frame is user:
            break
        package = package_of(frame.f_code.co_filename)
        if package == "importlib":
            return "import"
        if frame.f_code.co_name in ("save", "save_file") and package in ("torch", "safetensors"):
            found = "checkpoint"
        elif package and package != OURS and not (found in _ERRANDS and package not in _ERRANDS):
            found = package if found != "checkpoint" else found
    return found


def loading(leaf: FrameType | None, user: FrameType | None) -> str:
    """The stage of the data pipeline."""
    inner = None
    for frame in stack(leaf):
        code = frame.f_code
        if code.co_name in _CALLS:
            kind = type(local_variables(frame).get("self"))
            if "self" in code.co_varnames and (frame is user or kind.__module__.startswith(TRANSFORM_PACKAGES)):
                return f"transform {kind.__name__}"
        if frame is user:
            break
        if label := _loading_label(code.co_filename, code.co_name):
            return (label == "index" and inner) or label
        if (package := package_of(code.co_filename)) not in ("torch", "torchdata", OURS):
            inner = inner or package
    if user and "collate" in user.f_code.co_name:
        return "collate function"
    return library(leaf, user)


def role(leaf: FrameType | None, loop_code: set[CodeType]) -> str | None:
    """Between probes: "forward", "optimizer", or "loading" in a generator, data set or reader."""
    for frame in stack(leaf):
        code = frame.f_code
        if code.co_name in ("forward", "_call_impl") or code.co_filename == _FUNCTIONAL:
            return "forward"
        if code.co_filename == _OPTIMIZER and code.co_name in ("wrapper", "zero_grad"):
            return "optimizer"
        package = package_of(code.co_filename)
        if package in _READERS and code.co_name in ("open", "load", "read_image", "decode_image"):
            return "loading"
        if package is None:
            if code in loop_code:
                break
            generates = code.co_flags & inspect.CO_GENERATOR and code.co_name != "<genexpr>"
            if generates or code.co_name in ("__getitem__", "__next__"):
                return "loading"
    return None
