"""Attending to a panel's page while the kernel is busy, when the page's messages would wait for the cell to end."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from nbgpudiag.notebook.ipykernel_link import Frames, ShellListener, is_click
from nbgpudiag.notebook.quiet import unsilenced
from nbgpudiag.present import widget_states
from nbgpudiag.present.widgets import PanelWidgets

MAX_REQUEST_BYTES = 200  # a request for the widgets holds only an id and a method's name


class PageListener:
    """Gives a reloaded page its widgets, and learns whether Bokeh draws in the page.

    On a kernel that needs polling, the polls for Stop serve this too.
    """

    def __init__(self, kernel: Any, view: PanelWidgets) -> None:
        self._kernel = kernel
        self._view = view
        self._reload_listener: ShellListener | None = None
        self._drawing_listener: ShellListener | None = None
        self._comm_id = ""  # of the latest request for the widgets
        self._is_page_loading = False  # it has been answered, and has not drawn yet

    def start(self) -> None:
        """Listen, while the kernel is busy with this panel's cell or rerun."""
        if not self._reload_listener:
            self._reload_listener = ShellListener(self._kernel, self._read_request, self._answer_request)
        if not self._drawing_listener:
            has_drawn = partial(is_click, self._view.drawn_id)
            self._drawing_listener = ShellListener(self._kernel, has_drawn, self._note_drawing)

    def stop(self) -> None:
        """Stop listening, except for a page that is still loading."""
        if self._reload_listener:
            self._reload_listener.close()
            self._reload_listener = None
        if self._drawing_listener and not self._is_page_loading:
            self._drawing_listener.close()
            self._drawing_listener = None

    def close(self) -> None:
        self._is_page_loading = False
        self.stop()

    def _read_request(self, frames: Frames) -> bool:
        """Whether the message asks for all widgets. If so, note where to answer."""
        content = frames[-1]
        if len(content) > MAX_REQUEST_BYTES or widget_states.REQUEST not in bytes(content):
            return False
        self._comm_id = json.loads(bytes(content))["comm_id"]
        return True

    def _answer_request(self) -> None:
        """The kernel answers again when it is free. By then the page has closed that comm, and ignores it."""
        self._is_page_loading = True
        self._view.has_bokeh = False
        answer = widget_states.build_answer()
        content = {"comm_id": self._comm_id, "data": answer.data}
        with unsilenced():
            self._kernel.session.send(self._kernel.iopub_socket, "comm_msg", content, buffers=answer.buffers)

    def _note_drawing(self) -> None:
        """A page misses updates while it makes its widgets, and those at a cell's end would not come again."""
        self._view.has_bokeh = True
        if self._is_page_loading:
            self._is_page_loading = False
            with unsilenced():
                self._view.resend()
