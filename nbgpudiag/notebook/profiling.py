"""Measuring one run of a cell. Nothing that fails here may hide the user's result or error.

The recorder and the what-ifs import PyTorch, so they are imported when a cell is first measured.
"""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from nbgpudiag.errors import Error
from nbgpudiag.notebook import reporting, since_last, used_variables
from nbgpudiag.notebook.cell import Cell
from nbgpudiag.notebook.options import Options
from nbgpudiag.notebook.reporting import noting_failure
from nbgpudiag.notebook.tracebacks import ScriptErrors
from nbgpudiag.present.live_warnings import MemoryWarner
from nbgpudiag.record.model import Record
from nbgpudiag.run import Run, remember

if TYPE_CHECKING:
    from nbgpudiag.measure.recorder import Recorder
    from nbgpudiag.notebook.panel import Panel
    from nbgpudiag.whatif.start import Start


class Stopped(Error):
    """Ends a cell whose Stop button was pressed. Being an error, it halts Run All."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback."""
        return [str(self)]


class ProfiledCell:
    """A context manager that measures the enclosed run of the cell, and then reports, however the cell ended.

    The cell's error must pass through no `contextlib.contextmanager`. That assigns to the error's `__traceback__`,
    which a frozen dataclass refuses.
    """

    def __init__(self, shell: Any, options: Options, cell: Cell) -> None:
        self._shell = shell
        self._options = options
        self._cell = cell
        self._pid = os.getpid()
        # What the variable of `-o` holds before the cell. Keeping the value itself would keep it alive.
        old_value = shell.user_ns.get(options.name)
        self._old_value_id = id(old_value)
        self._old_value_is_run = type(old_value) is Run
        self._notes: list[str] = []
        self._stack = ExitStack()
        self._script_errors = ScriptErrors(shell)
        self._baseline: since_last.Baseline | None = None
        self._panel: Panel | None = None
        self._start: Start | None = None
        self._recorder: Recorder | None = None

    def __enter__(self) -> None:
        from nbgpudiag.measure.recorder import Recorder
        from nbgpudiag.runtime.user_code import name_cell

        if Recorder.active():
            raise UsageError("A run is already being measured: %%gpudiag and nbgpudiag.profile() cannot be nested.")
        if self._options.name:
            self._check_name_is_free(self._options.name)
        if self._options.against is not None:
            self._baseline = since_last.find_baseline(self._shell.user_ns, self._options.against)
        for filename, name in self._cell.names().items():
            name_cell(filename, name)
        try:
            self._begin()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise

    def _check_name_is_free(self, name: str) -> None:
        """Refuse an `-o` that would replace one of the cell's own variables."""
        if type(self._shell.user_ns.get(name)) is Run:
            return
        if name in used_variables.used_by(self._cell.source, self._cell.namespace):
            raise UsageError(f"-o {name} would replace the variable {name}, which this cell uses. Choose another name.")

    def _begin(self) -> None:
        from nbgpudiag.distributed.distributed_recorder import DistributedRecorder

        options = self._options
        note = self._notes.append
        if options.panel:
            self._panel = reporting.open_panel(self._shell, self._cell, note)
        with noting_failure("What-ifs are off, as the cell's starting state could not be kept", note):
            self._keep_starting_state()
        self._stack.enter_context(self._script_errors)
        self._recorder = DistributedRecorder(
            steps=options.steps,
            seconds=options.seconds,
            sampler=options.sampler,
            on_step=self._panel.on_step if self._panel else None,
        )
        if not self._panel:
            warner = MemoryWarner(self._recorder.snapshot)
            self._stack.callback(warner.stop)
            warner.start()
        self._stack.enter_context(self._recorder)
        if self._panel:
            with noting_failure("The panel could not follow the run", note):
                self._enter_without_error(self._panel.following(self._recorder))

    def _keep_starting_state(self) -> None:
        from nbgpudiag.whatif.start import Start

        start = Start(self._cell)
        self._enter_without_error(start)
        self._start = start

    def _enter_without_error(self, manager: AbstractContextManager[object]) -> None:
        """Enter a context manager that will not be shown the cell's error."""
        own_stack = ExitStack()
        self._stack.callback(own_stack.close)
        own_stack.enter_context(manager)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        try:
            halted = self._end_measuring(error)
        finally:
            if os.getpid() == self._pid:  # and not a child that the cell forked, unwinding through its parent's frames
                self._report()
        cell_failed = error is not None and not halted
        if self._panel and self._panel.stopped and not cell_failed:
            raise Stopped(self._describe_stop()) from None
        return halted

    def _describe_stop(self) -> str:
        """Stop may have come after the last step, or during the what-ifs that the options asked for."""
        outcome = self._recorder.record.outcome if self._recorder else None
        if outcome == "stopped":
            return "Stopped. The cells that were waiting did not run."
        opening = "The cell's code ran to its end. " if outcome == "finished" else ""
        return f"{opening}You pressed Stop, so the cells that were waiting did not run."

    def _end_measuring(self, error: BaseException | None) -> bool:
        """Returns whether the recorder has caught its own `Halt`."""
        script_error = self._script_errors.take()
        ended_by = script_error if error is None else error
        if ended_by is None:
            return bool(self._stack.__exit__(None, None, None))
        return bool(self._stack.__exit__(type(ended_by), ended_by, ended_by.__traceback__))

    def _report(self) -> None:
        try:
            if self._recorder:
                record = self._complete(self._recorder.record)
                run = remember(Run(record, self._start))
                if self._options.name:
                    self._store(run, self._options.name)
                with noting_failure("The run was not compared with an earlier one", partial(reporting.add_note, run)):
                    since_last.add_comparison(run, self._baseline)
                reporting.finish(run, self._options, self._panel)
        finally:
            if self._panel and not self._panel.run:
                self._panel.close()

    def _complete(self, record: Record) -> Record:
        """Add what only the notebook knows: the cell's identity, the panel's cost and our notes."""
        overhead_s = record.overhead_s
        if overhead_s and self._panel:
            overhead_s += self._panel.cost_s
        return replace(
            record,
            cell=self._cell.identity,
            overhead_s=overhead_s,
            notes=(*record.notes, *self._notes),
        )

    def _store(self, run: Run, name: str) -> None:
        """Assign the run to the variable of `-o`, unless the cell has put a value of its own there.

        `_check_name_is_free` reads the source, which does not show what `%run` or `exec` assigns.
        """
        value = self._shell.user_ns.get(name)
        is_unchanged = id(value) == self._old_value_id
        is_replaceable = value is None or type(value) is Run
        if is_unchanged or is_replaceable or self._old_value_is_run:
            self._shell.user_ns[name] = run
        else:
            sentence = f"The cell set {name} itself, so -o left it alone. nbgpudiag.last_run() gives this run."
            reporting.add_note(run, sentence)
