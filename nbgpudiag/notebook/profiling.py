"""What happens around a profiled cell. Nothing that fails here may hide the user's result or error."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from nbgpudiag.notebook import ipykernel_link, variables
from nbgpudiag.notebook.cell import CALL, Cell, hiding_halt
from nbgpudiag.notebook.options import Options
from nbgpudiag.present import text
from nbgpudiag.record.model import Record
from nbgpudiag.record.storage import check_replaceable
from nbgpudiag.run import Run, remember

if TYPE_CHECKING:
    from nbgpudiag.measure.recorder import Recorder
    from nbgpudiag.notebook.panel import Panel
    from nbgpudiag.whatif.start import Start


class Stopped(Exception):
    """Ends a cell whose Stop button was pressed. Being an error, it halts Run All."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


@contextmanager
def _losing(what: str, note: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note(f"{what} ({type(error).__name__}: {error}).")


def _open_panel(shell: Any, cell: Cell | None, note: Callable[[str], None]) -> Panel | None:
    if ipykernel_link.of(shell):
        with _losing("The panel could not be shown", note):
            from nbgpudiag.notebook.panel import Panel

            return Panel(shell, cell)
    return None


def _noter(run: Run) -> Callable[[str], None]:
    def note(sentence: str) -> None:
        if sentence not in run.record.notes:
            run.record = replace(run.record, notes=(*run.record.notes, sentence))

    return note


def _drawn(panel: Panel | None, run: Run) -> bool:
    if panel:
        with _losing("The panel failed", _noter(run)):
            panel.show(run)
            return True
        with _losing("The panel could not be closed", _noter(run)):
            panel.close()
    return False


def _print(run: Run) -> None:
    def complain(sentence: str) -> None:
        print("nbgpudiag:", *run.record.notes, sentence, "nbgpudiag.last_run() has the figures.", file=sys.stderr)

    with _losing("The report could not be written", complain):
        print(text.render(run.report))


def show(shell: Any, run: Run) -> None:
    """Show a run again."""
    if not _drawn(_open_panel(shell, None, _noter(run)), run):
        _print(run)


class Profiled:
    """Measures the enclosed run of the cell; then reports, however it ended.

    The cell's error must pass through no `contextlib.contextmanager`. That assigns to the error's `__traceback__`,
    which a frozen dataclass refuses.
    """

    def __init__(self, shell: Any, options: Options, cell: Cell) -> None:
        self._shell = shell
        self._options = options
        self._cell = cell
        self._pid = os.getpid()
        replaced = shell.user_ns.get(options.name)
        self._replaced_id = id(replaced)
        self._replaces_run = type(replaced) is Run
        self._notes: list[str] = []
        self._stack = ExitStack()
        self._panel: Panel | None = None
        self._start: Start | None = None
        self._recorder: Recorder | None = None

    def __enter__(self) -> None:
        from nbgpudiag.measure.recorder import Recorder
        from nbgpudiag.runtime.user_code import name_cell

        if Recorder.active():
            raise UsageError("A run is already being measured: %%gpudiag and nbgpudiag.profile() cannot be nested.")
        if self._options.name:
            _check_free(self._options.name, self._shell, self._cell)
        for filename, name in self._cell.names().items():
            name_cell(filename, name)
        try:
            self._begin()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise

    def _begin(self) -> None:
        from nbgpudiag.distributed.recorder import DistributedRecorder

        options = self._options
        if options.panel:
            self._panel = _open_panel(self._shell, self._cell, self._notes.append)
        with _losing("What-ifs are off, as the cell's starting state could not be kept", self._notes.append):
            from nbgpudiag.whatif.start import Start

            start = Start(self._cell)
            self._enter_without_error(start)
            self._start = start
        self._stack.enter_context(hiding_halt(self._shell))
        on_step = self._panel.on_step if self._panel else None
        self._recorder = DistributedRecorder(
            steps=options.steps, seconds=options.seconds, sampler=options.sampler, on_step=on_step
        )
        self._stack.enter_context(self._recorder)
        if self._panel:
            with _losing("The panel could not follow the run", self._notes.append):
                self._enter_without_error(self._panel.following(self._recorder))

    def _enter_without_error(self, manager: AbstractContextManager[object]) -> None:
        """Enter a context manager that will not be shown the cell's error."""
        own_stack = ExitStack()
        self._stack.callback(own_stack.close)
        own_stack.enter_context(manager)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        try:
            halted = bool(self._stack.__exit__(kind, error, traceback))
        finally:
            if os.getpid() == self._pid:  # and not a child that the cell forked, unwinding through its parent's frames
                self._report()
        if self._panel and self._panel.stopped and (error is None or halted):
            raise Stopped("Stopped. The cells that were waiting did not run.") from None
        return halted

    def _report(self) -> None:
        try:
            if self._recorder:
                run = remember(Run(_completed(self._recorder.record, self._notes, self._panel), self._start))
                if self._options.name:
                    self._store(run, self._options.name)
                _finish(run, self._options, self._panel)
        finally:
            if self._panel and not self._panel.run:
                self._panel.close()

    def _store(self, run: Run, name: str) -> None:
        """The source does not show what `%run` or `exec` assigns."""
        value = self._shell.user_ns.get(name)
        if id(value) == self._replaced_id or self._replaces_run or value is None or type(value) is Run:
            self._shell.user_ns[name] = run
        else:
            _noter(run)(f"The cell set {name} itself, so -o left it alone. nbgpudiag.last_run() gives this run.")


def _check_free(name: str, shell: Any, cell: Cell) -> None:
    """Refuse an `-o` that would replace one of the cell's own variables."""
    if type(shell.user_ns.get(name)) is not Run and name in variables.used_by(cell.source, cell.namespace):
        raise UsageError(f"-o {name} would replace the variable {name}, which this cell uses. Choose another name.")


def _completed(record: Record, notes: list[str], panel: Panel | None) -> Record:
    """With the panel's cost, and without the moments of our own that were charged to the magic's line."""
    samples = tuple(sample for sample in record.samples if not (sample.location and CALL in sample.location.source))
    overhead_s = record.overhead_s and record.overhead_s + (panel.cost_s if panel else 0.0)
    return replace(record, samples=samples, overhead_s=overhead_s, notes=(*record.notes, *notes))


def _finish(run: Run, options: Options, panel: Panel | None) -> None:
    """An interrupt skips the reruns, but not saving or the report."""
    note, drawn = _noter(run), None
    reruns = [partial(run.what_if, **changes) for changes in options.what_ifs] + [partial(run.tune)] * options.tune
    try:
        if _drawn(panel, run):
            drawn = run.record
        else:
            panel = None
        for rerun in reruns:
            if run.record.outcome in ("failed", "interrupted") or (panel and panel.stopped):
                note("The what-ifs that the cell asked for were skipped, as it ended early.")
                break
            with _losing("A what-if could not be run", note):
                rerun()
    finally:
        if options.save:
            with _losing(f"The run was not saved to {options.save}; run.save(path) can try again", note):
                run.save(check_replaceable(options.save))  # the cell may have written there meanwhile
        if run.record is not drawn and not _drawn(panel, run):
            _print(run)
