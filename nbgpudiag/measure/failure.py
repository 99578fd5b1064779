"""Describing the exception that ended the user's code, and recognizing a lack of GPU memory in it."""

from __future__ import annotations

import dis
import re
import traceback
from types import FrameType
from typing import NamedTuple

from nbgpudiag.errors import MAX_CHARS, QuotedError, describe_error, find_quoted, message_of
from nbgpudiag.record.model import Failure, Location
from nbgpudiag.runtime import passive, user_code

MAX_WRAPPED = 32  # errors within one another; this also ends a cycle

# As PyTorch's allocators word it.
_SIZE = r"(\d+(?:\.\d+)?) (bytes|KiB|MiB|GiB)"
_REQUESTED = re.compile(rf"[Tt]ried to allocate {_SIZE}")
_ALLOCATED = re.compile(rf"{_SIZE} is allocated by PyTorch")
_CACHED = re.compile(rf"{_SIZE} is reserved by PyTorch but unallocated")
_TOTAL = re.compile(rf"total capac\w+ of {_SIZE}")
_FREE = re.compile(rf"of which {_SIZE} is free")
_GPU = re.compile(r"GPU (\d+) has a total")
_UNIT_BYTES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}

_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP)( (driver )?error:)? out of memory|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|CU[A-Z]+_(STATUS_)?(ALLOC|INTERNAL_ERROR_DEVICE_ALLOCATION)_FAILED|^OutOfMemoryError(?!.*CPUAllocator)"
)
# cuBLAS and cuDNN say this when they cannot allocate, but also for other reasons.
_PERHAPS_OUT_OF_MEMORY = re.compile(
    r"CU(BLAS|DNN)_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)|unable to find (an engine|a valid cuDNN algorithm)",
    re.IGNORECASE,
)

# The phase that a frame of each PyTorch module stands for. The first that occurs in a traceback wins, since a
# transform in a DataLoader is a module too, checkpointing runs modules in the backward pass, and so on.
_PHASE_OF_MODULE = (
    ("torch.utils.data.", "data"),
    ("torch.autograd.graph", "backward"),
    ("torch.nn.modules.", "forward"),
    ("torch.optim.", "optimizer"),
)
_MODULE_FILE = "torch.nn.modules.module"
_QUOTED_FRAME = re.compile(r'^  File "(.+)", line (\d+), in ', re.MULTILINE)


class AllocatorFigures(NamedTuple):
    """What PyTorch's message says of the moment of the failure. Each is None if it does not say."""

    gpu: int | None
    total_bytes: int | None
    free_bytes: int | None
    allocated_bytes: int | None
    cached_bytes: int | None


def describe_failure(error: BaseException) -> Failure:
    """Plain data that keeps neither the traceback nor any variable of the user's alive.

    If the error wraps a lack of GPU memory, the place and the size are those of the wrapped error.
    """
    message = message_of(error)
    quoted = find_quoted(message)
    cause = find_out_of_memory(error)
    frames = frames_of(error, cause)
    return Failure(
        type=type(error).__name__,
        message=(quoted.message if quoted else message)[:MAX_CHARS],
        phase=_phase(frames),
        location=_quoted_line(quoted) or user_code.raised_at(cause or error) or user_code.raised_at(error),
        requested_bytes=_read_size(_REQUESTED, describe_error(cause or error)),
        out_of_memory=cause is not None,
        called_at=_find_model_call(cause or error),
    )


def _quoted_line(quoted: QuotedError | None) -> Location | None:
    """The innermost line of the user's in a worker's traceback."""
    frames = _QUOTED_FRAME.findall(quoted.frames) if quoted else []
    for filename, number in reversed(frames):
        if user_code.is_users_file(filename):
            return user_code.location((filename, int(number)))
    return None


def find_out_of_memory(error: BaseException, *, card_is_full: bool = False) -> BaseException | None:
    """The innermost error, among this one and those that it wraps, that says that the GPU's memory ran out."""
    chain = [error]
    for wrapper in chain:
        if len(chain) < MAX_WRAPPED:
            chain += _wrapped_by(wrapper)
    for candidate in reversed(chain):
        text = describe_error(candidate)
        if _OUT_OF_MEMORY.search(text) or (card_is_full and _PERHAPS_OUT_OF_MEMORY.search(text)):
            return candidate
    return None


def _wrapped_by(error: BaseException) -> list[BaseException]:
    """An error that merely happened while another was handled, such as a typo in the handler, does not wrap it."""
    members = passive.attribute(error, "exceptions")  # of an ExceptionGroup
    wrapped = [*members] if type(members) is tuple else []
    wrapped.append(error.__cause__ or (error.__context__ if _was_raised_by_statement(error) else None))
    return [inner for inner in wrapped if isinstance(inner, BaseException)]


def _was_raised_by_statement(error: BaseException) -> bool:
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry is None:
        return False
    bytecode = entry.tb_frame.f_code.co_code  # empty for Cython's frames in Python 3.10
    return 0 <= entry.tb_lasti < len(bytecode) and dis.opname[bytecode[entry.tb_lasti]] == "RAISE_VARARGS"


def read_figures(error: BaseException) -> AllocatorFigures:
    """Read the allocator's state from an out-of-memory error's message."""
    message = describe_error(error)
    gpu = _GPU.search(message)
    return AllocatorFigures(
        gpu=int(gpu[1]) if gpu else None,
        total_bytes=_read_size(_TOTAL, message),
        free_bytes=_read_size(_FREE, message),
        allocated_bytes=_read_size(_ALLOCATED, message),
        cached_bytes=_read_size(_CACHED, message),
    )


def frames_of(error: BaseException, cause: BaseException | None) -> list[FrameType]:
    """The frames of an error and then those of the one that it wraps, each outermost first."""
    entries = [*traceback.walk_tb(error.__traceback__), *traceback.walk_tb(cause.__traceback__ if cause else None)]
    return list(dict.fromkeys(frame for frame, _ in entries))


def is_module_call(frame: FrameType) -> bool:
    """Whether this is the frame with which a module's call begins. Its `args` and `kwargs` are the inputs."""
    return frame.f_code.co_name == "_wrapped_call_impl" and frame.f_globals.get("__name__") == _MODULE_FILE


def _find_model_call(error: BaseException) -> Location | None:
    line = None
    for frame, number in traceback.walk_tb(error.__traceback__):
        if is_module_call(frame):
            return user_code.location(line)
        if number and user_code.is_users_file(frame.f_code.co_filename):
            line = (frame.f_code.co_filename, number)
    return None


def _phase(frames: list[FrameType]) -> str | None:
    modules = {str(frame.f_globals.get("__name__")) for frame in frames}
    functions = {frame.f_code.co_name for frame in frames if frame.f_globals.get("__name__") == _MODULE_FILE}
    if "_apply" in functions:  # as in `model.cuda()`
        return "transfer"
    calls_module = any(is_module_call(frame) or frame.f_code.co_name == "forward" for frame in frames)
    for prefix, phase in _PHASE_OF_MODULE:
        is_constructor = phase == "forward" and not calls_module
        if any(module.startswith(prefix) for module in modules) and not is_constructor:
            return phase
    return None


def _read_size(pattern: re.Pattern[str], message: str) -> int | None:
    match = pattern.search(message)
    if match is None:
        return None
    amount, unit = match.groups()
    return round(float(amount) * _UNIT_BYTES[unit])
