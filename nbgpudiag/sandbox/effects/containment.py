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
from typing import Any, NamedTuple

import wrapt

from nbgpudiag.runtime.patches import Patches
from nbgpudiag.runtime.user_code import is_users_module
from nbgpudiag.sandbox.callers import called_by_library
from nbgpudiag.sandbox.effects import file_functions, loggers, native_files, network, subprocesses
from nbgpudiag.sandbox.effects.file_overlay import COMPILERS, WRITING, FileView, Overlay
from nbgpudiag.sandbox.effects.scope import Scope, call_outside, divert, inside, refuse, users_line
from nbgpudiag.sandbox.scratch import Scratch

Function = Callable[..., Any]
_EVENTS_WITH_TWO_PATHS = ("os.rename", "os.link", "os.symlink")
_CALLS_WITH_ONE_PATH = ("remove", "mkdir", "rmdir", "truncate", "chmod", "chown", "utime", "setxattr", "removexattr")
_FILE_EVENTS = {"open", *_EVENTS_WITH_TWO_PATHS, *(f"os.{name}" for name in _CALLS_WITH_ONE_PATH)}
_WATCHED_EVENTS = {*_FILE_EVENTS, *subprocesses.EVENTS, *network.ADDRESS_EVENTS}
# They define the originals, which the import system and the overlay call directly.
_UNTOUCHED = ("posix", "nt", "_io", "_sqlite3", file_functions.__name__)
_COVERED_MODULES = sorted(
    {native.module for native in native_files.NATIVE_FILES} | {logger.module for logger in loggers.LOGGERS}
)
# Some versions of pathlib and glob keep file functions in a class.
_CLASSES_WITH_FUNCTIONS = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"), ("glob", "_Globber"))


class _Diversion(NamedTuple):
    original: Function
    replacement: Function


