"""The program of the rerun's process. It confines itself before it imports anything large."""

from __future__ import annotations

import ctypes
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbgpudiag.sandbox.effects import compiler_caches
from nbgpudiag.sandbox.exceptions import Refused
from nbgpudiag.sandbox.process import landlock
from nbgpudiag.sandbox.scratch import Scratch

if TYPE_CHECKING:  # these import PyTorch, which must wait until the process is confined
    from nbgpudiag.sandbox.copying.file_format import Manifest
    from nbgpudiag.sandbox.rerun import TaskRunner

# What the process tells the kernel while it starts.
CUDA_STARTING = "CUDA is starting"
CUDA_STARTED = "CUDA has started"
READY = "ready"

_REPORTED_FRAMES = 3  # the innermost ones of an error of our own, enough to find its place
_SIGNAL_ON_PARENTS_DEATH = 1  # PR_SET_PDEATHSIG


@dataclass(frozen=True)
class LaunchOptions:
    """The kernel's first message. The second is `CopyIsWritten`, and each later one a task."""

    scratch: Scratch
    landlock_version: int
    writable: list[str]  # folders
    ports: set[int]  # TCP ports that it may connect to
    gpu: int | None  # the one that the model is on
    current_gpu: int  # the one that "cuda" means
    cuda_first: bool  # start CUDA, and only then confine the process
    modules: list[str]  # to import while the kernel writes the copy
    open_files: dict[int, str | None]  # the kernel's; see `open_files.readers`
    caches: dict[str, str]  # the kernel's compiler caches


@dataclass(frozen=True)
class CopyIsWritten:
    """The kernel's second message."""

    manifest: Manifest
    modules: list[str]  # to import, now that it is known what the copy refers to
    compiles: bool  # the cell may compile code, and so needs the compilers' caches


def post(scratch: Scratch, message: object) -> str:
    """Write a message for the rerun's process to a file, and return its path."""
    descriptor, path = tempfile.mkstemp(prefix="message-", dir=scratch.folder)
    with os.fdopen(descriptor, "wb") as file:
        pickle.dump(message, file)
    return path


def _receive(connection: Connection) -> Any:
    path = Path(os.fsdecode(connection.recv_bytes()))
    message = pickle.loads(path.read_bytes())
    path.unlink()
    return message


def main(channel: int, copy_file: int) -> None:
    """Confine this process, and run the kernel's tasks until it is killed. Both arguments are file descriptors."""
    connection = Connection(channel)
    launch: LaunchOptions = _receive(connection)
    sys.dont_write_bytecode = True
    tempfile.tempdir = str(launch.scratch.folder.parent)  # under confinement it would find none to write to
    _protect_the_kernel()
    _reserve_descriptors(launch.open_files, launch.scratch)
    if launch.cuda_first:
        _start_cuda(launch, connection)
    if launch.landlock_version:
        landlock.confine([*launch.writable, *landlock.devices()], launch.ports, launch.landlock_version)
    runner = _set_up_runner(launch, connection, copy_file)
    connection.send(READY)
    _serve(runner, connection)


def _protect_the_kernel() -> None:
    """If memory runs out, the system ends this process and not the kernel. It leaves no core file."""
    import resource

    ctypes.CDLL(None).prctl(_SIGNAL_ON_PARENTS_DEATH, ctypes.c_ulong(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _reserve_descriptors(open_files: dict[int, str | None], scratch: Scratch) -> None:
    """The user's variables may hold the number of an open file. It must not come to mean one of ours."""
    for number, path in open_files.items():
        with suppress(OSError):
            os.fstat(number)
            continue  # it was inherited
        try:
            if path:
                descriptor = os.open(path, os.O_RDONLY)
            else:  # conda's builds of Python have no `os.memfd_create`
                descriptor, _ = tempfile.mkstemp(prefix="discarded-", dir=scratch.folder)
        except OSError:
            continue
        if descriptor != number:
            os.dup2(descriptor, number, inheritable=False)
            os.close(descriptor)


def _start_cuda(launch: LaunchOptions, connection: Connection) -> None:
    if launch.gpu is None:
        return
    import torch

    connection.send(CUDA_STARTING)
    if launch.current_gpu:
        torch.cuda.set_device(launch.current_gpu)
    torch.zeros(1, device=launch.gpu)
    connection.send(CUDA_STARTED)


def _import(modules: Iterable[str]) -> None:
    for name in modules:
        if name not in sys.modules and not name.endswith("__main__"):
            with suppress(Exception):  # it was made at run time, or its package imports it in another way
                importlib.import_module(name)


def _set_up_runner(launch: LaunchOptions, connection: Connection, copy_file: int) -> TaskRunner:
    """Contain this process for good, import what the cell needs, and wait for the copy."""
    caches = compiler_caches.private_folders(launch.caches, launch.scratch.compiler_caches)
    os.environ.update(caches)
    # The paths of its sockets are limited to about a hundred characters, so it gets no folder of its own.
    multiprocessing.current_process()._config["tempdir"] = str(launch.scratch.folder)  # type: ignore[attr-defined]

    from nbgpudiag.sandbox.effects.containment import Containment
    from nbgpudiag.sandbox.effects.scope import call_outside
    from nbgpudiag.sandbox.rerun import TaskRunner

    has_port_rules = launch.landlock_version >= landlock.NETWORK_VERSION
    containment = Containment(launch.scratch, [], launch.ports if has_port_rules else None)
    if not launch.cuda_first:
        _start_cuda(launch, connection)

    gc.disable()  # importing makes no garbage, and collecting takes a fifth of its time
    containment.open()
    _import(launch.modules)
    written: CopyIsWritten = _receive(connection)
    _import(written.modules)
    containment.scope.take_refusal()  # what a library does on import is not the cell's doing
    containment.scope.take_blocked()

    if written.compiles:
        call_outside(compiler_caches.link_entries, launch.caches, caches)
    own_environment = caches | {"MPLBACKEND": os.environ["MPLBACKEND"]}
    manifest = _with_environment(written.manifest, own_environment)
    runner = TaskRunner(os.fdopen(copy_file, "rb"), manifest, containment)
    runner.adopt_sources()
    gc.freeze()
    gc.enable()
    return runner


def _with_environment(manifest: Manifest, variables: dict[str, str]) -> Manifest:
    """Add environment variables to the kernel's, which each rerun starts with."""
    values = dict(manifest.settings.values)
    values["environment"] = values["environment"] | variables
    return replace(manifest, settings=replace(manifest.settings, values=values))


def _serve(runner: TaskRunner, connection: Connection) -> None:
    own_pid = os.getpid()
    while True:
        task, view = _receive(connection)
        try:
            answer: object = runner.perform(task, view)
        except Refused as refusal:
            answer = refusal
        except BaseException as error:
            answer = RuntimeError("".join(traceback.format_exception(error, limit=-_REPORTED_FRAMES)).strip())
        if os.getpid() != own_pid:  # the cell has forked, and its child has come back here
            os._exit(0)
        connection.send(answer)
