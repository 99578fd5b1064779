"""Classifying a stack by what runs below the user's line: its activity, and its role in a training step.

`leaf` is a stack's innermost frame, and `user` is its innermost frame of the user's code.
"""

from __future__ import annotations

import inspect
import re
from functools import lru_cache
from types import CodeType, FrameType

import torch

from nbgpudiag.measure.timing.phase_tracker import FORWARD, OPTIMIZER
from nbgpudiag.record.vocabulary import Activity, package_activity, transform_activity
from nbgpudiag.runtime.user_code import OURS, local_variables, package_of, stack

# A callable object from one of these packages is a data transform.
TRANSFORM_PACKAGES = ("torchvision.transforms", "torchaudio.transforms", "albumentations", "kornia", "monai.transforms")

LOADING_ROLE = "loading"  # see `role`

# Regular expressions for a frame's "path:function". The first activity with a match wins.
_LOADING_PATTERNS = {
    Activity.DECODE: (
        r"/PIL/(ImageFile|\w+Plugin)\.py:_?load",
        r"/PIL/Image\.py:convert",
        r"/io/image\.py:decode",
        r"/(imageio|soundfile|av|librosa|json)\b",
    ),
    Activity.READ: (
        r"/PIL/Image\.py:open",
        r"/io/image\.py:read_file",
        r"/(h5py|zarr|lmdb|tarfile|zipfile|pathlib|fsspec|netCDF4)\b",
        r"/numpy/.*(npyio|memmap|format)\w*\.py",
        r"/torch/serialization\.py",
        r"/datasets/folder\.py:\w*loader",
    ),
    Activity.NETWORK: (r"/(socket|ssl|http|urllib3?|requests|botocore)\b",),
    Activity.TOKENIZE: (r"/tokenization_\w+\.py",),
    Activity.COLLATE: (r"/_utils/collate\.py", r"/data_collator\.py"),
    Activity.PIN: (r"/_utils/pin_memory\.py",),
    Activity.SAMPLER: (r"/(utils/data|stateful_dataloader)/sampler\.py",),
    Activity.START_WORKERS: (r"(/data/|/stateful_)dataloader\.py:(__init__|_shutdown_workers|_reset)",),
    Activity.WAIT_FOR_WORKERS: (r"(/data/|/stateful_)dataloader\.py:(_get_data|_try_put_index)",),
    Activity.INDEX: (r"/utils/data/(dataset|_utils/fetch)\.py",),
}
_LOADER_PACKAGES = ("torch", "torchdata", OURS)  # nearly every loading stack has these, so they explain nothing
_TRANSFORM_METHODS = ("__call__", "forward")

# Progress bars, loggers, plots and metrics. Their time keeps their name when a trainer calls them.
_REPORTING_PACKAGES = ("tqdm", "rich", "tensorboard", "tensorboardX", "wandb", "mlflow", "matplotlib", "torchmetrics")
_CHECKPOINT_PACKAGES = ("torch", "safetensors")
_CHECKPOINT_FUNCTIONS = ("save", "save_file")

_FORWARD_FUNCTIONS = ("forward", "_call_impl")
_FUNCTIONAL_FILE = torch.nn.functional.__file__
_OPTIMIZER_FUNCTIONS = ("wrapper", "zero_grad")  # PyTorch puts `wrapper` around every optimizer's `step`
_OPTIMIZER_FILE = torch.optim.Optimizer.__init__.__code__.co_filename
_READER_PACKAGES = ("PIL", "numpy", "h5py", "torch", "torchvision", "zarr")
_READER_FUNCTIONS = ("open", "load", "read_image", "decode_image")
_DATASET_METHODS = ("__getitem__", "__next__")


def library(leaf: FrameType | None, user: FrameType | None) -> str:
    """The activity of a stack that is not loading data: the package that the user's line called, as a rule.

    Importing and saving a checkpoint go by those names at any depth. So does a logger or progress bar that a trainer
    calls. With no library below the line, the time is the line's own work.
    """
    outermost = None
    is_saving = False
    for frame in stack(leaf):
        if frame is user:
            break
        code = frame.f_code
        package = package_of(code.co_filename)
        if package == "importlib":
            return Activity.IMPORT
        if code.co_name in _CHECKPOINT_FUNCTIONS and package in _CHECKPOINT_PACKAGES:
            is_saving = True
        if not package or package == OURS:
            continue
        if package in _REPORTING_PACKAGES or outermost not in _REPORTING_PACKAGES:
            outermost = package
    if is_saving:
        return Activity.CHECKPOINT
    if outermost is None:
        return Activity.OWN_WORK
    return package_activity(outermost)


def loading(leaf: FrameType | None, user: FrameType | None) -> str:
    """The activity of a stack that is loading data: its innermost transform or stage of loading, or else a package."""
    innermost_package = None
    for frame in stack(leaf):
        code = frame.f_code
        if code.co_name in _TRANSFORM_METHODS and "self" in code.co_varnames:
            kind = type(local_variables(frame).get("self"))
            if frame is user or kind.__module__.startswith(TRANSFORM_PACKAGES):
                return transform_activity(kind.__name__)
        if frame is user:
            break

        matched = _match_loading_patterns(code.co_filename, code.co_name)
        if matched is not None:
            if innermost_package and matched == Activity.INDEX:  # a library's data set does the work of indexing
                return package_activity(innermost_package)
            return matched
        package = package_of(code.co_filename)
        if not innermost_package and package not in _LOADER_PACKAGES:
            innermost_package = package

    if user and "collate" in user.f_code.co_name:
        return Activity.COLLATE_FUNCTION
    return library(leaf, user)


def role(leaf: FrameType | None, loop_code: set[CodeType]) -> str | None:
    """What the stack does in a step, for when no probe has said: FORWARD, OPTIMIZER, LOADING_ROLE or None.

    Loading is a library's file reader, or the user's generator or data set. The search goes outwards, and ends
    at the user's first function in `loop_code`, the functions that run the training loop.
    """
    for frame in stack(leaf):
        code = frame.f_code
        function = code.co_name
        if function in _FORWARD_FUNCTIONS or code.co_filename == _FUNCTIONAL_FILE:
            return FORWARD
        if function in _OPTIMIZER_FUNCTIONS and code.co_filename == _OPTIMIZER_FILE:
            return OPTIMIZER
        package = package_of(code.co_filename)
        if function in _READER_FUNCTIONS and package in _READER_PACKAGES:
            return LOADING_ROLE
        if package is not None:
            continue
        if code in loop_code:
            break
        if function in _DATASET_METHODS:
            return LOADING_ROLE
        if code.co_flags & inspect.CO_GENERATOR and function != "<genexpr>":
            return LOADING_ROLE
    return None


@lru_cache(maxsize=4096)
def _match_loading_patterns(filename: str, function: str) -> Activity | None:
    path = filename.replace("\\", "/")
    text = f"{path}:{function}"
    for activity, patterns in _LOADING_PATTERNS.items():
        if any(re.search(pattern, text) for pattern in patterns):
            return activity
    return None
