"""What besides their speed differs between two runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from nbgpudiag.comparing.pace import Pace
from nbgpudiag.record.comparison import BATCH_SIZE, SET_UP, Difference
from nbgpudiag.record.speedups import times
from nbgpudiag.record.units import counted, duration, percent

BATCH_TOLERANCE = 0.1  # an epoch's last, smaller batch moves the mean
LENGTH_TOLERANCE = 0.02  # the same data in larger batches may drop a few more samples
CROWDING_GAP = 0.05  # every shared machine takes a little
CPU_SPEED_GAP = 0.1  # a relative change in the cores' speed, from which it is listed
# A time is listed if it changed by both of these.
TIME_RATIO = 1.5
TIME_SHARE = 0.1  # of the longer loop


def list_differences(before: Pace, after: Pace) -> tuple[Difference, ...]:
    """Return the differences. What only one of the runs tells is not one."""
    conditions = [
        Difference(name, old, after.conditions[name])
        for name, old in before.conditions.items()
        if after.conditions.get(name, old) != old
    ]
    if not before.is_measured or not after.is_measured:
        return (*_compare_text(before, after), *conditions)
    return (*_compare_text(before, after), *conditions, *_compare_work(before, after), *_compare_times(before, after))


def is_edited(before: Pace, after: Pace) -> bool | None:
    """Return whether the cells' texts differ, or None unless both runs are of cells."""
    if not before.cell or not after.cell:
        return None
    return before.cell.line_digests != after.cell.line_digests


def have_same_batch(before: Pace, after: Pace) -> bool:
    """Return False only if both batch sizes are known, and differ."""
    if not before.batch_size or not after.batch_size:
        return True
    return abs(after.batch_size / before.batch_size - 1) <= BATCH_TOLERANCE


def have_same_length(before: Pace, after: Pace) -> bool:
    """Return whether both runs trained on as many samples, and ended in the same way."""
    is_as_long = abs(after.all_samples - before.all_samples) <= LENGTH_TOLERANCE * before.all_samples
    return bool(before.all_samples) and is_as_long and before.outcome == after.outcome


def _compare_text(before: Pace, after: Pace) -> Iterator[Difference]:
    if before.cell and after.cell and is_edited(before, after):
        old = Counter(before.cell.line_digests)
        new = Counter(after.cell.line_digests)
        now = f"{counted(new.total(), 'line')}: {(new - old).total()} new, {(old - new).total()} gone"
        yield Difference("Cell's text", counted(old.total(), "line"), now)


def _compare_work(before: Pace, after: Pace) -> Iterator[Difference]:
    if not have_same_batch(before, after):
        yield Difference(BATCH_SIZE, f"{before.batch_size:,}", f"{after.batch_size:,}")
    if before.outcome != after.outcome:
        yield Difference("Ending", before.outcome, after.outcome)
    if before.main.steps != after.main.steps and not have_same_length(before, after):
        yield Difference("Steady steps", f"{before.main.steps:,}", f"{after.main.steps:,}")


def _compare_times(before: Pace, after: Pace) -> Iterator[Difference]:
    if abs(after.crowding - before.crowding) >= CROWDING_GAP and not before.from_trace and not after.from_trace:
        yield Difference("Load: held up by other processes", percent(before.crowding), percent(after.crowding))
    if before.cpu_speed and after.cpu_speed and abs(after.cpu_speed / before.cpu_speed - 1) >= CPU_SPEED_GAP:
        yield Difference("CPU's own speed", times(1), times(after.cpu_speed / before.cpu_speed))
    loop_s = max(before.main.seconds, after.main.seconds)
    step_s = max(before.main.step_s or 0.0, after.main.step_s or 0.0)
    durations = {
        "File cache: a step's wait for files": (before.file_wait_s, after.file_wait_s, step_s),
        SET_UP: (before.before_loop_s, after.before_loop_s, loop_s),
    }
    for what, (old_s, new_s, whole_s) in durations.items():
        if max(old_s, new_s) > TIME_RATIO * min(old_s, new_s) and abs(new_s - old_s) > TIME_SHARE * whole_s:
            yield Difference(what, duration(old_s), duration(new_s))
