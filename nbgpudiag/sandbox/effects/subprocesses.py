"""Which other programs a rerun may start: compilers, and those that only look at the machine."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import PurePath
from typing import Any

from nbgpudiag import frameworks
from nbgpudiag.sandbox.callers import called_by_library
from nbgpudiag.sandbox.effects.file_overlay import COMPILERS
from nbgpudiag.sandbox.effects.scope import refuse, users_line

# Each audit event, and the place of the command among its arguments.
EVENTS = {
    "subprocess.Popen": 1,
    "os.system": 0,
    "os.exec": 1,
    "os.posix_spawn": 1,
    "os.spawn": 2,
    "os.startfile": 0,
    "os.forkpty": None,
}
_TRUSTED_CALLERS = (
    *COMPILERS,
    *("platform", "ctypes.util", "matplotlib.font_manager", "torch.utils.collect_env", "cpuinfo", "numpy.testing"),
    *frameworks.machine_probing_modules(),
)
_READ_ONLY = re.compile(
    r"(ls|df|du|free|uname|lscpu|nproc|pwd|echo|cat|head|tail|wc|grep|which|whoami|uptime)( .*)?|date|hostname"
    r"|nvidia-smi( (-L|-q|--list-gpus|--query\S*|--format\S*|--id=\S+|-i \S+|topo -m))*"
    r"|git (rev-parse|describe|version)( .*)?"
)
_SHELLS = ("sh", "bash", "dash")
_LONGEST_NAME = 60  # characters of a program's name, so that the refusal stays readable


def check(event: str, arguments: tuple[Any, ...]) -> None:
    """Refuse the rerun unless the program is harmless."""
    place = EVENTS[event]
    command = "" if place is None else _as_text(arguments[place])
    if called_by_library(_TRUSTED_CALLERS) or _only_reads(command):
        return
    words = command.split()
    program = f" ({words[0][:_LONGEST_NAME]})" if words else ""
    refuse(
        f"{users_line()} starts a subprocess{program}, and what another program does cannot be redirected. "
        "Move that line to a cell of its own."
    )


def _as_text(command: Any) -> str:
    """Return a command as a shell's line. Of `sh -c LINE`, that is just the line."""
    if isinstance(command, str | bytes | os.PathLike):
        return os.fsdecode(command)
    words = [os.fsdecode(word) for word in command] or [""]
    program = PurePath(words[0]).name
    if program in _SHELLS and len(words) == 3 and words[1] == "-c":
        return words[2]
    return shlex.join([program, *words[1:]])


def _only_reads(command: str) -> bool:
    """A pipeline of such programs counts, and nothing with a redirection or a second command."""
    if re.search(r"[;&<>`$\n]", command):
        return False
    return all(_READ_ONLY.fullmatch(part.strip()) for part in command.split("|"))
