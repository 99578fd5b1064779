"""The kernel's side of the rerun's process: starts it, sends it tasks, and kills it."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, TypeVar

from nbgpudiag.sandbox.copying.file_format import Manifest
from nbgpudiag.sandbox.deadline import Deadline
from nbgpudiag.sandbox.effects.file_overlay import FileView
from nbgpudiag.sandbox.exceptions import Crashed
from nbgpudiag.sandbox.process import main, supervisor
from nbgpudiag.sandbox.process.main import CopyIsWritten, LaunchOptions
from nbgpudiag.sandbox.rerun import Answer, Rerun
from nbgpudiag.sandbox.scratch import Scratch

T = TypeVar("T")
POLL_EVERY_S = 0.05  # for Stop and the deadline
KILL_TIMEOUT_S = 1.0  # for the supervisor to kill everything; a process stuck on a dead mount takes longer
LONGEST_CAUSE = 300  # characters of the log; a crash is reported in one sentence
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[3])
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[3:]; from {} import main; main(int(sys.argv[1]), int(sys.argv[2]))"


class CudaDidNotStart(Crashed):
    """The process could not get a context on the GPU."""


class Supervisor:
    """A running `supervisor.py`. It has a session of its own, so that the kernel's interrupts do not reach it."""

    def __init__(
        self,
        scratch: Scratch,
        command: Sequence[str] = (),
        descriptors: Sequence[int] = (),
        environment: dict[str, str] | None = None,
    ) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        if sys.platform != "linux":
            return
        job = {"kernel": os.getpid(), "folders": scratch.roots, "command": command, "descriptors": descriptors}
        with scratch.log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, supervisor.__file__, json.dumps(job)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=descriptors,
                env=environment,
                start_new_session=True,
            )

    def has_died(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def end(self) -> int | None:
        """Kill all that it supervises, and return the exit status of the rerun's process. Safe to repeat."""
        process = self._process
        self._process = None
        if process is None:
            return None
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            if process.wait(KILL_TIMEOUT_S) >= 0:
                return process.returncode
        with suppress(ProcessLookupError):  # the supervisor is stuck, or was killed itself
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            process.wait(KILL_TIMEOUT_S)
        return None


class Child:
    """The rerun's process. It starts importing at once, while the kernel writes the copy."""

    def __init__(
        self, launch: LaunchOptions, copy_file: IO[bytes], environment: dict[str, str], deadline: Deadline
    ) -> None:
        self._scratch = launch.scratch
        self._deadline = deadline
        self._is_starting_cuda = False
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        # Opened anew, so that the process cannot write to it: parked tensors come back from this file.
        with theirs, Path(f"/proc/self/fd/{copy_file.fileno()}").open("rb") as read_only:
            descriptors = [theirs.fileno(), read_only.fileno()]
            arguments = [*map(str, descriptors), *map(str, sys.path), _PACKAGE_PARENT]
            command = [sys.executable, "-c", _BOOTSTRAP.format(main.__name__), *arguments]
            self._supervisor = Supervisor(launch.scratch, command, descriptors, environment)
        self._send(launch)

    def prepare(self, manifest: Manifest, modules: list[str], compiles: bool) -> None:
        """Hand over the copy, and wait until the process can run tasks."""
        self._send(CopyIsWritten(manifest, modules, compiles))
        while (message := self._receive()) != main.READY:
            self._is_starting_cuda = message == main.CUDA_STARTING

    def run(self, task: Callable[[Rerun], T], view: FileView) -> Answer[T]:
        """Run a task on a fresh copy. Raises Crashed, and what the task or the deadline raises."""
        self._send((task, view))
        answer: Answer[T] | Exception = self._receive()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _send(self, message: object) -> None:
        """Through a file, as a large message would block the kernel until the process reads it."""
        with suppress(OSError):  # it has died, which the next `_receive` reports
            self._connection.send_bytes(os.fsencode(main.post(self._scratch, message)))

    def _receive(self) -> Any:
        try:
            while not self._connection.poll(POLL_EVERY_S):
                self._deadline.check()
                if self._supervisor.has_died():
                    raise self._crash()
            return self._connection.recv()
        except (EOFError, OSError):
            raise self._crash() from None

    def _crash(self) -> Crashed:
        time.sleep(POLL_EVERY_S)  # a process closes its pipes just before it has an exit status
        status = self._supervisor.end()
        cause = _cause_of_crash(status, self._scratch.log.read_text(errors="replace"))
        return CudaDidNotStart(cause) if self._is_starting_cuda else Crashed(cause)

    def close(self) -> None:
        self._supervisor.end()
        self._connection.close()


def _cause_of_crash(status: int | None, log: str) -> str:
    """Say why a process ended, from its exit status as a shell gives it and from its error output."""
    if status is None or status == supervisor.SIGNALLED + signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    if status > supervisor.SIGNALLED:
        number = status - supervisor.SIGNALLED
        return signal.strsignal(number) or f"signal {number}"

    lines = log.strip().splitlines()
    if not lines:
        return f"exit status {status}"
    errors = [line for line in lines if "Error" in line]
    last_line = errors[-1] if errors else lines[-1]
    return last_line[:LONGEST_CAUSE]
