"""The words and figures at the top of every form of the report."""

from __future__ import annotations

import re
from dataclasses import dataclass

from nbgpudiag.record.model import PHASES, Gpu, Record
from nbgpudiag.record.ranks import throughput
from nbgpudiag.record.results import Experiment, Finding, Offer
from nbgpudiag.record.totals import main_stage, steady, whole
from nbgpudiag.record.units import counted, duration, number, percent, size

MEANINGS = {
    "data": "waiting for a batch",
    "transfer": "copying to the GPU",
    "forward": "model and loss",
    "backward": "gradients",
    "optimizer": "updating weights",
    "sync": "reading results back",
    "other": "the rest of your code",
    "communication": "waiting for other ranks",
}
VISIBLE_SHARE = 0.005  # a smaller phase would be shown as 0 %
MOST_EXPERIMENTS = 10  # the latest are shown; `run.experiments` has them all
WIDE_INTERVAL = 2  # a run saved in format 1 may call such an interval `no-difference`, which it does not show
UNDECIDED = ("too-short", "no-training")
LONGEST_TEXT = 1000  # bytes; an error message or a generated source line can run to megabytes


@dataclass(frozen=True)
class Figure:
    value: str
    name: str
    hint: str = ""


@dataclass(frozen=True)
class Part:
    phase: str
    share: float
    time: str


@dataclass(frozen=True)
class Breakdown:
    title: str
    parts: list[Part]
    rest: str  # the cell's time outside the steps that `parts` describe

    @property
    def shares(self) -> dict[str, float]:
        return {part.phase: part.share for part in self.parts}


def clip(text: str) -> str:
    """Also replaces lone surrogates, which undecodable file names hold and no encoder accepts."""
    encoded = text[: LONGEST_TEXT + 1].encode(errors="replace")
    return encoded[:LONGEST_TEXT].decode(errors="ignore") + "…" * (len(encoded) > LONGEST_TEXT)


def spans(sentence: str) -> list[tuple[bool, str]]:
    """A sentence in pieces, each with whether it is a name in backticks."""
    return [(bool(n % 2), piece) for n, piece in enumerate(re.split(r"`([^`\s]+)`", clip(sentence)))]


def tone(finding: Finding) -> str:
    return "healthy" if finding.id in ("gpu-bound", "cpu-bound") else "neutral" if finding.id in UNDECIDED else "slow"


def status(record: Record) -> str:
    steps = sum(span.steps for span in record.spans)
    extent = f"{duration(record.wall_s)}, {counted(steps, 'step')}"
    return {
        "running": f"Running: {extent}",
        "finished": f"Finished in {extent}",
        "stopped": f"Stopped after {extent}",
        "interrupted": f"Interrupted after {extent}",
        "failed": f"Failed after {extent}",
    }[record.outcome]


def ending(record: Record) -> str | None:
    """What an early end means for the user's model and for this report."""
    cause = f"{record.error.rstrip('.')}. " if record.error else ""
    return {
        "stopped": f"{cause}The weights keep their updates, and later statements did not run.",
        "interrupted": "This report covers the time until the interrupt.",
        "failed": f"{cause}This report covers the time until the error.",
    }.get(record.outcome)


def cards_in_use(record: Record) -> list[Gpu]:
    return [card for card in record.cards if card.in_use]


def idle_cards(record: Record) -> str | None:
    used, idle = cards_in_use(record), [str(card.index) for card in record.cards if not card.in_use]
    if not (used and idle) or record.member:  # a rank leaves the other cards to the other ranks
        return None
    which = f"GPU {idle[0]} sits" if len(idle) == 1 else f"GPUs {', '.join(idle[:-1])} and {idle[-1]} sit"
    return (
        f"{which} idle: this run uses {len(used)} of the {len(record.cards)} cards that it can see. "
        "Ask for fewer, or train on all of them with DistributedDataParallel."
    )


def hardware(record: Record) -> str:
    names = [card.name for card in record.cards]
    cards = [name if names.count(name) == 1 else f"{names.count(name)} × {name}" for name in dict.fromkeys(names)]
    device = record.model.device
    cores = [counted(record.machine.cores, "CPU core")] if record.machine.cores else []
    return ", ".join((cards or ["no GPU" if device in (None, "cpu") else str(device)]) + cores)


def figures(record: Record) -> list[Figure]:
    totals = steady(record)
    loop = [
        Figure(number(throughput(record)), "samples/s", "after the warm-up"),
        Figure(duration(totals.step_s), "a step", "one batch, on average"),
    ]
    if not record.cards:
        return [_cpu_use(record), *loop]
    estimated = record.utilization_estimated and record.gpu_utilization is not None
    hint = "estimated from CUDA events" if estimated else "share of the whole run"
    share = record.gpu_utilization
    barely = share is not None and share < VISIBLE_SHARE and (share > 0 or record.on_gpu)  # NVML rounds down
    busy = "< 1 %" if barely else percent(share)
    return [Figure("≈ " * (estimated and "<" not in busy) + busy, "GPU busy", hint), _gpu_memory(record), *loop]


