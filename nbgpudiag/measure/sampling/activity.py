"""Classifying a stack by what runs below the user's line: its activity, and its role in a training step.

`leaf` is a stack's innermost frame, and `user` is its innermost frame of the user's code.
"""

from __future__ import annotations

import inspect
import re
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType

import torch

from nbgpudiag.measure.sampling.call_sites import site_of
from nbgpudiag.measure.sampling.operands import SampledWork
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
        r"/(imageio|soundfile|av|librosa)\b",
    ),
    Activity.DECOMPRESS: (r"/(blosc2?|numcodecs|zstandard|lz4)/",),
    Activity.READ_IN_THREADS: (r"/zarr/core/sync\.py", r"/pyarrow/parquet/"),
    Activity.PARSE: (
        r"/(json|yaml|xml|pandas/io/parsers)/",
        r"/csv\.py",
        r"/numpy/.*npyio\w*\.py:(loadtxt|genfromtxt|_read)$",
    ),
    Activity.CONVERT: (r"/(pyarrow|datasets/formatting)/",),
    Activity.READ: (
        r"/PIL/Image\.py:open",
        r"/io/image\.py:read_file",
        r"/(h5py|zarr|lmdb|tarfile|zipfile|gzip|pathlib|fsspec|netCDF4)\b",
        r"/numpy/.*(npyio|memmap|format|_datasource)\w*\.py",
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
# The compiled functions and methods that the user's line may call directly, by their own names.
_COMPILED_CALLS = {
    Activity.READ: r"open|read|readinto|readlines?|pread|fromfile",
    Activity.DECODE: r"imread|imdecode",
    Activity.CONVERT: (
        r"tensor|as_tensor|from_numpy|\w*Tensor|array|asarray|astype|float|double|half|long|int"
        r"|tolist|to_numpy|to_pandas|to_pylist|to_pydict|as_py|loads"
    ),
}
_SLEEP = "time.sleep"
_OPEN = ("io.open", "_io.open")  # the built-in function, whose module was renamed in Python 3.12
_WRITING_CALLS = ("write", "writelines", "pwrite", "flush", "fsync", "print", "imwrite", "tofile", "dump")
_COLLATE_ATTRIBUTE = "collate_fn"  # of PyTorch's fetchers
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
    callee = _callee(leaf)
    if callee == _SLEEP:
        return Activity.SLEEP
    if _last_word(callee).startswith("decompress"):  # zlib's name for it, which every codec's module follows
        return Activity.DECOMPRESS
    if callee in _OPEN and leaf is not user:  # also where a parser or a decoder opens its file
        return Activity.READ

    innermost_package = None
    for frame in stack(leaf):
        code = frame.f_code
        if frame is user and _is_collating(frame):
            return Activity.COLLATE_FUNCTION
        if code.co_name in _TRANSFORM_METHODS and code.co_argcount:
            kind = type(_first_argument(frame))
            if frame is user or kind.__module__.startswith(TRANSFORM_PACKAGES):
                return transform_activity(kind.__name__)
        if frame is user:
            break
        if _reads_compressed_hdf5(frame):
            return Activity.DECOMPRESS

        matched = _match_loading_patterns(code.co_filename, code.co_name)
        if matched is not None:
            if innermost_package and matched == Activity.INDEX:  # a library's data set does the work of indexing
                return package_activity(innermost_package)
            return matched
        package = package_of(code.co_filename)
        if not innermost_package and package not in _LOADER_PACKAGES:
            innermost_package = package

    if user and leaf is user and (called := _activity_of_call(callee, user)):
        return called
    if leaf is not user and re.fullmatch(_COMPILED_CALLS[Activity.READ], _last_word(callee)):
        return Activity.READ  # in a library that has no pattern of its own
    return library(leaf, user)


def may_wait_for_data(leaf: FrameType | None, user: FrameType | None) -> bool:
    """Whether a stack that waited shows no other reason for it, such as sleeping, writing or logging."""
    callee = _callee(leaf)
    if callee == _SLEEP or _last_word(callee) in _WRITING_CALLS:
        return False
    other_reasons = (Activity.CHECKPOINT, Activity.IMPORT, "logging", *_REPORTING_PACKAGES)
    return library(leaf, user) not in other_reasons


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


def _callee(frame: FrameType | None) -> str:
    """The dotted name of what a frame is calling, or just a method's name if its object is computed. Else empty."""
    if frame is None or (term := site_of(frame).callee) is None:
        return ""
    return SampledWork(frame, uses_gpu=False).callee or term.attribute or ""


def _last_word(dotted_name: str) -> str:
    return dotted_name.rpartition(".")[2]


def _first_argument(frame: FrameType) -> object:
    return local_variables(frame).get(frame.f_code.co_varnames[0])


def _is_collating(user: FrameType) -> bool:
    """Whether the DataLoader called this frame, directly or not, as its collate function."""
    for frame in stack(user):
        code = frame.f_code
        if code.co_name == "fetch" and package_of(code.co_filename) == "torch":
            callee = site_of(frame).callee
            return callee is not None and callee.attribute == _COLLATE_ATTRIBUTE
    return False


def _reads_compressed_hdf5(frame: FrameType) -> bool:
    """Whether this is a method of an h5py data set that is compressed. HDF5 reads and decompresses in one call."""
    code = frame.f_code
    if code.co_name not in ("__getitem__", "read_direct") or package_of(code.co_filename) != "h5py":
        return False
    node = _first_argument(frame)
    with suppress(Exception):  # such as from a group, or a closed file
        return type(node).__module__.startswith("h5py") and getattr(node, "compression", None) is not None
    return False


def _activity_of_call(callee: str, frame: FrameType) -> Activity | None:
    """The stage of loading that a compiled function stands for, if any."""
    site = site_of(frame)
    subscripts = [operator for operator in site.operators if operator.key]
    indexed = {path for subscript in subscripts for path in subscript.reads}
    if not indexed.issuperset(site.operator_reads):  # arithmetic came before the call, and may have taken the time
        return None
    for activity, pattern in _COMPILED_CALLS.items():
        if re.fullmatch(pattern, _last_word(callee)):
            return activity
    return None


@lru_cache(maxsize=4096)
def _match_loading_patterns(filename: str, function: str) -> Activity | None:
    path = filename.replace("\\", "/")
    text = f"{path}:{function}"
    for activity, patterns in _LOADING_PATTERNS.items():
        if any(re.search(pattern, text) for pattern in patterns):
            return activity
    return None
