"""Running a cell's body as IPython would run it without the magic. Owns our use of IPython's compiler."""

from __future__ import annotations

import ast
import linecache
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType, TracebackType
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.error import UsageError

from nbgpudiag.notebook.quiet import quiet
from nbgpudiag.runtime.halt import Halt
from nbgpudiag.runtime.patches import Patches
from nbgpudiag.sandbox.program import Program

CALL = "get_ipython().run_cell_magic('gpudiag', "  # how IPython rewrites a profiled cell
_bodies: set[str] = set()  # file names of the profiled cells' bodies
_raised: list[BaseException] = []  # the error that IPython is about to show
_PACKAGE = Path(__file__).parents[1]


class Cell:
    """A compiled cell body. Making one raises the SyntaxError that the plain cell would."""

    def __init__(self, shell: Any, body: str) -> None:
        self._shell = shell
        self.namespace: dict[str, Any] = shell.user_global_ns
        running = shell.displayhook.exec_result
        info = running and running.info
        above = ((info and info.raw_cell) or "").partition("%%gpudiag")
        blank_lines = body[: len(body) - len(body.lstrip())].count("\n")  # IPython's transformers drop these
        padding = 1 + blank_lines + (above[0].count("\n") if above[1] else 0)
        self.source: str = "\n" * padding + shell.transform_cell(body)
        self.filename = shell.compile.cache(self.source, running.execution_count if running else shell.execution_count)
        _bodies.add(self.filename)
        statements = shell.transform_ast(shell.compile.ast_parse(self.source, self.filename)).body
        self.program = Program(tuple(self._compile(statements)))

    def _compile(self, statements: list[ast.stmt]) -> list[CodeType]:
        """One statement at a time, as IPython does. Only the last can have a value."""
        shown = self._shell.ast_node_interactivity
        if self.source.strip() and DisplayHook.semicolon_at_end_of_expression(self.source):
            shown = "none"
        if shown == "last_expr_or_assign":
            match statements:
                case [*_, ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)) | ast.AnnAssign(ast.Name(name))]:
                    statements.append(ast.parse(name).body[0])
        codes, compiler = [], self._shell.compile
        with compiler.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if self._shell.autoawait else 0):
            for statement in statements:
                last = statement is statements[-1]
                if last and shown != "none" and isinstance(statement, ast.Expr):
                    codes.append(compiler(ast.Expression(statement.value), self.filename, "eval"))
                elif shown == "all" or (last and shown == "last"):
                    codes.append(compiler(ast.Interactive([statement]), self.filename, "single"))
                else:
                    codes.append(compiler(ast.Module([statement], []), self.filename, "exec"))
        return codes

    def run(self) -> object:
        """Run to the end, and return the last expression's value."""
        return self.program.run(self.namespace, self._shell.user_ns, {})

    async def run_async(self) -> object:
        return await self.program.run_async(self.namespace, self._shell.user_ns, {})

    def quiet(self) -> AbstractContextManager[None]:
        return quiet(self._shell)

    def names(self) -> dict[str, str]:
        """A name such as "Cell 7" for the file of each cell run so far."""
        return {filename: f"Cell {number}" for filename, number in self._shell.compile._filename_map.items()}

    def sources(self) -> dict[str, str]:
        """Silent executions and a magic's own call share a cell's number, so the cell's real code goes in last."""
        typed = {source.strip() for source in self._shell.history_manager.input_hist_parsed}
        cells = [(file, name, "".join(linecache.getlines(file))) for file, name in self.names().items()]
        cells.sort(key=lambda cell: (cell[0] in _bodies, cell[2].strip() in typed))
        return {name: source for _, name, source in cells}


def running_cell_id(shell: Any) -> str | None:
    """The front end's name for the cell that is running, which stays the same when it is run again."""
    return getattr(getattr(shell.displayhook.exec_result, "info", None), "cell_id", None)


def hiding_halt(shell: Any) -> Patches:
    """`%run` catches everything and shows it. Until these patches are undone, it shows nothing for a `Halt`."""
    original = shell.showtraceback

    def show(*args: Any, **kwargs: Any) -> None:
        if not isinstance(sys.exc_info()[1], Halt):
            original(*args, **kwargs)

    patches = Patches()
    patches.set(shell, "showtraceback", show)
    return patches


def show_as_plain(shell: Any, error: BaseException) -> None:
    """When IPython shows this error, leave out the magic's call and our own frames."""
    if isinstance(error, UsageError):  # it is shown without frames, and may come from a magic nested in a profiled cell
        return
    patches, original = Patches(), shell.showtraceback

    def show(exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        shown = sys.exc_info()[1]
        if exc_tuple is None and _raised and shown is _raised[0]:
            BaseException.with_traceback(shown, _users_frames(shown))  # its class may forbid assignment
            exc_tuple = type(shown), shown, shown.__traceback__
            if shown.__traceback__ is None:  # or before Python 3.11, IPython shows the frames that compiled the body
                kwargs["running_compiled_code"] = False
        original(exc_tuple, *args, **kwargs)

    def undo() -> None:
        _raised.clear()  # their frames may hold tensors
        patches.undo()
        shell.events.unregister("post_execute", undo)

    if not _raised:
        shell.events.register("post_execute", undo)
        patches.set(shell, "showtraceback", show)
    _raised[:] = [error]


def _users_frames(error: BaseException) -> TracebackType | None:
    """IPython's own first frame, which it skips, and then all from the cell's body on."""
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    body = next((i for i, entry in enumerate(entries) if entry.tb_frame.f_code.co_filename in _bodies), len(entries))
    if body == len(entries):  # the body did not compile, or the fault is ours and a bug report needs the frames
        return None if isinstance(error, SyntaxError) else error.__traceback__
    kept = None
    for entry in reversed(entries[:1] + entries[body:]):
        if _PACKAGE not in Path(entry.tb_frame.f_code.co_filename).parents:
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept
