"""Keeping a rerun's prints, displays, plots and widgets out of the notebook."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nbgpudiag.notebook import ipykernel_link
from nbgpudiag.present.ipywidgets_link import open_widgets
from nbgpudiag.runtime.patches import Patches

_this_thread = threading.local()


@contextmanager
def unsilenced() -> Iterator[None]:
    """Exempt this thread from `quiet` for the block, so that the panel can be updated during a rerun."""
    was_exempt = getattr(_this_thread, "is_exempt", False)
    _this_thread.is_exempt = True
    try:
        yield
    finally:
        _this_thread.is_exempt = was_exempt


@contextmanager
def quiet(shell: Any) -> Iterator[None]:
    """Silence this thread, and the threads and processes that start meanwhile. Close their figures and widgets."""
    earlier_figures = _open_figures()
    earlier_widgets = set(open_widgets())
    with Patches() as patches:
        silencer = _Silencer(patches)
        try:
            # The streams are patched, not replaced, because logging handlers and progress bars hold on to them.
            for stream in {sys.stdout, sys.stderr}:
                with suppress(AttributeError, TypeError):  # no stream, or one that takes no attributes
                    silencer.silence_stream(stream)
            silencer.silence_method(shell.display_pub, "publish")
            silencer.silence_method(shell.display_pub, "clear_output")
            if session := ipykernel_link.find_session(shell):
                silencer.silence_method(session, "send")  # the messages of widgets, new and old
            yield
        finally:
            for number in _open_figures() - earlier_figures:  # the inline backend would show these when the cell ends
                sys.modules["matplotlib.pyplot"].close(number)
            for model_id, widget in open_widgets().items():
                if model_id not in earlier_widgets:
                    widget.close()
            silencer.is_active = False


class _Silencer:
    """Patches methods so that they do nothing when a rerun calls them, and still work for the rest of the kernel."""

    def __init__(self, patches: Patches) -> None:
        self.is_active = True  # someone may keep a patched method, and it must work afterwards
        self._patches = patches
        self._pid = os.getpid()
        self._other_threads = set(threading.enumerate()) - {threading.current_thread()}

    def _silences_caller(self) -> bool:
        if not self.is_active:
            return False
        if os.getpid() != self._pid:
            return True
        if getattr(_this_thread, "is_exempt", False):
            return False
        return threading.current_thread() not in self._other_threads

    def silence_stream(self, stream: Any) -> None:
        original = stream.write

        def write(*args: Any, **kwargs: Any) -> Any:
            if self._silences_caller():
                return len(*args, **kwargs)  # the number of characters, as if they had been written
            return original(*args, **kwargs)

        self._patches.set(stream, "write", write)

    def silence_method(self, owner: Any, name: str) -> None:
        original = getattr(owner, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            if self._silences_caller():
                return None
            return original(*args, **kwargs)

        self._patches.set(owner, name, method)


def _open_figures() -> set[int]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return set(pyplot.get_fignums()) if pyplot else set()
