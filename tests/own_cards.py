"""Calls a function in a fresh process whose simulated cards no other process uses.

All processes under one `simgpu` launcher share its cards, so parallel tests see each other through NVML.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

LAUNCHER = Path(__file__).parent / "simgpu" / "simgpu"
PATIENCE_S = 600  # only a hang takes this long


def call(function, **variables):
    """What the module-level `function` returns, with these environment variables set."""
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, LAUNCHER, sys.executable, __file__]
    done = subprocess.run(
        command, input=pickle.dumps(function), env=environment, capture_output=True, timeout=PATIENCE_S
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def main():
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # so that nothing printed mixes with the answer
        function = pickle.load(sys.stdin.buffer)
        pickle.dump(function(), answer)
    os._exit(0)  # without waiting for kernels that are still queued


if __name__ == "__main__":
    main()
