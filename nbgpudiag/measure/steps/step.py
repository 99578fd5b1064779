"""What is known of the step under way, and of the places from which it has called modules."""

from __future__ import annotations

from types import CodeType
from typing import NamedTuple

from nbgpudiag.measure.data.batch_queue import BatchQueue
from nbgpudiag.measure.steps.called_modules import CalledModule
from nbgpudiag.measure.steps.step_size import StepSize

MAX_SITES = 1000  # bounds memory where a step makes new modules without end
NO_MODULE = 0  # a site's module id, where only a backward pass shows that something was computed

Place = tuple[int, int]  # a call's code and offset, whichever module it calls


class Site(NamedTuple):
    """One module, as called from one place in the user's code."""

    module_id: int
    code_id: int
    offset: int  # of the call's instruction in that code

    @property
    def place(self) -> Place:
        return self.code_id, self.offset


class Step:
    """One step, from its first computation until the next step opens."""

    def __init__(
        self, opener: Site, code: CodeType, queues: list[BatchQueue], size: StepSize, train_mode: bool
    ) -> None:
        self.opener = opener  # the first computation
        self.code = code  # that it was called from
        self.train_mode = train_mode  # of its module
        self.queues = queues  # that the step's batches came from
        self.size = size
        self.trained_module: CalledModule | None = None  # the first with weights to train that built a graph
        self.sites = {opener: 0}  # each with the number of backward passes that came before it
        self.calls: dict[int, int] = {}  # how often each module was called after the opener, by its id
        self.repeated_rows: dict[int, int] = {}  # of each repeated module's latest input
        self.backwards = 0
        self.updates = 0
        self.built_graph = False
        self.awaits_backward = False  # a graph was built for training, and no backward pass has followed
        self.updated = False  # the latest computation was the optimizer's

    @property
    def training(self) -> bool:
        return self.backwards > 0

    @property
    def samples(self) -> int:
        return self.size.samples(self.training)

    def awaits_fetch(self) -> bool:
        """Whether a loader that feeds the loop has yet to produce the next step's batch."""
        return any(queue.alive and not queue.pending for queue in self.queues)
