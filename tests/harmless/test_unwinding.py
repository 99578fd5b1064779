"""`halt.unwind` ends code that swallows everything, and lets its clean-up run."""

import contextlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent
from typing import NamedTuple

import pytest

from nbgpudiag.runtime import halt


class Swallower(NamedTuple):
    """Code that calls `stop()` and swallows its exception, and what the code's clean-up logs."""

    source: str
    logged: tuple = ()


# Each is followed by `log("after")`, which must never run. The source is not on disk, as in a rerun's process.
# A body on its keyword's line is deliberate, since tracing goes by lines.
SWALLOWERS = {
    "bare except": Swallower(
        """
        for _ in range(3):
            try: stop()
            except: continue
            log('body')
        """
    ),
    "while True": Swallower(
        """
        while True:
            try:
                stop()
            except BaseException:
                log('handler')
        """,
        logged=("handler",),
    ),
    "while True on short lines": Swallower(
        """
        while True:
            try: stop()
            except: pass
        """
    ),
    "kept error": Swallower(
        """
        try: stop()
        except BaseException as error: kept = error
        """
    ),
    "suppress": Swallower(
        """
        while True:
            with suppress(BaseException): stop()
        """
    ),
    "finally continue": Swallower(
        """
        while True:
            try: stop()
            finally:
                log('finally')
                continue
        """,
        logged=("finally",),
    ),
    "nested functions": Swallower(
        """
        def inner():
            try: stop()
            except: return 1
        def outer():
            while True:
                try: log(inner())
                except: pass
        try: outer()
        except: pass
        """
    ),
    "twice in one frame": Swallower(
        """
        while True:
            try:
                while True:
                    try: stop()
                    except: pass
            except: pass
        """
    ),
    "finally after the swallowing": Swallower(
        """
        try:
            try: stop()
            except: pass
        finally:
            log('one')
            for n in 1, 2:
                log(n)
        """,
        logged=("one", 1, 2),
    ),
    "exit after the swallowing": Swallower(
        """
        with managed():
            try: stop()
            except: pass
        """,
        logged=("enter", "exit"),
    ),
    "exit on the way out": Swallower(
        """
        try:
            with managed():
                stop()
        except: pass
        """,
        logged=("enter", "exit"),
    ),
    "return through an exit": Swallower(
        """
        def f():
            with managed():
                try: stop()
                except: return log
        log(f())
        """,
        logged=("enter", "exit"),
    ),
    "next block is not entered": Swallower(
        """
        try: stop()
        except: pass
        with managed(): pass
        """
    ),
    "loop within a handler": Swallower(
        """
        try: 1 / 0
        except ZeroDivisionError:
            while True:
                try: stop()
                except: pass
        """
    ),
    "generator": Swallower(
        """
        def rows():
            while True:
                try: stop()
                except: pass
                yield
        for _ in rows(): log('row')
        """
    ),
    "turned into another error": Swallower(
        """
        try:
            try: stop()
            except: raise OSError
        except OSError: pass
        """
    ),
    "coroutine": Swallower(
        """
        import asyncio
        async def f():
            while True:
                try: stop()
                except: await asyncio.sleep(0)
        try: asyncio.run(f())
        except: pass
        """
    ),
}


def run_until_halted(source, stop=lambda: halt.unwind(halt.Halt())):
    """Run the source until `Halt` ends it, and return what it logged."""
    logged = []

    @contextlib.contextmanager
    def managed():
        logged.append("enter")
        try:
            yield
        finally:
            logged.append("exit")

    names = {"stop": stop, "log": logged.append, "managed": managed, "suppress": contextlib.suppress}
    try:
        exec(dedent(source) + "\nlog('after')", names)
    except halt.Halt:
        halt.settle()
    return tuple(logged)


@pytest.mark.parametrize("name", SWALLOWERS)
def test_only_clean_up_runs(name):
    source, expected = SWALLOWERS[name]
    assert run_until_halted(source) == expected
    assert sys.exc_info() == (None, None, None)


def test_a_signal_handler_can_unwind():
    earlier = signal.signal(signal.SIGUSR1, lambda *_: halt.unwind(halt.Halt()))
    try:
        logged = run_until_halted(SWALLOWERS["while True"].source, stop=lambda: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert logged == ("handler",)


def test_a_debuggers_trace_functions_are_put_back():
    def debugger(frame, event, argument):
        return debugger

    earlier = sys.gettrace()
    frame = sys._getframe()
    sys.settrace(debugger)
    frame.f_trace = debugger
    try:
        run_until_halted(SWALLOWERS["bare except"].source)
        assert sys.gettrace() is debugger
        assert frame.f_trace is debugger
    finally:
        sys.settrace(earlier)


def test_a_pools_thread_outlives_the_unwinding():
    def train():
        while True:
            with contextlib.suppress(BaseException):
                halt.unwind(halt.Halt())

    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(sys.gettrace).result()
        assert isinstance(pool.submit(train).exception(), halt.Halt)
        halt.settle()
        assert pool.submit(sys.gettrace).result() is earlier
