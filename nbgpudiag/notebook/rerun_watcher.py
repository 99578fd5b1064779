"""Showing a rerun's progress in a panel, whether a button or the user's code started it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from nbgpudiag.notebook import ipykernel_link
from nbgpudiag.notebook.cell_identity import running_cell_id
from nbgpudiag.notebook.panel_outputs import PanelOutputs
from nbgpudiag.notebook.quiet import unsilenced
from nbgpudiag.notebook.stop_button import StopButton

PROGRESS_INTERVAL_S = 0.25  # often enough to look alive; each message takes time from the rerun being timed


class RerunWatcher:
    """The `Watcher` of a run that has a panel. During a rerun it shows a progress bar and Stop.

    `allows_kernel` answers the `Watcher` question of that name, `show_buttons` is called as a rerun begins or ends,
    and `on_result` when its result has been stored.
    """

    def __init__(
        self,
        shell: Any,
        outputs: PanelOutputs,
        stop_button: StopButton,
        *,
        allows_kernel: Callable[[], bool],
        show_buttons: Callable[[], None],
        on_result: Callable[[], None],
    ) -> None:
        self._shell = shell
        self._events = shell.events
        self._cell_id = running_cell_id(shell)
        self._outputs = outputs
        self._stop_button = stop_button
        self._allows_kernel = allows_kernel
        self._show_buttons = show_buttons
        self._on_result = on_result
        self._shown_text = ""
        self._shown_at = 0.0
        self._cell_listener: ipykernel_link.ShellListener | None = None  # until the click or the cell has ended
        self._is_superseded = False  # the panel's cell is waiting to run again

    def progress(self, text: str, share: float) -> None:
        """Show the progress. The first call of a rerun also offers Stop, and disables the other buttons."""
        if not self._outputs.view:
            return
        with unsilenced(), suppress(Exception):
            if not self._stop_button.is_armed:
                self._begin_rerun()
            if text != self._shown_text or monotonic() > self._shown_at + PROGRESS_INTERVAL_S:
                self._shown_text = text
                self._shown_at = monotonic()
                self._outputs.show_message(text, share)

    def should_stop(self) -> bool:
        """Whether Stop has been pressed during this rerun, or the panel has been cleared by running its cell again."""
        self._stop_button.poll()
        return self._is_superseded or (self._stop_button.pressed and self._stop_button.is_armed)

    def listen_for_cell(self, on_request: Callable[[], None]) -> ipykernel_link.ShellListener:
        """Call `on_request`, on any thread, when the user runs the panel's cell again."""
        is_request = partial(ipykernel_link.is_request_to_run, self._cell_id)
        return ipykernel_link.ShellListener(ipykernel_link.find_kernel(self._shell), is_request, on_request)

    def allows_kernel(self) -> bool:
        """Whether the rerun may take place inside the kernel."""
        return self._allows_kernel()

    def done(self) -> None:
        """End the progress display, and show the rerun's result."""
        with unsilenced():
            self.end_rerun()
            self._on_result()

    def _begin_rerun(self) -> None:
        self._stop_button.pressed = False
        self._shown_at = 0.0
        if self._end_request not in self._events.callbacks["post_execute"]:
            self._events.register("post_execute", self._end_request)
            started_by_other_cell = running_cell_id(self._shell) not in (None, self._cell_id)
            if not started_by_other_cell:  # that cell needs the result, even if the panel's cell is run again
                self._cell_listener = self.listen_for_cell(self._supersede)
        self._stop_button.arm("rerun")
        self._show_buttons()

    def _supersede(self) -> None:
        self._is_superseded = True

    def _end_request(self) -> None:
        """The click or the cell has ended, after any number of reruns. An interrupt may have skipped `done`."""
        if threading.current_thread() is not threading.main_thread():
            return  # a widget's message on a subshell, such as the click on Stop, sets off this event too
        self._events.unregister("post_execute", self._end_request)
        if self._cell_listener:
            self._cell_listener.close()
        self._cell_listener = None
        self._is_superseded = False
        self.end_rerun()

    def end_rerun(self) -> None:
        """Take away Stop and the progress bar, if they are there."""
        if self._stop_button.is_armed:
            self._stop_button.disarm()
            self._outputs.show_message("")
            self._show_buttons()
