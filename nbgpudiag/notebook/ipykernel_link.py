"""Talking to ipykernel 6 and 7 while a cell runs. Owns our use of ipykernel, its private parts included."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from time import monotonic
from typing import Any

from nbgpudiag.notebook.cell_identity import requested_cell_id
from nbgpudiag.runtime.patches import Patches

POLL_S = 0.1  # a click should seem to act at once
CONNECT_MS = 2000  # to the kernel's own port, so only a transport that we cannot speak takes this long
MAX_CLICK_BYTES = 1000  # a click's content is far shorter, and a long message is not worth copying to search it
_POLLIN = 1  # zmq.POLLIN; zmq need not be installed where IPython runs in a terminal
_HEADER, _METADATA, _CONTENT = -4, -2, -1  # among the frames of a message without buffers

Frames = list[Any]  # a message as it arrives


def find_kernel(shell: Any) -> Any:
    """The shell's ipykernel, or None in a terminal."""
    kernel = getattr(shell, "kernel", None)
    return kernel if hasattr(kernel, "iopub_socket") else None


def find_session(shell: Any) -> Any:
    """The object whose `send` carries every message to the front end, or None in a terminal."""
    kernel = find_kernel(shell)
    return kernel.session if kernel else None


def is_attended(kernel: Any) -> bool:
    """Whether a person can click. nbconvert and papermill forbid input, and save the widgets' state in the file."""
    return bool(getattr(kernel, "_allow_stdin", True))


def message_sent_at(kernel: Any) -> float | None:
    """When the browser sent the message that is being handled, such as a click, in Unix time by its own clock."""
    header = kernel.get_parent().get("header", {})
    date = header.get("date")
    return date.timestamp() if isinstance(date, datetime) else None


def make_display_updater(kernel: Any, display_id: str) -> Callable[[dict[str, str]], None]:
    """Make an `update_display` for one output of the running cell, which any thread may call.

    IPython's own flushes stdout first, which takes a lock that a worker forked at that moment would inherit held.
    """
    parent = kernel.get_parent()

    def update(bundle: dict[str, str]) -> None:
        content = {
            "data": bundle,
            "metadata": {},
            "transient": {"display_id": display_id},
        }
        kernel.session.send(kernel.iopub_socket, "update_display_data", content, parent=parent, ident=b"display_data")

    return update


# Hearing the front end while the kernel is busy


def needs_polling(kernel: Any) -> bool:
    """Whether the shell channel goes unread during a cell.

    ipykernel 7 reads it on a thread of its own. In ipykernel 6 the main thread does, and only between cells.
    """
    return not getattr(kernel, "shell_channel_thread", None)


def is_click(comm_id: str, frames: Frames) -> bool:
    """Whether a message is a click on this button."""
    if len(frames[_CONTENT]) >= MAX_CLICK_BYTES:
        return False
    content = bytes(frames[_CONTENT])
    return comm_id.encode() in content and b'"click"' in content


def is_request_to_run(cell_id: str | None, frames: Frames) -> bool:
    """Whether a message asks to run this cell. Without an id, no cell can be recognised."""
    if cell_id is None or b'"execute_request"' not in bytes(frames[_HEADER]):
        return False
    return requested_cell_id(json.loads(bytes(frames[_METADATA]))) == cell_id


_listeners: list[ShellListener] = []
_stream_patches = Patches()  # in place while there is a listener
_listeners_lock = threading.RLock()  # no forked worker ever takes this lock


def _notify_listeners(receive: Callable[[Frames], Any], frames: Frames) -> Any:
    for listener in _listeners.copy():
        with suppress(Exception):  # the kernel must get the message, whatever it holds
            listener.inspect(frames)
    return receive(frames)


