"""How long a click may take. The limit is stated beforehand, and is hard."""

from __future__ import annotations

import math

from nbgpudiag.diagnose.sizing import preamble_s
from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import steady, whole
from nbgpudiag.sandbox import plan
from nbgpudiag.whatif.changes import Changes, reads_local_copy, selected, step_growth
from nbgpudiag.whatif.start import Start

CLICK_S = 25.0  # for any cell that needs no more: a process's start and a few rounds, while the user waits
TUNE_S = 60.0  # for such a cell: about seven settings, and then a comparison about as long as a click's
FIT_CLICKS = 2.4  # a minute for such a cell: about eight reruns, of which the last are as large as the GPU allows
LEAST_ROUNDS = 2  # so that a spread between rounds can show
CHECKS = 1  # the rerun of the code to keep
STEPS_A_RERUN = 5  # two of warm-up, two that are timed, and one whose start ends the last of those
SHORTEST_RERUN_S = 1.0  # warm-up, the timed window, and making and dropping a copy
SLOW_DRIVE_BYTES_PER_S = 1e7  # a busy network drive; on a quicker one, the what-if ends before its limit
ROUNDED_TO_S = 5  # the limit is shown to the user, and rests on rough estimates


def check(seconds: object) -> float:
    """Raises ValueError unless `seconds` can be a time limit."""
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a number above 0, not {seconds!r}.")
    return float(seconds)


def for_reruns(record: Record, start: Start, reruns: int, steps: float) -> float:
    """The limit for this many reruns, each as long as `steps` of the profiled run's steps."""
    costs = plan.costs(record, start)
    step_s = steady(record).step_s or whole(record).step_s or 0.0
    rerun_s = costs.each_s + preamble_s(record) + max(SHORTEST_RERUN_S, steps * step_s)
    needed_s = costs.startup_s + reruns * rerun_s
    return max(CLICK_S, ROUNDED_TO_S * math.ceil(needed_s / ROUNDED_TO_S))


def for_what_if(record: Record, start: Start, growth: float) -> float:
    """`growth` is how many times longer a step may get with the change."""
    changed = LEAST_ROUNDS + CHECKS
    reruns = LEAST_ROUNDS + changed
    mean_growth = (LEAST_ROUNDS + changed * max(1.0, growth)) / reruns
    return for_reruns(record, start, reruns=reruns, steps=STEPS_A_RERUN * mean_growth)


def for_changes(record: Record, start: Start, changes: Changes) -> float:
    """The limit of a what-if with these changes. A file is copied whole, however little of it the loop reads."""
    seconds = for_what_if(record, start, step_growth(record, changes))
    file_bytes = record.storage and record.storage.largest_file_bytes
    if file_bytes and reads_local_copy(changes):
        seconds += ROUNDED_TO_S * round(file_bytes / SLOW_DRIVE_BYTES_PER_S / ROUNDED_TO_S)
    return seconds + sum(change.extra_s(value, record) for change, value in selected(changes))


def for_tune(record: Record, start: Start) -> float:
    """What the button gives Tune."""
    return TUNE_S * for_what_if(record, start, growth=1.0) / CLICK_S


def for_fitting(record: Record, start: Start) -> float:
    """For What fits, and for a what-if after the cell ran out of memory. They end as soon as they have the answer."""
    return FIT_CLICKS * for_what_if(record, start, growth=1.0)