def _cpu_use(record: Record) -> Figure:
    known = [(reading.cpu_cores, reading.seconds) for reading in record.readings if reading.cpu_cores is not None]
    seconds = sum(seconds for _, seconds in known)
    busy = sum(cores * seconds for cores, seconds in known) / seconds if seconds else None
    limit = f" of {number(record.machine.cores)}" if record.machine.cores and busy is not None else ""
    hint = "there is no GPU here" if record.model.device in (None, "cpu") else "no readings from this GPU"
    return Figure(number(busy) + limit, "CPU cores busy", hint)


def _gpu_memory(record: Record) -> Figure:
    card = (cards_in_use(record) or record.cards)[0]
    used = [r.memory_bytes for r in record.readings if r.card == card.index and r.memory_bytes is not None]
    peak = max(used, default=record.model.gpu_peak_bytes)
    limit = f"peak, of {size(card.memory_bytes)}" if card.memory_bytes else "peak"
    return Figure(size(peak), "GPU memory", limit + (f" on GPU {card.index}" if len(record.cards) > 1 else ""))


def breakdown(record: Record) -> Breakdown:
    """A step at steady state, or the whole run where there were no steps."""
    totals, shown = steady(record), main_stage(record)
    title = "Where an evaluation step's time goes" if shown == "evaluation" else "Where a step's time goes"
    rest = []
    if totals.steps:
        for stage, name in ("outside", "outside the loop"), ("warm-up", "warming up"), ("evaluation", "evaluating"):
            seconds = sum(span.seconds for span in record.spans if span.stage == stage)
            if stage != shown and seconds > 0.05 * record.wall_s:
                rest.append(f"{duration(seconds)} {name}")
    else:
        totals, title = whole(record), "Where the time goes"
    parts = [
        Part(phase, totals.share(phase), duration(totals.phases[phase] / (totals.steps or 1)))
        for phase in PHASES
        if totals.share(phase) >= VISIBLE_SHARE
    ]
    return Breakdown(title, parts, f"Besides these steps: {', '.join(rest)}." if rest else "")


def overhead(record: Record) -> str | None:
    if record.overhead_s is None or not record.wall_s:
        return None
    share = record.overhead_s / record.wall_s
    return f"Measuring cost {'under 0.1' if share < 0.001 else f'about {number(100 * share)}'} % of the run."


def tried(experiment: Experiment) -> str:
    return experiment.label or ", ".join(f"{key}={value}" for key, value in experiment.changes.items()) or "no change"


def outcome(experiment: Experiment) -> str:
    """Such as "5.2× (4.9–5.5)", or else the verdict in words."""
    if experiment.speedup is None or experiment.verdict in ("failed", "refused"):
        return "no measurable difference" if experiment.verdict == "no-difference" else experiment.verdict
    digits = 2 if experiment.speedup < 1.5 else 1 if experiment.speedup < 20 else 0
    gain = f"{experiment.speedup:.{digits}f}×"
    if experiment.low is not None and experiment.high is not None:
        gain += f" ({experiment.low:.{digits}f}–{experiment.high:.{digits}f})"
        is_wide = experiment.verdict == "no-difference" and experiment.high > WIDE_INTERVAL * experiment.low
        if is_wide or experiment.verdict == "undecided":
            return f"undecided, {gain}"
    return {"faster": gain, "slower": f"slower, {gain}"}.get(experiment.verdict, f"no measurable difference, {gain}")


def comparison(experiment: Experiment) -> str:
    before, after = experiment.before, experiment.after
    if not (before and after):
        return ""
    text = f"{number(before.throughput)} → {number(after.throughput)} samples/s"
    return text + (f", an epoch {duration(before.epoch_s)} → {duration(after.epoch_s)}" if after.epoch_s else "")


def sides(experiment: Experiment) -> list[tuple[str, dict[str, float], str]]:
    """Before and after: each phase's time per sample, on the scale of the slower side, and their sum in words."""
    before, after = experiment.before, experiment.after
    if not (before and after and (longest := max(sum(arm.phases.values()) for arm in (before, after)))):
        return []
    return [
        (name, {p: arm.phases.get(p, 0.0) / longest for p in PHASES}, f"{duration(sum(arm.phases.values()))} a sample")
        for name, arm in (("before", before), ("after", after))
    ]


def promise(offer: Offer) -> str:
    """Such as "0 → 6, about 5.2×". A prediction is too rough to promise less than 5 %."""
    gain = offer.predicted
    guess = "" if gain is None else "no gain expected" if abs(gain - 1) <= 0.05 else f"about {number(gain)}×"
    return ", ".join(filter(None, [offer.detail, guess]))
