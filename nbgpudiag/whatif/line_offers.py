"""The button for a finding that no setting answers: a safe edit of its line, or else a ceiling, or why neither."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.results import Finding, Report
from nbgpudiag.record.speedups import times
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif.changes.base import Button, Change
from nbgpudiag.whatif.changes.ceiling import Ceiling, made_free
from nbgpudiag.whatif.changes.text_edit import TextEdit, find_text
from nbgpudiag.whatif.editing.document import MAGIC, Document, Rewrite, Splice
from nbgpudiag.whatif.prediction import ACCURACY
from nbgpudiag.whatif.proposals import intervals, safe_edits
from nbgpudiag.whatif.proposals.blamed import Place, UserCode
from nbgpudiag.whatif.proposals.safe_edits import Proposal
from nbgpudiag.whatif.source_edit import Facts, Sources
from nbgpudiag.whatif.start import Start
from nbgpudiag.whatif.whole_loop import evaluates_often, evaluation_share, has_short_epochs

NO_BUTTON = "No what-if"
POSITION = 0  # under More, they come before the general what-ifs
MOST_CONTEXT_LINES = 8  # added to a text to tell it from its copies; more would be a whole repeated block
MOST_CALLERS = 3  # functions that are followed outwards, from a line of evaluation to the training loop
LEAST_SHARE = 1 - 1 / ACCURACY  # of the loop, for a statement that no finding names: any less is no gain to show
LOADING_KINDS = (
    FindingKind.SLOW_LOADING,
    FindingKind.SLOW_STORAGE,
    FindingKind.LOADER_OVERHEAD,
    FindingKind.WORKER_RESTARTS,
)
_LINE_KINDS = (FindingKind.HOST_CODE, FindingKind.SYNC_STALL, FindingKind.PYTHON_LOOP, *LOADING_KINDS)
_WHY_NONE = {
    FindingKind.MEMORY_LIMIT: "The limit is your job's, which a rerun cannot change.",
    FindingKind.UNUSED_BATCH: "Only you know which data the model should see.",
    FindingKind.STRAGGLER: "A rerun cannot start several ranks.",
    FindingKind.COMMUNICATION: "A rerun cannot start several ranks.",
    FindingKind.SLOWDOWN: (
        "It grows over many steps, and a rerun makes only a few. Make the edit, and run the cell again."
    ),
    FindingKind.SHARED_GPU: "A rerun would share the GPU too.",
    FindingKind.THROTTLED: "The card slows itself down, whatever your code does.",
    FindingKind.TOO_SHORT: "The run shows too little to choose a change.",
}
_NO_LINE = "The time is not in a statement of yours that could be left out."
_NOTHING_STANDS_OUT = "No single line or setting stands out."
_IS_TRAINING = "This line also runs the model or the training, so it cannot be left out."


class LineButton(NamedTuple):
    """A button and its change. A `useless` one has no value, and only says why a finding has none."""

    change: Change
    button: Button


class LineButtons:
    """Makes the buttons of one run."""

    def __init__(self, report: Report, start: Start) -> None:
        self._record = report.record
        self._namespace = start.cell.namespace
        self._code = UserCode(Sources(Facts.of(report, start)))

    def for_finding(self, finding: Finding) -> LineButton | None:
        """Return None for a finding that has its own buttons, or is no fault."""
        if finding.id in _WHY_NONE:
            return _none(_WHY_NONE[finding.id])
        if finding.id == FindingKind.CPU_LIMIT:
            return self._fewer_threads(finding)
        if finding.id not in (FindingKind.DEBUG_MODE, FindingKind.EVALUATION, FindingKind.UNEXPLAINED, *_LINE_KINDS):
            return None
        place = self._code.place_at(finding.location) if finding.location else None
        if finding.id == FindingKind.UNEXPLAINED:
            return self._for_many_lines(place)
        if finding.id == FindingKind.DEBUG_MODE:
            edit = place and self._edit(safe_edits.without_debugging(place))
            return edit or _none("A rerun cannot turn this mode off. Do so, and run the cell again.")
        if self._runs_a_framework(finding):
            place = None
        if finding.id == FindingKind.EVALUATION:
            return self._for_evaluation(place)
        if edit := self._edit(intervals.setting_less_often(finding, self._code)):
            return edit
        return self._for_line(finding, place) if place else _none(_NO_LINE)

    def _for_line(self, finding: Finding, place: Place) -> LineButton:
        code = self._code
        if self._is_between_epochs(place):
            return _none("This line runs between epochs, and a rerun ends before that.")
        proposal = (
            safe_edits.without_call(place, code)
            or intervals.output_less_often(place, code, finding.share or 0.0, self._namespace)
            or safe_edits.before_the_loop(place, code, self._namespace)
        )
        if finding.id == FindingKind.SYNC_STALL:
            proposal = proposal or safe_edits.summed_on_gpu(place)
        if edit := self._edit(proposal):
            return edit
        if finding.id not in LOADING_KINDS:
            place = self._with_inner_loops(place, may_call_model=finding.id == FindingKind.PYTHON_LOOP)
            if isinstance(place.loop, ast.While):  # its first round alone may not be enough for what follows
                place = self._only_caller(place) or place
        return self._ceiling_outside_training(place)

    def _for_many_lines(self, place: Place | None) -> LineButton:
        """Take the outermost statement that leads to the longest line, if it has a large share of the time."""
        if place is None or self._is_between_epochs(place):
            return _none(_NOTHING_STANDS_OUT)
        place = self._with_inner_loops(place, may_call_model=False)
        for _ in range(MOST_CALLERS):
            place = self._only_caller(place) or place
        if self._code.share_of(place) < LEAST_SHARE or self._is_between_epochs(place):
            return _none(_NOTHING_STANDS_OUT)
        return self._ceiling_outside_training(place)

    def _only_caller(self, place: Place) -> Place | None:
        """Return the one statement that calls the place's function, with its inner loops, if it can be left out."""
        code = self._code
        if place.function is None or code.trains(place.document, place.function):
            return None
        callers = code.callers(place.function)
        if len(callers) != 1:
            return None
        [caller] = callers
        if code.trains(caller.document, caller.statement) or code.calls_model(caller.document, caller.statement):
            return None
        return self._with_inner_loops(caller, may_call_model=False) if caller.loop or caller.function else None

    def _ceiling_outside_training(self, place: Place) -> LineButton:
        code = self._code
        document = place.document
        part = ast.Expr(place.statement.test) if isinstance(place.statement, ast.If) else place.statement
        part = ast.copy_location(part, getattr(place.statement, "test", place.statement))
        is_loop = isinstance(place.statement, ast.For)
        if code.trains(document, part) or (not is_loop and code.calls_model(document, part)):
            return _none(_IS_TRAINING)
        return self._ceiling(place)

    def _runs_a_framework(self, finding: Finding) -> bool:
        """Whether the line's samples show whole steps below it, as for a framework's `fit()`."""
        samples = [sample for sample in self._record.samples if sample.location == finding.location]
        return "optimizer" in {sample.phase for sample in samples} and len({sample.phase for sample in samples}) > 2

    def _is_between_epochs(self, place: Place) -> bool:
        loops = [one for one in place.around if isinstance(one, ast.For | ast.While)]
        training = next((loop for loop in loops if self._code.trains(place.document, loop)), None)
        if training is None or main_loader(self._record) is None or has_short_epochs(self._record):
            return False
        used_at = main_loader(self._record).used_at  # type: ignore[union-attr]
        reads_loader = used_at and (used_at.file, used_at.line) == (place.document.name, training.lineno)
        return not reads_loader and not intervals.is_step_loop(place, training, self._code)

    def _with_inner_loops(self, place: Place, *, may_call_model: bool) -> Place:
        """Return the outermost `for` that repeats the statement within one step, or else the statement."""
        outermost = place
        outer = place.parent
        while outer and not self._code.trains(outer.document, outer.statement):
            if not may_call_model and self._code.calls_model(outer.document, outer.statement):
                break
            if isinstance(outer.statement, ast.For):
                outermost = outer
            outer = outer.parent
        return outermost

    def _for_evaluation(self, place: Place | None) -> LineButton:
        share = evaluation_share(self._record)
        if not has_short_epochs(self._record) and not evaluates_often(self._record):
            most = f" Without it, the loop is at most {times(1 / (1 - share))} as fast." if share else ""
            return _none(f"A rerun ends before it has evaluated twice.{most}")
        if place is None or self._code.trains(place.document, place.statement):
            return _none(_NO_LINE)
        if whole := self._whole_evaluation(place):
            proposal = safe_edits.without_gradients(whole, self._code)
            proposal = intervals.evaluation_less_often(whole, self._code, share, self._namespace) or proposal
            if edit := self._edit(proposal):
                return edit
        return self._ceiling(self._with_inner_loops(place, may_call_model=True))

    def _whole_evaluation(self, place: Place) -> Place | None:
        """Return the outermost statement of the training loop that leads to this line, and does not train."""
        code = self._code
        for _ in range(MOST_CALLERS):
            while (outer := place.parent) and not code.trains(outer.document, outer.statement):
                place = outer
            if place.loop:
                return place
            callers = code.callers(place.function) if place.function else []
            callers = [caller for caller in callers if caller.loop or caller.function]
            if len(callers) != 1 or code.trains(callers[0].document, callers[0].statement):
                return None
            place = callers[0]
        return None

    def _fewer_threads(self, finding: Finding) -> LineButton | None:
        """Put the finding's own line into the cell."""
        command = re.match(r"torch\.set_num_threads\(\d+\)", finding.command or "")
        rewrite = command and self._code.sources.setting(command[0], r"torch\.set_num_threads")
        if not isinstance(rewrite, Rewrite):
            return None
        caution = "It applies to all later cells too."
        return self._edit(Proposal("Fewer threads", caution, rewrite.document, rewrite.splices))

    def _edit(self, proposal: Proposal | None) -> LineButton | None:
        if proposal is None:
            return None
        edit = as_text_edit(proposal.document, proposal.splices, self._code.sources)
        if edit is None:
            return None
        line = proposal.document.data.count(b"\n", 0, max(splice.start for splice in proposal.splices)) + 1
        detail = f"{Path(proposal.document.name).name}, line {line}"
        return LineButton(TextEdit(), Button(proposal.name, edit, POSITION, detail=detail, caution=proposal.caution))

    def _ceiling(self, place: Place) -> LineButton:
        document, statement = place.document, place.statement
        end = document.end(getattr(statement, "iter", None) or getattr(statement, "test", None) or statement)
        span = _unambiguous(document, document.start(statement), end, self._code.sources, may_begin_earlier=False)
        if span is None or made_free(document, statement) is None:
            return _none(_NO_LINE)
        detail = f"{Path(document.name).name}, line {statement.lineno} at no cost"
        return LineButton(Ceiling(), Button("Ceiling", document.data[slice(*span)].decode(), POSITION, detail=detail))


