"""Polling the host memory of the process and its workers, on a thread of its own. It needs Linux's /proc."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from time import thread_time

from nbgpudiag.measure import machine
from nbgpudiag.measure.timing.series import BoundedSeries
from nbgpudiag.record.host_memory import HostMemory, HostReading

READING_SLOTS = 64  # a trend needs fewer points than a chart
# The time between polls is a share of the run so far, so that a short run shows a trend and a long one pays little.
INTERVAL_SHARE = 0.1
MIN_INTERVAL_S = 0.25
MAX_INTERVAL_S = 2.0
# The share of one core that reading the processes may take. Nearly all of it is spent in the kernel, without the GIL,
# on the workers' page tables. It may take more while the job's memory rises, or if free memory falls to a new low.
BUDGET = 0.001
GROWTH_BUDGET = 0.1
MIN_RISE_BYTES = 8 * 2**20  # over the latest readings; workers' buffers vary by less
RISE_READINGS = 3
# The fall that counts: a share of the whole fall so far, so that any run has only some dozens, and more than noise.
FALL_SHARE = 0.1
MIN_FALL_BYTES = 24 * 2**20
JOIN_TIMEOUT_S = 1.0  # a worker that is stuck in the kernel must not hold up the report

_SIZE = re.compile(r"^(RssAnon|RssShmem|VmData|Anonymous|Private_Dirty|Shmem):\s+(\d+) kB$", re.MULTILINE)


class HostMemoryMonitor:
    """Collects `memory` from `thread.start()` until `stop()`. `age_s` gives the run's time so far.

    `root` is the folder that holds `proc` and `sys`. `attempt` runs the thread's work, and deals with its errors.
    """

    def __init__(
        self,
        age_s: Callable[[], float],
        attempt: Callable[[Callable[[], None]], object],
        root: Path = Path("/"),
    ) -> None:
        self.memory: HostMemory | None = None
        self.cost_s = 0.0  # the thread's CPU time
        self.thread = threading.Thread(target=attempt, args=(self._run,), name="nbgpudiag-memory", daemon=True)
        self._age_s = age_s
        self._proc = root / "proc"
        self._cgroup = machine.Cgroup(root)
        self._stopping = threading.Event()
        self._readings: BoundedSeries[HostReading] = BoundedSeries(_later, READING_SLOTS, MIN_INTERVAL_S)
        self._read_at_s = 0.0
        self._reading_cost_s = 0.0
        self._has_had_workers = False
        self._lows_bytes: list[int] = []  # of free memory, at readings of the processes
        self._shared_at_start_bytes = self._read_all_shared_bytes()

    def stop(self) -> None:
        self._stopping.set()
        if self.thread.is_alive():
            self.thread.join(JOIN_TIMEOUT_S)

    def poll(self) -> None:
        """Read the room, which is cheap, and the processes if the budget allows."""
        now_s = self._age_s()
        enforced = machine.read_enforced_room(self._cgroup)
        free_bytes = enforced.free_bytes if enforced else 0
        budget = GROWTH_BUDGET if self._has_fallen(free_bytes) or self._may_be_rising(now_s) else BUDGET
        if now_s >= self._read_at_s + self._reading_cost_s / budget:
            began_s = thread_time()
            if reading := self._read_processes(now_s):
                self._readings.add(now_s, None, reading)
            self._read_at_s = now_s
            self._reading_cost_s = thread_time() - began_s
            if not self._lows_bytes or self._has_fallen(free_bytes):
                self._lows_bytes.append(free_bytes)

        readings = self._readings.items()
        room = machine.within_allocation(enforced, readings[-1].job_bytes) if readings else None
        if room:
            earlier = self.memory.least_room if self.memory else room
            self.memory = HostMemory(readings, room, least_room=min(room, earlier, key=lambda one: one.free_bytes))

    def _may_be_rising(self, now_s: float) -> bool:
        """It says so at ever longer intervals, so that a long rise costs only some dozens of readings."""
        if now_s < (1 + INTERVAL_SHARE) * self._read_at_s:
            return False
        levels = [reading.job_bytes for reading in self._readings.items()[-RISE_READINGS:]]
        return len(levels) < RISE_READINGS or levels[-1] - levels[0] >= MIN_RISE_BYTES

    def _has_fallen(self, free_bytes: int) -> bool:
        lows = self._lows_bytes
        return bool(lows) and lows[-1] - free_bytes >= max(MIN_FALL_BYTES, FALL_SHARE * (lows[0] - lows[-1]))

    def _run(self) -> None:
        interval_s = MIN_INTERVAL_S
        while not self._stopping.wait(interval_s):
            self.poll()
            self.cost_s = thread_time()
            interval_s = min(MAX_INTERVAL_S, max(MIN_INTERVAL_S, INTERVAL_SHARE * self._age_s()))

    def _read_processes(self, now_s: float) -> HostReading | None:
        """The process's own page tables are never walked, since that would hold up its allocations."""
        own = _read_sizes(self._proc / "self/status")
        if "RssAnon" not in own:
            return None
        worker_bytes = 0
        inherited_bytes = 0
        for process in self._descendants("self"):
            if self._stopping.is_set():
                return None
            self._has_had_workers = True
            sizes = _read_sizes(self._proc / process / "smaps_rollup")
            anonymous_bytes = sizes.get("Anonymous", 0)
            private_bytes = min(anonymous_bytes, sizes.get("Private_Dirty", 0))
            worker_bytes += private_bytes
            inherited_bytes += anonymous_bytes - private_bytes
        return HostReading(
            time_s=now_s,
            own_bytes=own["RssAnon"],
            allocated_bytes=own.get("VmData", 0),
            shared_bytes=self._read_shared_bytes() if self._has_had_workers or own.get("RssShmem") else 0,
            worker_bytes=worker_bytes,
            inherited_bytes=inherited_bytes,
        )

    def _read_shared_bytes(self) -> int:
        """Mapping a file that was in shared memory already takes nothing more."""
        new_bytes = self._read_all_shared_bytes() - self._shared_at_start_bytes
        return min(self._read_mapped_shared_bytes(), new_bytes) if new_bytes > 0 else 0

    def _read_mapped_shared_bytes(self) -> int:
        """A mapping keeps all of a batch alive, though only the pages that the process has read count as resident."""
        try:
            lines = (self._proc / "self/maps").read_bytes().splitlines()
        except OSError:
            return 0
        ranges = (line.partition(b" ")[0].split(b"-") for line in lines if b" /dev/shm/" in line)
        return sum(int(end, 16) - int(start, 16) for start, end in ranges)

    def _read_all_shared_bytes(self) -> int:
        return _read_sizes(self._proc / "meminfo").get("Shmem", 0)

    def _descendants(self, process: str) -> Iterator[str]:
        """psutil would read every process of the node for this."""
        children: list[str] = []
        with suppress(OSError):  # a process or a thread may end at any time
            for task in (self._proc / process / "task").iterdir():
                with suppress(OSError):
                    children += (task / "children").read_text().split()
        for child in children:
            yield child
            yield from self._descendants(child)


def _later(_earlier: HostReading, later: HostReading) -> HostReading:
    return later


def _read_sizes(path: Path) -> dict[str, int]:
    """Read the lines such as `RssAnon:  12 kB`, in bytes. A process that has ended has none."""
    try:
        text = path.read_text(errors="replace")
    except OSError:
        return {}
    return {name: int(kilobytes) * 1024 for name, kilobytes in _SIZE.findall(text)}
