"""`%%gpudiag` and `%gpudiag`."""

from __future__ import annotations

import ast
import sys
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand

from nbgpudiag.notebook import options
from nbgpudiag.notebook.cell import CALL, Cell, show_as_plain
from nbgpudiag.notebook.words import split
from nbgpudiag.run import Run, last_run


@magics_class
class GpuDiagMagics(Magics):
    shell: Any

    @no_var_expand
    @line_cell_magic
    def gpudiag(self, line: str, cell: str | None = None) -> object:
        """Run this cell unchanged, and show why its training is slow. `%gpudiag [NAME]` shows a run again."""
        from nbgpudiag.notebook import profiling

        if cell is None:
            profiling.show(self.shell, self._named(line))
            return None
        chosen = options.parse(line)
        if chosen.awaited:
            return self._run_async(chosen, cell)
        try:
            body = Cell(self.shell, cell)
            with profiling.Profiled(self.shell, chosen, body):
                return body.run()
        except BaseException as error:
            show_as_plain(self.shell, error)
            raise
        return None  # the cell was ended early

    gpudiag.__doc__ = f"{gpudiag.__doc__}\n\n{options.PARSER.format_help()}"

    async def _run_async(self, chosen: options.Options, cell: str) -> object:
        from nbgpudiag.notebook import profiling

        try:
            body = Cell(self.shell, cell)
            with profiling.Profiled(self.shell, chosen, body):
                return await body.run_async()
        except BaseException as error:
            show_as_plain(self.shell, error)
            raise
        return None

    def _named(self, line: str) -> Run:
        words = split(line)
        if len(words) > 1 or (words and words[0].startswith("-")):
            raise UsageError("%gpudiag [NAME] shows a run again. To measure a cell, begin it with %%gpudiag.")
        if not words:
            try:
                return last_run()
            except LookupError as error:
                raise UsageError(str(error)) from None
        if words[0] not in self.shell.user_ns:
            raise UsageError(f"There is no variable {words[0]!r}. Store a run with %%gpudiag -o NAME.")
        run = self.shell.user_ns[words[0]]
        if not isinstance(run, Run):
            raise UsageError(f"{words[0]} is a {type(run).__name__}, not a Run. Store one with %%gpudiag -o NAME.")
        return run

    def await_body(self, lines: list[str]) -> list[str]:
        """An input transformer: a body with top-level `await` runs on the kernel's loop, as a plain cell's does."""
        if len(lines) != 1 or not lines[0].startswith(CALL) or ("async" not in lines[0] and "await" not in lines[0]):
            return lines
        try:
            line, body = ast.literal_eval("(" + lines[0].removeprefix(CALL))
        except (SyntaxError, ValueError):
            return lines
        if not self.shell.should_run_async(body, transformed_cell=self.shell.transform_cell(body)):
            return lines
        return [f"await {CALL}{options.AWAITED + ' ' + line!r}, {body!r})\n"]


def load(shell: Any) -> None:
    unload(shell)
    magics = GpuDiagMagics(shell)
    shell.register_magics(magics)
    shell.input_transformers_post.append(magics.await_body)


def unload(shell: Any) -> None:
    if magics := shell.magics_manager.registry.pop(GpuDiagMagics.__name__, None):
        for table in shell.magics_manager.magics.values():
            table.pop("gpudiag", None)
        if magics.await_body in shell.input_transformers_post:
            shell.input_transformers_post.remove(magics.await_body)
    if panel := sys.modules.get("nbgpudiag.notebook.panel"):
        panel.close_all()
