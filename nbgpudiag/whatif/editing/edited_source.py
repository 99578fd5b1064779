"""Rerunning a cell with edited source.

`EditedSource.of` plans in the kernel, and `install` carries the plan out on a rerun's copy:

- An edit in the profiled cell, or in a script that it runs, is compiled in the place of the old text.
- An edit in a function's body replaces the code of the function's copy.
- An edit at the top level of an earlier cell is run before the cell, with the statements that depend on it.
"""

from __future__ import annotations

import ast
import builtins
import linecache
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from nbgpudiag.record.results import Edit
from nbgpudiag.runtime import user_code
from nbgpudiag.sandbox.effects.scope import refuse
from nbgpudiag.sandbox.program import Program
from nbgpudiag.sandbox.rerun import Rerun
from nbgpudiag.sandbox.scripts import scripts_of
from nbgpudiag.sandbox.state.cell_start import CellStart
from nbgpudiag.sandbox.state.reach import is_shell_name, replaced_by
from nbgpudiag.whatif.editing.document import Document
from nbgpudiag.whatif.editing.history import History, Lines, compiled, functions_around

NOT_REACHED = (
    "The edit is in code that the cell does not run, or that a rerun cannot run again, such as the top level of a "
    "module that is already imported."
)


class _Text(NamedTuple):
    """One edited cell or file."""

    old: str
    new: str
    functions: frozenset[str]  # the names of those whose bodies are edited


class _Compilable(NamedTuple):
    filename: str
    statement: ast.stmt


@dataclass(frozen=True)
class EditedSource:
    """Edits in the form that a rerun needs. It holds none of the user's objects."""

    texts: Mapping[str, _Text]  # by the file name that their code is compiled under
    scripts: frozenset[str]  # those of them that are files, and are not imported
    before: tuple[_Compilable, ...]  # statements of earlier cells
    cell: tuple[_Compilable, ...] | None  # None if the profiled cell is not edited
    variables: frozenset[str]  # that the edits read, and that the copy of the unedited cell may lack
    run_again: tuple[str, ...]  # as in `Experiment`

    @classmethod
    def of(cls, start: CellStart, documents: Sequence[Document], edits: Sequence[Edit]) -> EditedSource:
        """`documents` are the user's files, and then the cells up to the profiled one. Raises SyntaxError."""
        old = {document.name: document for document in documents}
        new, ranges = _edited(old, edits)
        edited = list(dict.fromkeys(lines.file for lines in ranges))
        for name in edited:
            _compile_whole(new[name].text, name)

        filenames = _filenames(start, old)
        *earlier, profiled = [name for name in new if name in start.cell.names().values()]
        history = History([new[name] for name in earlier], [new[name] for name in new if name not in earlier])
        read = {name for lines in ranges for name in _names_on(new[lines.file], lines)}
        needed = needed_variables(start) | (read - start.cell.namespace.keys())  # an edit may bring a new variable
        before = history.to_run_again(ranges, needed, whole_cells=False)
        repeated = {statement.cell for statement in history.to_run_again(ranges, needed, whole_cells=True)}

        texts: dict[str, _Text] = {}
        for name in edited:
            around = [node for lines in ranges if lines.file == name for node in functions_around(new[name], lines)]
            text = _Text(old[name].text, new[name].text, frozenset(getattr(node, "name", "") for node in around))
            texts.update(dict.fromkeys(filenames[name], text))
        imported = {vars(module).get("__file__") for module in user_code.users_modules().values()}
        imported -= scripts_of(start.cell.source).keys()  # on the command line, the script is `__main__`
        scripts = frozenset(edited) - imported - {*earlier, profiled}
        cell = tuple(_Compilable(filenames[profiled][-1], node) for node in new[profiled].tree.body)
        variables = read.union(*(statement.reads for statement in before))
        return cls(
            texts=texts,
            scripts=scripts,
            before=tuple(_Compilable(filenames[statement.cell][-1], statement.node) for statement in before),
            cell=cell if profiled in edited else None,
            variables=frozenset(variables),
            run_again=tuple(name for name in new if name in {*edited, *repeated} - {profiled, *scripts}),
        )

    def install(self, rerun: Rerun, stack: ExitStack) -> tuple[CodeType, ...]:
        """Edit the copy before its cell starts, until `stack` closes. Returns the code that runs before the cell."""
        for name in self.variables & rerun.values.keys():
            rerun.namespace.setdefault(name, rerun.values[name])
        replaced = [_replace_code(rerun.functions, filename, text) for filename, text in self.texts.items()]
        if not (any(replaced) or self.before or self.scripts or self.cell is not None):
            refuse(NOT_REACHED)
        stack.callback(user_code.forget_sources)
        for filename, text in self.texts.items():
            stack.callback(_restore_lines, filename, linecache.cache.get(filename))
            linecache.cache[filename] = (len(text.new), None, text.new.splitlines(keepends=True), filename)
        if self.scripts:
            self._edit_scripts(rerun)
        before = _compile_all(self.before)
        rerun.program = Program(before + (rerun.program.statements if self.cell is None else _compile_all(self.cell)))
        return before

    def _edit_scripts(self, rerun: Rerun) -> None:
        """`%run`, `runpy` and `exec(compile(...))` all read a script's file and pass its text to `compile`."""
        original = builtins.compile

        def compile_edited(source: Any, filename: Any, mode: str, *args: Any, **kwargs: Any) -> Any:
            path = str(Path(filename).resolve()) if isinstance(filename, str | Path) else ""
            if path in self.scripts and isinstance(source, str | bytes):
                source = self.texts[path].new
            if len(args) < 2:  # or this module's `__future__` imports would apply
                kwargs.setdefault("dont_inherit", True)
            return original(source, filename, mode, *args, **kwargs)

        rerun.replace(builtins, "compile", compile_edited)


