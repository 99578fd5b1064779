"""The DataLoaders, their workers' stack samples, and where their files lie."""

from __future__ import annotations

from dataclasses import replace

from nbgpudiag.measure import file_systems
from nbgpudiag.measure.collectors.collector import Collector
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.record.model import Record, Storage


class LoadingCollector(Collector):
    """Fills `Record.loaders` and `storage`, and adds to `samples`."""

    loss = "The figures for data loading are incomplete"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._loaders = measurement.loaders
        self._files = measurement.files
        self._storage: Storage | None = None

    def finish(self) -> None:
        self.measurement.attempt(self.loss, self._loaders.read_inbox)
        self._loaders.close()

    def after_fork(self) -> None:
        self._loaders.close(forked=True)

    def contribute(self, record: Record) -> Record:
        loaders, worker_samples = self._loaders.results()
        own_samples = [sample for sample in record.samples if not sample.worker]
        return replace(
            record,
            loaders=loaders,
            samples=(*own_samples, *worker_samples),
            storage=self._find_storage(),
        )

    def _find_storage(self) -> Storage | None:
        """Found once from the first files, and again from all of them at the end."""
        paths = list(self._files.paths.copy())
        storage = self._storage
        if paths and (storage is None or self.measurement.ended_at):
            storage = file_systems.storage_of(paths)
            self._storage = storage
        if storage is None:
            return None
        return replace(storage, files_per_batch=self._files.opens_per_batch or None)
