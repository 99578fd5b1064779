"""A small program that outlives the kernel just long enough to clean up. It is run by its path, and is not confined.

It starts the rerun's process, if there is one. When it is sent SIGTERM, or the kernel dies, it kills that and all
its descendants. In the second case it also removes the scratch folders.
"""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

POLL_EVERY_S = 0.02  # short against the time that the kernel waits for the cleaning up
SIGNALLED = 128  # a shell's exit status for a process that a signal ended is this, plus the signal's number
_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


def supervise(kernel: int, folders: list[str], command: list[str], descriptors: list[int]) -> int:
    """Returns the exit status of the rerun's process, as a shell gives it."""
    asked_to_end = False

    def on_sigterm(*_: object) -> None:
        nonlocal asked_to_end
        asked_to_end = True

    signal.signal(signal.SIGTERM, on_sigterm)
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, ctypes.c_ulong(1))
    process = subprocess.Popen(command, pass_fds=descriptors) if command else None
    for descriptor in descriptors:
        os.close(descriptor)

    status = None
    while not asked_to_end and os.getppid() == kernel:
        if process and status is None:
            status = process.poll()
            if status is not None:
                _kill_descendants()  # its workers hold the pipe open, on which the kernel waits
        time.sleep(POLL_EVERY_S)
    if process and status is None:
        status = process.poll()

    _kill_descendants()
    kernel_has_died = os.getppid() != kernel
    if kernel_has_died:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    return _as_a_shell_gives_it(status)


def _as_a_shell_gives_it(status: int | None) -> int:
    """`status` is `Popen.returncode`: None while the process runs, and negative for a signal."""
    if status is None:
        return 0
    if status < 0:
        return SIGNALLED + abs(status)
    return status


def _kill_descendants() -> None:
    import psutil  # not at the top, where it would delay the rerun's start

    killed = set()
    while descendants := psutil.Process().children(recursive=True):
        for descendant in descendants:
            killed.add(descendant.pid)
            with suppress(psutil.Error):
                descendant.kill()
        with suppress(ChildProcessError):
            os.wait()
    for pid in killed:  # batches and locks that they had no time to remove
        for pattern in (f"torch_{pid}_*", f"sem.loky-{pid}-*"):
            for path in list(Path("/dev/shm").glob(pattern)):
                path.unlink(missing_ok=True)


if __name__ == "__main__":
    sys.exit(supervise(**json.loads(sys.argv[1])))