def needed_variables(start: CellStart) -> set[str]:
    """Return the variables whose values from before the cell matter to it."""
    assert start.initial_state
    return replaced_by(start.code) | start.initial_state.read_only


def values_of(start: CellStart, names: Collection[str]) -> dict[str, Any]:
    """Return those of these variables that the cell's own copy lacks, with their values, for the sandbox's `spare`."""
    assert start.initial_state
    namespace = start.cell.namespace
    lacking = (namespace.keys() & names) - start.initial_state.variables.keys() - start.created
    return {name: namespace[name] for name in sorted(lacking) if not is_shell_name(name)}


def _edited(documents: Mapping[str, Document], edits: Sequence[Edit]) -> tuple[dict[str, Document], list[Lines]]:
    """Return all documents with the edits made, and the lines that each edit then takes."""
    edited = dict(documents)
    ranges = []
    shifts: Counter[str] = Counter()
    for edit in edits:
        assert edit.location
        name = edit.location.file
        first = edit.location.line + shifts[name]
        moved = replace(edit, location=replace(edit.location, line=first))
        edited[name] = Document(name, moved.apply(edited[name].text))
        ranges.append(Lines(name, first, first + edit.new.count("\n")))
        shifts[name] += edit.new.count("\n") - edit.old.count("\n")
    return edited, ranges


def _filenames(start: CellStart, documents: Mapping[str, Document]) -> dict[str, list[str]]:
    """Return the file names that each document's code is compiled under. A cell's name may stand for several."""
    found: dict[str, list[str]] = {}
    for filename, name in start.cell.names().items():
        if name in documents and "".join(linecache.getlines(filename)) == documents[name].text:
            found.setdefault(name, []).append(filename)
    return {name: found.get(name, [name]) for name in documents}


def _names_on(document: Document, lines: Lines) -> set[str]:
    names = [node for node in ast.walk(document.tree) if isinstance(node, ast.Name)]
    return {name.id for name in names if lines.first <= name.lineno <= lines.last and isinstance(name.ctx, ast.Load)}


def _compile_all(statements: Sequence[_Compilable]) -> tuple[CodeType, ...]:
    return tuple(compiled(statement, filename) for filename, statement in statements)


def _compile_whole(text: str, filename: str) -> CodeType:
    code: CodeType = compile(text, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return code


def _replace_code(functions: Sequence[FunctionType], filename: str, text: _Text) -> bool:
    """Give the edited functions of one cell or file their new code. Returns whether the copy has any of them."""
    new = dict(_definitions(_compile_whole(text.new, filename)))
    old = _definitions(_compile_whole(text.old, filename))
    by_origin = {(code.co_name, code.co_firstlineno): new.get(path) for path, code in old}
    found = False
    for function in functions:
        code = function.__code__
        if code.co_filename != filename or code.co_name not in text.functions:
            continue
        if edited := by_origin.get((code.co_name, code.co_firstlineno)):
            if edited.co_freevars != code.co_freevars:
                refuse(f"The edit changes which outer variables `{code.co_name}` uses, so it must be defined anew.")
            function.__code__ = edited
            found = True
    return found


def _definitions(code: CodeType, path: str = "") -> Iterator[tuple[str, CodeType]]:
    """Yield the code nested in this, each with a path that an edit elsewhere does not change."""
    seen: Counter[str] = Counter()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            seen[constant.co_name] += 1
            own_path = f"{path}/{constant.co_name}:{seen[constant.co_name]}"
            yield own_path, constant
            yield from _definitions(constant, own_path)


def _restore_lines(filename: str, entry: Any) -> None:
    if entry is None:
        linecache.cache.pop(filename, None)
    else:
        linecache.cache[filename] = entry
