"""Keeping the panel in place below a cell that clears its output, as loops that redraw a loss curve do.

A front end can only clear all of a cell's outputs, and a panel that is displayed anew many times a second can be
neither read nor clicked. So from the first `clear_output` on, the cell's own outputs are shown in slots below the
panel: displays that are updated in place. When the cell ends, the last of them are sent again as what they were.
"""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

from nbgpudiag.present.ipywidgets_link import is_capturing_output
from nbgpudiag.runtime.patches import Patches

# Beyond these limits, outputs are ordinary ones until the next clear.
MAX_SLOTS = 20  # JupyterLab shows only a cell's first 50 outputs
MAX_STREAM_CHARS = 20_000  # each addition to a stream sends all of its text again

_ROUTED_KINDS = ("stream", "display_data", "execute_result", "error", "update_display_data", "clear_output")
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_OVERWRITTEN_TEXT = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)  # a progress bar's earlier states

Content = dict[str, Any]  # of a message


def _find_header(parent: Content) -> Content:
    """A message's parent is given either whole or as its header."""
    return dict(parent.get("header", parent))


@dataclass
class _Output:
    """One of the cell's own outputs. `kind` is its message's type."""

    kind: str
    content: Content

    @property
    def display_id(self) -> str | None:
        transient = self.content.get("transient") or {}
        return transient.get("display_id")

    @property
    def fits_slot(self) -> bool:
        if self.kind == "stream":
            text = self.content["text"]
            return len(text) <= MAX_STREAM_CHARS and "\b" not in text
        return self.kind == "display_data"

    def continues(self, earlier: _Output) -> bool:
        """Whether a front end would join the two."""
        return self.kind == earlier.kind == "stream" and self.content["name"] == earlier.content["name"]

    def as_display(self) -> Content:
        if self.kind != "stream":
            return self.content
        text = _OVERWRITTEN_TEXT.sub("", self.content["text"])
        data = {"text/plain": text}
        if self.content["name"] == "stderr":
            data["application/vnd.jupyter.stderr"] = text
        return {"data": data, "metadata": {}}


_BLANK = {"data": {"text/plain": ""}, "metadata": {}}


class _OutputArea:
    """The outputs below one cell. `send` takes a message's type and content, and `panel` gives the panel's displays."""

    def __init__(self, send: Callable[[str, Content], None], panel: Callable[[], list[Content]]) -> None:
        self._send = send
        self._panel = panel
        self._slot_ids: list[str] | None = None  # None while outputs are ordinary ones
        self._outputs: list[_Output] = []  # in the first slots
        self.is_clear_pending = False  # a clear waits for the next output

    @property
    def has_slots(self) -> bool:
        return self._slot_ids is not None

    def clear(self, *, wait: bool) -> None:
        self.is_clear_pending = wait
        if not wait:
            self._empty(keep_first=False)

    def add(self, output: _Output) -> bool:
        """Returns whether the output is shown. If not, it must be sent as it is."""
        if self.is_clear_pending:
            self.is_clear_pending = False
            self._empty(keep_first=True)
        if not self.has_slots:
            return False
        index = len(self._outputs)
        if self._outputs and output.continues(self._outputs[-1]):
            index -= 1
            text = self._outputs[index].content["text"] + output.content["text"]
            output = _Output("stream", output.content | {"text": text})
        if index >= MAX_SLOTS or not output.fits_slot:
            self.remove_slots()
            return False
        self._fill(index, output.as_display())
        self._outputs[index:] = [output]
        return True

    def update(self, update: _Output) -> None:
        """Apply the user's `update_display` to the slots that hold its display."""
        for index, output in enumerate(self._outputs):
            if output.display_id == update.display_id:
                output.content = update.content
                self._fill(index, update.content)

    def remove_slots(self) -> None:
        """Turn what the slots hold into ordinary outputs."""
        if not self.has_slots:
            return
        self._display_only_panel()
        for output in self._outputs:
            self._send(output.kind, output.content)
        self._outputs = []
        self._slot_ids = None

    def _empty(self, *, keep_first: bool) -> None:
        """Leave no output but the panel. The first slot can be kept if it is about to be filled, so as not to blink."""
        if not self.has_slots:
            self._display_only_panel()
            self._slot_ids = []
        for index, output in enumerate(self._outputs):
            is_widget = _WIDGET_VIEW in output.content.get("data", {})  # the next one would not dispose of its view
            if index > 0 or is_widget or not keep_first:
                self._fill(index, _BLANK)
        self._outputs = []

    def _display_only_panel(self) -> None:
        self._send("clear_output", {"wait": True})
        for content in self._panel():
            self._send("display_data", content)

    def _fill(self, index: int, content: Content) -> None:
        assert self._slot_ids is not None
        kind = "update_display_data"
        if index == len(self._slot_ids):
            kind = "display_data"
            self._slot_ids.append(uuid4().hex)
        self._send(kind, content | {"transient": {"display_id": self._slot_ids[index]}})