class ShellListener:
    """Calls `on_match`, on any thread, for each message that `matches`, even while the kernel is busy.

    It reads the shell channel's messages as they arrive and passes each on, so none is consumed. `works` is False
    on a kernel whose internals do not allow that.
    """

    def __init__(self, kernel: Any, matches: Callable[[Frames], bool], on_match: Callable[[], None]) -> None:
        self._stream: Any = getattr(kernel, "shell_stream", None)
        self._matches = matches
        self._on_match = on_match
        self.works = getattr(self._stream, "_recv_callback", None) is not None
        self._should_poll = self.works and needs_polling(kernel)
        self._poll_lock = threading.RLock()  # no forked worker ever takes this lock
        self._polled_at = 0.0
        if self.works:
            self._subscribe()

    def _subscribe(self) -> None:
        with _listeners_lock:
            if not _listeners:
                receive = partial(_notify_listeners, self._stream._recv_callback)
                _stream_patches.set(self._stream, "_recv_callback", receive)
            _listeners.append(self)

    def inspect(self, frames: Frames) -> None:
        if self._matches(frames):
            self._on_match()

    def poll(self) -> None:
        """Read the messages that have arrived, at most once in `POLL_S`, if the kernel needs that.

        The socket is not thread-safe. Call this on the main thread, or while a cell keeps the main thread out of
        its event loop.
        """
        if self._should_poll and monotonic() > self._polled_at + POLL_S:
            with self._poll_lock:
                self._polled_at = monotonic()
                if self._should_poll:  # `close` may have come first
                    self._stream.flush(_POLLIN)

    def close(self) -> None:
        """Stop listening. Waits for a poll that is under way."""
        with self._poll_lock:
            self._should_poll = False
        with _listeners_lock:
            if self in _listeners:
                _listeners.remove(self)
            if not _listeners:
                _stream_patches.undo()


# Running a click's work as a cell runs

_queued_actions: dict[int, Callable[[], None]] = {}


def read_arrived(kernel: Any) -> None:
    """Queue the cells and clicks that have arrived, so that no request overtakes them. For a widget's callback."""
    stream = getattr(kernel, "shell_stream", None)
    if stream and needs_polling(kernel):
        stream.flush(_POLLIN)


def run_like_cell(action: Callable[[], None], on_dropped: Callable[[], None]) -> None:
    """Run `action` as a cell runs: on the main thread, after the cells that are waiting, and interruptible.

    A widget's callback may be on a subshell's thread, which is none of these. So the kernel sends itself a silent
    execute request. It drops that request if a cell ahead of it raises, and `on_dropped` is then called instead.
    If the request cannot be sent, a caller on the main thread runs `action` at once, and any other gets the error.
    """
    key = id(action)
    _queued_actions[key] = action
    code = f"__import__('importlib').import_module({__name__!r}).run_queued({key})"  # leaves no name in the notebook
    try:
        socket = _send_to_own_kernel(code)
    except Exception:
        del _queued_actions[key]
        if threading.current_thread() is not threading.main_thread():
            raise
        action()
        return

    def await_reply() -> None:
        try:
            socket.recv_multipart()
        finally:
            socket.context.destroy(linger=0)
            never_ran = _queued_actions.pop(key, None) is not None
            if never_ran:
                on_dropped()

    threading.Thread(target=await_reply, name="nbgpudiag-turn", daemon=True).start()


def run_queued(key: int) -> None:
    """Run an action that `run_like_cell` queued. The execute request calls this."""
    action = _queued_actions.pop(key)
    action()


def _send_to_own_kernel(code: str) -> Any:
    """Send a silent execute request, and return the socket that will get the reply.

    It bears the session of the click, since Colab routes a request's messages to a front end by its session.
    """
    import zmq
    from ipykernel.connect import get_connection_file
    from IPython.core.getipython import get_ipython
    from jupyter_client.connect import ConnectionFileMixin

    shell: Any = get_ipython()
    click_header = shell.kernel.get_parent().get("header", {})
    context: Any = zmq.Context()
    context.setsockopt(zmq.IMMEDIATE, 1)  # a socket is then writable only once it is connected
    try:
        connection: Any = ConnectionFileMixin()  # a client of jupyter_client 7 takes only an asyncio context
        connection.context = context
        connection.load_connection_file(get_connection_file())
        connection.session.session = click_header.get("session", connection.session.session)
        socket = connection.connect_shell()
        if not socket.poll(CONNECT_MS, zmq.POLLOUT):
            raise ConnectionError("the kernel does not accept a connection from itself")
        request = {"code": code, "silent": True, "store_history": False, "allow_stdin": False, "stop_on_error": False}
        connection.session.send(socket, "execute_request", request)
    except BaseException:
        context.destroy(linger=0)
        raise
    return socket
