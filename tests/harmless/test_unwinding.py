"""`halt.unwind` ends code that swallows everything, and lets its clean-up run."""

import contextlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbgpudiag.runtime import halt

# Each is followed by `log("after")`, which must never run. The source is not on disk, as in a rerun's process.
SWALLOWERS = {
    "bare except": ("for _ in range(3):\n try: stop()\n except: continue\n log('body')", []),
    "while True": ("while True:\n try:\n  stop()\n except BaseException:\n  log('handler')", ["handler"]),
    "while True on short lines": ("while True:\n try: stop()\n except: pass", []),
    "kept error": ("try: stop()\nexcept BaseException as error: kept = error", []),
    "suppress": ("while True:\n with suppress(BaseException): stop()", []),
    "finally continue": ("while True:\n try: stop()\n finally:\n  log('finally')\n  continue", ["finally"]),
    "nested functions": (
        "def inner():\n try: stop()\n except: return 1\n"
        "def outer():\n while True:\n  try: log(inner())\n  except: pass\n"
        "try: outer()\nexcept: pass",
        [],
    ),
    "twice in one frame": ("while True:\n try:\n  while True:\n   try: stop()\n   except: pass\n except: pass", []),
    "finally after the swallowing": (
        "try:\n try: stop()\n except: pass\nfinally:\n log('one')\n for n in 1, 2:\n  log(n)",
        ["one", 1, 2],
    ),
    "exit after the swallowing": ("with managed():\n try: stop()\n except: pass", ["enter", "exit"]),
    "exit on the way out": ("try:\n with managed():\n  stop()\nexcept: pass", ["enter", "exit"]),
    "return through an exit": (
        "def f():\n with managed():\n  try: stop()\n  except: return log\nlog(f())",
        ["enter", "exit"],
    ),
    "next block is not entered": ("try: stop()\nexcept: pass\nwith managed(): pass", []),
    "loop within a handler": (
        "try: 1 / 0\nexcept ZeroDivisionError:\n while True:\n  try: stop()\n  except: pass",
        [],
    ),
    "generator": ("def rows():\n while True:\n  try: stop()\n  except: pass\n  yield\nfor _ in rows(): log('row')", []),
    "turned into another error": ("try:\n try: stop()\n except: raise OSError\nexcept OSError: pass", []),
    "coroutine": (
        "import asyncio\nasync def f():\n while True:\n  try: stop()\n  except: await asyncio.sleep(0)\n"
        "try: asyncio.run(f())\nexcept: pass",
        [],
    ),
}


def run_until_halted(source, stop=lambda: halt.unwind(halt.Halt())):
    """What the code logged."""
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
        exec(source + "\nlog('after')", names)
    except halt.Halt:
        halt.settle()
    return logged


@pytest.mark.parametrize("name", SWALLOWERS)
def test_only_clean_up_runs(name):
    source, expected = SWALLOWERS[name]
    assert run_until_halted(source) == expected
    assert sys.exc_info() == (None, None, None)


def test_a_signal_handler_can_unwind():
    earlier = signal.signal(signal.SIGUSR1, lambda *_: halt.unwind(halt.Halt()))
    try:
        logged = run_until_halted(SWALLOWERS["while True"][0], stop=lambda: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert logged == ["handler"]


def test_a_debuggers_trace_functions_are_put_back():
    def debugger(frame, event, argument):
        return debugger

    earlier = sys.gettrace()
    frame = sys._getframe()
    sys.settrace(debugger)
    frame.f_trace = debugger
    try:
        run_until_halted(SWALLOWERS["bare except"][0])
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
