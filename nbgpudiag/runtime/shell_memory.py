"""What Python and IPython keep of earlier cells: the last error and the output history. Owns our use of both."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

_LAST_ERROR = ("last_type", "last_value", "last_traceback", "last_exc")  # in `sys`, for `%debug`
_FORMATTERS = ("InteractiveTB", "SyntaxTB")
_UNDERSCORES = ("_", "__", "___")
_SHELL_NAME = re.compile(r"In|Out|exit|quit|get_ipython|_i{1,3}|_[iod]h|_i\d+|__\w+__")


def _find_shell() -> Any:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def main_namespace() -> dict[str, Any]:
    """The notebook's variables, or else the main script's."""
    shell = _find_shell()
    namespace: dict[str, Any] = shell.user_global_ns if shell else vars(sys.modules["__main__"])
    return namespace


def users_variables(namespace: dict[str, Any]) -> dict[str, Any]:
    """The variables of a namespace, without those that IPython made."""
    history_names = _history_names(namespace)
    return {
        name: value
        for name, value in namespace.copy().items()
        if type(name) is str and name not in history_names and not _SHELL_NAME.fullmatch(name)
    }


def _history_names(namespace: dict[str, Any]) -> set[str]:
    """The names such as `_` and `_7` that still hold an output. The user may have assigned to any of them."""
    shell = _find_shell()
    if shell is None:
        return set()
    output_by_name = {f"_{number}": value for number, value in shell.history_manager.output_hist.items()}
    output_by_name |= {name: getattr(shell.displayhook, name, None) for name in _UNDERSCORES}
    names = set()
    for name, output in output_by_name.items():
        value = namespace.get(name)
        if name in namespace and (value is output or value is shell.user_ns_hidden.get(name)):
            names.add(name)
    return names


def outputs() -> list[Any]:
    """The values that cells have displayed as their results."""
    shell = _find_shell()
    if shell is None:
        return []
    values = list(shell.history_manager.output_hist.values())
    values += [getattr(shell.displayhook, name, None) for name in _UNDERSCORES]
    values += [shell.user_ns_hidden.get(name) for name in _UNDERSCORES]
    values.append(getattr(shell.last_execution_result, "result", None))
    return list({id(value): value for value in values}.values())


def forget_outputs(is_unwanted: Callable[[Any], bool]) -> None:
    """Remove some values from the output history, under all of its names."""
    shell = _find_shell()
    if shell is None:
        return
    for name in _history_names(shell.user_ns):
        if is_unwanted(shell.user_ns[name]):
            del shell.user_ns[name]
    for table in (shell.history_manager.output_hist, shell.user_ns_hidden):
        for key in [key for key, value in table.items() if is_unwanted(value)]:
            del table[key]
    for name in _UNDERSCORES:
        if is_unwanted(getattr(shell.displayhook, name, None)):
            setattr(shell.displayhook, name, "")
    if is_unwanted(getattr(shell.last_execution_result, "result", None)):
        shell.last_execution_result.result = None


def old_errors() -> list[Any]:
    """The exceptions, tracebacks and frames that are kept from earlier failures."""
    kept = [getattr(sys, name, None) for name in _LAST_ERROR]
    if shell := _find_shell():
        kept.append(getattr(shell.last_execution_result, "error_in_exec", None))
        for formatter in (getattr(shell, name, None) for name in _FORMATTERS):
            kept.append(getattr(formatter, "tb", None))
            if debugger := getattr(formatter, "pdb", None):
                kept += [getattr(debugger, "curframe", None), getattr(debugger, "stack", None)]
    return kept


def forget_errors() -> None:
    """Drop all that `old_errors` lists, after which `%debug` has nothing to open."""
    for name in _LAST_ERROR:
        vars(sys).pop(name, None)
    shell = _find_shell()
    if shell is None:
        return
    if shell.last_execution_result:
        shell.last_execution_result.error_in_exec = None
    for name in _FORMATTERS:
        formatter: Any = getattr(shell, name, None)
        if getattr(formatter, "tb", None):
            formatter.tb = None
        if getattr(formatter, "pdb", None):  # it keeps the frames that it has shown
            formatter.pdb = formatter.debugger_cls()
