"""Running a cell's body as IPython would run it without the magic. Owns our use of IPython's compiler."""

from __future__ import annotations

import ast
import io
import linecache
import tokenize
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

from nbgpudiag.notebook.cell_identity import identify_cell
from nbgpudiag.notebook.quiet import quiet
from nbgpudiag.runtime.shell_cells import cell_numbers, register_source
from nbgpudiag.sandbox.program import Program

MAGIC_CALL = "get_ipython().run_cell_magic('gpudiag', "  # how IPython rewrites a profiled cell

_body_filenames: set[str] = set()


def is_profiled_body(filename: str) -> bool:
    """Whether code with this file name is the body of a `%%gpudiag` cell."""
    return filename in _body_filenames


class Cell:
    """A compiled cell body. Making one raises the SyntaxError that the plain cell would."""

    def __init__(self, shell: Any, body: str) -> None:
        self._shell = shell
        self.namespace: dict[str, Any] = shell.user_global_ns
        self.identity = identify_cell(shell, body)
        padding = "\n" * _count_lines_above_code(shell, body)  # so that line numbers match the editor's
        self.source: str = padding + shell.transform_cell(body)

        running = shell.displayhook.exec_result
        number = running.execution_count if running else shell.execution_count
        self.filename = register_source(shell, self.source, number)
        _body_filenames.add(self.filename)
        tree = shell.compile.ast_parse(self.source, self.filename)
        statements = shell.transform_ast(tree).body
        self.program = Program(self._compile(statements))

    def _compile(self, statements: list[ast.stmt]) -> tuple[CodeType, ...]:
        """Compile one statement at a time, as IPython does."""
        interactivity = self._shell.ast_node_interactivity  # which statements show their values
        if _ends_in_semicolon(self.source):
            interactivity = "none"
        if interactivity == "last_expr_or_assign":
            _append_assigned_name(statements)

        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if self._shell.autoawait else 0
        codes = []
        with self._shell.compile.extra_flags(flags):
            for statement in statements:
                is_last = statement is statements[-1]
                codes.append(self._compile_statement(statement, interactivity, is_last=is_last))
        return tuple(codes)

    def _compile_statement(self, statement: ast.stmt, interactivity: str, *, is_last: bool) -> CodeType:
        """Only the last statement can give the cell its value. In `single` mode, others display theirs."""
        tree: ast.mod
        if is_last and interactivity != "none" and isinstance(statement, ast.Expr):
            tree = ast.Expression(statement.value)
            mode = "eval"
        elif interactivity == "all" or (is_last and interactivity == "last"):
            tree = ast.Interactive([statement])
            mode = "single"
        else:
            tree = ast.Module([statement], type_ignores=[])
            mode = "exec"
        code: CodeType = self._shell.compile(tree, self.filename, mode)
        return code

    def run(self) -> object:
        """Run to the end, and return the last expression's value."""
        return self.program.run(self.namespace, self._shell.user_ns, {})

    async def run_async(self) -> object:
        """`run`, for a body with top-level `await`."""
        return await self.program.run_async(self.namespace, self._shell.user_ns, {})

    def quiet(self) -> AbstractContextManager[None]:
        """Hide what a rerun of this cell prints or displays."""
        return quiet(self._shell)

    def names(self) -> dict[str, str]:
        """A name such as "Cell 7" for each cell run so far, by its file name."""
        numbers = cell_numbers(self._shell)
        return {filename: f"Cell {number}" for filename, number in numbers.items()}

    def sources(self) -> dict[str, str]:
        """The code of each cell run so far, by its name.

        Silent executions and a magic's own call have the same number as a cell. Of the files that share a name,
        a profiled body is preferred, then code that the user typed, and then the latest.
        """
        typed = {source.strip() for source in self._shell.history_manager.input_hist_parsed}
        names = self.names()
        code = {filename: "".join(linecache.getlines(filename)) for filename in names}

        def preference(filename: str) -> tuple[bool, bool]:
            return is_profiled_body(filename), code[filename].strip() in typed

        preferred_last = sorted(names, key=preference)
        return {names[filename]: code[filename] for filename in preferred_last}


def _count_lines_above_code(shell: Any, body: str) -> int:
    """The editor's lines up to the magic's own, and the body's leading blank lines, which IPython drops."""
    running = shell.displayhook.exec_result
    raw_cell = ""
    if running and running.info:
        raw_cell = running.info.raw_cell or ""
    before_magic, magic, _ = raw_cell.partition("%%gpudiag")
    lines_before_magic = before_magic.count("\n") if magic else 0
    leading_space = body.removesuffix(body.lstrip())
    return lines_before_magic + 1 + leading_space.count("\n")


def _ends_in_semicolon(source: str) -> bool:
    """Whether a semicolon follows the last statement, which hides its value."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    code = [token.string for token in tokens if token.string.strip() and token.type != tokenize.COMMENT]
    return code[-1:] == [";"]


def _append_assigned_name(statements: list[ast.stmt]) -> None:
    """If the last statement assigns to one name, add that name as an expression, so that its value is shown."""
    if not statements:
        return
    match statements[-1]:
        case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)) | ast.AnnAssign(ast.Name(name)):
            statements.append(ast.parse(name).body[0])
