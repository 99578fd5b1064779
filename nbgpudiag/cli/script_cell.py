"""A script as the cell that what-ifs rerun: one `%run` line, with no variables before it."""

from __future__ import annotations

import io
import linecache
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from nbgpudiag.sandbox.program import Program

NAME = "the command line"
_FILENAME = "<nbgpudiag command line>"


class ScriptCell:
    """A `RerunnableCell` that runs the script from its start, with these arguments."""

    def __init__(self, script: Path, arguments: list[str]) -> None:
        command = shlex.join([str(script), *arguments])
        escaped = re.sub(r"[${}]", r"\g<0>\g<0>", command)  # IPython would expand `$name` and `{name}`
        line = f"-G {escaped}"  # without expanding wildcards, which the shell has done
        self.source = f"get_ipython().run_line_magic('run', {line!r})\n"
        self.program = Program((compile(self.source, _FILENAME, "exec", dont_inherit=True),))
        self.namespace: dict[str, Any] = {"__name__": "__main__"}
        linecache.cache[_FILENAME] = (len(self.source), None, [self.source], _FILENAME)

    @contextmanager
    def quiet(self) -> Iterator[None]:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield

    def names(self) -> dict[str, str]:
        return {_FILENAME: NAME}

    def sources(self) -> dict[str, str]:
        return {NAME: self.source}
