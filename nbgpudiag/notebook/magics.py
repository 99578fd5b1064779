"""The magics `%%gpudiag` and `%gpudiag`, and their registration with IPython."""

from __future__ import annotations

import ast
import sys
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand

from nbgpudiag.notebook import options
from nbgpudiag.notebook.cell import MAGIC_CALL, Cell
from nbgpudiag.notebook.magic_line import split
from nbgpudiag.notebook.tracebacks import show_as_plain
from nbgpudiag.run import Run, last_run


@magics_class
class GpuDiagMagics(Magics):
    """The magics of one shell. The modules behind them are imported on first use, to keep `%load_ext` fast."""

    shell: Any

    @no_var_expand
    @line_cell_magic
    def gpudiag(self, line: str, cell: str | None = None) -> object:
        """Run this cell unchanged, and show why its training is slow. `%gpudiag [NAME]` shows a run again.

        `%gpudiag --memory` shows who holds GPU memory now.
        """
        if cell is None and split(line) == [options.MEMORY]:
            self._show_memory()
            return None

        from nbgpudiag.notebook import profiling, reporting

        if cell is None:
            reporting.show_again(self.shell, self._find_run(line))
            return None
        chosen = options.parse(line)
        if chosen.awaited:
            return self._run_async(chosen, cell)
        try:
            body = Cell(self.shell, cell)
            with profiling.ProfiledCell(self.shell, chosen, body):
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
            with profiling.ProfiledCell(self.shell, chosen, body):
                return await body.run_async()
        except BaseException as error:
            show_as_plain(self.shell, error)
            raise
        return None  # the cell was ended early

    def _show_memory(self) -> None:
        from nbgpudiag.measure.memory.kernel import measure_now
        from nbgpudiag.present.kernel_memory import render_memories

        self.shell.display_pub.publish(render_memories(measure_now()))

    def _find_run(self, line: str) -> Run:
        """The run that `%gpudiag [NAME]` names, or else the latest."""
        words = split(line)
        if not words:
            try:
                return last_run()
            except LookupError as error:
                raise UsageError(str(error)) from None
        name = words[0]
        if len(words) > 1 or name.startswith("-"):
            raise UsageError(
                "%gpudiag [NAME] shows a run again, and %gpudiag --memory shows who holds GPU memory. "
                "To measure a cell, begin it with %%gpudiag."
            )
        if name not in self.shell.user_ns:
            raise UsageError(f"There is no variable {name!r}. Store a run with %%gpudiag -o NAME.")
        run = self.shell.user_ns[name]
        if not isinstance(run, Run):
            raise UsageError(f"{name} is a {type(run).__name__}, not a Run. Store one with %%gpudiag -o NAME.")
        return run

    def await_body(self, lines: list[str]) -> list[str]:
        """An input transformer that puts `await` before the magic's call, if the body has top-level `await`.

        The body then runs on the kernel's event loop, as a plain cell's does.
        """
        if len(lines) != 1:
            return lines
        call = lines[0]
        may_await = "async" in call or "await" in call
        if not may_await or not call.startswith(MAGIC_CALL):
            return lines
        try:
            line, body = ast.literal_eval("(" + call.removeprefix(MAGIC_CALL))
        except (SyntaxError, ValueError):
            return lines
        transformed = self.shell.transform_cell(body)
        if not self.shell.should_run_async(body, transformed_cell=transformed):
            return lines
        awaited_line = f"{options.AWAITED} {line}"
        return [f"await {MAGIC_CALL}{awaited_line!r}, {body!r})\n"]


def load(shell: Any) -> None:
    """Register the magics, in place of any that an earlier load registered."""
    unload(shell)
    magics = GpuDiagMagics(shell)
    shell.register_magics(magics)
    shell.input_transformers_post.append(magics.await_body)


def unload(shell: Any) -> None:
    """Remove the magics, and close the panels."""
    manager = shell.magics_manager
    if magics := manager.registry.pop(GpuDiagMagics.__name__, None):
        for magics_by_name in manager.magics.values():  # line magics, and cell magics
            magics_by_name.pop("gpudiag", None)
        if magics.await_body in shell.input_transformers_post:
            shell.input_transformers_post.remove(magics.await_body)
    if panel_module := sys.modules.get("nbgpudiag.notebook.panel"):  # if it is not imported, there are no panels
        panel_module.close_all()
