"""Where Inductor and Triton keep compiled code, and a rerun's private view of that."""

from __future__ import annotations

import getpass
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

LINKING_S = 0.5  # a cache may be huge, or be the user's whole scratch space; the newest entries come first


def folders() -> dict[str, str]:
    """Each cache's folder, by the environment variable that sets it."""
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), f"torchinductor_{user}"),
        "TRITON_CACHE_DIR": Path(os.environ.get("TRITON_HOME", "~"), ".triton", "cache").expanduser(),
    }
    return {variable: os.environ.get(variable) or str(default) for variable, default in defaults.items()}


def real_folders() -> list[str]:
    """Those to which the compilers of the kernel's own process may write."""
    inductors_default = [str(path) for path in Path(tempfile.gettempdir()).glob("torchinductor_*")]
    return [*folders().values(), *inductors_default]


def private_folders(real: dict[str, str], parent: Path) -> dict[str, str]:
    """Return a folder under `parent` for each of the `real` caches."""
    return {variable: str(parent / variable.lower()) for variable in real}


def link_entries(real: dict[str, str], private: dict[str, str]) -> None:
    """Fill the private caches with links to the real ones' files, so that nothing is compiled a second time."""
    for variable, folder in real.items():
        _link_tree(Path(folder), Path(private[variable]), time.monotonic() + LINKING_S)


def _link_tree(real: Path, private: Path, deadline: float) -> None:
    with suppress(OSError):
        private.mkdir(parents=True, exist_ok=True)
        with os.scandir(real) as scan:
            entries = sorted(scan, key=lambda entry: entry.stat(follow_symlinks=False).st_mtime, reverse=True)
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                (private / entry.name).symlink_to(entry.path)
            elif entry.name != "locks" and time.monotonic() < deadline:
                _link_tree(Path(entry.path), private / entry.name, deadline)
