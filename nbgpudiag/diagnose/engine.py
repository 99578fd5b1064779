"""Running the rules, and putting what they find in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nbgpudiag.diagnose import kernels
from nbgpudiag.diagnose.context import CROWDED, Context, top_line
from nbgpudiag.diagnose.rules import device, host, loading, mistakes, straggler, trends
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Finding
from nbgpudiag.record.totals import whole
from nbgpudiag.record.units import counted, duration, percent
from nbgpudiag.record.vocabulary import FindingKind

Rule = Callable[[Context], Finding | None]

MAJOR = 0.2  # of the time: a fix gains 1.25 times or more, which a person notices
MINOR = 0.1  # shown only beside a major cause
BUSY = 0.6  # a GPU that works less than this is not called the limit while any cause is left
MIN_STEPS, FEW_STEPS, MIN_SECONDS = 3, 12, 0.25  # a dozen steps, or three that take a while

_MISTAKES: tuple[Rule, ...] = (mistakes.gpu_unused, mistakes.unused_batch, mistakes.debug_mode)
_TRENDS: tuple[Rule, ...] = (trends.slowdown, trends.memory_growth)
_CAUSES: tuple[Rule, ...] = (
    loading.cpu_limit,
    loading.waiting_for_data,
    loading.worker_restarts,
    device.slow_transfer,
    device.sync_stall,
    device.launch_bound,
    device.shared_gpu,
    device.throttled,
    host.host_code,
    kernels.unplaced_host_code,
    straggler.communication,
)
# Where two findings claim the same time, the deeper cause leads: too few cores over whatever runs slowly on
# them, and slow host work over the .item() that fails to hide it.
_WEIGHTS = {"cpu-limit": 1.6, "sync-stall": 0.8}


def diagnose(record: Record) -> list[Finding]:
    """Most important first, and never empty. A rule that fails abstains, and the first finding says so."""
    case, remarks = Context(record), list[str]()

    def apply(*rules: Rule) -> list[Finding]:
        found = []
        for rule in rules:
            try:
                found.append(rule(case))
            except Exception as error:
                remarks.append(
                    f" The check {getattr(rule, 'func', rule).__name__} failed ({type(error).__name__}: {error})."
                )
        return [finding for finding in found if finding]

    found = apply(*_MISTAKES)
    if excuse := _too_little(case):
        found.append(excuse)
    else:
        found += apply(partial(straggler.straggler, diagnose=diagnose), *_TRENDS)
        causes = [finding for finding in apply(host.evaluation) if (finding.share or 0.0) >= MAJOR]
        if causes:
            case.leave_out_evaluation()
        found += _rank(case, causes + apply(*_CAUSES), bool(found))
        if not found and not remarks:
            found = apply(device.healthy)
        found = sorted(found + apply(host.outside_loop), key=lambda f: f.id in ("gpu-bound", "cpu-bound"))
    queued = (record.machine.queued_s or 0.0) / record.wall_s if record.wall_s else 0.0
    if queued > CROWDED and all(finding.id != "cpu-limit" for finding in found):
        remarks.append(f" The loop also queued for a core {percent(queued)} of the time: the machine is crowded.")
    found = found or [
        Finding(FindingKind.TOO_SHORT, "This run could not be judged", "", "Please report this as a bug.")
    ]
    return [replace(found[0], evidence=found[0].evidence + "".join(remarks)), *found[1:]]


def _rank(case: Context, causes: list[Finding], troubled: bool) -> list[Finding]:
    causes = [cause for cause in causes if (cause.share or 0.0) >= MINOR or cause.id == "shared-gpu"]
    causes.sort(key=lambda cause: -(cause.share or 0.0) * _WEIGHTS.get(cause.id, 1.0))
    major = any((cause.share or 0.0) >= MAJOR or cause.id in ("shared-gpu", "throttled") for cause in causes)
    return causes if major or troubled or (case.record.on_gpu and case.busy < BUSY) else []


def _too_little(case: Context) -> Finding | None:
    record, loop = case.record, case.loop
    steps, line = whole(record).steps, top_line(sample for sample in record.samples if not sample.worker)
    if not steps and record.outcome == "running":
        return Finding(FindingKind.NO_TRAINING, "Waiting for the first step", "No step has ended yet.", "", None, line)
    if not steps:
        return Finding(
            FindingKind.NO_TRAINING,
            "No training loop was seen",
            f"In {duration(record.wall_s)} no model was run and no backward pass was made.",
            "Profile the cell that runs the loop. The lines show where this one's time went.",
            None,
            line,
        )
    if record.from_trace:
        return kernels.beyond_trace(case)
    if (kind := (record.model.device or "cpu").partition(":")[0]) not in ("cpu", "cuda"):
        evidence = f"The model is on {kind}, whose work cannot be timed: the phases show only where Python waited."
        return Finding(
            FindingKind.TOO_SHORT, "Too little was measured to judge", evidence, "See the time by line.", None, line
        )
    if loop.steps < MIN_STEPS or (loop.steps < FEW_STEPS and loop.seconds < MIN_SECONDS):
        running = record.outcome == "running"
        return Finding(
            FindingKind.TOO_SHORT,
            "Measuring the first steps" if running else "The run is too short to judge",
            f"{counted(steps, 'step')} in {duration(record.wall_s)}, of which the first are warm-up.",
            "" if running else "Let it run for at least 20 steps, or a few seconds.",
            None,
            line,
        )
    return None