class ClearOutputGuard:
    """A context manager that routes the running cell's outputs, so that `clear_output` spares the panel.

    If the cell has cleared its output, this goes on until IPython has added the cell's result, error and open figures.
    """

    def __init__(self, shell: Any, panel: Callable[[], list[Content]]) -> None:
        self._events = shell.events
        self._kernel = shell.kernel
        self._request = _find_header(self._kernel.get_parent())
        self._send = self._kernel.session.send
        self._area = _OutputArea(self._send_below_cell, panel)
        self._patches = Patches()
        self._pid = os.getpid()
        self._is_active = False  # someone may keep the patched method, and call it from a later cell
        self._lock = threading.RLock()  # streams are sent from another thread; no forked worker takes this lock

    def __enter__(self) -> None:
        self._is_active = True
        self._patches.set(self._kernel.session, "send", self._send_or_route)

    def __exit__(self, *_: object) -> None:
        if self._area.has_slots or self._area.is_clear_pending:
            self._events.register("post_run_cell", self._end_cell)
        else:
            self._stop_routing()

    def _end_cell(self, _result: object) -> None:
        self._events.unregister("post_run_cell", self._end_cell)
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            self._stop_routing()

    def _stop_routing(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._is_active = False
            self._patches.undo()
            self._area.remove_slots()

    def _send_below_cell(self, kind: str, content: Content) -> None:
        self._send(self._kernel.iopub_socket, kind, content, self._request, ident=kind.encode())

    def _send_or_route(
        self, stream: Any, msg_or_type: Any, content: Any = None, parent: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands in for `Session.send`, which takes a message either whole or in parts."""
        message = {"msg_type": msg_or_type, "content": content, "parent_header": parent}
        if not isinstance(msg_or_type, str):
            message = msg_or_type
        send_as_it_is = partial(self._send, stream, msg_or_type, content, parent, *args, **kwargs)
        if message.get("msg_type") not in _ROUTED_KINDS or os.getpid() != self._pid:
            return send_as_it_is()
        with self._lock:
            with suppress(Exception):  # a message that we cannot read must not end the cell
                is_from_cell = _find_header(message["parent_header"])["msg_id"] == self._request["msg_id"]
                if self._is_active and is_from_cell and self._route(message["msg_type"], message["content"]):
                    return None
            return send_as_it_is()

    def _route(self, kind: str, content: Content) -> bool:
        """Returns whether the message has been dealt with."""
        area = self._area
        is_affected = kind == "clear_output" or area.has_slots or area.is_clear_pending
        if not is_affected or is_capturing_output():
            return False
        if kind == "clear_output":
            area.clear(wait=content["wait"])
            return True
        if kind == "update_display_data":
            area.update(_Output(kind, content))
            return False  # the display may be shown in other cells too
        return area.add(_Output(kind, content))
