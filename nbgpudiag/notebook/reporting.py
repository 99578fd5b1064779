"""Showing a finished run, in a panel or else as text. A failure here becomes a note, and hides nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from nbgpudiag.errors import describe_error
from nbgpudiag.notebook import ipykernel_link
from nbgpudiag.notebook.cell import Cell
from nbgpudiag.notebook.options import Options
from nbgpudiag.present import text
from nbgpudiag.record.storage import check_replaceable
from nbgpudiag.run import Run

if TYPE_CHECKING:
    from nbgpudiag.notebook.panel import Panel


@contextmanager
def noting_failure(consequence: str, note: Callable[[str], None]) -> Iterator[None]:
    """Catch an error in the block, and pass `note` a sentence with the `consequence` and the error."""
    try:
        yield
    except Exception as error:
        note(f"{consequence} ({describe_error(error)}).")


def add_note(run: Run, sentence: str) -> None:
    """Add a note to the run's record, unless it is there already."""
    notes = run.record.notes
    if sentence not in notes:
        run.record = replace(run.record, notes=(*notes, sentence))


def open_panel(shell: Any, cell: Cell | None, note: Callable[[str], None]) -> Panel | None:
    """Display a new panel. Returns None in a terminal, and if the panel fails."""
    if not ipykernel_link.find_kernel(shell):
        return None
    with noting_failure("The panel could not be shown", note):
        from nbgpudiag.notebook.panel import Panel  # needs ipywidgets, which the text report does not

        return Panel(shell, cell)
    return None


def show_again(shell: Any, run: Run) -> None:
    """Show an earlier run below the running cell."""
    panel = open_panel(shell, cell=None, note=partial(add_note, run))
    _show(run, panel)


def finish(run: Run, options: Options, panel: Panel | None) -> None:
    """Show a run that has just ended, carry out the reruns that the options ask for, and save it.

    An interrupt skips the reruns, but not saving or the report.
    """
    shown_record = None
    try:
        if _try_panel(run, panel):
            shown_record = run.record
        else:
            panel = None
        _rerun_as_asked(run, options, panel)
    finally:
        if options.save:
            consequence = f"The run was not saved to {options.save}; run.save(path) can try again"
            with noting_failure(consequence, partial(add_note, run)):
                run.save(check_replaceable(options.save))  # the cell may have written there meanwhile
        if run.record is not shown_record:  # it has not been shown, or it has gained a note
            _show(run, panel)


def _rerun_as_asked(run: Run, options: Options, panel: Panel | None) -> None:
    reruns = [partial(run.what_if, **changes) for changes in options.what_ifs]
    if options.tune:
        reruns.append(partial(run.tune))
    for rerun in reruns:
        was_stopped = panel is not None and panel.stopped
        if was_stopped or run.record.outcome in ("failed", "interrupted"):
            add_note(run, "The what-ifs that the cell asked for were skipped, as it ended early.")
            return
        with noting_failure("A what-if could not be run", partial(add_note, run)):
            rerun()


def _show(run: Run, panel: Panel | None) -> None:
    if not _try_panel(run, panel):
        _print_report(run)


def _try_panel(run: Run, panel: Panel | None) -> bool:
    """Show the run in the panel, and return whether that worked. A panel that fails is closed."""
    if not panel:
        return False
    note = partial(add_note, run)
    with noting_failure("The panel failed", note):
        panel.show(run)
        return True
    with noting_failure("The panel could not be closed", note):
        panel.close()
    return False


def _print_report(run: Run) -> None:
    def print_failure(sentence: str) -> None:
        way_out = "nbgpudiag.last_run() has the figures."
        print("nbgpudiag:", *run.record.notes, sentence, way_out, file=sys.stderr)

    with noting_failure("The report could not be written", print_failure):
        print(text.render(run.report))
