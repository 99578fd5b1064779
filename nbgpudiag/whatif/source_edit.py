"""Finding the lines of the user's that a change must edit. The notebook itself is never touched."""

from __future__ import annotations

import ast
import itertools
import linecache
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Location, Record
from nbgpudiag.record.model_parts import ModelPart
from nbgpudiag.record.results import Finding, Report
from nbgpudiag.runtime.user_code import users_modules
from nbgpudiag.sandbox.scripts import scripts_of
from nbgpudiag.sandbox.state.cell_start import CellStart
from nbgpudiag.sandbox.state.reach import is_shell_name
from nbgpudiag.whatif.editing import model_lines
from nbgpudiag.whatif.editing.call_site import CallSite, calls_in
from nbgpudiag.whatif.editing.document import MAGIC, Document, Rewrite, covers, last_line
from nbgpudiag.whatif.editing.history import History, Lines

NO_PLACE = "The line to change was not found in your code."


@dataclass(frozen=True)
class Facts:
    """What is known of a run and its reruns, from which the code to keep is written."""

    record: Record
    findings: Sequence[Finding]
    cells: Mapping[str, str]  # every cell's source by its name, such as "Cell 7"
    source: str  # of the profiled cell
    loader_names: Sequence[str] = ()  # the variables that hold the training loader
    made_at: Location | None = None  # the line that made it, if a rerun ran that line
    packages: Collection[str] = ()  # those that the loop runs in
    files: Mapping[str, str] = field(default_factory=dict)  # the source of the user's modules and scripts, by path
    models: Collection[str] = ()  # the variables that hold a `torch.nn.Module`
    optimizers: Collection[str] = ()  # and those that hold an optimizer
    loader_choice: int = 0  # which of the calls that may have made the training loader is taken; 0 is the likeliest
    modules: Mapping[str, torch.nn.Module] = field(default_factory=dict)  # the values of `models`

    @classmethod
    def of(cls, report: Report, start: CellStart) -> Facts:
        """Return what is known before any rerun."""
        cell = start.cell
        classes = {name: type(value) for name, value in cell.namespace.copy().items()}
        models = {name for name, kind in classes.items() if issubclass(kind, torch.nn.Module)}
        optimizers = {name for name, kind in classes.items() if issubclass(kind, torch.optim.Optimizer)}
        cells = cell.sources()
        scripts = scripts_of(cell.source)
        files = scripts | _user_files([*cells.values(), *scripts.values()])
        modules = {name: cell.namespace[name] for name in sorted(models) if not is_shell_name(name)}
        return cls(
            report.record,
            report.findings,
            cells,
            cell.source,
            files=files,
            models=models,
            optimizers=optimizers,
            modules=modules,
        )

    def without_sources(self) -> Facts:
        """Return facts from which only general code can be written, which points at no line."""
        return replace(self, cells={}, files={})


@dataclass(frozen=True)
class Snippet:
    """A statement to put in the place of the one at `place`. Without a place it is a sketch, for that `reason`."""

    text: str
    place: Location | None = None
    reason: str = NO_PLACE


Code = Sequence[Snippet | Rewrite]  # what keeps a change


class _LoaderEvidence(NamedTuple):
    """The signs that a call made the training loader, the strongest first."""

    assigns_its_name: bool
    size_fits: bool
    shuffles: bool


