"""Which cell IPython compiled under which file name. Owns our use of its private tables of both."""

from __future__ import annotations

import linecache
from typing import Any

_registered_numbers: dict[str, int] = {}  # by file name; for IPython 7, whose history has only the magic's call


def register_source(shell: Any, source: str, number: int) -> str:
    """Register code as belonging to the cell with this prompt number, and return the file name to compile it under."""
    filename: str = shell.compile.cache(source, number)
    _registered_numbers[filename] = number
    return filename


def cell_numbers(shell: Any) -> dict[str, int]:
    """The prompt number of each cell run so far, by its file name, oldest first."""
    numbers = getattr(shell.compile, "_filename_map", None)
    if numbers is None:
        return _match_history(shell) | _registered_numbers
    return dict(numbers)


def _match_history(shell: Any) -> dict[str, int]:
    """IPython 7 keeps no numbers, so each file's code is looked up in the input history."""
    history = list(shell.history_manager.input_hist_parsed)
    first_number = max(0, _latest_number(shell) + 1 - len(history))  # above zero once `%reset` has emptied it
    number_by_code = {code.strip(): number for number, code in enumerate(history, first_number)}
    numbers = {}
    for filename, (_, _, lines, _) in dict(getattr(linecache, "_ipython_cache", {})).items():
        if number := number_by_code.get("".join(lines).strip()):
            numbers[filename] = number
    return numbers


def _latest_number(shell: Any) -> int:
    """The number of the history's last entry. IPython 7 advances its counter only when a cell has ended."""
    running = shell.displayhook.exec_result
    if running and running.execution_count:
        return int(running.execution_count)
    return int(shell.execution_count) - 1
