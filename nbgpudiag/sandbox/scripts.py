"""The scripts that a cell starts with `%run`: finding them, and overriding their variables in a rerun."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from nbgpudiag.runtime import source_copy
from nbgpudiag.runtime.patches import Patches
from nbgpudiag.sandbox.pinning import root_of
from nbgpudiag.sandbox.shell import current_shell

_RUN_MAGIC = re.compile(r"""run_line_magic\('run', ('.*?'|".*?")\)""")  # as IPython rewrites it
_OVERRIDE = "__nbgpudiag_override__"  # the function that a rewritten script calls
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

# Given a name, and the value of its first part; returns the value that this variable is to have.
Override = Callable[[str, Any], Any]


class Assignment(NamedTuple):
    """A statement that assigns a variable, and the block that holds it."""

    statement: ast.stmt
    block: list[ast.stmt]

    @property
    def is_top_level(self) -> bool:
        return self.block[0].col_offset == 0


def scripts_of(cell_source: str) -> dict[str, str]:
    """Return the source of the Python files that a cell's `%run` lines name, by path."""
    found = {}
    for arguments in _RUN_MAGIC.findall(cell_source):
        for word in _words(arguments):
            path = Path(word.removesuffix(".py") + ".py")
            with suppress(OSError, ValueError, RuntimeError):
                found[str(path.expanduser().resolve())] = path.expanduser().read_text(encoding="utf-8")
                break
    return found


def _words(literal: str) -> list[str]:
    """Split a magic's line, given as a string literal, as `%run` does."""
    try:
        return shlex.split(ast.literal_eval(literal))
    except (SyntaxError, ValueError):
        return []


def assignments(script: ast.Module, name: str) -> list[Assignment]:
    """Return the statements that give a script's variable its value. Those in loops compute, and do not count.

    They are at the top level, or else in the only function that has any, such as a `main` that parses arguments.
    """
    if at_top_level := list(_in_block(script.body, name)):
        return at_top_level
    functions = [statement for statement in script.body if isinstance(statement, _FUNCTIONS)]
    by_function = [found for function in functions if (found := list(_in_block(function.body, name)))]
    return by_function[0] if len(by_function) == 1 else []


def assignments_in(source: str, name: str) -> list[Assignment]:
    """As `assignments`, for source text. There are none if it does not parse."""
    try:
        return assignments(source_copy.parse(source), name)
    except (SyntaxError, ValueError):
        return []


def _in_block(block: list[ast.stmt], name: str) -> Iterator[Assignment]:
    for statement in block:
        if any(name == target or name.startswith(f"{target}.") for target in targets(statement)):
            yield Assignment(statement, block)
        if isinstance(statement, ast.If | ast.With | ast.Try):
            for field in ("body", "orelse", "finalbody"):
                yield from _in_block(getattr(statement, field, []), name)


def targets(statement: ast.stmt) -> list[str]:
    """Return the plain and dotted names that one statement binds."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or root_of(alias.name) for alias in statement.names]
    if isinstance(statement, ast.ClassDef):
        return [statement.name]
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) or statement.value is None:
        return []
    nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name | ast.Attribute)]
    return [ast.unparse(node) for node in nodes if isinstance(node.ctx, ast.Store)]


def override_in_scripts(
    names: Mapping[str, Any], override: Override, replace: Callable[[Any, str, Callable[..., Any]], None]
) -> None:
    """Until the rerun ends, a script under `%run` calls `override` after each assignment to one of these names."""
    shell = current_shell()
    if shell is None:
        return
    safe_execfile = shell.safe_execfile

    def run_script(filename: str, namespace: dict[str, Any], *args: Any, **options: Any) -> None:
        def compile_script(source: bytes, path: Any, mode: str) -> CodeType:
            patches.undo()
            code: CodeType = compile(_rewritten(source, names), path, mode, dont_inherit=True)
            return code

        namespace[_OVERRIDE] = override
        with Patches() as patches:
            patches.set(shell, "compile", compile_script)  # which IPython uses if told to share its `__future__`
            safe_execfile(filename, namespace, *args, **{**options, "shell_futures": True})

    replace(shell, "safe_execfile", run_script)


def _rewritten(source: bytes, names: Mapping[str, Any]) -> ast.Module:
    script = ast.parse(source)
    found = [(name, assignment) for name in names for assignment in assignments(script, name)]
    for name, (statement, block) in found:
        root = root_of(name)
        [call] = ast.parse(f"{root} = {_OVERRIDE}({name!r}, {root})").body
        for node in ast.walk(call):
            ast.copy_location(node, statement)
        block.insert(block.index(statement) + 1, call)
    return script
