"""Checking the GPU's busy time by CUDA events against NVML's readings.

To CUDA events, a phase that ends with a backlog looks busy throughout. Yet the GPU may have idled through slow Python
before one large kernel came.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nbgpudiag.diagnose.samples import total_s
from nbgpudiag.record.model import COMPUTE_PHASES, Reading, Record, Stage
from nbgpudiag.record.totals import Totals, main_stage, time_weighted_mean

MIN_READ_S = 1.5  # NVML's period is up to a second, so fewer readings may all include time before the loop
LATE_SHARE = 1 / 3  # of the readings: the last ones, which surely describe the loop alone
NVML_ERROR = 0.1  # of its utilization in a run of a few seconds; a smaller gap to the CUDA events means nothing
SHORT_LOOP_NVML_RATIO = 1 / 2  # of the events' busy time; with fewer readings, only a gap this wide means anything

_STEADY_STAGES: tuple[Stage, ...] = ("training", "evaluation")


def overcounted_share(record: Record, readings: Sequence[Reading]) -> float:
    """Return the share of the loop's time that CUDA events call busy, and that NVML's `readings` show was not.

    It is 0 unless the readings are sound and clearly lower. Every doubt counts in favour of the events.
    """
    main_spans = [span for span in record.spans if span.stage == main_stage(record)]
    if record.utilization_estimated or not main_spans:
        return 0.0
    known = [reading for reading in readings if reading.utilization is not None]
    spans = [span for span in record.spans if main_spans[0].start_s <= span.start_s <= main_spans[-1].start_s]
    loop = Totals.together([Totals.of(span for span in spans if span.stage == stage) for stage in _STEADY_STAGES])

    # The readings also cover any warm-up in between, as for a recompile. The GPU may have idled through all of it.
    window_s = main_spans[-1].start_s + main_spans[-1].seconds - main_spans[0].start_s
    read_s = sum(reading.seconds for reading in known)
    steady_read_s = read_s - max(0.0, window_s - loop.seconds)
    if not loop.seconds:
        return 0.0
    if steady_read_s < MIN_READ_S:
        return _overcounted_in_short_loop(record, loop)
    if not any(reading.utilization for reading in known):  # some drivers always say 0
        return 0.0
    late = known[int((1 - LATE_SHARE) * len(known)) :]
    by_nvml = max(_mean_utilization(known) * read_s / steady_read_s, _mean_utilization(late))
    gap = sum(loop.busy.values()) / loop.seconds - by_nvml
    return gap if gap >= NVML_ERROR else 0.0


def _overcounted_in_short_loop(record: Record, loop: Totals) -> float:
    """Return `overcounted_share` for a loop with too few readings of its own.

    NVML's figure for the whole run counts only as far as the stack samples show work on the CPU to explain it.
    """
    if not record.gpu_utilization:
        return 0.0
    by_events_s = sum(loop.busy.values())
    by_nvml_s = record.gpu_utilization * record.wall_s
    if by_nvml_s > SHORT_LOOP_NVML_RATIO * by_events_s:
        return 0.0
    steady = [sample for sample in record.samples if sample.stage in _STEADY_STAGES and not sample.worker]
    on_host_s = total_s(sample for sample in steady if sample.phase in COMPUTE_PHASES and sample.operands == "host")
    gap = min(on_host_s, by_events_s - by_nvml_s) / loop.seconds
    return gap if gap >= NVML_ERROR else 0.0


def without_overcount(record: Record, stage: Stage, totals: Totals, share: float) -> Totals:
    """Return a stage's totals, with this `share` of its time taken from the busy seconds of its compute phases.

    The GPU can have idled only while the host worked, so each phase gives in proportion to its stack samples.
    """
    if not share:
        return totals
    host_s = dict.fromkeys(COMPUTE_PHASES, 0.0)
    for sample in record.samples:
        if sample.stage == stage and sample.phase in host_s and not sample.worker:
            host_s[sample.phase] += sample.seconds
    doubtful_s = {phase: min(totals.busy[phase], max(0.0, host_s[phase] - totals.idle_s(phase))) for phase in host_s}

    busy = dict(totals.busy)
    left_s = _take_in_proportion(busy, doubtful_s, share * totals.seconds)
    _take_in_proportion(busy, {phase: busy[phase] for phase in COMPUTE_PHASES}, left_s)
    return replace(totals, busy=busy)


def _take_in_proportion(busy: dict[str, float], most_s: dict[str, float], wanted_s: float) -> float:
    """Lower `busy` by `wanted_s`, and no phase by more than its `most_s`. Returns the seconds that did not fit."""
    room_s = sum(most_s.values())
    taken_s = min(wanted_s, room_s)
    if taken_s > 0:
        for phase, seconds in most_s.items():
            busy[phase] -= seconds * taken_s / room_s
    return wanted_s - taken_s


def _mean_utilization(readings: Sequence[Reading]) -> float:
    return time_weighted_mean(readings, "utilization") or 0.0
