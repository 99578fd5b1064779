"""Tune: a greedy search over short reruns, in the order of predicted gain, and then a fair comparison of its winner."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Experiment, Report
from nbgpudiag.record.speedups import times
from nbgpudiag.record.units import counted
from nbgpudiag.sandbox.deadline import Deadline, Watcher
from nbgpudiag.sandbox.exceptions import Crashed, Ended, Refused, StoppedByUser
from nbgpudiag.sandbox.sandbox import Sandbox
from nbgpudiag.whatif import time_limit
from nbgpudiag.whatif.changes import ALL, Change, Changes, check_allowed, label, obstacle, predict, selected
from nbgpudiag.whatif.changes.base import SearchState
from nbgpudiag.whatif.experiment import compare
from nbgpudiag.whatif.failures import Failed, without_result
from nbgpudiag.whatif.keep_check import spare_variables
from nbgpudiag.whatif.obstacles import Found
from nbgpudiag.whatif.offers import refusal
from nbgpudiag.whatif.same_results import compare_results
from nbgpudiag.whatif.start import Start
from nbgpudiag.whatif.trials import Trial, TrialRunner, mean_throughput

COMPARISON_SHARE = 0.35  # of the time that is left once the sandbox is ready, kept for the final comparison
PLANNED_TRIALS = 14  # the search's time is divided among this many reruns: about seven settings, each seen twice
SHORTEST_TRIAL_S = 0.5  # enough for warm-up and a few steps
MOST_SWEEPS = 3  # over all of the changes: workers, then what needs workers, then workers again
WORTHWHILE = 1.04  # a step of the search must gain this much, or the simpler setting stays
SURE = 1.25  # a larger difference needs no second rerun
# A setting is dropped if its speed against the best is below these after one, two and three reruns. One rerun is noisy.
HOPELESS = (0.9, 1.0, 1.0)


def tune(
    report: Report, start: Start | None, seconds: float, allow: str | Iterable[str], watcher: Watcher
) -> Experiment:
    """Search for the fastest settings within `seconds`. Raises ValueError for a bad `seconds` or `allow`."""
    deadline = Deadline(time_limit.check(seconds), watcher)
    allowed = check_allowed(allow)
    record = report.record
    blank = Experiment({}, "refused", label="Tune", seconds=deadline.seconds)
    if reason := refusal(record, start, {}):
        return replace(blank, reason=reason)
    assert start
    search = None
    try:
        with Sandbox(record, start, deadline, spare=spare_variables(report, start, None), workers=True) as sandbox:
            sandbox.prepare()
            runner = TrialRunner(report, sandbox)
            comparison_s = COMPARISON_SHARE * deadline.left_s
            search = _Search(runner, allowed, start.obstacles, comparison_s)
            best = search.run()
            if not best:
                reason = " ".join([_nothing_found(search, allowed), *sandbox.notes()])
                return replace(blank, verdict="no-difference" if search.complete else "undecided", reason=reason)
            unchanged = replace(blank, verdict="undecided")
            blank = _with_changes(blank, record, best)
            result = compare(runner, blank, comparison_s)
            if result.same_results is False and best.keys().isdisjoint(allowed):
                return replace(unchanged, reason=f"{_tried(search)} {_left_out(label(record, best))}")
            return replace(result, reason=f"{_tried(search)} {result.reason or ''}".strip())
    except Exception as error:
        if isinstance(error, Ended) and search and search.best:
            unconfirmed = without_result(_with_changes(blank, record, search.best), error)
            return replace(unconfirmed, reason=_best_so_far(search, error))
        return without_result(blank, error)


def _with_changes(blank: Experiment, record: Record, changes: dict[str, Any]) -> Experiment:
    return replace(blank, changes=changes, label=f"Tune: {label(record, changes)}", predicted=predict(record, changes))


def _best_so_far(search: _Search, error: Ended) -> str:
    """The search's own figure is no `speedup`: it has no interval, and the best of several tends to be a lucky one."""
    ending = "Stopped early" if isinstance(error, StoppedByUser) else "The time ran out"
    return (
        f"{ending}. This was the best so far: about {times(search.gain)} in short reruns, which is not confirmed. "
        "Measure longer, or pass its `changes` to `what_if`, to confirm it and get the code."
    )


def _tried(search: _Search) -> str:
    ending = "" if search.complete else " before the time ran out"
    tried = f"Tried {counted(search.tried, 'setting')}{ending}."
    return " ".join([tried, *map(_left_out, search.altering)])


def _left_out(setting: str) -> str:
    return f"Left out, since it alters the results: {setting}."


def _nothing_found(search: _Search, allowed: tuple[str, ...]) -> str:
    text = f"{_tried(search)} None was faster." if search.tried else "No setting that Tune tries applies here."
    if search.altering:
        text = f"{_tried(search)} No other was faster."
    if not allowed:
        text += " allow=('batch_size', 'precision') also tries changes that alter the results."
    return text


