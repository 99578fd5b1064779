"""Reading what Dynamo, the front end of `torch.compile`, has done. Owns its private logs, and never imports it."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from nbgpudiag.record.model import RecompileCause
from nbgpudiag.runtime import user_code
from nbgpudiag.runtime.guard import skipped
from nbgpudiag.runtime.patches import Patches

MAX_REASON_LENGTH = 120  # a guard can quote a whole list
Cause = RecompileCause | Literal["mode"]  # `mode` is a switch between training and evaluation
Function = tuple[str, int, str]  # its file, first line and name

# Patterns for the guard that failed. The first cause with a match wins, and any other guard tests a Python value.
_GUARD_PATTERNS: dict[Cause, str] = {
    "mode": r"GLOBAL_STATE|check_global_state|grad_mode|\.training\b|requires_grad mismatch|dispatch key set",
    "shape": r"(size|stride|rank) mismatch|\.(size|stride)\(\)",
    "object": r"BACKEND_MATCH|check_current_backend|check_(obj|type)_id|ID_MATCH|invalidated|deallocated",
}
# Plain words for the commonest graph breaks. Any other keeps Dynamo's.
_BREAK_WORDS = {
    r"generic_jump|[Dd]ata.dependent (branching|jump)": "it branches on a tensor's value",
    r"Tensor\.(item|tolist)": "it reads a tensor's value into Python",
    r"[Dd]ynamic shape operator": "the shape of a result depends on the data",
    r"[Bb]uiltin.*\bprint\b": "it prints",
}
_ENTRY_MODULE = "torch._dynamo.eval_frame"
# There, the first of these that exists turns the compiler on for a compiled function's call. PyTorch 2.3 has the last.
_SWITCHES = ("_maybe_set_eval_frame", "set_eval_frame")
_LIMIT_PATTERN = re.compile(r"recompile.limit|cache.size.limit", re.IGNORECASE)
_COMPILE_ID = re.compile(r"^[\d/!-]+: ")
_SCOPE = re.compile(r"\b[LG]\['(\w+)'\]")


class Compile(NamedTuple):
    """One attempt to compile a function."""

    function: Function
    seconds: float
    operations: int | None  # in its graph, if it has one
    has_earlier_version: bool  # in Dynamo's cache
    failed: bool  # so that the function runs as plain Python
    guard: str | None  # that the latest earlier version failed


class GraphBreak(NamedTuple):
    line: user_code.Line | None  # the innermost of the user's
    reason: str


def may_be_inside_compiled_code() -> bool:
    """Whether this thread is below a compiled function, or this version of PyTorch cannot tell when it enters one."""
    entry = sys.modules.get(_ENTRY_MODULE)
    if entry is None:
        return False
    if _switch_name(entry) is None:
        return True
    return any(frame.f_globals is vars(entry) for frame in user_code.stack(sys._getframe()))


def on_entering_compiled_code(patches: Patches, callback: Callable[[], None]) -> None:
    """Have `callback` called on any thread before compiled code checks its guards, until `patches` are undone."""
    entry = sys.modules.get(_ENTRY_MODULE)
    name = _switch_name(entry)
    if name is None:
        return
    switch = getattr(entry, name)

    @skipped
    def switch_compiler(compiler: Any) -> Any:
        if compiler is not None:
            callback()
        return switch(compiler)

    patches.set(entry, name, switch_compiler)


def _switch_name(entry: object) -> str | None:
    return next((name for name in _SWITCHES if hasattr(entry, name)), None)


def cause_of(guard: str) -> Cause:
    """What has changed, if this guard fails."""
    for cause, pattern in _GUARD_PATTERNS.items():
        if re.search(pattern, guard):
            return cause
    return "value"


def latest_compile() -> object:
    """Dynamo's newest log entry, or None. Compare it by identity to notice a compile; that is cheap in every step."""
    metrics = _logged("_compilation_metrics", ())
    return metrics[-1] if metrics else None


