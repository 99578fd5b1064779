"""What keeps the GPU from its work once the data is there, and the verdicts for a healthy loop."""

from __future__ import annotations

from nbgpudiag.diagnose.context import MANY_CALLS, Context, by_line, seconds_of, top_line
from nbgpudiag.diagnose.rules.host import own_work_s, within_model_s
from nbgpudiag.record.model import COMPUTE_PHASES
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, number, percent, size
from nbgpudiag.record.vocabulary import FindingKind

OUTRUN = 0.35  # of the computing phases with the GPU idle; at least this is what a larger batch can win back
NEIGHBOUR_LOAD = 0.15  # a desktop or an idle notebook stays below
_SHOWN_AS = {
    "__bool__": "testing a tensor",
    "__float__": "float()",
    "__int__": "int()",
    "__repr__": "printing a tensor",
}


def _a_step(case: Context, total: float) -> float:
    return total / max(1, case.loop.steps)


def slow_transfer(case: Context) -> Finding | None:
    calls, seconds = case.calls("transfer"), case.judged.phases["transfer"]
    if not case.record.on_gpu or not seconds:
        return None
    count, moved = (_a_step(case, sum(getattr(call, name) for call in calls)) for name in ("count", "bytes"))
    pageable = sum(call.pageable_bytes for call in calls) > sum(call.bytes for call in calls) / 2
    if calls and count < MANY_CALLS and moved < 1 << 18:  # the fixed cost of any call: too little work a step
        return None
    command, evidence = None, f"Copying takes {duration(case.per_step(seconds))} a step"
    evidence += f", for {size(moved)} in {counted(round(count), 'call')}" if moved else ""
    advice = "Copy less: keep data that is used again on the GPU, or send it in a smaller type and convert it there."
    if count >= MANY_CALLS:
        advice = "Join the pieces into one tensor and copy that, and move once whatever does not change."
    elif pageable:
        evidence += ", from ordinary (pageable) memory, which is slower and makes Python wait"
        advice, command = (
            f"Use pinned memory with non-blocking copies. {advice}",
            ("DataLoader(..., pin_memory=True)\nx = x.to(device, non_blocking=True)" if case.loader else None),
        )
    worst = max(calls, key=lambda call: call.bytes + call.count * 1e5, default=None)  # a call costs what 100 KB does
    title = f"Copying data to the GPU takes {percent(case.share(seconds))} of the time"
    return Finding(
        FindingKind.SLOW_TRANSFER,
        title,
        evidence + ".",
        advice,
        case.share(seconds),
        worst.location if worst else None,
        command,
    )


def _overlap_s(case: Context) -> float:
    """What Python could have done ahead, had it not been made to wait for the GPU."""
    return sum(call.blocked_s for call in case.calls("sync"))


def sync_stall(case: Context) -> Finding | None:
    """Waiting for real work costs nothing. What costs is the idle GPU while Python catches up afterwards."""
    calls = case.calls("sync")
    if not case.record.on_gpu or not calls:
        return None
    count = _a_step(case, sum(call.count for call in calls))
    own_s, between_s = case.idle_s("sync"), case.idle_s("other")
    if count >= MANY_CALLS:  # the indexing and adding between the calls goes with them
        lines = {call.location for call in calls}
        others = [sample for sample in case.samples if sample.phase == "other"]
        on_lines = seconds_of(sample for sample in others if sample.location in lines) / (seconds_of(others) or 1.0)
        own_s, between_s = own_s + on_lines * between_s, (1 - on_lines) * between_s
    loading_s = 0.0 if case.loader and case.loader.num_workers else case.idle_s("data")  # workers run ahead anyway
    idle_s = own_s + min(_overlap_s(case), between_s + loading_s + case.idle_s(*COMPUTE_PHASES))
    worst = max(calls, key=lambda call: call.host_s)
    name = _SHOWN_AS.get(worst.name, f"{worst.name}()" if worst.name == "synchronize" else f".{worst.name}()")
    often = "once" if round(count, 1) == 1 else counted(round(count, 1), "time")
    return Finding(
        FindingKind.SYNC_STALL,
        f"Reading results back from the GPU leaves it idle {percent(case.share(idle_s))} of the time",
        f"Python stops to wait for the GPU {often} a step, mostly in {name}. "
        f"Each time the GPU runs out of work: {duration(case.per_step(idle_s))} a step in all.",
        "Keep running sums and counts as tensors on the GPU, work on whole batches, "
        "and call .item(), .cpu() or print only once in many steps.",
        case.share(idle_s),
        worst.location,
        "total += loss.detach()  # and total.item() after the loop",
    )


