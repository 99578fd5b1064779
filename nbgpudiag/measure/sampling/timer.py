"""An interval timer whose handler runs on the main thread, wherever that is. Owns the POSIX timer API.

It is a timer of our own rather than `setitimer`, of which a process has only one: the user's alarms keep working.
Its signal, SIGURG, is ignored by default, so a tick that arrives after clean-up does no harm.

While an interruptible file system is mounted, the signal goes to an idle thread of ours instead, and so interrupts
no call. Python still runs the handler on the main thread, when that next takes the GIL: after the call in progress,
or within the switch interval in pure Python code. A timer on the thread's CPU clock would not do: it misses waits,
and on kernels without POSIX_CPU_TIMERS_TASK_WORK it fires within system calls too.
"""

from __future__ import annotations

import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from types import FrameType

from nbgpudiag.measure.sampling.mounts import MountWatcher

_SIGEV_THREAD_ID = 4


class _Notification(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("method", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_char * 64),
    )


@cache
def _library() -> ctypes.CDLL:
    own = ctypes.PyDLL(None)
    return own if hasattr(own, "timer_create") else ctypes.PyDLL("librt.so.1")  # glibc before 2.34


def obstacle() -> str | None:
    """Why no timer can be used here, if so."""
    if sys.platform != "linux" or not hasattr(signal, "setitimer"):
        return "this system has no suitable interval timer"
    if threading.current_thread() is not threading.main_thread():
        return "the code does not run on the main thread"
    wakeup = signal.set_wakeup_fd(-1)
    if wakeup != -1:
        signal.set_wakeup_fd(wakeup)
    if wakeup != -1 or signal.getsignal(signal.SIGURG) != signal.SIG_DFL:
        return "the program handles signals itself"
    return None


class _Timer:
    """Sends SIGURG to one thread, once for each `set`."""

    def __init__(self) -> None:
        self._handle = ctypes.c_void_p()
        self._made = False

    def make(self, native_thread_id: int | None) -> None:
        notify = _Notification(None, signal.SIGURG, _SIGEV_THREAD_ID, native_thread_id)
        self._made = not _library().timer_create(time.CLOCK_MONOTONIC, ctypes.byref(notify), ctypes.byref(self._handle))
        if not self._made:
            raise OSError("the system refused to make a timer")

    def set(self, seconds: float) -> None:
        """Zero cancels it."""
        if self._made:
            setting = (ctypes.c_long * 4)(0, 0, int(seconds), int(seconds % 1 * 1e9))
            _library().timer_settime(self._handle, 0, setting, None)

    def delete(self, forked: bool) -> None:
        if self._made:
            self._made = False
            if not forked:
                _library().timer_delete(self._handle)


class IntervalTimer:
    def __init__(self, handler: Callable[[int, FrameType | None], None]) -> None:
        self._handler = handler
        self._direct = _Timer()
        self._relayed = _Timer()
        self._mounts = MountWatcher(self._relay)
        self._latest_wait_s = 0.0

    def start(self) -> None:
        signal.signal(signal.SIGURG, self._handler)
        signal.siginterrupt(signal.SIGURG, False)  # or reads in C code would fail
        self._mounts.start()
        self._relayed.make(self._mounts.thread.native_id)
        self._direct.make(threading.get_native_id())

    def tick_in(self, seconds: float) -> None:
        """Ask for one tick. One at a time, a long call into C is interrupted once at most."""
        self._latest_wait_s = seconds
        if not self._mounts.interruptible:
            self._direct.set(seconds)
        if self._mounts.interruptible:  # asked again, as the watcher's thread may have run meanwhile
            self._relay()

    @property
    def ticks_were_late(self) -> bool:
        """Whether ticks in pure Python code had to wait for the GIL to change hands. Python 3.13 needs no such wait."""
        return self._mounts.ever_interruptible and sys.version_info < (3, 13)

    def _relay(self) -> None:
        self._direct.set(0)
        self._relayed.set(self._latest_wait_s)

    def stop(self, forked: bool = False) -> None:
        """A forked child inherits the handler but not the timers."""
        self._mounts.stop(forked)
        self._direct.delete(forked)
        self._relayed.delete(forked)
        if hasattr(signal, "SIGURG") and signal.getsignal(signal.SIGURG) is self._handler:
            signal.signal(signal.SIGURG, signal.SIG_DFL)
