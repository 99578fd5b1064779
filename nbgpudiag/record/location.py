"""A place in the user's code. It has a file of its own, since every part of a record may point to one."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A line of the user's own code. `file` is "Cell 4" for a notebook cell, or else a path."""

    file: str
    line: int
    source: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"