class DynamoLog:
    """What Dynamo has logged since this object was made. It keeps only 64 compiles, so read them often."""

    def __init__(self) -> None:
        self._read_metrics = _metrics()
        self._earlier_breaks = _graph_breaks()
        self._earlier_limits = _times_limit_reached()

    def new_compiles(self) -> list[Compile]:
        """The compiles since the last call."""
        known = set(map(id, self._read_metrics))
        self._read_metrics = _metrics()
        new = [entry for entry in self._read_metrics if id(entry) not in known]
        return [_as_compile(entry) for entry in new if getattr(entry, "co_name", None)]  # a backward pass has no name

    def graph_breaks(self) -> list[GraphBreak]:
        known = set(map(id, self._earlier_breaks))
        new = [entry for entry in _graph_breaks() if id(entry) not in known]
        return [GraphBreak(_users_line(entry.user_stack), _describe_break(entry.reason)) for entry in new]

    def limit_reached(self) -> bool:
        return _times_limit_reached() > self._earlier_limits


class EndCallback:
    """Has a function called after each compile, also once Dynamo has been reset."""

    def __init__(self, callback: Callable[..., None]) -> None:
        self._callback = callback
        self._handler: Any = None
        self._patches = Patches()

    def install(self) -> None:
        """Register the function, if Dynamo is loaded. Safe to repeat."""
        handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
        if handler is None or self._handler is not None:
            return
        self._handler = handler
        clear = handler.clear

        def clear_others() -> None:
            clear()
            handler.end_callbacks.append(self._callback)

        self._patches.set(handler, "clear", clear_others)
        handler.end_callbacks.append(self._callback)

    @property
    def follows_log_entry(self) -> bool:
        """Whether a compile is in the log by the time the function is called, as in an older PyTorch."""
        return not hasattr(self._handler, "install_callbacks")

    def remove(self) -> None:
        self._patches.undo()
        if self._handler is not None and self._callback in self._handler.end_callbacks:
            self._handler.end_callbacks.remove(self._callback)


def _logged(name: str, default: Any) -> Any:
    """Another thread may be importing Dynamo, so any name may be missing."""
    return getattr(sys.modules.get("torch._dynamo.utils"), name, default)


def _metrics() -> list[Any]:
    return list(_logged("_compilation_metrics", ()))


def _graph_breaks() -> list[Any]:
    return list(_logged("graph_break_reasons", ()))


def _times_limit_reached() -> int:
    refusals = dict(_logged("counters", {}).get("unimplemented", {}))
    return sum(count for message, count in refusals.items() if _LIMIT_PATTERN.search(message))


def _as_compile(entry: Any) -> Compile:
    guard = getattr(entry, "recompile_reason", None) or _latest_failed_guard(entry)
    return Compile(
        function=(entry.co_filename, entry.co_firstlineno, entry.co_name),
        seconds=entry.entire_frame_compile_time_s or 0.0,
        operations=entry.graph_op_count or None,
        has_earlier_version=bool(getattr(entry, "accumulated_cache_size", None) or entry.cache_size),
        failed=bool(entry.fail_type),
        guard=_headline(guard) if guard else None,
    )


def _latest_failed_guard(entry: Any) -> str | None:
    """For versions of PyTorch whose metrics give no reason."""
    if hasattr(entry, "recompile_reason"):
        return None
    for code, guards in dict(_logged("guard_failures", {})).items():
        if guards and (code.co_filename, code.co_name) == (entry.co_filename, entry.co_name):
            return str(guards[-1])
    return None


def _describe_break(reason: str) -> str:
    for pattern, words in _BREAK_WORDS.items():
        if re.search(pattern, reason):
            return words
    return f'Dynamo says "{_headline(reason)}"'


def _headline(message: str) -> str:
    """A message's first line, without the compile's id, the comment after a guard, or the scopes of its variables."""
    first_line, _, _ = message.strip().partition("\n")
    statement, _, _ = first_line.partition("  #")
    statement = _SCOPE.sub(r"\1", _COMPILE_ID.sub("", statement))
    return statement.strip()[:MAX_REASON_LENGTH]


def _users_line(stack: list[Any]) -> user_code.Line | None:
    for frame in reversed(stack):
        if frame.lineno and user_code.is_users_file(frame.filename):
            return frame.filename, frame.lineno
    return None
