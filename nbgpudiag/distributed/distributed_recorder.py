"""The recorder that the product uses: it also measures the ranks of a `torch.distributed` job."""

from __future__ import annotations

from nbgpudiag.distributed.rank_collector import RankCollector
from nbgpudiag.measure.collectors.collector import Collector
from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.measure.steps.counter import OnStep


class DistributedRecorder(Recorder):
    """A recorder that notices when its process, or one forked from it, becomes a rank."""

    def _make_collectors(self) -> list[Collector]:
        # It comes last, since it replaces this process's results with those of the ranks.
        return [*super()._make_collectors(), RankCollector(self.measurement, _recorder_for_rank)]


def _recorder_for_rank(on_step: OnStep) -> Recorder:
    return DistributedRecorder(on_step=on_step)
