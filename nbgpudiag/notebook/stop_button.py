"""The panel's Stop button, which must work while the kernel is busy with a cell or a rerun."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from nbgpudiag.notebook import ipykernel_link
from nbgpudiag.notebook.panel_outputs import PanelOutputs
from nbgpudiag.notebook.quiet import unsilenced


class StopButton:
    """Between `arm` and `disarm`, a click sets `pressed` and calls `on_press`, on any thread."""

    def __init__(self, kernel: Any, outputs: PanelOutputs, on_press: Callable[[], None]) -> None:
        self.pressed = False
        self._kernel = kernel
        self._outputs = outputs
        self._on_press = on_press
        self._listener: ipykernel_link.ShellListener | None = None

    @property
    def is_armed(self) -> bool:
        return self._listener is not None

    def arm(self, stops: Literal["cell", "rerun"]) -> None:
        """Show the button, for the cell or for a rerun, and listen for a click. Does nothing without widgets."""
        view = self._outputs.view
        if not view:
            return
        self._outputs.listen()
        is_click = partial(ipykernel_link.is_click, view.stop.comm_id)
        self._listener = ipykernel_link.ShellListener(self._kernel, is_click, self._press)
        if self._listener.works:
            view.stop.show(stops)
        else:
            view.show_message("To stop, interrupt the kernel.")

    def disarm(self) -> None:
        """Stop listening, and hide the button."""
        if self._listener:
            self._listener.close()
        self._listener = None
        self._outputs.stop_listening()
        if view := self._outputs.view:
            view.stop.hide()

    def poll(self) -> None:
        """Look for a click, on a kernel that does not read its messages while it is busy."""
        if listener := self._listener:
            listener.poll()

    def poll_if_main_thread(self, *_: object) -> None:
        """`poll`, as a recorder's `on_step` callback."""
        if threading.current_thread() is threading.main_thread():
            self.poll()

    def _press(self) -> None:
        self.pressed = True
        self._on_press()
        with unsilenced(), suppress(Exception):
            if view := self._outputs.view:
                view.stop.show_stopping()
