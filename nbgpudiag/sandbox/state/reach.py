"""Which of the notebook's variables a cell's code can get at, from its bytecode."""

from __future__ import annotations

import dis
import functools
import re
import types
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from nbgpudiag.runtime import user_code

# With these, code can reach variables that it does not name.
_REFLECTIVE = {"globals", "locals", "eval", "exec"}
_SHELL_NAME = re.compile(r"In|Out|exit|quit|get_ipython|open|_{1,3}|_i{1,3}|_[iod]h|_i?\d+|__\w+__|__compiled_fn\w+")
_MAGIC_CALLS = ("run_line_magic", "run_cell_magic")
_RUN_IN_NAMESPACE = re.compile(r"(^|\s)-i\s")  # `%run -i`


class Names(NamedTuple):
    """What a piece of code names, nested functions included."""

    read: frozenset[str]
    assigned: frozenset[str]
    imported: frozenset[str]
    reflective: bool  # it can also reach variables that it does not name


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _is_variable(op: dis.Instruction) -> bool:
    return op.opname.endswith(("_NAME", "_GLOBAL")) and not op.opname.startswith("IMPORT")


def _variables(ops: list[dis.Instruction], actions: tuple[str, ...]) -> set[str]:
    return {op.argval for op in ops if _is_variable(op) and op.opname.startswith(actions)}


def _texts(ops: list[dis.Instruction]) -> list[str]:
    """The code's strings, apart from the names of the magics that it calls."""
    after_other_ops = (op for previous, op in pairwise(ops) if previous.argval not in _MAGIC_CALLS)
    return [op.argval for op in after_other_ops if op.opname == "LOAD_CONST" and isinstance(op.argval, str)]


@functools.lru_cache(maxsize=512)
def names_in(code: types.CodeType) -> Names:
    """Return the global variables and the modules that this code names."""
    ops = [op for op in _instructions(code) if op.opname != "PUSH_NULL"]
    read = _variables(ops, ("LOAD", "DELETE"))
    assigned = _variables(ops, ("STORE", "DELETE"))
    imported = {op.argval for op in ops if op.opname == "IMPORT_NAME"}
    reflective = user_code.calls_bare_vars(code) or bool(read & _REFLECTIVE) or "__main__" in imported

    if "get_ipython" in read:  # a magic's arguments are text, and may name variables
        for text in _texts(ops):
            read.update(re.findall(r"\w+", text))
            if _RUN_IN_NAMESPACE.search(text):
                reflective = True
        if "user_ns" in code.co_names:
            reflective = True
    return Names(frozenset(read), frozenset(assigned), frozenset(imported), reflective)


def replaced_by(code: types.CodeType) -> set[str]:
    """The variables, attributes and keys that the cell's top level reads and later replaces, as in `x = x.to(d)`."""
    loaded: set[str] = set()
    created: set[str] = set()  # stored before they were ever loaded, so their old value is not needed
    replaced: set[str] = set()
    previous_argument = None
    for op in dis.get_instructions(code):
        # In `table["key"] = ...`, the key is the constant that was loaded just before.
        name = previous_argument if op.opname == "STORE_SUBSCR" else op.argval
        previous_argument = op.argval
        if not isinstance(name, str):
            continue
        if op.opname.startswith("LOAD"):
            loaded.add(name)
        elif op.opname.startswith(("STORE", "DELETE")) and name not in created:
            if name in loaded:
                replaced.add(name)
            else:
                created.add(name)
    return replaced


class Reach:
    """The variables that a cell's code, and the notebook's functions that were met so far, can get at."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.read: set[str] = set()
        self.assigned: set[str] = set()
        self.imported: set[str] = set()
        self._returned: set[str] = set()

    def follow(self, code: types.CodeType) -> list[str]:
        """Add what this code can get at, and return the variables that no earlier call has returned."""
        names = names_in(code)
        self.read |= names.read
        self.assigned |= names.assigned
        self.imported |= names.imported
        wanted = sorted(names.read | names.assigned)
        if names.reflective:
            wanted += list(self.namespace)
        added = [name for name in dict.fromkeys(wanted) if name in self.namespace and name not in self._returned]
        self._returned.update(added)
        return [name for name in added if not is_shell_name(name)]


def is_shell_name(name: str) -> bool:
    """Whether IPython or PyTorch's compiler, and not the user, made this variable."""
    return _SHELL_NAME.fullmatch(name) is not None
