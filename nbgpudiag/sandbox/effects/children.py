"""A rerun's threads and processes. None outlives it, and it hands no work to the kernel's, which are not contained."""

from __future__ import annotations

import asyncio
import ctypes
import multiprocessing
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

from nbgpudiag.runtime import user_code
from nbgpudiag.runtime.patches import Patches
from nbgpudiag.sandbox.effects.scope import Scope, divert, inside, refuse, users_line

GRACE_S = 0.2  # for a thread or a process to end by itself; each rerun may wait this long, so it is short
_POOL_SETUP = ("_max_workers", "_initializer", "_initargs", "_create_worker_context")  # the last from Python 3.14
_LOKY = "joblib.externals.loky.reusable_executor"


def pool_setup(pool: ThreadPoolExecutor) -> dict[str, Any]:
    """Return what `fresh_pool` needs to make another pool like this one."""
    return {name: value for name, value in vars(pool).items() if name in _POOL_SETUP}


def fresh_pool(setup: dict[str, Any]) -> ThreadPoolExecutor:
    """Return a pool with these settings that has no threads yet."""
    pool = ThreadPoolExecutor()
    vars(pool).update(setup)
    return pool


class Children:
    """All that one rerun starts. Unpickling `contain` contains a process that is not forked."""

    def __init__(self, scope: Scope, patches: Patches, contain: object) -> None:
        self._scope = scope
        self._patches = patches
        self._contain = contain
        self._threads: list[threading.Thread] = []
        self._processes: list[BaseProcess] = []
        self._pools: dict[ThreadPoolExecutor, ThreadPoolExecutor] = {}
        self._shut_down = ThreadPoolExecutor.shutdown
        self._follow_threads()
        self._follow_processes()
        self._replace_pools()

    def _replace(self, owner: Any, name: str, instead: Callable[..., Any]) -> None:
        self._patches.set(owner, name, divert(getattr(owner, name), instead))

    def _follow_threads(self) -> None:
        original = threading.Thread.start

        def start(thread: threading.Thread) -> None:
            if inside():
                self._threads.append(thread)
            else:
                self._scope.outsiders.add(thread)
            original(thread)

        self._patches.set(threading.Thread, "start", start)

    def _follow_processes(self) -> None:
        original = BaseProcess.start

        def start(process: Any) -> None:
            method = process._start_method or multiprocessing.get_start_method()
            if method != "fork":
                process.__dict__ = {"_containment": self._contain, **vars(process)}  # it is unpickled first
            original(process)
            self._processes.append(process)

        self._replace(BaseProcess, "start", start)

    def _replace_pools(self) -> None:
        """Each pool of threads gets a twin, whose threads start inside the rerun and end with it."""
        submit = ThreadPoolExecutor.submit

        def submit_to_twin(pool: ThreadPoolExecutor, /, *args: Any, **kwargs: Any) -> Any:
            return submit(self._twin(pool), *args, **kwargs)

        def shut_down_twin(pool: ThreadPoolExecutor, *args: Any, **kwargs: Any) -> None:
            self._shut_down(self._twin(pool), *args, **kwargs)

        self._replace(ThreadPoolExecutor, "submit", submit_to_twin)
        self._replace(ThreadPoolExecutor, "shutdown", shut_down_twin)

    def _twin(self, pool: ThreadPoolExecutor) -> ThreadPoolExecutor:
        if pool not in self._pools:
            self._pools[pool] = fresh_pool(pool_setup(pool))
        return self._pools[pool]

    def guard_kernels_threads(self) -> None:
        """Refuse a rerun that passes work through a library's older queue or event loop."""
        own_queues: weakref.WeakSet[Any] = weakref.WeakSet()
        init = queue.Queue.__init__
        put = queue.Queue.put
        call_soon = asyncio.BaseEventLoop.call_soon_threadsafe

        def make_queue(made: Any, *args: Any, **kwargs: Any) -> None:
            own_queues.add(made)
            init(made, *args, **kwargs)

        def put_checked(target: Any, *args: Any, **kwargs: Any) -> None:
            if target not in own_queues and not isinstance(target, queue.LifoQueue):  # a pool of connections
                _refuse_hand_over()
            put(target, *args, **kwargs)

        def call_soon_checked(loop: Any, *args: Any, **kwargs: Any) -> Any:
            is_older = any(thread.ident == loop._thread_id for thread in self._scope.outsiders.copy())
            if is_older:
                caller = sys._getframe(2)  # past the wrapper from `divert`
                is_kernels_output = user_code.package_of(caller.f_code.co_filename) == "tornado"
                if not is_kernels_output:
                    _refuse_hand_over()
            return call_soon(loop, *args, **kwargs)

        self._replace(queue.Queue, "__init__", make_queue)
        self._replace(queue.Queue, "put", put_checked)
        self._replace(asyncio.BaseEventLoop, "call_soon_threadsafe", call_soon_checked)

    def end_threads(self) -> None:
        """End the threads that run the user's code. A library's own, such as tqdm's, is left to run."""
        for pool in self._pools.values():
            self._shut_down(pool, wait=False, cancel_futures=True)
        for thread in self._threads:
            if isinstance(thread, threading.Timer):
                thread.cancel()
        running = [thread for thread in self._threads if thread.is_alive()]
        _join([thread for thread in running if not thread.daemon], GRACE_S)
        unwanted = [thread for thread in running if thread.is_alive() and _runs_users_code(thread)]
        for thread in unwanted:
            _raise_system_exit_in(thread)
        _join(unwanted, GRACE_S)

    def end_processes(self) -> None:
        """Kill the processes that the rerun has started."""
        for process in self._processes:
            with suppress(ValueError, AttributeError):  # it is closed, or loky's, which has no `kill`
                if process.is_alive():
                    process.terminate()
                    process.kill()
            with suppress(ValueError):
                process.join(GRACE_S)


def set_reusable_pool_aside() -> Callable[[], None]:
    """Make joblib start workers of the rerun's own. Returns what ends them, and gives it the old ones back."""
    older = {name: getattr(sys.modules.get(_LOKY), name, None) for name in ("_executor", "_executor_kwargs")}
    if _LOKY in sys.modules:
        vars(sys.modules[_LOKY]).update(dict.fromkeys(older))

    def restore() -> None:
        if _LOKY in sys.modules:
            variables = vars(sys.modules[_LOKY])
            if variables["_executor"]:
                variables["_executor"].shutdown(wait=True, kill_workers=True)
            variables.update(older)

    return restore


def _refuse_hand_over() -> None:
    callers = (user_code.package_of(frame.f_code.co_filename) for frame in user_code.stack(sys._getframe()))
    library = next((name for name in callers if name not in ("nbgpudiag", "asyncio", "queue")), None)
    through = f" through {library}" if library else ""
    refuse(
        f"{users_line()} passes work to a thread of the kernel's{through}, and "
        "what that thread does cannot be contained. Move that line to another cell."
    )


def _raise_system_exit_in(thread: threading.Thread) -> None:
    """The thread ends when it next runs Python code, before it can write anything."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))


def _join(threads: list[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def _runs_users_code(thread: threading.Thread) -> bool:
    return user_code.user_frame(sys._current_frames().get(thread.ident or 0)) is not None
