"""Having DataLoader workers start with a profiler inside, and telling which loader each worker's reports belong to."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from nbgpudiag.measure.data import loader_internals, worker_reports
from nbgpudiag.measure.data.loader_totals import LoaderTotals
from nbgpudiag.measure.data.worker_reports import WorkerInbox, WorkerReport
from nbgpudiag.measure.data.workers import WorkerMain
from nbgpudiag.runtime.patches import Patches

# A loader may launch workers in every step, so old launches are forgotten and their reports dropped. The limit is far
# above the number whose workers can be alive at once.
MAX_LAUNCHES = 256


class WorkerLaunches:
    """The training process's side of profiling workers. A launch is one iterator's start of its workers."""

    def __init__(self, origin: float, sample_stacks: bool) -> None:
        self.patches = Patches()  # in place only between `begin` and `end`
        self.latest_totals: LoaderTotals | None = None  # of the loader whose launch was assigned last
        self._origin = origin
        self._sample_stacks = sample_stacks
        self._inbox: WorkerInbox | None = None
        self._new_ids = itertools.count(1)
        self._open_id: int | None = None
        self._totals: dict[int, LoaderTotals] = {}  # by launch id, oldest first

    def begin(self, worker_module: str) -> None:
        """Profile the workers that a library starts from now until `end`."""
        if not worker_reports.SUPPORTED:
            return
        if self._inbox is None:
            self._inbox = WorkerInbox()
        self._open_id = next(self._new_ids)
        main = WorkerMain(
            channel=self._inbox.writer,
            launch_id=self._open_id,
            origin=self._origin,
            sample_stacks=self._sample_stacks,
            worker_module=worker_module,
        )
        loader_internals.replace_worker_loop(worker_module, main, self.patches)

    def end(self) -> int | None:
        """Put the library's worker loop back. Returns the launch's id, or None if no launch had begun."""
        self.patches.undo()
        launch_id = self._open_id
        self._open_id = None
        return launch_id

    def assign(self, launch_id: int, totals: LoaderTotals) -> None:
        """Record which loader a launch's workers serve."""
        self.latest_totals = totals
        self._totals[launch_id] = totals
        if len(self._totals) > MAX_LAUNCHES:
            oldest_id = next(iter(self._totals))
            del self._totals[oldest_id]

    def totals_of(self, launch_id: int) -> LoaderTotals | None:
        """The totals of the loader that a launch serves, or None if it is unassigned or forgotten."""
        return self._totals.get(launch_id)

    def receive(self) -> Iterable[WorkerReport]:
        """The reports that have arrived since the last call."""
        return self._inbox.receive() if self._inbox else ()

    def close(self, forked: bool) -> None:
        """Stop receiving. A `forked` child keeps the patch, since it may be a worker that is being started."""
        if not forked:
            self.patches.undo()
        if self._inbox:
            self._inbox.close(forked)
