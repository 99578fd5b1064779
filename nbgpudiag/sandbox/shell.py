"""The IPython shell that a rerun's magics, such as `%run`, work in."""

from __future__ import annotations

import builtins
import subprocess
import sys
import types
from typing import Any

from nbgpudiag.runtime import halt
from nbgpudiag.runtime.patches import Patches
from nbgpudiag.sandbox.effects.scope import outside

# These set up a front end or measure, and have no part in a rerun.
_SKIPPED_MAGICS = ("matplotlib", "gui", "load_ext", "reload_ext", "unload_ext", "gpudiag", "store")


class ScriptFailed(BaseException):
    """Carries a script's error past `%run`, which would print it and go on."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


def current_shell() -> Any:
    """Return this process's IPython shell, or None. It does not import IPython."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def attach(main: types.ModuleType, patches: Patches, needed: bool) -> None:
    """Point the shell at the copy's variables. A process without a shell gets one only if it is `needed`."""
    if not hasattr(builtins, "display"):
        patches.set(builtins, "display", lambda *_, **__: None)
    shell = current_shell()
    if shell is None and needed:
        shell = _new_shell()
    if shell is None:
        return
    main.get_ipython = shell.get_ipython  # type: ignore[attr-defined]
    patches.set(shell, "user_module", main)
    patches.set(shell, "_user_ns" if "_user_ns" in vars(shell) else "user_ns", vars(main))
    patches.set(shell, "user_ns_hidden", {})
    patches.set(shell, "_main_mod_cache", {})  # `%run` empties and reuses the module of a script's last run
    patches.set(shell, "showtraceback", _raise_instead)
    patches.set(shell, "showsyntaxerror", _raise_instead)
    patches.set(shell, "system", _run_command)
    run_line_magic = shell.run_line_magic

    def run_known_magic(name: str, line: str, _stack_depth: int = 1) -> Any:
        if name in _SKIPPED_MAGICS or shell.find_line_magic(name) is None:
            return None
        return run_line_magic(name, line, _stack_depth + 1)

    patches.set(shell, "run_line_magic", run_known_magic)


def _new_shell() -> Any:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    main = sys.modules["__main__"]
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    sys.modules["__main__"] = main
    return shell


def _run_command(command: str) -> None:
    """A `!` line. IPython's own would fork a terminal, which hides the program's name."""
    subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, check=False)


def _raise_instead(*_: Any, **__: Any) -> None:
    error = sys.exc_info()[1]
    if isinstance(error, Exception | SystemExit):
        error = ScriptFailed(error)
    if error is not None:
        with outside():
            halt.unwind(error)
