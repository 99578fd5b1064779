"""How far two runs can differ with no real change. Margins are in logarithms of the speed-up."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from nbgpudiag.comparing.conditions import GPU_SHARED, GPU_THROTTLED
from nbgpudiag.comparing.differences import is_edited
from nbgpudiag.comparing.noise import Spread
from nbgpudiag.comparing.pace import Pace

# Student's t for 95 %, by degrees of freedom. A what-if's is wider only because it is looked at after every round.
_STUDENT_T = (
    12.71,
    4.30,
    3.18,
    2.78,
    2.57,
    2.45,
    2.36,
    2.31,
    2.26,
    2.23,
    2.20,
    2.18,
    2.16,
    2.14,
    2.13,
    2.12,
    2.11,
    2.10,
)

# A machine drifts between two runs in ways that neither run's steps show. `make comparisons` checks these values.
GPU_DRIFT = 0.02  # of the time in which the GPU's clock sets the pace
UNSTEADY_GPU_DRIFT = 0.1  # the same for a card that is shared or throttled
HOST_DRIFT = 0.07  # of the rest, which depends on the CPU's clock, its caches and the layout of memory
CROWDED_DRIFT = 0.25  # times the share of the time in the queue for a core: neighbours also take caches and clock
SHORT_S = 1.0  # a shorter run may fall wholly within one good or bad moment, so its drift is larger
MAX_SHORT_RUN_FACTOR = 3.0  # by this factor at most
PROFILER_SLOWDOWN = 1.0  # torch.profiler can double the host's part of a step
COLD_READ_COST = 1.5  # times the wait for a file: the system also spends CPU time on filling its cache
AMBIGUOUS_PART = 0.5  # of a change that an edit and a warm cache could each explain
MAX_EXPLAINED_SHARE = 0.999  # of a run's time, by one cause; it keeps the bounds finite


class Doubt(NamedTuple):
    """Something other than the code that may explain a part of the change."""

    cause: str
    gain: float  # the logarithm of the speed-up that it may have given; negative for a loss


def sampling_margin(parts: list[tuple[Spread, float]]) -> float:
    """Combine errors, each with the seconds of the run that it is an error of, by Welch's rule."""
    variances = [(spread.seconds / whole_s) ** 2 for spread, whole_s in parts]
    if not any(variances):
        return 0.0
    total = sum(variances)
    degrees = 1 / sum((variance / total) ** 2 / spread.degrees for variance, (spread, _) in zip(variances, parts))
    student_t = _STUDENT_T[min(round(degrees), len(_STUDENT_T)) - 1]
    return math.sqrt(total) * student_t


def margin(before: Pace, after: Pace, sampling: float) -> float:
    """Return the whole margin. A quiet machine's drift is mostly in the steps' own spread; a neighbour's adds to it."""
    neighbours = CROWDED_DRIFT * max(before.crowding, after.crowding)
    return max(math.hypot(sampling, neighbours), drift_margin(before, after))


def drift_margin(before: Pace, after: Pace) -> float:
    """Return the least margin between any two such runs, however even their steps."""
    return math.hypot(_drift(before), _drift(after)) / math.sqrt(2)


def _drift(pace: Pace) -> float:
    is_unsteady = "yes" in (pace.conditions.get(GPU_SHARED), pace.conditions.get(GPU_THROTTLED))
    on_gpu = UNSTEADY_GPU_DRIFT if is_unsteady else GPU_DRIFT
    on_host = HOST_DRIFT + CROWDED_DRIFT * pace.queued_share
    shortness = min(MAX_SHORT_RUN_FACTOR, max(1.0, math.sqrt(SHORT_S / pace.main.seconds)))
    return shortness * (pace.gpu_share * on_gpu + (1 - pace.gpu_share) * on_host)


def list_doubts(before: Pace, after: Pace, *, before_s: float, once_shares: tuple[float, float]) -> Iterator[Doubt]:
    """Yield each cause besides the code that may have changed the speed, with the gain that it may have given.

    `before_s` is all of the time that counts in the earlier run, and `once_shares` each run's one-off part.
    """
    yield Doubt("other processes' load", _gain_without(before.crowding) - _gain_without(after.crowding))
    yield Doubt("a change in the CPU's own speed", _cpu_speed_gain(before, after))
    yield Doubt("pauses that the shorter run missed", _missed_pauses(before, after) - _missed_pauses(after, before))
    yield Doubt("a warm file cache", _file_cache_gain(before, after, before_s))

    # What happens once has no spread, and its first time in a process also pays for caches of all kinds.
    part = 1.0 if is_edited(before, after) is False else AMBIGUOUS_PART
    yield Doubt("work that is done once", part * (_gain_without(once_shares[0]) - _gain_without(once_shares[1])))

    if before.from_trace != after.from_trace:
        traced = before if before.from_trace else after
        slowdown = math.log1p(PROFILER_SLOWDOWN * (1 - traced.gpu_share))
        yield Doubt("the profiler's own cost", slowdown if before.from_trace else -slowdown)


def extend_if_main(doubt: Doubt, gain: float) -> Doubt:
    """Return the doubt, enlarged to all of `gain` if it explains more than half of that.

    For a cell whose text is the same: a cause that explains most of the change may well explain all of it.
    """
    is_main = doubt.gain * gain > 0 and abs(gain) / 2 < abs(doubt.gain) < abs(gain)
    return Doubt(doubt.cause, gain) if is_main else doubt


def _gain_without(share: float) -> float:
    """Return the logarithm of the speed-up from removing this share of a run's time."""
    return -math.log(1 - min(MAX_EXPLAINED_SHARE, share))


def _cpu_speed_gain(before: Pace, after: Pace) -> float:
    if not before.cpu_speed or not after.cpu_speed:
        return 0.0
    return max(before.cpu_share, after.cpu_share) * math.log(after.cpu_speed / before.cpu_speed)


def _missed_pauses(pace: Pace, other: Pace) -> float:
    """Return what a run's scheduled pauses cost it, if the other run ended before the first of them was due."""
    noise = pace.main_noise
    if not noise.pauses or other.all_samples * noise.pauses > pace.all_samples:
        return 0.0
    return _gain_without(noise.pause_s / pace.main.seconds)


def _file_cache_gain(before: Pace, after: Pace, before_s: float) -> float:
    """Return the gain if all of the waiting for files that has gone was due to the system's cache."""
    if not before.storage or (after.storage and after.storage.mount != before.storage.mount):
        return 0.0
    gone_share = 0.0
    if before.file_wait_s:
        gone_share = 1 - _wait_for_each_sample_s(after) / _wait_for_each_sample_s(before)
    gone_s = max(0.0, gone_share) * before.file_wait_s * before.main.steps
    saved_s = min(COLD_READ_COST * gone_s, before.main.phases["data"])
    if before.first_pass_s is not None:  # its later passes had the cache already
        saved_s = min(saved_s, before.first_pass_s)
    gain = _gain_without(saved_s / before_s)
    # A network drive asks its server at each open, cached or not. So after an edit, the cache is not the whole cause.
    return gain * AMBIGUOUS_PART if before.storage.remote and is_edited(before, after) else gain


def _wait_for_each_sample_s(pace: Pace) -> float:
    """Return a sample's wait for files, summed over the workers, since more workers do not make a file come sooner."""
    return pace.file_wait_s * max(1, pace.workers) / (pace.batch_size or 1)