class Sources:
    """The user's code that led up to the profiled run."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.record = facts.record
        self.cells = _cells_up_to_the_run(facts)
        self.texts = {**facts.files, **self.cells}  # by name: the files, and then the cells in the order that they ran
        self.documents = {name: Document(name, text) for name, text in self.texts.items()}

    @cached_property
    def history(self) -> History:
        earlier = list(self.cells)[:-1]
        others = [document for name, document in self.documents.items() if name not in earlier]
        return History([self.documents[name] for name in earlier], others)

    def calls(self, pattern: str) -> list[CallSite]:
        """Return the calls whose name or `imported_name` matches this regular expression in whole, the latest first."""
        found: list[CallSite] = []
        for document in self.documents.values():
            aliases = self._aliases[document.name]
            words = set(re.findall(r"\w+", document.text))
            words |= {aliases[word] for word in words & aliases.keys()}
            if any(re.fullmatch(pattern, word) for word in words):  # saves parsing
                found += [call for call in calls_in(document) if self._is_named(call, pattern)]
        return found[::-1]

    def _is_named(self, call: CallSite, pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in (call.name, self.imported_name(call)))

    def imported_name(self, call: CallSite) -> str:
        """Return the called name, or for `from module import Name as Alias` the name behind it."""
        if not isinstance(call.node.func, ast.Name):
            return call.name
        return self._aliases[call.document.name].get(call.name, call.name)

    @cached_property
    def _aliases(self) -> dict[str, dict[str, str]]:
        """For each document, the imported names by their aliases. A cell has those of earlier cells too."""
        by_document = {}
        of_cells: dict[str, str] = {}
        for name, document in self.documents.items():
            aliases = _aliases_in(document)
            if name in self.cells:
                of_cells = of_cells | aliases
                aliases = of_cells
            by_document[name] = aliases
        return by_document

    def current_calls(self, pattern: str) -> list[CallSite]:
        """Return those of `calls` that no later cell has replaced."""
        return [call for call in self.calls(pattern) if self.history.is_current(call.document.name, call.node.lineno)]

    def latest_call(self, pattern: str) -> CallSite | None:
        return next(iter(self.calls(pattern)), None)

    def calls_at(self, place: Location) -> list[CallSite]:
        """Return the calls that cover a line."""
        document = self.documents.get(place.file)
        return [call for call in calls_in(document) if covers(call.node, place.line)] if document else []

    def replacing(self, snippet: Snippet) -> Rewrite | None:
        """Return the rewrite that puts a snippet in its place, if that is known."""
        document = self.documents.get(snippet.place.file) if snippet.place else None
        if snippet.place is None or document is None:
            return None
        _, statements = document.statements_on(snippet.place.line)
        target, _, _ = snippet.text.partition("=")
        alike = [one for one in statements if document.segment(one).startswith(target.strip())]  # of `a = 1; b = 2`
        return document.replacing((alike or statements)[0], snippet.text) if statements else None

    def setting(self, line: str, pattern: str) -> Snippet | Rewrite:
        """Put a line that sets one of PyTorch's flags into the profiled cell, above its first real statement.

        If the cell has a line that matches `pattern`, which sets the same flag, that is replaced instead.
        """
        if not self.cells:
            return Snippet(line)
        cell = self.documents[list(self.cells)[-1]]
        typed = [statement for statement in cell.tree.body if MAGIC not in cell.segment(statement)]
        for statement in reversed(typed):
            if re.match(pattern, cell.segment(statement)):
                return cell.replacing(statement, line)
        for statement in typed:
            if not isinstance(statement, ast.Import | ast.ImportFrom) and cell.begins_line(statement):
                return cell.inserting_before(statement, self.with_torch(cell, line))
        return Snippet(line)

    def once_defined(self, name: str, lines: str) -> Snippet | Rewrite:
        """Put lines that use a variable into the profiled cell: after it has assigned to that, or else at its top."""
        if not self.cells:
            return Snippet(lines)
        cell = self.documents[list(self.cells)[-1]]
        for statement, following in reversed(list(itertools.pairwise(cell.tree.body))):
            targets = [node for target in getattr(statement, "targets", ()) for node in ast.walk(target)]
            if any(isinstance(node, ast.Name) and node.id == name for node in targets) and cell.begins_line(following):
                return cell.inserting_before(following, lines)
        return self.setting(lines, re.escape(lines))

    def named(self, parts: Sequence[ModelPart]) -> list[model_lines.Named]:
        """Return the user's names for these parts of the model."""
        return model_lines.name_parts(parts, self.facts.modules, self.facts.source)

    def converting(self, parts: Sequence[ModelPart], call: str) -> Code:
        """Call a method such as `to("cuda")` on the variables that hold these parts, as soon as they are made."""
        cells = [self.documents[name] for name in self.cells]
        code: list[Snippet | Rewrite] = []
        for variable in dict.fromkeys(named.variable for named in self.named(parts)):
            line = f"{variable} = {variable}.{call}"
            written = self.with_torch(cells[-1], line) if cells and "torch." in call else line
            code.append(model_lines.below_definition(cells, variable, written) or Snippet(line))
        return code or [Snippet(f"model = model.{call}", reason=model_lines.NO_MODEL)]

    def with_torch(self, document: Document, line: str, indent: str = "") -> str:
        """Return a line that uses `torch`, below an import if the user has imported only names from it."""
        texts = self.cells.values() if document.name in self.cells else [document.text]
        has_imports = any(re.search(r"^\s*(from torch\b|import torch\.\S+ as )", text, re.MULTILINE) for text in texts)
        binds = any(re.search(r"\bimport (\w+( as \w+)?, *)*torch\b(?![.\w]* as )", text) for text in texts)
        return f"import torch\n{indent}{line}" if has_imports and not binds else line

    @cached_property
    def loader_calls(self) -> list[CallSite]:
        """The calls that may have made the training loader, the likeliest first.

        If a rerun made the loader, they are on the line that did. Otherwise their result reaches its variable.
        A loader that a library makes has none.
        """
        calls = [call for call in self.calls(r"\w*Loader") if call.node.args or call.node.keywords]
        if made_at := self.facts.made_at:
            calls = [call for call in calls if call.document.name == made_at.file and covers(call.node, made_at.line)]
        else:
            calls = [call for call in calls if self._reaches_loaders_variable(call)]
        return sorted(calls, key=self._evidence, reverse=True)

    @property
    def loader_call(self) -> CallSite | None:
        """The call that is taken to have made the training loader."""
        return next(iter(self.loader_calls[self.facts.loader_choice :]), None)

    def _reaches_loaders_variable(self, call: CallSite) -> bool:
        statements = self.history.to_run_again([lines_of(call)], self.facts.loader_names, whole_cells=False)
        return any(statement.binds.union(statement.alters) & {*self.facts.loader_names} for statement in statements)

    def _evidence(self, call: CallSite) -> _LoaderEvidence:
        targets = [ast.unparse(target) for target in getattr(call.statement, "targets", ())]
        loader = main_loader(self.record)
        size = call.argument("batch_size", 1)
        shuffle = call.argument("shuffle", 2)
        return _LoaderEvidence(
            assigns_its_name=any(name in targets for name in self.facts.loader_names),
            size_fits=not isinstance(size, ast.Constant) or loader is None or size.value == loader.batch_size,
            shuffles=bool(getattr(shuffle, "value", shuffle)),
        )


