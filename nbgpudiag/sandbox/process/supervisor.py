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

LOOK_EVERY_S = 0.02
_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


def supervise(kernel: int, folders: list[str], command: list[str], descriptors: list[int]) -> int:
    """Returns the exit status of the rerun's process, as a shell gives it."""
    asked_to_end: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: asked_to_end.append(number))
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, ctypes.c_ulong(1))
    process = subprocess.Popen(command, pass_fds=descriptors) if command else None
    for descriptor in descriptors:
        os.close(descriptor)
    status = None
    while not asked_to_end and os.getppid() == kernel:
        if process and status is None and (status := process.poll()) is not None:
            _kill_descendants()  # its workers hold the pipe open, on which the kernel waits
        time.sleep(LOOK_EVERY_S)
    if process and status is None:
        status = process.poll()
    _kill_descendants()
    if os.getppid() != kernel:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    return 128 - status if status and status < 0 else status or 0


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
        for path in (*Path("/dev/shm").glob(f"torch_{pid}_*"), *Path("/dev/shm").glob(f"sem.loky-{pid}-*")):
            path.unlink(missing_ok=True)


if __name__ == "__main__":
    sys.exit(supervise(**json.loads(sys.argv[1])))
