"""Two Jupyter kernels that are timed against each other, on a machine whose speed keeps changing.

A shared host's cores differ by up to 40 %, and change within a second. So both kernels run at once, each on one core,
and they swap cores every 20 ms. Both then see the same machine. They are forks of one process, since two processes that
are started separately differ for good, by their layout in memory and their hash seeds.
"""

import gc
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ipykernel.kernelapp import IPKernelApp
from jupyter_client import BlockingKernelClient, write_connection_file

from tests import simulator
from tests.notebook import front_end

SWAP_S = 0.02  # with 0.1 s, the cores' speeds change between two swaps
FORK = multiprocessing.get_context("fork")


class Signals(NamedTuple):
    """What the two kernels share."""

    ready: Any  # released by the plain kernel, when it waits to begin
    turns: tuple[Any, Any]  # a semaphore for each kernel, on which it waits for the other
    ended: Any  # released by each kernel at the end of its cell


class Seat:
    """The place in its pair of the kernel that this process has become."""

    PLAIN = 0
    MEASURED = 1
    number: int
    signals: Signals


class Pair:
    """`plain` and `measured` are the kernels' front ends."""

    def __init__(self, kernels, pids, signals):
        self.plain, self.measured = kernels
        self._pids = pids
        self._signals = signals

    def run_in_both(self, code):
        for reply in self._finish(self.plain.send(code), self.measured.send(code)):
            assert reply.status == "ok", reply.traceback

    def side_by_side(self, plain_cell, measured_cell):
        """Run the cells at the same time. Each must call `begin_together` first."""
        cores = sorted(os.sched_getaffinity(0))[-2:]
        with self._running(plain_cell, measured_cell):
            pids = list(self._pids)
            running = len(pids)
            deadline = time.monotonic() + front_end.PATIENCE_S
            while running and time.monotonic() < deadline:
                for pid, core in zip(pids, cores):
                    _pin(pid, {core})
                pids.reverse()
                if self._signals.ended.acquire(timeout=SWAP_S):
                    running -= 1

    def in_turns(self, plain_cell, measured_cell):
        """Run cells that call `begin_together` and then `pass_turn`, with two cores for whichever has the turn."""
        for pid in self._pids:
            _pin(pid, sorted(os.sched_getaffinity(0))[-2:])
        with self._running(plain_cell, measured_cell):
            for _ in self._pids:
                self._signals.ended.acquire(timeout=front_end.PATIENCE_S)

    @contextmanager
    def _running(self, plain_cell, measured_cell):
        """The kernels' messages are read only afterwards, since that takes a core too."""
        self.run_in_both("from benchmarks.overhead.pair import begin_together, signal_cell_end; signal_cell_end()")
        plain_reply = self.plain.send(plain_cell)
        assert self._signals.ready.acquire(timeout=front_end.PATIENCE_S)
        measured_reply = self.measured.send(measured_cell)
        yield
        plain_reply, measured_reply = self._finish(plain_reply, measured_reply)
        assert plain_reply.error == measured_reply.error, plain_reply.traceback + measured_reply.traceback

    def _finish(self, plain_reply, measured_reply):
        return self.plain.finish(plain_reply), self.measured.finish(measured_reply)


@contextmanager
def started_pair(**variables):
    """A new pair, with these environment variables."""
    signals = Signals(FORK.Semaphore(0), (FORK.Semaphore(0), FORK.Semaphore(0)), FORK.Semaphore(0))
    with ExitStack() as stack:
        files = []
        pids = []
        for number in (Seat.PLAIN, Seat.MEASURED):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            ports = {name: front_end.free_port() for name in front_end.KERNEL_PORTS}
            file, _ = write_connection_file(f"{folder}/kernel.json", ip="127.0.0.1", **ports)
            process = _fork_kernel(file, partial(_take_seat, number, signals, folder, variables))
            stack.callback(_end, process)
            files.append(file)
            pids.append(process.pid)
        yield Pair([stack.enter_context(_connected(file)) for file in files], pids, signals)


def begin_together():
    """In a kernel: the plain one waits here until the measured one, whose profiler has to start, comes here too."""
    signals = Seat.signals
    if Seat.number == Seat.PLAIN:
        signals.ready.release()
        signals.turns[Seat.PLAIN].acquire()
    else:
        signals.turns[Seat.PLAIN].release()


def await_turn():
    Seat.signals.turns[Seat.number].acquire()


def start_on_core(number):
    """Move this thread to one of its cores, and leave it free. Each kernel would else keep to a core of its own."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[number % len(cores)]})
    os.sched_setaffinity(0, cores)


def pass_turn():
    Seat.signals.turns[1 - Seat.number].release()


def signal_cell_end():
    """In a kernel: tell the benchmark when the next cell has ended, however it ends."""
    from IPython import get_ipython

    events = get_ipython().events

    def before_cell(_):
        events.unregister("pre_run_cell", before_cell)
        events.register("post_run_cell", after_cell)

    def after_cell(_):
        events.unregister("post_run_cell", after_cell)
        Seat.signals.ended.release()

    events.register("pre_run_cell", before_cell)


def _fork_kernel(connection_file, prepare):
    """nbgpudiag would take the benchmark's frames for the user's, so none of them may be on the kernel's stack."""
    steps = ExitStack()
    steps.callback(IPKernelApp.launch_instance, ["-f", connection_file])
    steps.callback(prepare)
    process = FORK.Process(target=steps.close)
    starter = threading.Thread(target=process.start)  # a fork's stack is that of the thread which made it
    starter.start()
    starter.join()
    return process


def _take_seat(number, signals, folder, variables):
    os.setpgid(0, 0)
    gc.unfreeze()
    gc.collect()  # which also copies the pages that the fork shares, before anything is timed
    Seat.number = number
    Seat.signals = signals
    os.chdir(folder)
    os.environ.update(variables, IPYTHONDIR=folder)
    if simulator.present():
        os.environ["SIMGPU_STATE"] = simulator.new_card()
    log = os.open("log", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)


@contextmanager
def _connected(connection_file):
    client = BlockingKernelClient(connection_file=connection_file)
    client.load_connection_file()
    client.start_channels(hb=False)
    try:
        kernel = front_end.FrontEnd(None, client)
        kernel.until(lambda: _answers(client))
        yield kernel
    finally:
        client.stop_channels()


def _answers(client):
    """Whether the kernel's broadcasts arrive, which are lost until the subscription has reached it."""
    client.kernel_info()
    return client.iopub_channel.socket.poll(200)


def _end(process):
    os.killpg(process.pid, signal.SIGKILL)
    process.join()


def _pin(pid, cores):
    """Move a process to these cores, with its threads and its DataLoader workers."""
    with suppress(OSError):  # a worker may end at any time
        for thread in Path(f"/proc/{pid}/task").iterdir():
            os.sched_setaffinity(int(thread.name), cores)
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            _pin(child, cores)
