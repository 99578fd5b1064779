"""Loads a fresh copy from the file that `copy` wrote."""

from __future__ import annotations

import builtins
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import torch

from nbgpudiag.sandbox.copying import load_context
from nbgpudiag.sandbox.copying.buffers import BufferReader
from nbgpudiag.sandbox.copying.file_format import EntryKind, Manifest, collector_paused, not_copied
from nbgpudiag.sandbox.copying.load_context import LoadContext
from nbgpudiag.sandbox.exceptions import NeedsKernel, NoRoom, Refused
from nbgpudiag.sandbox.program import Program
from nbgpudiag.sandbox.state import contents
from nbgpudiag.sandbox.state.library_state import LibraryState


@dataclass(frozen=True)
class LoadedCopy:
    """One fresh copy."""

    context: LoadContext
    program: Program
    values: dict[str, Any]
    libraries: LibraryState


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            found = super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            variable = load_context.current.get().variable
            raise NeedsKernel(f"`{variable}` needs {module}.{name}, which another process cannot import") from error
        return load_context.current.get().redirected(found)


def load(file: IO[bytes], manifest: Manifest, shared: list[Any], redirected: Callable[[Any], Any]) -> LoadedCopy:
    """Load a copy, and make its notebook this process's `__main__`."""
    context = LoadContext(BufferReader(file, manifest.layout), shared, redirected)
    vars(context.main)["__builtins__"] = builtins
    sys.modules["__main__"] = context.main
    found: dict[EntryKind, dict[str, Any]] = {"variable": vars(context.main)}
    token = load_context.current.set(context)
    try:
        with collector_paused():
            for kind, name, value in _entries(context):
                if kind == "contents":
                    contents.fill(*value)
                else:
                    found.setdefault(kind, {})[name] = value
            for step in context.last_steps:
                step()
    except Refused:
        raise
    except torch.cuda.OutOfMemoryError:
        raise NoRoom("The GPU has no room for a copy of the tensors that the cell uses. Free some memory.") from None
    except Exception as error:
        raise not_copied(context.variable or "a variable", error) from error
    finally:
        load_context.current.reset(token)
    [program] = found["program"].values()
    [libraries] = found["libraries"].values()
    return LoadedCopy(context, program, found.get("value", {}), libraries)


def _entries(context: LoadContext) -> Iterator[tuple[EntryKind, str, Any]]:
    unpickler = _Unpickler(context.buffers.memory)
    while True:
        kind, context.variable = unpickler.load()
        if kind == "end":
            return
        yield kind, context.variable, unpickler.load()
