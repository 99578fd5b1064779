"""Reading the names that a trace gives to Python frames: whose code a frame runs, and which stage of loading it is."""

from __future__ import annotations

import re
import sys
from functools import lru_cache

from nbgpudiag import frameworks
from nbgpudiag.record.model import Location
from nbgpudiag.record.vocabulary import Activity
from nbgpudiag.runtime import user_code

_CACHED_NAMES = 8192  # a trace repeats a few thousand names up to millions of times

# "train.py(12): fit" or "train.py:12". The bounds on length keep matching fast whatever the file holds.
_FRAME = re.compile(
    r"""
    (?P<file> [^<].{0,1000}? | <ipython.{0,100}? )
    ( \( (?P<line>\d{1,9}) \):[ ].* | :(?P<calling_line>\d{1,9}) )
    """,
    re.VERBOSE,
)
_ANY_PYTHONS_FOLDER = re.compile(r"-packages/|/lib/python\d")
_LIBRARY_NAMES = frozenset(
    {
        *sys.stdlib_module_names,
        *frameworks.all_packages(),
        user_code.OURS,
        *("torch", "torchvision", "torchaudio", "torchmetrics", "torchdata", "triton", "timm"),
        *("numpy", "scipy", "pandas", "sklearn", "PIL", "cv2", "albumentations", "h5py", "pyarrow", "fsspec"),
        *("matplotlib", "tqdm", "wandb", "mlflow", "tensorboard"),
        *("IPython", "ipykernel", "ipykernel_launcher", "traitlets", "tornado", "zmq", "typing_extensions"),
    }
)
# A frame has the first activity whose pattern is found in its name.
_ACTIVITY_PATTERNS = {
    Activity.WAIT_FOR_WORKERS: r"dataloader\.py\(\d+\): _get_data",
    Activity.START_WORKERS: r"multiprocessing/process\.py\(\d+\): start",
    Activity.COLLATE: r"_utils/collate\.py",
    Activity.PIN: r"_utils/pin_memory\.py",
    Activity.SAMPLER: r"data/sampler\.py",
    Activity.TRANSFORMS: r"torchvision/transforms/|albumentations/",
    Activity.DECODE: r"PIL/|torchvision/io/|built-in function imread",
    Activity.READ: r"built-in (function open|method read)",
}


@lru_cache(maxsize=_CACHED_NAMES)
def user_location(frame_name: str) -> Location | None:
    """Return a frame's line if it is in the user's code, or else None. A trace does not hold the line's source."""
    match = _FRAME.fullmatch(frame_name)
    if match is None or not _is_users_traced_file(match["file"]):
        return None
    line = int(match["line"] or match["calling_line"])
    return Location(match["file"], line, source="")


@lru_cache(maxsize=_CACHED_NAMES)
def loading_activity(frame_name: str) -> Activity:
    """Return the stage of loading that a frame belongs to, or `OWN_WORK` if it belongs to none."""
    name = frame_name.replace("\\", "/")
    for activity, pattern in _ACTIVITY_PATTERNS.items():
        if re.search(pattern, name):
            return activity
    return Activity.OWN_WORK


def _is_users_traced_file(filename: str) -> bool:
    """Apply `user_code`'s definition, with two additions for the ways in which a trace's file names differ."""
    path = filename.replace("\\", "/")
    # The trace may come from another machine, whose Python is installed elsewhere.
    if _ANY_PYTHONS_FOLDER.search(path):
        return False
    # The profiler cuts `sys.path` off a file's name, which leaves only the first folder to tell a library by.
    first_part, _, _ = path.partition("/")
    if first_part.removesuffix(".py") in _LIBRARY_NAMES:
        return False
    return user_code.is_users_file(filename)
