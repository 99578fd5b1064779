"""`run.fit_batch()`: the largest batch that fits the GPU, predicted from a few reruns and confirmed by one."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

from nbgpudiag.diagnose.memory_cause import MemoryCause, find_cause, ran_out
from nbgpudiag.diagnose.sizing import batch_size_of
from nbgpudiag.record.memory import OwnerKind
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Experiment, Report
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.sandbox.deadline import Deadline, Watcher
from nbgpudiag.sandbox.exceptions import Ended, Refused
from nbgpudiag.sandbox.sandbox import Sandbox
from nbgpudiag.whatif import changes, failures, obstacles, offers, time_limit
from nbgpudiag.whatif.changes.base import has_finding
from nbgpudiag.whatif.failures import Failed
from nbgpudiag.whatif.fitting.accumulation import with_accumulation
from nbgpudiag.whatif.fitting.batch_search import BatchSearch
from nbgpudiag.whatif.fitting.memory_rerun import MemoryTrial
from nbgpudiag.whatif.fitting.memory_trials import FREED, MemoryTrials, prepare_report
from nbgpudiag.whatif.keep_check import spare_variables
from nbgpudiag.whatif.start import Start

LABEL = "What fits"
WITHOUT_DELETING = 0.8  # of the limit; a batch this large is preferred if it fits without deleting a variable

_OTHER_WAYS = "Use shorter inputs, mixed precision or checkpointing, train fewer weights, or use a larger GPU."
_NOT_THE_BATCH = {
    MemoryCause.GROWTH: "Memory grows from step to step, so a smaller batch only puts the error off. Stop that first.",
    MemoryCause.EVALUATION_GRAPH: (
        "Evaluation keeps its autograd graph, which no training batch changes. Put it inside torch.no_grad() first."
    ),
}


def refusal(record: Record, start: Start | None) -> str | None:
    """Say why no batch can be looked for, as far as that is known without trying."""
    if reason := _NOT_THE_BATCH.get(find_cause(record)):
        return reason
    if reason := offers.refusal(record, start, {"batch_size": 1}):
        return reason
    if not record.on_gpu:
        return "The model ran on the CPU, and what fits is measured only on a GPU."
    return None


def fit_batch(report: Report, start: Start | None, seconds: float | None, watcher: Watcher) -> Experiment:
    """Find the largest batch that fits. Without `seconds`, the limit is the one that suits the cell.

    Raises ValueError for a bad time limit.
    """
    if seconds is not None:
        seconds = time_limit.check(seconds)
    blank = Experiment({}, "refused", label=LABEL)
    if reason := refusal(report.record, start):
        return replace(blank, reason=reason)
    assert start
    deadline = Deadline(seconds or time_limit.for_fitting(report.record, start), watcher)
    blank = replace(blank, seconds=deadline.seconds)
    try:
        report = prepare_report(report)
        spare = spare_variables(report, start, {"batch_size": 1})
        with Sandbox(report.record, start, deadline, spare=spare) as sandbox:
            return _Fitting(MemoryTrials(report, sandbox), start).run(blank)
    except Exception as error:
        return failures.without_result(blank, error)


class _Fitting:
    """One search, with its reruns."""

    def __init__(self, trials: MemoryTrials, start: Start) -> None:
        self._trials = trials
        self._start = start
        self._users_size = batch_size_of(trials.record)
        self._search = BatchSearch(self._users_size)
        self._fitted: dict[int, MemoryTrial] = {}
        self._predicted_peaks: dict[int, int | None] = {}
        self._latest: MemoryTrial | None = None
        self._notes: list[str] = []

    def run(self, blank: Experiment) -> Experiment:
        trials = self._trials
        trials.prepare()
        if ran_out(trials.record):
            if trials.meets_the_error():
                self._search.too_large = self._users_size
            else:
                self._notes.append(f"Your own batch of {self._users_size:,} did not run out again.")
        self._try_sizes()
        best = self._search.best
        if best is None:
            return replace(blank, verdict="failed", reason=self._why_none_fits())
        size = self._beside_old_results(best)
        if size >= self._search.most:
            self._notes.append("That is all of the data.")
        if has_finding(trials.report, FindingKind.MEMORY_GROWTH):
            self._notes.append("Memory grows from step to step, though, so any batch will run out in the end.")

        trial = self._fitted[size]
        asked = {"batch_size": size}
        label = f"{LABEL}: {changes.label(trials.record, asked)}"
        blank = replace(blank, changes=asked, label=label, predicted_peak_bytes=self._predicted_peaks.get(size))
        result = trials.fitting(blank, trial, self._notes)
        if size >= self._users_size:
            return result
        return with_accumulation(result, trials.facts(trial), self._users_size, self._beside_gradients(size))

    def _try_sizes(self) -> None:
        """If the time is up, or a large batch raises another error, the best so far stands."""
        try:
            while size := self._search.next_size(self._latest.room_bytes if self._latest else math.inf):
                self._try(size)
        except Ended:
            if not self._fitted:
                raise
            self._notes.append("The search ended early, so a larger batch may fit too.")
        except Failed as error:
            if not self._fitted:
                raise
            self._notes.append(f"A larger batch failed for another reason. {error}")

    def _try(self, size: int) -> None:
        search = self._search
        asked = {"batch_size": size}
        if reason := changes.obstacle(self._trials.record, asked, self._start.obstacles):  # as from /dev/shm
            raise Failed(reason)
        self._trials.sandbox.deadline.announce(f"Trying a batch of {size:,}")
        self._predicted_peaks[size] = search.predict_peak(size)
        trial = self._trials.trial(asked)
        self._latest = trial
        if trial.ran_out:
            search.too_large = size
            return
        if search.best and _is_no_larger(trial, self._fitted[search.best]):
            if len(search.peaks) == 1:
                raise Refused(obstacles.OWN_BATCHES)
            search.most = search.best  # a stream has run dry
            return
        search.most = trial.rows or search.most
        size = int(min(size, search.most))
        search.peaks[size] = trial.peak_bytes
        self._fitted[size] = trial

    def _beside_old_results(self, best: int) -> int:
        """Return the size to give. The failed step's `loss`, say, is still there during the next attempt's first."""
        trials = self._trials
        if not trials.room.old_results:
            return best
        trials.needs_deletion = True
        limit = min(self._search.predict_limit(trials.room.bytes) or best, self._search.too_large - 1)
        smaller = min(best, math.ceil(WITHOUT_DELETING * math.floor(limit)))
        with suppress(Ended):
            for size in dict.fromkeys([best, smaller]):
                if trial := trials.fits_beside_old_results({"batch_size": size}):
                    trials.needs_deletion = False
                    self._fitted.setdefault(size, trial)
                    self._predicted_peaks.setdefault(size, self._search.predict_peak(size))
                    return size
        return best

    def _beside_gradients(self, size: int) -> int:
        """Return the size that leaves room for accumulated gradients, which are there during the forward pass too."""
        trial = self._fitted[size]
        gradient_bytes = trial.record.memory.bytes_of(OwnerKind.GRADIENTS) if trial.record.memory else 0
        limit = self._search.predict_limit(trial.room_bytes - gradient_bytes)
        return size if limit is None else max(1, min(size, math.floor(limit)))

    def _why_none_fits(self) -> str:
        trial = self._latest
        if trial is None:  # the user's own batch has one sample
            return f"Not even a batch of 1 fits. {_OTHER_WAYS} {FREED}"
        where = self._trials.describe_failure(trial)
        if trial.progress.has_trained and not trial.record.steps.training[-1]:
            advice = "Training fits, and evaluation does not: give its loader a smaller batch."
            return f"No training batch helps. {where} {advice} {FREED}"
        return f"Not even a batch of 1 fits. {where} {_OTHER_WAYS} {FREED}"


def _is_no_larger(trial: MemoryTrial, earlier: MemoryTrial) -> bool:
    """Whether a larger batch size has changed neither the samples in a step nor the peak."""
    return 0 < trial.progress.largest_step == earlier.progress.largest_step and trial.peak_bytes <= earlier.peak_bytes