class _Search:
    """Tries one change at a time on top of the best so far, and keeps it if it is faster and has the same results."""

    def __init__(
        self, runner: TrialRunner, allowed: tuple[str, ...], loader_obstacles: dict[str, Found], reserved_s: float
    ) -> None:
        """It leaves `reserved_s` of the sandbox's time unused."""
        self.best: dict[str, Any] = {}  # the fastest changes so far
        self.complete = True  # false if the time ran out
        self.altering: list[str] = []  # the labels of the changes that were faster, but altered the results
        self._runner = runner
        self._allowed = allowed
        self._record = runner.record
        self._loader_obstacles = loader_obstacles
        self._changes = [change for change in ALL if not change.opt_in or change.key in allowed]
        self._deadline = runner.sandbox.deadline
        self._reserved_s = reserved_s
        self._most_s = max(SHORTEST_TRIAL_S, (self._deadline.left_s - reserved_s) / PLANNED_TRIALS)
        self._last_trial_s = 0.0
        self._trials: dict[str, list[Trial]] = {}

    @property
    def tried(self) -> int:
        """How many settings were tried, besides the baseline."""
        return len(self._trials) - 1

    @property
    def gain(self) -> float:
        """The speed of `best` as a multiple of the baseline's."""
        return mean_throughput(self._trials[_key(self.best)]) / mean_throughput(self._trials[_key({})])

    def run(self) -> dict[str, Any]:
        """Return the fastest changes found, which may be none.

        It sweeps again while that helps: workers that were of no use may pay once they persist, and so on.
        """
        self._throughput({}, reruns=1)
        for _ in range(MOST_SWEEPS):
            improved = False
            for candidate in self._candidates():
                if self.tried and not self._has_time_for(trials=1):
                    self.complete = False
                    return self.best
                if self._beats_best(candidate) and self._keeps_results(candidate):
                    self.best = candidate
                    improved = True
            if not improved:
                break
        return self.best

    def _state(self) -> SearchState:
        return SearchState(
            record=self._record,
            best=self.best,
            waits_for_files=self._runner.waits_for_files,
            whole_passes=self._runner.whole_passes,
            predict=partial(predict, self._record),
            left_s=self._deadline.left_s - self._reserved_s,
        )

    def _candidates(self) -> Iterator[dict[str, Any]]:
        """Yield one sweep's untried settings. Each builds on the best at the moment when it is asked for."""
        for change in self._in_order_of_gain():
            for value in change.candidates(self._state()):
                candidate = self._simplified({**self.best, change.key: value})
                if _key(candidate) in self._trials:
                    continue
                if not obstacle(self._record, candidate, self._loader_obstacles):
                    yield candidate

    def _in_order_of_gain(self) -> list[Change]:
        gains = {}
        for change in self._changes:
            if values := change.candidates(self._state()):
                gains[change] = predict(self._record, {**self.best, change.key: values[0]}) or 1.0
        return sorted(gains, key=lambda change: (change.tuned_first, gains[change]), reverse=True)

    def _simplified(self, candidate: Changes) -> dict[str, Any]:
        """Return the candidate as its changes adjust it, without those that change nothing."""
        for change, _ in selected(candidate):
            candidate = change.adjust_candidate(candidate, self._state())
        idle = {change.key for change, value in selected(candidate) if change.changes_nothing(value, self._record)}
        return {key: value for key, value in candidate.items() if key not in idle}

    def _beats_best(self, candidate: Changes) -> bool:
        try:
            for reruns, hopeless in enumerate(HOPELESS, start=1):
                ratio = self._throughput(candidate, reruns) / self._throughput(self.best, reruns)
                if ratio < hopeless or ratio > SURE or not self._has_time_for(trials=2):
                    break
        except (Refused, Failed, Crashed):  # out of memory, say; the baseline has run, so the fault is this setting's
            return False
        is_simpler = len(candidate) < len(self.best)
        return ratio > (1.0 if is_simpler else WORTHWHILE)

    def _keeps_results(self, candidate: Changes) -> bool:
        """A change that `allow` names may alter the losses of the best so far, unless it makes them NaN."""
        added = {key: value for key, value in candidate.items() if self.best.get(key) != value}
        best_trials = self._trials[_key(self.best)]
        agreement = compare_results(self._runner, self.best, best_trials, candidate, self._trials[_key(candidate)])
        is_allowed = not added.keys().isdisjoint(self._allowed)
        if agreement.diverges or (agreement.same is False and not is_allowed):
            self.altering.append(label(self._record, added))
            return False
        return True

    def _has_time_for(self, trials: int) -> bool:
        return trials * self._last_trial_s <= self._deadline.left_s - self._reserved_s

    def _throughput(self, changes: Changes, reruns: int) -> float:
        """Return the mean samples per second with these changes, after at least this many reruns."""
        trials = self._trials.setdefault(_key(changes), [])
        while len(trials) < reruns:
            self._deadline.announce(f"Tuning: {label(self._record, changes) if changes else 'as it is'}")
            trials.append(self._runner.trial(changes, self._most_s))
            self._last_trial_s = trials[-1].seconds
        return mean_throughput(trials)


def _key(changes: Changes) -> str:
    return repr(sorted(changes.items()))
