"""Puts the redirects and guards in place, and takes them away again."""

from __future__ import annotations

import atexit
import builtins
import functools
import getpass
import os
import re
import signal
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import wrapt

from nbgpudiag.runtime.patches import Patches
from nbgpudiag.sandbox.effects import file_functions, loggers, native_files, network, subprocesses
from nbgpudiag.sandbox.effects.file_overlay import COMPILERS, WRITING, FileView, Overlay
from nbgpudiag.sandbox.effects.scope import Scope, call_outside, divert, inside, refuse, users_line
from nbgpudiag.sandbox.scratch import Scratch
from nbgpudiag.sandbox.user_objects import called_by_library, is_users

Function = Callable[..., Any]
_TWO_PATHS = ("os.rename", "os.link", "os.symlink")
_ONE_PATH = ("remove", "mkdir", "rmdir", "truncate", "chmod", "chown", "utime", "setxattr", "removexattr")
_FILE_EVENTS = {"open", *_TWO_PATHS, *(f"os.{name}" for name in _ONE_PATH)}
_WATCHED_EVENTS = {*_FILE_EVENTS, *subprocesses.EVENTS, "socket.connect"}
# They define the originals, which the import system and the overlay call directly.
_UNTOUCHED = ("posix", "nt", "_io", "_sqlite3", file_functions.__name__)
_COVERED_MODULES = sorted(
    {native.module for native in native_files.NATIVE_FILES} | {logger.module for logger in loggers.LOGGERS}
)
# Some versions of pathlib and glob keep file functions in a class.
_CLASSES_WITH_FUNCTIONS = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"), ("glob", "_Globber"))


