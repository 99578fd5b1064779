"""The reports that DataLoader workers send to the training process, and the socket that carries them."""

from __future__ import annotations

import pickle
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from nbgpudiag.measure.sampling.sampler import Tally
from nbgpudiag.record.model import ThreadTime

SUPPORTED = hasattr(socket, "MSG_DONTWAIT")  # Windows lacks it
MAX_REPORT_BYTES = 1 << 16  # a longer datagram would be cut short
MAX_REPORT_SPOTS = 100  # few enough that a report stays well under `MAX_REPORT_BYTES`


class WorkerReport(NamedTuple):
    """What one worker has done since its last report."""

    launch_id: int  # shared by the workers that one iterator started
    alive_s: float
    thread_time: ThreadTime | None  # spent making batches; None if it made none
    tally: Tally
    paths: dict[str, int]  # of the files that it waited for, and how often each was seen
    opens_per_batch: int | None
    batch_read_bytes: int | None


def send_report(channel: socket.socket, report: WorkerReport) -> bool:
    """Send without waiting. Returns False if the inbox is full, and raises `OSError` if it is closed."""
    try:
        channel.send(pickle.dumps(report), socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    return True


class WorkerInbox:
    """A pair of datagram sockets. Only this process and its children hold it, so its reports are safe to unpickle."""

    def __init__(self) -> None:
        self._reader, self.writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._reader.setblocking(False)

    def receive(self) -> Iterator[WorkerReport]:
        """Yield the reports that have arrived, without waiting for more."""
        with suppress(OSError):  # the socket is empty or closed
            while datagram := self._reader.recv(MAX_REPORT_BYTES):
                yield pickle.loads(datagram)

    def close(self, forked: bool = False) -> None:
        """Close the inbox. Workers notice at their next report, and stop sampling.

        A `forked` child keeps the writing end, since it may be a worker.
        """
        self._reader.close()
        if not forked:
            self.writer.close()