def lines_of(call: CallSite) -> Lines:
    return Lines(call.document.name, call.node.lineno, last_line(call.node))


def _aliases_in(document: Document) -> dict[str, str]:
    if not re.search(r"\bas\b", document.text):  # saves parsing
        return {}
    imports = [node for node in ast.walk(document.tree) if isinstance(node, ast.ImportFrom)]
    return {alias.asname: alias.name for node in imports for alias in node.names if alias.asname}


def _user_files(texts: Iterable[str]) -> dict[str, str]:
    """Return the source of the user's modules by path: those whose package these texts name, or those files in turn."""
    packages: dict[str, list[str]] = {}
    for name, module in users_modules().items():
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and path.endswith(".py"):
            packages.setdefault(name.partition(".")[0], []).append(path)
    found = {}
    pending = list(texts)
    while pending:
        for package in sorted(packages.keys() & re.findall(r"\w+", pending.pop())):
            for path in packages.pop(package):
                found[path] = "".join(linecache.getlines(path))
                pending.append(found[path])
    return found


def _cells_up_to_the_run(facts: Facts) -> dict[str, str]:
    """Return the cells in the order that they ran, without those after the profiled one."""
    names = sorted(facts.cells, key=lambda name: int(re.sub(r"\D", "", name) or 0))
    profiled = [index for index, name in enumerate(names) if facts.cells[name].strip() == facts.source.strip()]
    if profiled:
        names = names[: profiled[-1] + 1]
    return {name: facts.cells[name] for name in names}
