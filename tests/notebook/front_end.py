"""A real kernel, and enough of a front end to read its widgets and press their buttons."""

import itertools
import os
import re
import socket
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty

from jupyter_client import AsyncKernelManager, KernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient import NotebookClient

PATIENCE_S = 300  # only a failing test waits this long
# For a kernel whose test must pass on any machine: a what-if is one short round and has all the time that it needs,
# and the panel's updates do not thin out. Benchmarks leave these settings alone.
UNHURRIED = """
from unittest import mock
for setting, value in {
    "whatif.time_limit.CLICK_S": 900,
    "whatif.experiment.MOST_ROUNDS": 1,
    "whatif.time_limit.TUNE_S": 240,
    "whatif.trials.WINDOW_S": 0.1,
    "notebook.ipykernel_link.CONNECT_MS": 300_000,
    "notebook.updates.BUDGET": 0.02,
    "notebook.updates.EAGER_BUDGET": 0.02,
}.items():
    mock.patch(f"nbgpudiag.{setting}", value).start()
"""
# A port is free when it is chosen, and is bound seconds later. So each pytest worker has its own, below the range from
# which the system hands out ports.
FIRST_PORT = 10_000
PORTS_A_WORKER = 500
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
KERNEL_PORTS = ("shell_port", "iopub_port", "stdin_port", "hb_port", "control_port")
_port_numbers = itertools.count(10 * os.getpid())  # two runs of pytest at once begin far apart


@dataclass
class Reply:
    status: str = ""
    error: str | None = None
    outputs: list = field(default_factory=list)  # (kind, content), without the panel's
    twin: dict = field(default_factory=dict)
    idle: bool = False

    def add(self, kind, content):
        """Join a stream's pieces as a front end does: the kernel's flush timer may cut a line anywhere."""
        last_kind, last = self.outputs[-1] if self.outputs else (None, {})
        if kind == last_kind == "stream" and content["name"] == last["name"]:
            last["text"] += content["text"]
        else:
            self.outputs.append((kind, dict(content)))

    @property
    def printed(self):
        return "".join(content["text"] for kind, content in self.outputs if kind == "stream")

    @property
    def values(self):
        return [content["data"]["text/plain"] for kind, content in self.outputs if kind == "execute_result"]

    @property
    def traceback(self):
        lines = [line for kind, content in self.outputs if kind == "error" for line in content["traceback"]]
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(lines))


class FrontEnd:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client
        self.replies, self.twins, self.widgets = {}, {}, {}

    def send(self, code, cell_id=None, allow_stdin=True):
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": allow_stdin}
        message = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id})
        self.client.shell_channel.send(message)
        return self.replies.setdefault(message["header"]["msg_id"], Reply())

    def finish(self, reply):
        self.until(lambda: reply.status and reply.idle)
        return reply

    def run(self, code, **options):
        """A request right behind a cell that failed is aborted, so it is sent again."""
        while (reply := self.finish(self.send(code, **options))).status == "aborted":
            pass
        return reply

    def check(self, code, **options):
        reply = self.run(code, **options)
        assert reply.status == "ok", (reply.status, reply.traceback + reply.printed)
        return reply

    def value(self, code):
        return eval(self.check(code).values[0])

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not (met := condition()):
            assert time.monotonic() < deadline, self.shown[-3000:]
            for channel in self.client.shell_channel, self.client.iopub_channel:
                try:
                    self._receive(channel.get_msg(timeout=0.01 if channel is self.client.iopub_channel else 0))
                except Empty:
                    continue
        return met

    def _receive(self, message):
        kind, content = message["msg_type"], message["content"]
        reply = self.replies.get(message["parent_header"].get("msg_id"), Reply())
        twin, data = (content.get("transient") or {}).get("display_id"), content.get("data", {})
        if kind == "execute_reply":
            reply.status, reply.error = content["status"], content.get("ename")
        elif kind == "status":
            reply.idle = content["execution_state"] == "idle"
        elif kind == "comm_close":
            self.widgets.pop(content["comm_id"], None)
        elif kind in ("comm_open", "comm_msg"):
            self.widgets.setdefault(content["comm_id"], {}).update(data.get("state", {}))
        elif kind == "clear_output":
            reply.outputs, reply.twin = [], {}
        elif twin:
            self.twins.setdefault(twin, {}).update(data)
            if kind == "display_data":
                reply.twin = self.twins[twin]
        elif kind != "execute_input" and data.get("text/html") != "":
            reply.add(kind, content)

    @property
    def shown(self):
        """All HTML in the panels."""
        values = (str(state.get("value", "")) for state in self.widgets.values())
        return "\n".join(value for value in values if not value.startswith("<style"))

    def button(self, name):
        """The newest such button that can be pressed, if any."""
        placed = {child for state in self.widgets.values() for child in state.get("children", ())}
        for key, state in reversed(self.widgets.items()):
            if state.get("description", "").startswith(name) and f"IPY_MODEL_{key}" in placed:
                return None if state["disabled"] else key
        return None

    def click(self, name, times=1):
        content = {"comm_id": self.until(lambda: self.button(name))}
        content["data"] = {"method": "custom", "content": {"event": "click"}}
        for _ in range(times):
            self.client.shell_channel.send(self.client.session.msg("comm_msg", content))


def free_port():
    while True:
        port = FIRST_PORT + WORKER * PORTS_A_WORKER + next(_port_numbers) % PORTS_A_WORKER
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def kernel_manager(kind=KernelManager, **settings):
    """For a kernel of this Python, on loopback."""
    ports = {name: free_port() for name in KERNEL_PORTS}
    manager = kind(ip="127.0.0.1", cache_ports=False, **ports, **settings)
    manager._kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])
    return manager


@contextmanager
def started(folder, *in_front):
    """A kernel in this folder, which imports from the folders `in_front` first."""
    manager = kernel_manager(connection_file=str(folder / "kernel.json"))
    search_path = [*map(str, in_front), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"IPYTHONDIR": str(folder), "PYTHONPATH": os.pathsep.join(search_path)}
    manager.start_kernel(cwd=folder, env=os.environ | variables)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE_S)
        yield FrontEnd(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def execute(notebook, folder):
    """Run a notebook in this folder as nbconvert does, and fill in its outputs."""
    client = NotebookClient(
        notebook,
        km=kernel_manager(AsyncKernelManager),
        timeout=PATIENCE_S,
        startup_timeout=PATIENCE_S,
        iopub_timeout=PATIENCE_S,
        resources={"metadata": {"path": folder}},
    )
    with tempfile.TemporaryDirectory() as settings:  # kernels that share a history file complain of its lock
        client.execute(cleanup_kc=True, env=os.environ | {"IPYTHONDIR": settings})
