"""An interval timer whose handler runs on the main thread, in whatever code that is running. Owns the POSIX timer API.

It is a timer of our own rather than `setitimer`, of which a process has only one: the user's alarms keep working.
Its signal, SIGURG, is ignored by default, so a tick that arrives after clean-up does no harm.

While an interruptible file system is mounted (see `mounts.py`), the signal goes to an idle thread of ours instead,
and so interrupts no call. Python still runs the handler on the main thread, when that next takes the GIL: after the
call in progress, or within the switch interval in pure Python code. A timer on the thread's CPU clock would not do:
it misses waits, and on kernels without POSIX_CPU_TIMERS_TASK_WORK it fires within system calls too.
"""

from __future__ import annotations

import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType

from nbgpudiag.measure.sampling.mounts import MountWatcher

SignalHandler = Callable[[int, FrameType | None], None]

_SIGEV_THREAD_ID = 4  # from <signal.h>: send the signal to one given thread
_NO_WAKEUP_FD = -1


def obstacle() -> str | None:
    """Why no timer can be used here, or None if one can."""
    if sys.platform != "linux" or not hasattr(signal, "setitimer"):
        return "this system has no suitable interval timer"
    if threading.current_thread() is not threading.main_thread():
        return "the code does not run on the main thread"
    # Python reveals the wake-up file only by replacing it.
    wakeup_fd = signal.set_wakeup_fd(_NO_WAKEUP_FD)
    has_wakeup_fd = wakeup_fd != _NO_WAKEUP_FD
    if has_wakeup_fd:
        signal.set_wakeup_fd(wakeup_fd)
    if has_wakeup_fd or signal.getsignal(signal.SIGURG) != signal.SIG_DFL:
        return "the program handles signals itself"
    return None


@contextmanager
def ticks_held_back() -> Iterator[None]:
    """Keep the timer's signal from this thread meanwhile, for a call into C that fails if it is interrupted."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class IntervalTimer:
    """Calls `handler` on the main thread, once for each `tick_in`."""

    def __init__(self, handler: SignalHandler) -> None:
        self._handler = handler
        self._main_thread_timer = _PosixTimer()
        self._idle_thread_timer = _PosixTimer()  # signals the mount watcher's thread
        self._mounts = MountWatcher(on_change=self._redirect_to_idle_thread)
        self._latest_delay_s = 0.0

    def start(self) -> None:
        """Install the handler and make the timers. Call it on the main thread. Raises OSError if the system refuses."""
        signal.signal(signal.SIGURG, self._handler)
        signal.siginterrupt(signal.SIGURG, False)  # restart system calls, or reads in C code would fail
        self._mounts.start()
        self._idle_thread_timer.create(self._mounts.thread.native_id)
        self._main_thread_timer.create(threading.get_native_id())

    def tick_in(self, seconds: float) -> None:
        """Request one tick. Since ticks come one at a time, a long call into C is interrupted once at most."""
        self._latest_delay_s = seconds
        if not self._mounts.interruptible:
            self._main_thread_timer.set(seconds)
        if self._mounts.interruptible:  # not `else`: the mount watcher's thread may have run since the line above
            self._redirect_to_idle_thread()

    @property
    def ticks_were_late(self) -> bool:
        """Whether ticks in pure Python code had to wait for the GIL to change hands. Python 3.13 needs no such wait."""
        return self._mounts.ever_interruptible and sys.version_info < (3, 13)

    def stop(self, forked: bool = False) -> None:
        """Undo `start`. Safe to repeat. Pass `forked` in a forked child, which has the handler but not the timers."""
        self._mounts.stop(forked)
        self._main_thread_timer.delete(forked)
        self._idle_thread_timer.delete(forked)
        if hasattr(signal, "SIGURG") and signal.getsignal(signal.SIGURG) is self._handler:
            signal.signal(signal.SIGURG, signal.SIG_DFL)

    def _redirect_to_idle_thread(self) -> None:
        self._main_thread_timer.set(0)
        self._idle_thread_timer.set(self._latest_delay_s)


class _SigEvent(ctypes.Structure):
    """C's `struct sigevent`."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("method", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_char * 64),
    )


# C's `struct itimerspec`: the seconds and nanoseconds of the period, then those of the first delay.
_TimerSpec = ctypes.c_long * 4


@cache
def _timer_library() -> ctypes.CDLL:
    """The C library that has the timer functions. As a `PyDLL`, it is called without releasing the GIL."""
    process = ctypes.PyDLL(None)
    if hasattr(process, "timer_create"):
        return process
    return ctypes.PyDLL("librt.so.1")  # glibc before 2.34


class _PosixTimer:
    """Sends SIGURG to one thread, once for each `set`. Before `create` and after `delete`, `set` does nothing."""

    def __init__(self) -> None:
        self._handle = ctypes.c_void_p()
        self._exists = False

    def create(self, native_thread_id: int | None) -> None:
        """Make the timer, or raise OSError."""
        event = _SigEvent(signal=signal.SIGURG, method=_SIGEV_THREAD_ID, thread=native_thread_id)
        status = _timer_library().timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._handle))
        self._exists = status == 0
        if not self._exists:
            raise OSError("the system refused to make a timer")

    def set(self, seconds: float) -> None:
        """Send the signal after this delay, in place of any that is pending. Zero cancels it."""
        if self._exists:
            nanoseconds = int(seconds % 1 * 1e9)
            one_shot = _TimerSpec(0, 0, int(seconds), nanoseconds)
            _timer_library().timer_settime(self._handle, 0, one_shot, None)

    def delete(self, forked: bool) -> None:
        """Free the timer. A forked child only forgets the handle, since it did not inherit the timer."""
        if not self._exists:
            return
        self._exists = False
        if not forked:
            _timer_library().timer_delete(self._handle)
