"""Which of the notebook's variables belong to the measured code, and which an earlier cell has left behind."""

from __future__ import annotations

import dis
import linecache
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from nbgpudiag.measure.memory.walk import COLLECTIONS, length
from nbgpudiag.runtime import passive, shell_memory, source_copy, user_code


class CellVariables:
    """The names that the measured code uses. Make it where the measurement starts. It keeps no value alive."""

    def __init__(self, frame: FrameType) -> None:
        self.namespace = shell_memory.main_namespace()
        self.filenames: dict[str, None] = {}  # of the user's code that was seen to run, as an ordered set
        self.start_lengths = {
            name: length(value) for name, value in self.namespace.copy().items() if passive.is_a(value, COLLECTIONS)
        }
        self._start_ids = {name: id(value) for name, value in self.namespace.copy().items()}
        self._begun = {running.f_code.co_filename for running in user_code.user_frames(frame)}
        self._named: set[str] = set()
        self._replaced: set[str] = set()  # assigned before they are read, so their old values are of no use

    def follow(self, frames: Iterable[FrameType]) -> None:
        """Add the names in the code of the user's frames. At the top level, that is the whole cell or script."""
        for frame in frames:
            filename = frame.f_code.co_filename
            if not user_code.is_users_file(filename):
                continue
            self.add_code(frame.f_code)
            is_top_level = frame.f_code.co_name == "<module>"
            if is_top_level and filename not in self.filenames and (code := _compile(filename)):
                self.add_code(code)
                if filename not in self._begun:  # or else it may have assigned them before the measurement
                    self._replaced.update(_assigned_first(code))
            if is_top_level:
                self.filenames[filename] = None

    def add_code(self, code: CodeType) -> None:
        """Add the names in a function that the measured code can reach."""
        self._named.update(code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self.add_code(constant)

    def in_use(self, *, in_first_step: bool) -> dict[str, Any]:
        """The variables that the measured code has assigned, or names. All of them, if none of its code was seen.

        Later than the first step, a new value may have come to lie at the old one's address.
        """
        variables = shell_memory.users_variables(self.namespace)
        if not self._named:
            return variables
        needed = self._named - self._replaced if in_first_step else self._named
        return {
            name: value for name, value in variables.items() if name in needed or id(value) != self._start_ids.get(name)
        }


def _compile(filename: str) -> CodeType | None:
    """The code of a whole cell or file. IPython runs one statement at a time, so a frame's own code has only that."""
    try:
        return source_copy.compile_module("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return None


def _assigned_first(code: CodeType) -> Iterator[str]:
    mentioned = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith(("_NAME", "_GLOBAL")) and instruction.argval not in mentioned:
            mentioned.add(instruction.argval)
            if instruction.opname.startswith("STORE"):
                yield instruction.argval