def launch_bound(case: Context) -> Finding | None:
    computing_s = sum(case.judged.phases[phase] for phase in COMPUTE_PHASES)
    idle_s = case.idle_s(*COMPUTE_PHASES) - within_model_s(case)
    idle_s -= min(idle_s, _overlap_s(case))
    if not case.record.on_gpu or not computing_s or idle_s < OUTRUN * computing_s:
        return None
    idle_s += max(0.0, case.idle_s("other") - own_work_s(case))  # a trainer's bookkeeping is a fixed cost too
    batch, parameters = case.batch_size, case.record.model.parameters
    evidence = f"A step takes {duration(case.judged.step_s)}" + (f" for {counted(batch, 'sample')}" if batch else "")
    evidence += ", and the GPU finishes each operation before Python has sent the next."
    if not case.record.utilization_estimated:
        evidence += f" It is busy {percent(case.busy)} of the time."
    advice = (
        "Use a larger batch, which changes the optimization, "
        "and replace Python loops in the model by operations on whole tensors."
    )
    if parameters and parameters < 1e6:
        advice += f" With only {number(parameters)} parameters, this model may be as fast on the CPU."
    forward = [sample for sample in case.samples if sample.phase == "forward"]
    lines = by_line(forward)
    stands_out = lines and lines[0][1] > case.judged.seconds / 5
    return Finding(
        FindingKind.LAUNCH_BOUND,
        f"Each step is too little work for the GPU, which waits {percent(case.share(idle_s))} of the time for Python",
        evidence,
        advice,
        case.share(idle_s),
        (top_line(forward) if stands_out else None) or case.record.model.called_at,
    )


def shared_gpu(case: Context) -> Finding | None:
    card = case.card
    if not card or (card.other_load or 0.0) < NEIGHBOUR_LOAD:
        return None
    others = "another process" if card.other_processes == 1 else f"{card.other_processes} other processes"
    return Finding(
        FindingKind.SHARED_GPU,
        f"Another process keeps this GPU {percent(card.other_load)} busy",
        f"{card.name} is also used by {others}, and your work has to take turns with that.",
        "Run nvidia-smi to see who it is. If it is another notebook of yours, shut its kernel down; "
        "otherwise use a free card.",
        (card.other_load or 0.0) * case.loop.share(*COMPUTE_PHASES),
        command="nvidia-smi",
    )


def throttled(case: Context) -> Finding | None:
    slowed, clock = case.mean_reading("throttled"), case.mean_reading("clock_mhz")
    top = case.card and case.card.max_clock_mhz
    if not slowed or slowed < 0.5 or not clock or not top:
        return None
    heat = case.mean_reading("temperature_c")
    return Finding(
        FindingKind.THROTTLED,
        f"Heat or a power limit slows the GPU to {percent(clock / top)} of its top speed",
        f"It ran at {number(clock)} of {number(top)} MHz{f' and {number(heat)} °C' if heat else ''}, "
        f"and reported slowing itself down in {percent(slowed)} of the readings.",
        "Your code is not the cause. Move to another node, and tell the administrators.",
        case.busy * max(0.0, 1 - clock / top),
        command="nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER",
    )


def healthy(case: Context) -> Finding:
    loop, model = case.loop, case.record.model
    computing = loop.share(*COMPUTE_PHASES)
    evidence = (
        f"Of each {duration(loop.step_s)} step, {percent(computing)} is the model's own computation "
        f"and {percent(loop.share('data'))} is waiting for data."
    )
    if not case.record.on_gpu:
        advice = "No GPU is available here. A GPU, more cores or a smaller model would make it faster."
        title = "The loop is healthy: with no GPU, the CPU's computation is the limit"
        return Finding(FindingKind.CPU_BOUND, title, evidence, advice, computing, model.called_at)
    feeding = loop.share("data", "transfer")
    gain = f"could gain {percent(feeding)} at most" if feeding >= 0.05 else "will not help"
    advice, place, command = "Try torch.compile, or a faster card.", model.called_at, None
    if loop.share("other") > computing:
        advice = "Most of the card's work is outside the model, such as augmentation or metrics: trace the kernels."
        place = None  # the host only queues that work, so its samples do not say where
    elif not model.autocast:
        advice = "Mixed precision often helps, though it changes the numerics; so may torch.compile."
        command = 'with torch.autocast("cuda", dtype=torch.bfloat16):\n    loss = ...'
    title = f"The loop is healthy: the GPU is the limit, busy {percent(case.busy)} of the time"
    advice = f"More workers or pinned memory {gain}. {advice}"
    return Finding(FindingKind.GPU_BOUND, title, evidence, advice, case.busy, place, command)
