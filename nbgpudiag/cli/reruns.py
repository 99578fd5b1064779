"""`--what-if` and `--tune` for a script. As a program, it checks the changes that its arguments name.

Whatever needs PyTorch is imported late, since the script must be the first to import that.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from nbgpudiag.cli import terminal
from nbgpudiag.cli.script_cell import ScriptCell
from nbgpudiag.errors import describe_error
from nbgpudiag.record.results import Experiment
from nbgpudiag.run import Run

if TYPE_CHECKING:
    from nbgpudiag.whatif.start import Start


def check_changes(what_ifs: Sequence[str]) -> None:
    """Raise ValueError for a bad `--what-if`. The check imports PyTorch, so it runs in another process."""
    if not what_ifs:
        return
    check = subprocess.run([sys.executable, "-m", __name__, *what_ifs], capture_output=True, text=True, check=False)
    if check.returncode:
        raise ValueError(check.stderr.strip())


class Reruns:
    """The reruns that the command line asks for. Call `begin` when the script has imported PyTorch."""

    def __init__(self, cell: ScriptCell, what_ifs: Sequence[str], *, tune: bool) -> None:
        self._cell = cell
        self._what_ifs = what_ifs
        self._tunes = tune
        self._start: Start | None = None
        self._stack = ExitStack()

    def begin(self) -> None:
        from nbgpudiag.whatif.start import Start

        self._start = self._stack.enter_context(Start(self._cell))

    def carry_out(self, run: Run, save: Callable[[], object]) -> None:
        """Print the result of each rerun, and `save` after it. Failures are only printed."""
        from nbgpudiag.present import text

        self._stack.close()
        if run.record.outcome in ("failed", "interrupted"):
            terminal.write("nbgpudiag: the what-ifs were skipped, as the script ended early.", terminal.STDERR)
            return
        run.start = self._start
        run.watcher = terminal.Progress()
        for rerun in self._planned(run):
            try:
                experiment = rerun()
            except Exception as error:
                terminal.write(f"nbgpudiag: a what-if could not be run ({describe_error(error)}).", terminal.STDERR)
                continue
            terminal.write(f"\n{text.render_experiment(experiment)}", terminal.STDOUT)
            save()

    def _planned(self, run: Run) -> list[Callable[[], Experiment]]:
        from nbgpudiag.whatif.changes import parse

        planned: list[Callable[[], Experiment]] = [partial(run.what_if, **parse(text)) for text in self._what_ifs]
        if self._tunes:
            planned.append(run.tune)
        return planned


def _check_arguments() -> None:
    from nbgpudiag.whatif.changes import parse

    try:
        for text in sys.argv[1:]:
            parse(text)
    except ValueError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _check_arguments()