def _none(reason: str) -> LineButton:
    return LineButton(TextEdit(), Button(NO_BUTTON, None, POSITION, useless=reason))


def as_text_edit(document: Document, splices: Sequence[Splice], sources: Sources) -> dict[str, str] | None:
    """Return splices as the value of `what_if(edit=...)`, or None if no text names their place alone."""
    first = min(splice.start for splice in splices)
    last = max(splice.end for splice in splices)
    line_start = document.data.rfind(b"\n", 0, first) + 1
    first -= len(document.data[line_start:first].lstrip())  # whole lines say more in a label
    if not document.data[first:last].endswith(b"\n"):
        last += len(document.data[last:].partition(b"\n")[0].partition(b"#")[0].rstrip())
    span = _unambiguous(document, first, last, sources, may_begin_earlier=True)
    if span is None:
        return None
    start, end = span
    old = new = document.data[start:end]
    for splice in sorted(splices, key=lambda one: (one.start, one.end), reverse=True):
        new = new[: splice.start - start] + splice.text.encode() + new[splice.end - start :]
    return {old.decode(): new.decode()} if new != old else None


def _unambiguous(
    document: Document, start: int, end: int, sources: Sources, *, may_begin_earlier: bool
) -> tuple[int, int] | None:
    """Widen a range line by line, until a search for its text finds this place and no other."""
    data = document.data
    for _ in range(MOST_CONTEXT_LINES):
        text = data[start:end].decode()
        if MAGIC in text:
            return None
        try:
            found = find_text(text, "", sources)
            if found.document is document and found.splices[0].start == start:
                return start, end
        except ValueError:
            pass
        line_end = data.find(b"\n", end + 1)
        end = line_end if line_end >= 0 else len(data)
        if may_begin_earlier:
            start = data.rfind(b"\n", 0, max(0, start - 1)) + 1
    return None
