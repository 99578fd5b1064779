"""Holds signals back while the kernel must not be interrupted."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def held(numbers: Iterable[int], on_arrival: Callable[[int], None]) -> Iterator[None]:
    """Call `on_arrival` in place of these signals' handlers. Only the main thread has any."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        for number in handlers:
            signal.signal(number, lambda arrived, _: on_arrival(arrived))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def handled_in_python() -> list[int]:
    """The signals that run Python code, apart from the interrupt and those that arrive in any healthy program."""
    routine = {signal.SIGINT, *(getattr(signal, name, None) for name in ("SIGCHLD", "SIGWINCH", "SIGURG", "SIGPROF"))}
    return [number for number in signal.valid_signals() - routine if callable(signal.getsignal(number))]
