"""Talking to ipykernel 6 and 7 while a cell runs. Owns our use of the kernel's and the widgets' private parts."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from datetime import datetime
from time import monotonic
from typing import Any

from nbgpudiag.runtime.patches import Patches

POLL_S = 0.1  # a click should seem to act at once
CONNECT_MS = 2000  # to the kernel's own port, so only a transport that we cannot speak takes this long


def of(shell: Any) -> Any:
    """The shell's ipykernel, or None in a terminal."""
    kernel = getattr(shell, "kernel", None)
    return kernel if hasattr(kernel, "iopub_socket") else None


def attended(kernel: Any) -> bool:
    """Whether a person can click. nbconvert and papermill forbid input, and save the widgets' state in the file."""
    return bool(getattr(kernel, "_allow_stdin", True))


def open_widgets() -> dict[str, Any]:
    return getattr(sys.modules.get("ipywidgets.widgets.widget"), "_instances", {})


def capturing() -> bool:
    """Whether outputs now go into an `Output` widget of the user's, and not below the cell."""
    return any(getattr(widget, "msg_id", "") for widget in list(open_widgets().values()))


def clicked_at(kernel: Any) -> float | None:
    """In a button's callback: when the browser sent the click, by its own clock."""
    date = kernel.get_parent().get("header", {}).get("date")
    return date.timestamp() if isinstance(date, datetime) else None


def display_updater(kernel: Any, display_id: str) -> Callable[[dict[str, str]], None]:
    """`update_display` for any thread.

    IPython's own flushes stdout first, which takes a lock that a worker forked at that moment would inherit held.
    """
    parent = kernel.get_parent()

    def update(bundle: dict[str, str]) -> None:
        content = {"data": bundle, "metadata": {}, "transient": {"display_id": display_id}}
        kernel.session.send(kernel.iopub_socket, "update_display_data", content, parent=parent, ident=b"display_data")

    return update


class ClickWatch:
    """Notices a click on one button while the kernel is busy, when its own callback would have to wait.

    It reads the shell channel's messages as they arrive and passes each on, so none is consumed.
    """

    def __init__(self, kernel: Any, comm_id: str, on_click: Callable[[], None]) -> None:
        self._stream, self._patches, self._polled_at = getattr(kernel, "shell_stream", None), Patches(), 0.0
        receive = getattr(self._stream, "_recv_callback", None)
        self.works = receive is not None
        self._polls = self.works and self.needs_polling(kernel)
        self._polling, wanted = threading.RLock(), comm_id.encode()  # no worker ever takes this lock

        def watch(frames: list[Any]) -> Any:
            content = bytes(frames[-1]) if len(frames[-1]) < 1000 else b""
            if wanted in content and b'"click"' in content:
                on_click()
            return receive and receive(frames)

        if self.works:
            self._patches.set(self._stream, "_recv_callback", watch)

    @staticmethod
    def needs_polling(kernel: Any) -> bool:
        """ipykernel 7 reads the channel on a thread of its own. In 6 the main thread does, but only between cells."""
        return not getattr(kernel, "shell_channel_thread", None)

    def poll(self) -> None:
        """The socket is not thread-safe: call this on the main thread, or while a cell keeps that from its loop."""
        if self._polls and monotonic() > self._polled_at + POLL_S:
            with self._polling:
                self._polled_at = monotonic()
                if self._polls and self._stream:
                    self._stream.flush(1)  # zmq.POLLIN

    def close(self) -> None:
        with self._polling:
            self._polls = False
        self._patches.undo()


_turns: dict[int, Callable[[], None]] = {}


def take_turn(key: int) -> None:
    _turns.pop(key)()


def in_turn(action: Callable[[], None], on_dropped: Callable[[], None]) -> None:
    """Run `action` as a cell runs: on the main thread, after the cells that are waiting, and interruptible.

    A widget's callback may be on a subshell's thread, which is none of these. So the kernel sends itself a silent
    request. The kernel drops that if a cell ahead of it raises.
    """
    key = id(action)
    _turns[key] = action
    try:
        client = _request(f"__import__('importlib').import_module({__name__!r}).take_turn({key})")
    except Exception:
        del _turns[key]
        if threading.current_thread() is not threading.main_thread():
            raise
        action()
        return

    def wait() -> None:
        try:
            client.shell_channel.socket.recv_multipart()
        finally:
            client.context.destroy(linger=0)
            if _turns.pop(key, None):
                on_dropped()

    threading.Thread(target=wait, name="nbgpudiag-turn", daemon=True).start()


def _request(code: str) -> Any:
    import zmq
    from ipykernel.connect import get_connection_file
    from jupyter_client.blocking.client import BlockingKernelClient

    context: Any = zmq.Context()
    context.setsockopt(zmq.IMMEDIATE, 1)  # a socket is then writable only once it is connected
    try:
        client = BlockingKernelClient(context=context)
        client.load_connection_file(get_connection_file())
        socket: Any = client.shell_channel.socket
        if not socket.poll(CONNECT_MS, zmq.POLLOUT):
            raise ConnectionError("the kernel does not accept a connection from itself")
        client.execute(code, silent=True, store_history=False, allow_stdin=False, stop_on_error=False)
    except BaseException:
        context.destroy(linger=0)
        raise
    return client
