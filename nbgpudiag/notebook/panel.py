"""A panel's life in the notebook: following the cell, stopping, rerunning, and giving way to its static twin."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any
from uuid import uuid4

from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.notebook import ipykernel_link
from nbgpudiag.notebook.cell import Cell, running_cell_id
from nbgpudiag.notebook.choices import choices
from nbgpudiag.notebook.quiet import aloud
from nbgpudiag.notebook.updates import Updates
from nbgpudiag.present import html, widgets
from nbgpudiag.present.sections.details import folds
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.run import Run
from nbgpudiag.runtime.patches import Patches
from nbgpudiag.sandbox.errors import Refused
from nbgpudiag.sandbox.plan import kernel_reason
from nbgpudiag.whatif.offers import invitation

MOST_PANELS = 4  # each holds a run and the state that its cell started from; older ones turn static
DOUBLE_CLICK_S = 1.0
PROGRESS_S = 0.25
REDISPLAY_S = 1.0  # a loop that clears its output more often than this would make the panel flicker

_panels: list[Panel] = []


def close_all() -> None:
    for panel in [panel for panel in _panels if panel.run]:
        panel.close()
    if not _panels:
        widgets.close_script()


class Panel:
    """Two outputs: live widgets, and a static twin that is saved with the notebook and hidden while they live.

    It is also its run's `Watcher`, so reruns show their progress here, whether from a button or from code.
    """

    def __init__(self, shell: Any, cell: Cell | None) -> None:
        self.run: Run | None = None
        self.stopped, self.cost_s = False, 0.0
        self._shell, self._kernel, self._cell_id = shell, ipykernel_link.of(shell), running_cell_id(shell)
        self._token, self._sources = uuid4().hex, cell.sources() if cell else {}
        self._watch: ipykernel_link.ClickWatch | None = None
        self._recorder: Recorder | None = None
        self._updates: Updates | None = None
        self._busy, self._cleared, self._progressed_at = False, False, 0.0
        self._has_warned_of_kernel = False  # its buttons say that they are less protected
        self._is_clicked = False  # the rerun that is under way came from a button
        self._last_click: tuple[str, float | None] = "", None
        self._update_twin = ipykernel_link.display_updater(self._kernel, self._token)
        for old in [panel for panel in _panels if panel.run]:
            if len(_panels) >= MOST_PANELS or (cell and self._cell_id and old._cell_id == self._cell_id):
                old.close()
        self._view = widgets.View(self._token) if ipykernel_link.attended(self._kernel) else None
        self._polls, self._awaits = (
            self._view and ipykernel_link.ClickWatch.needs_polling(self._kernel),
            cell and cell.program.awaits,
        )
        self._twin = {"text/plain": ""}
        _panels.append(self)
        try:
            if cell:
                self._draw(Report(Record(0.0, "running"), ()), full=True, send=False)
            self._display()
        except BaseException:
            self.close()
            raise

    def _display(self) -> None:
        if self._view:
            self._shell.display_pub.publish(self._view.bundle)
        self._shell.display_pub.publish(self._twin, transient={"display_id": self._token})
        self._cleared = False

    def _draw(self, report: Report, full: bool, send: bool = True) -> None:
        if self._view:
            self._view.draw(report)
        if full:
            details = folds(report, self._sources) if report.findings else []
            if self._view:
                self._view.draw_details(report, details)
            self._twin = html.bundle(report, details, self._token)
            if send:
                self._update_twin(self._twin)

    # While the cell runs

    @property
    def on_step(self) -> Callable[[bool, int], None] | None:
        """While a cell awaits, the kernel's loop uses the socket too, so only its own thread may look for a click."""
        return self._poll_on_main_thread if self._polls and self._awaits else None

    def _poll_on_main_thread(self, *_: object) -> None:
        if threading.current_thread() is threading.main_thread():
            self._poll()

    def _poll(self) -> None:
        if watch := self._watch:
            watch.poll()

    @contextmanager
    def following(self, recorder: Recorder) -> Iterator[None]:
        poll = self._poll if self._polls and not self._awaits else None
        self._recorder, self._updates = recorder, Updates(recorder, self._draw, poll)
        with Patches() as patches:
            try:
                patches.set(self._shell.display_pub, "clear_output", self._surviving_clear())
                self._arm_stop(running=True)
                self._updates.start()
                yield
            finally:
                self._updates.ended.set()
                self._recorder, self.cost_s = None, self._updates.cost_s

    def _surviving_clear(self) -> Callable[..., None]:
        """Loops that redraw a loss curve clear the cell's output, and the panel with it."""
        clear, cleared_at = self._shell.display_pub.clear_output, -REDISPLAY_S

        def clear_output(*args: Any, **kwargs: Any) -> None:
            nonlocal cleared_at
            clear(*args, **kwargs)
            if self._recorder and not ipykernel_link.capturing():
                self._cleared, gap_s, cleared_at = True, monotonic() - cleared_at, monotonic()
                if gap_s >= REDISPLAY_S:
                    self._display()

        return clear_output

    def _arm_stop(self, *, running: bool = False, rerunning: bool = False) -> None:
        if self._view:
            self._watch = ipykernel_link.ClickWatch(self._kernel, self._view.stop.model_id, self._stop)
            if self._watch.works:
                self._view.place_stop(running=running, rerunning=rerunning)
            else:
                self._view.say("To stop, interrupt the kernel.")

    def _disarm_stop(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None
        if self._view:
            self._view.place_stop()

    def _stop(self) -> None:
        self.stopped = True
        if recorder := self._recorder:
            recorder.stop("You pressed Stop")
        with aloud(), suppress(Exception):
            if self._view:
                self._view.stopping()

    # After the cell

    def show(self, run: Run) -> None:
        self._end_updates()
        self._disarm_stop()
        self.run, run.watcher = run, self
        if run.start and not self._sources:
            self._sources = run.start.cell.sources()
        self._draw(run.report, full=True)
        if self._cleared:
            self._display()
        if self._view:
            self._view.say("")
            self._offer()

    def _offer(self) -> None:
        run = self.run
        if not (run and self._view):
            return
        try:
            self._view.offer(choices(run), invitation(run.record, run.start) if run.start else "", self._click)
            self._has_warned_of_kernel = bool(run.start and kernel_reason(run.record, run.start))
        except Exception as error:
            self._view.say(f"What-ifs cannot be offered ({type(error).__name__}: {error}).")
        self._view.enable(not self._busy)

    def _end_updates(self) -> None:
        if self._updates and self._updates.is_alive() and self._updates is not threading.current_thread():
            self._updates.ended.set()
            self._updates.join(timeout=5)
        self._updates = None

    def close(self) -> None:
        with suppress(ValueError):
            _panels.remove(self)
        self._end_updates()
        self._end_rerun()
        if self._view:
            self._view.close()
        if self.run and self.run.watcher is self:
            self.run.watcher = next((panel for panel in reversed(_panels) if panel.run is self.run), None)
        self._view = self.run = None

    # Reruns

    def _click(self, choice: widgets.Choice) -> None:
        """The second click of a double click may be delivered only after the rerun, so the browser's clock decides."""
        (name, then), now = self._last_click, ipykernel_link.clicked_at(self._kernel)
        doubled = name == choice.name and then and now and abs(now - then) < DOUBLE_CLICK_S
        if self._busy or doubled or not (self._view and choice.action):
            return
        self._busy, self._last_click = True, (choice.name, now)
        self._view.enable(False)
        self._view.say(f"{choice.name}: waiting for the cells that are running…")
        try:
            ipykernel_link.in_turn(
                lambda: self._rerun(choice),
                on_dropped=lambda: self._release(f"{choice.name} did not run, because a cell ahead of it failed."),
            )
        except Exception as error:
            self._release(f"Buttons do not work with this kernel ({error}). Use nbgpudiag.last_run().what_if(…).")

    def _rerun(self, choice: widgets.Choice) -> None:
        message = ""
        try:
            if self.run and choice.action:
                self.run.watcher, self.stopped = self, False
                self.progress(f"{choice.name}: starting…", 0.0)
                self._is_clicked = True
                choice.action()
        except KeyboardInterrupt:
            message = f"{choice.name} was interrupted."
        except Refused as refusal:
            message = f"{choice.name} was refused. {refusal}"
        except Exception as error:  # it would never reach a cell
            message = f"{choice.name} could not be run ({type(error).__name__}: {error})."
        finally:
            self._is_clicked = False
            self._end_rerun()
            self._release(message)
            self._offer()

    def _release(self, message: str) -> None:
        self._busy = False
        if self._view:
            self._view.say(message)
            self._view.enable(True)

    def progress(self, text: str, share: float) -> None:
        with aloud(), suppress(Exception):
            if self._view and not self._watch:
                self.stopped, self._progressed_at = False, 0.0
                self._shell.events.register("post_execute", self._end_rerun)  # in case an interrupt skips `done`
                self._arm_stop(rerunning=True)
                self._view.enable(False)
            if self._view and monotonic() > self._progressed_at + PROGRESS_S:
                self._progressed_at = monotonic()
                self._view.say(text, share)

    def should_stop(self) -> bool:
        self._poll()
        return self.stopped and self._watch is not None

    def allows_kernel(self) -> bool:
        return self._has_warned_of_kernel or not self._is_clicked

    def done(self) -> None:
        with aloud():
            self._end_rerun()
            for panel in _panels:
                if panel.run and panel.run is self.run:
                    try:
                        panel._draw(panel.run.report, full=True)
                        panel._offer()
                    except Exception as error:
                        panel._release(f"The result could not be drawn ({error}); it is in run.experiments.")

    def _end_rerun(self) -> None:
        with suppress(ValueError):
            self._shell.events.unregister("post_execute", self._end_rerun)
        if self._watch:
            self._disarm_stop()
            if self._view:
                self._view.say("")
                self._view.enable(not self._busy)
