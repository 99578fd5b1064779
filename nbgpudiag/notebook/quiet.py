"""Keeps a rerun's prints, displays, plots and widgets out of the notebook."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nbgpudiag.notebook import ipykernel_link
from nbgpudiag.runtime.patches import Patches

_thread = threading.local()


@contextmanager
def aloud() -> Iterator[None]:
    """The panel speaks through `quiet`."""
    before, _thread.aloud = getattr(_thread, "aloud", False), True
    try:
        yield
    finally:
        _thread.aloud = before


@contextmanager
def quiet(shell: Any) -> Iterator[None]:
    """Silences this thread, and the threads and processes that start meanwhile.

    The streams are patched, not replaced, because logging handlers and progress bars hold on to them.
    """
    pid, others = os.getpid(), set(threading.enumerate()) - {threading.current_thread()}
    silent = True  # someone may keep a patched method, and it must work afterwards

    def silence(owner: Any, name: str, instead: Callable[..., Any] = lambda *_, **__: None) -> None:
        original = getattr(owner, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            heard = os.getpid() == pid and (getattr(_thread, "aloud", False) or threading.current_thread() in others)
            return (instead if silent and not heard else original)(*args, **kwargs)

        patches.set(owner, name, method)

    figures, widgets = _figures(), set(ipykernel_link.open_widgets())
    with Patches() as patches:
        try:
            for stream in {sys.stdout, sys.stderr}:
                with suppress(AttributeError, TypeError):  # no stream, or one that takes no attributes
                    silence(stream, "write", len)
            silence(shell.display_pub, "publish")
            silence(shell.display_pub, "clear_output")
            if ipykernel_link.of(shell):
                silence(shell.kernel.session, "send")  # widgets, new and old
            yield
        finally:
            for number in _figures() - figures:  # the inline backend would show these when the cell ends
                sys.modules["matplotlib.pyplot"].close(number)
            for key, widget in list(ipykernel_link.open_widgets().items()):
                if key not in widgets:
                    widget.close()
            silent = False


def _figures() -> set[int]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return set(pyplot.get_fignums()) if pyplot else set()
