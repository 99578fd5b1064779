"""Cells that can be profiled and rerun as `%%gpudiag` does it, on a machine that may lack IPython."""

import re
import sys
import textwrap
import types
from contextlib import nullcontext
from pathlib import Path

import nbgpudiag
from nbgpudiag.sandbox.program import Program
from nbgpudiag.whatif.start import Start

PRELUDE = "import time, torch\nfrom torch import nn\nfrom torch.utils.data import DataLoader, TensorDataset"
MEASURED = ("faster", "slower", "no-difference", "undecided")  # the verdicts of a what-if that ran
_ERROR_IN_A_NOTE = re.compile(r"\(\w*(Error|Exception)\b")


class Cell:
    """A `RerunnableCell` whose source is a file in the working folder."""

    def __init__(self, notebook, source):
        self._notebook = notebook
        self.name = f"Cell {len(notebook.cells) + 1}"
        self.source = textwrap.dedent(source)
        self.file = Path(f"cell_{len(notebook.cells) + 1}.py").resolve()
        self.file.write_text(self.source)
        self.program = Program((compile(self.source, self.file, "exec"),))
        self.namespace = notebook.variables
        notebook.cells.append(self)

    def run(self):
        self.program.run(self.namespace, self.namespace, {})

    def quiet(self):
        return nullcontext()

    def names(self):
        return {str(cell.file): cell.name for cell in self._notebook.cells}

    def sources(self):
        return {cell.name: cell.source for cell in self._notebook.cells}


class Notebook:
    """A new `__main__` module with these variables, in which `setup` has run. A process can have only one."""

    def __init__(self, setup, **variables):
        sys.modules["__main__"] = types.ModuleType("__main__")
        self.variables = vars(sys.modules["__main__"])
        self.variables.update(variables)
        self.cells = []
        self.run(PRELUDE)
        self.run(setup)

    def __getitem__(self, name):
        return self.variables[name]

    def run(self, source):
        Cell(self, source).run()

    def profile(self, source, raises=()):
        """Return the cell's `Run`. An error of the class `raises` only ends the cell."""
        cell = Cell(self, source)
        try:
            with Start(cell) as start, nbgpudiag.profile() as session:
                cell.run()
        except raises:
            pass
        session.run.start = start
        return session.run


def training_steps(run):
    return int(run.steps["training"].sum())


def measuring_errors(run):
    """The run's notes about errors in the measuring itself."""
    return [note for note in run.record.notes if _ERROR_IN_A_NOTE.search(note)]


def describe(experiment):
    """A what-if's verdict, gain and reason."""
    gain = f" {experiment.speedup:.2f}× ({experiment.low:.2f}–{experiment.high:.2f})" if experiment.speedup else ""
    return f"{experiment.verdict}{gain}. {experiment.reason or ''}"
