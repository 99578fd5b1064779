"""Other profilers with their default settings, on the same loops and for the same time as nbgpudiag's first seconds."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.overhead.pair import started_pair
from benchmarks.overhead.steady import FIRST_S, overhead_between, read_ends, set_up, variables_for

FOLDER = Path(__file__).resolve().parents[2] / ".venv-peers"
PACKAGES = ("pyinstrument==5.1.4", "gpuprof==0.7.1", "traceml-ai==0.5.0", "msgspec", "rich", "pyyaml")
_PLAIN = f"ends = run_for(loop, {FIRST_S})"
# Each one's import, which both kernels make, and its cell.
PEERS = {
    "pyinstrument": ("from pyinstrument import Profiler", f"with Profiler():\n    {_PLAIN}"),
    "gpuprof": ("from gpuprof import profile", f"with profile():\n    {_PLAIN}"),
    "torch.profiler": ("from torch.profiler import profile", f"with profile():\n    {_PLAIN}"),
    "TraceML": ("import traceml_ai", f"ends = run_for(loop, {FIRST_S}, traceml_ai.trace_step)"),
}


def install():
    """Into a folder of their own, since nbgpudiag does not depend on them."""
    if not FOLDER.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", FOLDER]
        subprocess.run([*pip, *PACKAGES], check=True)


def time_peer(peer, name, device):
    """The share that a peer adds to one loop."""
    importing, cell = PEERS[peer]
    with started_pair(**variables_for(device), GPUPROF_SERVER="") as pair, ExitStack() as stack:
        pair.run_in_both(f"import sys; sys.path.append({str(FOLDER)!r})\n{importing}")
        set_up(pair, name)
        if peer == "TraceML":
            port = stack.enter_context(_traceml_server())
            pair.measured.check(f"traceml_ai.init(aggregator_port={port}, on_missing_aggregator='raise')")
        pair.side_by_side(_PLAIN, cell)
        return overhead_between(*read_ends(pair), 0, FIRST_S)


@contextmanager
def _traceml_server():
    """TraceML needs a process to report to. Gives its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-c", "from traceml_ai.launcher.cli import main; main()"]
    command = [*launcher, "serve", "--aggregator-bind-host=127.0.0.1", f"--aggregator-port={port}"]
    environment = os.environ | {"PYTHONPATH": str(FOLDER), "LD_PRELOAD": ""}
    with tempfile.TemporaryDirectory() as folder:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        try:
            yield port
        finally:
            server.kill()
            server.wait()