class _Assignment(NamedTuple):
    """An entry of a module's variables, or of another dict, that was replaced."""

    variables: dict[Any, Any]
    name: Any
    before: Any
    ours: Any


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
        self._diverted: dict[int, _Diversion] = {}  # by the original's id
        self._covered: set[str] = set()  # modules, by name
        self._assigned: list[_Assignment] = []

    def open(self, is_owner: bool = True) -> None:
        """Put all redirects and guards in place. A process that the rerun has started is not the owner."""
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
        """Undo `open`. Safe to repeat."""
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
        diversion = self._diverted.get(id(function))
        return diversion.replacement if diversion else function

    def for_new_process(self) -> object:
        """Return an object that contains the process which unpickles it."""
        return _ContainWhenUnpickled(self.scratch, self.overlay.view, self._ports)

    def _divert_everywhere(self, original: Function, instead: Function) -> None:
        """Plan to replace a function in every module that holds it, which `_swap_references` then does."""
        is_ours = any(original is diversion.replacement for diversion in self._diverted.values())
        if id(original) not in self._diverted and not is_ours:
            self._diverted[id(original)] = _Diversion(original, divert(original, instead))

    def _redirect_temporary_files(self) -> None:
        """They must be real, as other programs are handed their names. The cell still sees the true TMPDIR."""
        folder = str(self.scratch.temporary)
        if self._has_private_caches:  # under confinement `tempfile` would find no folder that it can write to
            tempfile.tempdir = str(self.scratch.folder.parent)
        real = tempfile.gettempdir()
        start: Function = subprocess.Popen.__init__

        def temporary_folder() -> str:
            caller = sys._getframe(2)  # past the wrapper from `divert`
            if caller.f_globals is vars(tempfile):
                return folder
            if self._has_private_caches and called_by_library(COMPILERS):
                return folder
            return real

        def start_program(process: Any, *args: Any, env: Any = None, **kwargs: Any) -> None:
            environment = os.environ if env is None else env
            start(process, *args, env={**environment, "TMPDIR": folder}, **kwargs)

        self.replace(tempfile, "gettempdir", temporary_folder)
        if self._has_private_caches:  # in the kernel a compiler's workers outlive the rerun, and need no such folder
            self.replace(subprocess.Popen, "__init__", start_program)

    def _disarm_later_work(self) -> None:
        """An exit handler would save the rerun's model when the kernel ends, and an alarm would outlive the rerun."""
        register = atexit.register

        def register_if_a_librarys(function: Function, *args: Any, **kwargs: Any) -> Function:
            without_partial = getattr(function, "func", function)
            if is_users_module(getattr(without_partial, "__module__", None)):
                return function
            return register(function, *args, **kwargs)

        self.replace(atexit, "register", register_if_a_librarys)
        if hasattr(signal, "setitimer"):
            self._divert_everywhere(signal.alarm, lambda _: 0)
            self._divert_everywhere(signal.setitimer, lambda *_: (0.0, 0.0))

    def cover_new_module(self, name: str) -> None:
        """Cover a library's module that the rerun has just imported."""
        if name not in self._covered:
            self._cover(name)
            self._swap_references(package=name.partition(".")[0])

    def _cover(self, name: str) -> None:
        """Redirect one library module's native writers, and silence its loggers."""
        self._covered.add(name)
        for native in native_files.NATIVE_FILES:
            if native.module == name:
                self._redirect_native_file(native)
        for logger in loggers.LOGGERS:
            if logger.module == name:
                self._silence(logger)
        if name == "wandb":
            wandb = sys.modules[name]
            assign = functools.partial(self._assign, vars(wandb))
            self._divert_member(wandb, "init", loggers.wandb_init(assign))

    def _redirect_native_file(self, native: native_files.NativeFile) -> None:
        owner_path, _, name = native.function.rpartition(".")
        owner = _find(native.module, owner_path)
        if original := getattr(owner, name, None):
            self._divert_member(owner, name, native_files.redirected(native, original, self.overlay))

    def _silence(self, logger: loggers.Logger) -> None:
        owner = _find(logger.module, logger.owner)
        if not owner:
            return
        for name, member in list(vars(owner).items()):
            if re.fullmatch(logger.functions, name) and callable(member):
                self._divert_member(owner, name, loggers.silent(name))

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
            self._swap_in_table(table)
        for module, name in _CLASSES_WITH_FUNCTIONS:
            if cls := _find(module, name):
                self._swap_in_class(cls)

    def _swap_in_table(self, table: dict[Any, Any]) -> None:
        if self._diverted.keys().isdisjoint(map(id, list(table.values()))):
            return  # as for nearly all of some thousand modules, so this check runs no Python code per variable
        for name, value in list(table.items()):
            if id(value) in self._diverted:
                self._assign(table, name, self.redirected(value))

    def _swap_in_class(self, cls: type) -> None:
        for name, member in list(vars(cls).items()):
            function = getattr(member, "__func__", member)
            if id(function) in self._diverted:
                self._patches.set(cls, name, staticmethod(self.redirected(function)))

    def _assign(self, variables: dict[Any, Any], name: Any, value: Any) -> None:
        self._assigned.append(_Assignment(variables, name, before=variables.get(name), ours=value))
        variables[name] = value

    def check(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Refuse the rerun if one of its audit events has an effect that cannot be contained."""
        if event in subprocesses.EVENTS:
            subprocesses.check(event, arguments)
        elif event in network.ADDRESS_EVENTS:
            connection, address = arguments
            network.check_address(connection, address, self._ports, str(self.scratch.folder))
        else:
            for path in _changed_paths(event, arguments):
                self._check_file_change(event, path)

    def _check_file_change(self, event: str, path: Any) -> None:
        """A change to a real file that gets here went round the overlay. Only the import system may make one."""
        if call_outside(self.overlay.allows, path) or called_by_library(("importlib",)):
            return
        refuse(
            f"{users_line()} changes {os.fsdecode(path)} in a way that cannot be redirected ({event}). "
            "Use the ordinary `open`, `os` or `pathlib` calls, or move that line to a cell of its own."
        )


def _changed_paths(event: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the paths that one of `_FILE_EVENTS` changes."""
    if event == "open":
        path, _, flags = arguments[:3]
        return (path,) if flags & WRITING else ()
    if event in _EVENTS_WITH_TWO_PATHS:
        return arguments[:2]
    return arguments[:1]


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
class _ContainWhenUnpickled:
    """Contains the process that unpickles it: a worker that is spawned inherits no patches."""

    scratch: Scratch
    view: FileView
    ports: Collection[int] | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _contain_this_process, (self.scratch, self.view, self.ports)


def _contain_this_process(scratch: Scratch, view: FileView, ports: Collection[int] | None) -> None:
    if Containment.active is None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # discard its standard output
        containment = Containment(scratch, compiler_caches=[], ports=ports)
        containment.overlay.view = view
        containment.open(is_owner=False)
