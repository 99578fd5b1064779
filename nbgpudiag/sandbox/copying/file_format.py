"""What the side that writes a copy and the side that loads it agree on.

The file starts with a series of pickles that share their objects. They come in pairs: an entry's kind and name, and
then its value. The memory of the tensors and arrays follows; see `buffers`.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from nbgpudiag.errors import describe_error
from nbgpudiag.sandbox.copying.buffers import FileLayout
from nbgpudiag.sandbox.exceptions import Refused
from nbgpudiag.sandbox.state.settings import Settings

EntryKind = Literal[
    "program",  # the cell's compiled statements
    "value",  # one that a what-if brings along
    "variable",  # of the notebook
    "module",  # of the user's, which the cell imports
    "libraries",  # the LibraryState
    "contents",  # an object of an earlier entry, and what to fill it with
    "end",  # has no value
]


@dataclass(frozen=True)
class Manifest:
    """What a process needs besides the file to load the copy."""

    layout: FileLayout
    settings: Settings
    cells: dict[str, tuple[str, list[str]]]  # each cell's name and lines, by its file name
    uses_shell: bool
    unshared: dict[str, str]  # the classes that got a placeholder, each with a variable


def not_copied(variable: str, error: Exception) -> Refused:
    """Return the refusal for a variable that could not be written or loaded."""
    return Refused(f"`{variable}` could not be copied ({describe_error(error)}). Make it inside the cell.")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn garbage collection off. Making a million containers would start it again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
