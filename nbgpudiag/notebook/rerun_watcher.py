"""Showing a rerun's progress in a panel, whether a button or the user's code started it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from nbgpudiag.notebook.panel_outputs import PanelOutputs
from nbgpudiag.notebook.quiet import unsilenced
from nbgpudiag.notebook.stop_button import StopButton

PROGRESS_INTERVAL_S = 0.25  # often enough to look alive; each message takes time from the rerun being timed


class RerunWatcher:
    """The `Watcher` of a run that has a panel. During a rerun it shows a progress bar and Stop.

    `allows_kernel` answers the `Watcher` question of that name, `restore_buttons` is called when a rerun has ended,
    and `on_result` when its result has been stored.
    """

    def __init__(
        self,
        shell: Any,
        outputs: PanelOutputs,
        stop_button: StopButton,
        *,
        allows_kernel: Callable[[], bool],
        restore_buttons: Callable[[], None],
        on_result: Callable[[], None],
    ) -> None:
        self._events = shell.events
        self._outputs = outputs
        self._stop_button = stop_button
        self._allows_kernel = allows_kernel
        self._restore_buttons = restore_buttons
        self._on_result = on_result
        self._shown_at = 0.0

    def progress(self, text: str, share: float) -> None:
        """Show the progress. The first call of a rerun also offers Stop, and disables the other buttons."""
        if not self._outputs.view:
            return
        with unsilenced(), suppress(Exception):
            if not self._stop_button.is_armed:
                self._begin_rerun()
            if monotonic() > self._shown_at + PROGRESS_INTERVAL_S:
                self._shown_at = monotonic()
                self._outputs.show_message(text, share)

    def should_stop(self) -> bool:
        """Whether Stop has been pressed during this rerun."""
        self._stop_button.poll()
        return self._stop_button.pressed and self._stop_button.is_armed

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
        self._events.register("post_execute", self.end_rerun)  # in case an interrupt skips `done`
        self._stop_button.arm("rerun")
        self._outputs.enable_buttons(False)

    def end_rerun(self) -> None:
        """Take away Stop and the progress bar, if they are there."""
        with suppress(ValueError):
            self._events.unregister("post_execute", self.end_rerun)
        if self._stop_button.is_armed:
            self._stop_button.disarm()
            self._outputs.show_message("")
            self._restore_buttons()
