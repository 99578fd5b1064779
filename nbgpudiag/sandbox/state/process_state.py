"""Puts back what a rerun changes in its process, so that it reaches neither the next rerun nor the kernel."""

from __future__ import annotations

import copy
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from nbgpudiag.runtime.user_code import users_modules
from nbgpudiag.sandbox.state.settings import Settings


@contextmanager
def restored_afterwards() -> Iterator[None]:
    """On exit, restore the settings, streams, signal handlers, GPU state, logging, compiled code and figures."""
    with ExitStack() as stack:
        stack.callback(Settings.current().apply)
        stack.enter_context(warnings.catch_warnings())
        for part in (_streams, _signal_handlers, _gpu_state, _logging, _compiled_code, _figures):
            stack.enter_context(part())
        yield


@contextmanager
def without_users_modules() -> Iterator[None]:
    """Inside, the user's modules are not imported, so that a rerun gets copies or imports its own."""
    hidden = users_modules() | {"__main__": sys.modules["__main__"]}
    for name in hidden.keys() - {"__main__"}:
        del sys.modules[name]
    try:
        yield
    finally:
        for name, module in users_modules().items():
            if str(getattr(module, "__file__", None) or ".py").endswith(".py"):  # native code cannot load twice
                del sys.modules[name]
        sys.modules.update(hidden)


@contextmanager
def _streams() -> Iterator[None]:
    streams = sys.stdin, sys.stdout, sys.stderr
    try:
        yield
    finally:
        sys.stdin, sys.stdout, sys.stderr = streams


@contextmanager
def _signal_handlers() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()} if is_main else {}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@contextmanager
def _gpu_state() -> Iterator[None]:
    with ExitStack() as stack:
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            stack.callback(_select_gpu, torch.cuda.current_device())
        if torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield


def _select_gpu(index: int) -> None:
    if torch.cuda.current_device() != index:  # selecting a GPU takes a context on it
        torch.cuda.set_device(index)


def _loggers() -> list[logging.Logger]:
    known = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return [logger for logger in known if isinstance(logger, logging.Logger)]


class _LoggerState(NamedTuple):
    handlers: list[logging.Handler]
    level: int
    propagate: bool


@contextmanager
def _logging() -> Iterator[None]:
    saved = {logger: _LoggerState(list(logger.handlers), logger.level, logger.propagate) for logger in _loggers()}
    try:
        yield
    finally:
        for logger in _loggers():
            if logger in saved:
                _restore_logger(logger, saved[logger])
            else:  # the rerun made it, and its files are the rerun's
                logger.handlers[:] = [one for one in logger.handlers if not isinstance(one, logging.FileHandler)]


def _restore_logger(logger: logging.Logger, state: _LoggerState) -> None:
    logger.propagate = state.propagate
    logger.handlers[:] = state.handlers
    if logger.level != state.level:
        logger.setLevel(state.level)


def _cache_sizes() -> dict[int, tuple[Any, int]]:
    """Each code object that Dynamo has compiled and its number of variants, by id."""
    convert_frame = sys.modules.get("torch._dynamo.convert_frame")
    if convert_frame is None:
        return {}
    entries = sys.modules["torch._dynamo.eval_frame"]._debug_get_cache_entry_list
    codes = [code for reference in convert_frame.input_codes.seen if (code := reference())]
    return {id(code): (code, len(entries(code))) for code in codes}


def has_compiled_code() -> bool:
    """Whether `torch.compile` has compiled anything that is still in use."""
    return any(count for _, count in _cache_sizes().values())


@contextmanager
def _compiled_code() -> Iterator[None]:
    """Dynamo caches by code object, and remembers by source line which sizes have varied."""
    before = _cache_sizes()
    varied_sizes = copy.deepcopy(getattr(sys.modules.get("torch._dynamo.pgo"), "_CODE_STATE", None))
    try:
        yield
    finally:
        for address, (code, count) in _cache_sizes().items():
            _, count_before = before.get(address, (code, 0))
            if count != count_before:
                sys.modules["torch._dynamo.eval_frame"].reset_code(code)
        if pgo := sys.modules.get("torch._dynamo.pgo"):
            pgo._CODE_STATE = varied_sizes  # type: ignore[attr-defined]


@contextmanager
def _figures() -> Iterator[None]:
    """The rerun starts with no open figure, so that `plt.plot` cannot draw on one of the user's."""

    def open_figures() -> dict[int, Any]:
        helpers = sys.modules.get("matplotlib._pylab_helpers")
        return helpers.Gcf.figs if helpers else {}

    saved = dict(open_figures())
    open_figures().clear()
    try:
        yield
    finally:
        open_figures().clear()
        open_figures().update(saved)
