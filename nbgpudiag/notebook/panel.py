"""A panel's life in the notebook: following the cell, showing its run, and giving way to its static view."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.notebook import ipykernel_link
from nbgpudiag.notebook.cell import Cell
from nbgpudiag.notebook.cell_identity import running_cell_id
from nbgpudiag.notebook.panel_outputs import PanelOutputs
from nbgpudiag.notebook.rerun_controls import RerunControls
from nbgpudiag.notebook.stop_button import StopButton
from nbgpudiag.notebook.updates import UpdateThread
from nbgpudiag.present import widgets
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.run import Run

MAX_PANELS = 4  # each holds a run and the state that its cell started from; older ones turn static

_panels: list[Panel] = []  # the open ones, oldest first


def close_all() -> None:
    """Close every panel whose cell has ended, and release BokehJS if no panel is left."""
    for panel in _finished_panels():
        panel.close()
    if not _panels:
        widgets.close_script()


def _close_at_exit(kernel_pid: int) -> None:
    """JupyterLab leaves the widgets of a kernel that is shut down looking alive."""
    if os.getpid() == kernel_pid:  # and not a forked child
        close_all()


atexit.register(_close_at_exit, os.getpid())


def _finished_panels() -> list[Panel]:
    return [panel for panel in _panels if panel.run]


class Panel:
    """The display of one run below a cell. Making one displays it.

    With a `cell`, the panel follows that cell while it runs. Without one, it shows an earlier run again.
    """

    def __init__(self, shell: Any, cell: Cell | None) -> None:
        self.run: Run | None = None  # from the cell's end until the panel is closed
        self.cost_s = 0.0  # CPU time that updating the panel took from the training
        self._cell_id = running_cell_id(shell)
        self._recorder: Recorder | None = None  # while the cell runs
        self._updates: UpdateThread | None = None
        self._close_superseded(reruns_cell=cell is not None)

        kernel = ipykernel_link.find_kernel(shell)
        self._outputs = PanelOutputs(shell, cell.sources() if cell else {})
        self._stop_button = StopButton(kernel, self._outputs, on_press=self._stop_cell)
        self._reruns = RerunControls(shell, self._outputs, self._stop_button, on_result=self._redraw_all_of_run)
        self._needs_polling = self._outputs.view is not None and ipykernel_link.needs_polling(kernel)
        self._cell_awaits = cell is not None and cell.program.awaits

        _panels.append(self)
        try:
            if cell:
                nothing_yet = Report(Record(wall_s=0.0, outcome="running"), findings=())
                self._outputs.draw(nothing_yet, full=True, send=False)
            self._outputs.display()
        except BaseException:
            self.close()
            raise

    def _close_superseded(self, *, reruns_cell: bool) -> None:
        """Close the panel of this cell's previous run, and then the oldest panels beyond `MAX_PANELS`."""
        if reruns_cell and self._cell_id is not None:
            for old in _finished_panels():
                if old._cell_id == self._cell_id:
                    old.close()
        for old in _finished_panels():
            if len(_panels) >= MAX_PANELS:
                old.close()

    @property
    def stopped(self) -> bool:
        """Whether Stop was pressed, during the cell or during the latest rerun."""
        return self._stop_button.pressed

    # While the cell runs

    @property
    def on_step(self) -> Callable[[bool, int], None] | None:
        """The callback that the recorder must call at each step, if this panel needs one.

        While a cell awaits, the kernel's event loop uses the shell socket too. So only the main thread may poll
        that socket for a click, and not the update thread.
        """
        if self._needs_polling and self._cell_awaits:
            return self._stop_button.poll_if_main_thread
        return None

    @contextmanager
    def following(self, recorder: Recorder) -> Iterator[None]:
        """Show the recorder's snapshots, and offer Stop, for as long as the block runs."""
        poll = None
        if self._needs_polling and not self._cell_awaits:
            poll = self._stop_button.poll
        updates = UpdateThread(recorder, self._outputs.draw, poll)
        self._updates = updates
        self._recorder = recorder
        with self._outputs.surviving_clear_output():
            try:
                self._stop_button.arm("cell")
                updates.start()
                yield
            finally:
                updates.request_end()
                self._recorder = None
                self.cost_s = updates.cost_s

    def _stop_cell(self) -> None:
        if recorder := self._recorder:
            recorder.stop("You pressed Stop")

    def _end_updates(self) -> None:
        if self._updates:
            self._updates.end_and_wait()
        self._updates = None

    # After the cell

    def show(self, run: Run) -> None:
        """Show the finished run with its what-if buttons. Its reruns then report their progress here."""
        self._end_updates()
        self._stop_button.disarm()
        self.run = run
        self._reruns.attach(run)
        if run.start and not self._outputs.sources:
            self._outputs.sources = run.start.cell.sources()
        self._outputs.draw(run.report, full=True)
        self._outputs.show_message("")
        self._reruns.offer()

    def _redraw_all_of_run(self) -> None:
        """Show a new experiment or trace in every panel of this run, as `%gpudiag` may have made several."""
        run = self.run
        if not run:
            return
        for panel in _panels:
            if panel.run is run:
                panel._redraw(run)

    def _redraw(self, run: Run) -> None:
        try:
            self._outputs.draw(run.report, full=True)
            self._reruns.offer()
        except Exception as error:
            self._reruns.add_message(f"The result could not be drawn ({error}); it is in run.experiments.")

    def close(self) -> None:
        """Close the widgets and let go of the run. The static view stays in the notebook."""
        with suppress(ValueError):
            _panels.remove(self)
        self._end_updates()
        self._reruns.detach()
        self._outputs.close()
        if self.run and self.run.watcher is self._reruns.watcher:
            _pass_to_newest_panel(self.run)
        self.run = None


def _pass_to_newest_panel(run: Run) -> None:
    """Let the newest open panel of a run show its reruns' progress, if it has another."""
    run.watcher = None
    for panel in reversed(_panels):
        if panel.run is run:
            run.watcher = panel._reruns.watcher
            return
