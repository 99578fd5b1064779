"""The recorder that the product uses: it also measures the ranks of a `torch.distributed` job."""

from __future__ import annotations

from nbgpudiag.measure.recorder import Recorder


class DistributedRecorder(Recorder):
    """A recorder that notices when its process, or one forked from it, becomes a rank."""
