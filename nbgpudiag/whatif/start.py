"""What is kept of a profiled cell for its what-ifs."""

from __future__ import annotations

from contextlib import suppress

from nbgpudiag.runtime.patches import Patches
from nbgpudiag.sandbox.state.cell_start import CellStart, RerunnableCell
from nbgpudiag.whatif import obstacles


class Start(CellStart):
    """The cell's starting state, and what would stop a change to each of its DataLoaders."""

    def __init__(self, cell: RerunnableCell) -> None:
        super().__init__(cell)
        self.obstacles: dict[str, obstacles.Found] = {}  # by the class name of the data set
        self._patches = Patches()

    def __enter__(self) -> Start:
        super().__enter__()
        with suppress(Exception):  # a rerun still finds them
            obstacles.watch(self._patches, self.obstacles)
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.undo()
        super().__exit__()


Cell = RerunnableCell  # the name under which this type was released