class Containment:
    """While it is open, the thread that opened it and all that start from there are inside a rerun.

    `compiler_caches` is empty in a process of the rerun's own, which has private ones. `ports` are the TCP ports
    that the system lets it connect to, or None for all.
    """

    active: Containment | None = None

    def __init__(self, scratch: Scratch, compiler_caches: list[str], ports: Collection[int] | None) -> None:
        self.scratch = scratch
        self.overlay = Overlay(scratch, compiler_caches)
        self._has_private_caches = not compiler_caches
        self._ports = ports
        self._patches = Patches()
        self._diverted: dict[int, tuple[Function, Function]] = {}  # original and replacement, by the original's id
        self._covered: set[str] = set()
        self._assigned: list[tuple[dict[Any, Any], Any, Any, Any]] = []

    def open(self, is_owner: bool = True) -> None:
        self.scope = Scope(self.scratch.folder, self.redirected, is_owner)
        Scope.current = self.scope
        Containment.active = self
        for original, instead in file_functions.replacements(self.overlay).items():
            self._divert_everywhere(original, instead)
        for prompt in (builtins.input, getpass.getpass):
            self._divert_everywhere(prompt, _refuse_input)
        network.install(self.replace)
        self._redirect_temporary_files()
        self._disarm_later_work()
        for name in _COVERED_MODULES:
            if name in sys.modules:
                self._cover(name)
        self._swap_references()
        _install_hooks()

    def close(self) -> None:
        """Safe to repeat."""
        Containment.active = None
        Scope.current = None
        self._patches.undo()
        while self._assigned:
            variables, name, before, ours = self._assigned.pop()
            if variables.get(name) is ours:
                variables[name] = before
        self._diverted.clear()
        self._covered.clear()

    def replace(self, owner: Any, name: str, instead: Function) -> None:
        """Until this closes, the rerun's threads call `instead`."""
        self._patches.set(owner, name, divert(getattr(owner, name), instead))

    def redirected(self, function: Any) -> Any:
        """The form of a function that a rerun must use."""
        pair = self._diverted.get(id(function))
        return pair[1] if pair else function

    def for_new_process(self) -> object:
        return _ContainOnArrival(self.scratch, self.overlay.view, self._ports)

    def _divert_everywhere(self, original: Function, instead: Function) -> None:
        if id(original) not in self._diverted and not any(original is ours for _, ours in self._diverted.values()):
            self._diverted[id(original)] = original, divert(original, instead)

    def _redirect_temporary_files(self) -> None:
        """They must be real, as other programs are handed their names. The cell still sees the true TMPDIR."""
        folder = str(self.scratch.temporary)
        if self._has_private_caches:  # under confinement `tempfile` would find no folder that it can write to
            tempfile.tempdir = str(self.scratch.folder.parent)
        real = tempfile.gettempdir()
        start: Function = subprocess.Popen.__init__

        def temporary_folder() -> str:
            by_tempfile = sys._getframe(2).f_globals is vars(tempfile)
            return folder if by_tempfile or (self._has_private_caches and called_by_library(COMPILERS)) else real

        def start_program(process: Any, *args: Any, env: Any = None, **kwargs: Any) -> None:
            start(process, *args, env={**(os.environ if env is None else env), "TMPDIR": folder}, **kwargs)

        self.replace(tempfile, "gettempdir", temporary_folder)
        if self._has_private_caches:  # in the kernel a compiler's workers outlive the rerun, and need no such folder
            self.replace(subprocess.Popen, "__init__", start_program)

    def _disarm_later_work(self) -> None:
        """An exit handler would save the rerun's model when the kernel ends, and an alarm would outlive the rerun."""
        register = atexit.register

        def register_if_a_librarys(function: Function, *args: Any, **kwargs: Any) -> Function:
            module = getattr(getattr(function, "func", function), "__module__", None)
            return function if is_users(module) else register(function, *args, **kwargs)

        self.replace(atexit, "register", register_if_a_librarys)
        if hasattr(signal, "setitimer"):
            self._divert_everywhere(signal.alarm, lambda _: 0)
            self._divert_everywhere(signal.setitimer, lambda *_: (0.0, 0.0))

    def cover_new_module(self, name: str) -> None:
        if name not in self._covered:
            self._cover(name)
            self._swap_references(package=name.partition(".")[0])

    def _cover(self, name: str) -> None:
        """Redirect one library module's native writers, and silence its loggers."""
        self._covered.add(name)
        for native in native_files.NATIVE_FILES:
            parent, _, function = native.function.rpartition(".")
            owner = _find(name, parent) if native.module == name else None
            if original := getattr(owner, function, None):
                self._divert_member(owner, function, native_files.redirected(native, original, self.overlay))
        for logger in loggers.LOGGERS:
            owner = _find(name, logger.owner) if logger.module == name else None
            for function, value in list(vars(owner).items()) if owner else ():
                if re.fullmatch(logger.functions, function) and callable(value):
                    self._divert_member(owner, function, loggers.silent(function))
        if name == "wandb":
            wandb = sys.modules[name]
            self._divert_member(wandb, "init", loggers.wandb_init(functools.partial(self._assign, vars(wandb))))

    def _divert_member(self, owner: Any, name: str, instead: Function) -> None:
        if isinstance(owner, type):
            self.replace(owner, name, instead)
        else:
            self._divert_everywhere(getattr(owner, name), instead)

    def _swap_references(self, package: str = "") -> None:
        """Replace the diverted functions wherever a module holds them, as after `from os import remove`."""
        modules = [module for name, module in sys.modules.copy().items() if _is_searched(name, module, package)]
        tables = [object.__getattribute__(module, "__dict__") for module in modules]
        tables.append(_find("numpy.lib._datasource", "_file_openers._file_openers") or {})  # for `np.savetxt`
        for table in tables:
            if not self._diverted.keys().isdisjoint(map(id, list(table.values()))):
                for name, value in list(table.items()):
                    if id(value) in self._diverted:
                        self._assign(table, name, self.redirected(value))
        for module, name in _CLASSES_WITH_FUNCTIONS:
            owner = _find(module, name)
            for attribute, member in list(vars(owner).items()) if owner else ():
                function = getattr(member, "__func__", member)
                if id(function) in self._diverted:
                    self._patches.set(owner, attribute, staticmethod(self.redirected(function)))

    def _assign(self, variables: dict[Any, Any], name: Any, value: Any) -> None:
        self._assigned.append((variables, name, variables.get(name), value))
        variables[name] = value

    def check(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit event of the rerun's. A change to a file that gets here went round the overlay."""
        if event in subprocesses.EVENTS:
            subprocesses.check(event, arguments)
        elif event == "socket.connect":
            network.check_connection(*arguments, self._ports, str(self.scratch.folder))  # type: ignore[call-arg]
        elif event != "open" or arguments[2] & WRITING:
            for path in arguments[:2] if event in _TWO_PATHS else arguments[:1]:
                if not call_outside(self.overlay.allows, path) and not called_by_library(("importlib",)):
                    refuse(
                        f"{users_line()} changes {os.fsdecode(path)} in a way that cannot be redirected ({event}). "
                        "Use the ordinary `open`, `os` or `pathlib` calls, or move that line to a cell of its own."
                    )


def _is_searched(name: str, module: Any, package: str) -> bool:
    is_module = issubclass(type(module), types.ModuleType)
    return is_module and name.startswith(package) and name not in _UNTOUCHED and name != "__main__"


def _find(module: str, path: str) -> Any:
    """An attribute of an imported module by its dotted name, or None."""
    found = sys.modules.get(module)
    for name in filter(None, path.split(".")):
        found = getattr(found, name, None)
    return found


def _refuse_input(*_: Any, **__: Any) -> None:
    refuse(f"{users_line()} asks for input, and nobody can answer a rerun. Ask in an earlier cell.")


@functools.cache
def _install_hooks() -> None:
    """They cannot be removed, so they come with the first rerun and lie idle between reruns."""
    sys.addaudithook(_audit)
    for name in _COVERED_MODULES:
        wrapt.register_post_import_hook(functools.partial(_after_import, name), name)


def _after_import(name: str, _: types.ModuleType) -> None:
    if Containment.active:
        Containment.active.cover_new_module(name)


def _audit(event: str, arguments: tuple[Any, ...], owner: type[Containment] = Containment) -> None:
    """It is still called when Python's exit has cleared this module's globals, hence `owner`."""
    if owner.active and event in _WATCHED_EVENTS and inside():
        owner.active.check(event, arguments)


@dataclass(frozen=True)
class _ContainOnArrival:
    """Contains the process that unpickles it: a worker that is spawned inherits no patches."""

    scratch: Scratch
    view: FileView
    ports: Collection[int] | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _contain_this_process, (self.scratch, self.view, self.ports)


def _contain_this_process(scratch: Scratch, view: FileView, ports: Collection[int] | None) -> None:
    if Containment.active is None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        containment = Containment(scratch, [], ports)
        containment.overlay.view = view
        containment.open(is_owner=False)
