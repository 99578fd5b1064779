"""The button for a finding that no setting answers: a safe edit of its line, or else a ceiling, or why neither."""

from __future__ import annotations

import ast
import re

from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.results import Finding, Report
from nbgpudiag.record.speedups import times
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif import memory_offers
from nbgpudiag.whatif.editing.document import Rewrite
from nbgpudiag.whatif.prediction import ACCURACY
from nbgpudiag.whatif.proposals import intervals, safe_edits
from nbgpudiag.whatif.proposals.blamed import LOOPS, Place, UserCode
from nbgpudiag.whatif.proposals.buttons import NO_LINE, LineButton, ceiling_button, edit_button, no_button
from nbgpudiag.whatif.proposals.safe_edits import Proposal
from nbgpudiag.whatif.source_edit import Facts, Sources
from nbgpudiag.whatif.start import Start
from nbgpudiag.whatif.whole_loop import evaluates_often, evaluation_share, has_short_epochs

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
_NOTHING_STANDS_OUT = "No single line or setting stands out."
_IS_TRAINING = "This line also runs the model or the training, so it cannot be left out."


class LineButtons:
    """Makes the buttons of one run."""

    def __init__(self, report: Report, start: Start) -> None:
        self._report = report
        self._record = report.record
        self._start = start
        self._namespace = start.cell.namespace
        self._sources = Sources(Facts.of(report, start))
        self._code = UserCode(self._sources)

    def for_finding(self, finding: Finding) -> LineButton | None:
        """Return None for a finding that has its own buttons, or is no fault."""
        if finding.id in _WHY_NONE:
            return no_button(_WHY_NONE[finding.id])
        if finding.id == FindingKind.MEMORY_GROWTH:
            return memory_offers.button_for(finding, self._report, self._start)
        if finding.id == FindingKind.CPU_LIMIT:
            return self._fewer_threads(finding)
        if finding.id not in (FindingKind.DEBUG_MODE, FindingKind.EVALUATION, FindingKind.UNEXPLAINED, *_LINE_KINDS):
            return None
        place = self._code.place_at(finding.location) if finding.location else None
        if finding.id == FindingKind.UNEXPLAINED:
            return self._for_many_lines(place)
        if finding.id == FindingKind.DEBUG_MODE:
            edit = place and edit_button(safe_edits.without_debugging(place), self._sources)
            return edit or no_button("A rerun cannot turn this mode off. Do so, and run the cell again.")
        if self._runs_a_framework(finding):
            place = None
        if finding.id == FindingKind.EVALUATION:
            return self._for_evaluation(place)
        if edit := edit_button(intervals.setting_less_often(finding, self._code), self._sources):
            return edit
        return self._for_line(finding, place) if place else no_button(NO_LINE)

    def _for_line(self, finding: Finding, place: Place) -> LineButton:
        code = self._code
        if self._is_between_epochs(place):
            return no_button("This line runs between epochs, and a rerun ends before that.")
        proposal = (
            safe_edits.without_call(place, code)
            or intervals.output_less_often(place, code, finding.share or 0.0, self._namespace)
            or safe_edits.before_the_loop(place, code, self._namespace)
        )
        if finding.id == FindingKind.SYNC_STALL:
            proposal = proposal or safe_edits.summed_on_gpu(place)
        if edit := edit_button(proposal, self._sources):
            return edit
        if finding.id not in LOADING_KINDS:
            place = self._with_inner_loops(place, may_call_model=finding.id == FindingKind.PYTHON_LOOP)
            if isinstance(place.loop, ast.While):  # its first round alone may not be enough for what follows
                place = self._only_caller(place) or place
        return self._ceiling_outside_training(place)

    def _for_many_lines(self, place: Place | None) -> LineButton:
        """Take the outermost statement that leads to the longest line, if it has a large share of the time."""
        if place is None or self._is_between_epochs(place):
            return no_button(_NOTHING_STANDS_OUT)
        place = self._with_inner_loops(place, may_call_model=False)
        for _ in range(MOST_CALLERS):
            place = self._only_caller(place) or place
        if self._code.share_of(place) < LEAST_SHARE or self._is_between_epochs(place):
            return no_button(_NOTHING_STANDS_OUT)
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
        part = place.statement
        if isinstance(part, ast.If):  # its ceiling reuses only the test's result, and its body still runs
            part = ast.copy_location(ast.Expr(part.test), part.test)
        is_loop = isinstance(place.statement, ast.For)
        if code.trains(document, part) or (not is_loop and code.calls_model(document, part)):
            return no_button(_IS_TRAINING)
        return ceiling_button(place, self._sources)

    def _runs_a_framework(self, finding: Finding) -> bool:
        """Whether the line's samples show whole steps below it, as for a framework's `fit()`."""
        samples = [sample for sample in self._record.samples if sample.location == finding.location]
        return "optimizer" in {sample.phase for sample in samples} and len({sample.phase for sample in samples}) > 2

    def _is_between_epochs(self, place: Place) -> bool:
        loops = [one for one in place.around if isinstance(one, LOOPS)]
        training = next((loop for loop in loops if self._code.trains(place.document, loop)), None)
        loader = main_loader(self._record)
        if training is None or loader is None or has_short_epochs(self._record):
            return False
        used_at = loader.used_at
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
            return no_button(f"A rerun ends before it has evaluated twice.{most}")
        if place is None or self._code.trains(place.document, place.statement):
            return no_button(NO_LINE)
        if whole := self._whole_evaluation(place):
            proposal = safe_edits.without_gradients(whole, self._code)
            proposal = intervals.evaluation_less_often(whole, self._code, share, self._namespace) or proposal
            if edit := edit_button(proposal, self._sources):
                return edit
        return ceiling_button(self._with_inner_loops(place, may_call_model=True), self._sources)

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
        rewrite = command and self._sources.setting(command[0], r"torch\.set_num_threads")
        if not isinstance(rewrite, Rewrite):
            return None
        caution = "It applies to all later cells too."
        return edit_button(Proposal("Fewer threads", caution, rewrite.document, rewrite.splices), self._sources)
