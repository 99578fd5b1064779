"""Making a what-if's changes in one rerun, for the tasks that time it and those that watch its memory."""

from __future__ import annotations

import sys

from nbgpudiag.record.model import Record
from nbgpudiag.runtime.user_code import stack
from nbgpudiag.sandbox.callers import calling_modules
from nbgpudiag.sandbox.effects.scope import refuse
from nbgpudiag.sandbox.rerun import Rerun
from nbgpudiag.whatif import changes
from nbgpudiag.whatif.changes import Changes, Setup
from nbgpudiag.whatif.editing.edited_source import EditedSource

TRAINS = "An earlier statement that depends on the edit trains the model, so it cannot be run again before the cell."


class AppliedChanges:
    """Edits the rerun's source, makes the changes and installs `setup.loaders`. Make it before the cell starts.

    With `only_watches`, the changes are left to `source`, and `are_in_effect` tells whether it has made them.
    """

    def __init__(
        self, asked: Changes, source: EditedSource | None, rerun: Rerun, setup: Setup, *, only_watches: bool
    ) -> None:
        self.packages: set[str] = set()  # those that the loop runs in, from the end of its first step
        self._setup = setup
        self._earlier_code = source.install(rerun, setup.stack) if source else ()
        with_values = changes.with_values(asked, rerun.values)
        self._tests = changes.apply_or_watch(with_values, setup, only_watches=only_watches)
        setup.loaders.install(rerun.replace, rerun.patches, [loader for _, loader in rerun.loaders])

    def after_step(self) -> None:
        """Call it from within the loop. Only the first call does anything."""
        if self.packages:
            return
        if any(frame.f_code in self._earlier_code for frame in stack(sys._getframe())):
            refuse(TRAINS)
        self.packages.update(module.partition(".")[0] for module in calling_modules())
        for callback in self._setup.after_first_step:
            callback()

    def are_in_effect(self, record: Record) -> bool:
        """False if the changes were only watched for, and the rerun with this record lacked one."""
        return all(test(record) for test in self._tests)
