"""Another process on the card. As a program, it takes all memory but the bytes that its argument leaves."""

import subprocess
import sys
from contextlib import contextmanager

import torch


@contextmanager
def leaving(free_bytes):
    """Make any card a small one, whose memory really runs out."""
    torch.ones(1, device="cuda")  # this process's context comes first
    command = [sys.executable, "-m", __name__, str(int(free_bytes))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            raise RuntimeError("a second process could not take memory on the card")
        yield


if __name__ == "__main__":
    torch.ones(1, device="cuda")
    taken_bytes = max(0, torch.cuda.mem_get_info()[0] - int(sys.argv[1]))
    taken = torch.empty(taken_bytes, dtype=torch.uint8, device="cuda")
    print("taken", flush=True)
    sys.stdin.read()
