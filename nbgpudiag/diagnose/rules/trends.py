"""Things that get worse as the run goes on."""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate, pairwise

from nbgpudiag.diagnose.context import CROWDED, Context
from nbgpudiag.record.model import Location, Span
from nbgpudiag.record.results import Finding
from nbgpudiag.record.totals import Totals
from nbgpudiag.record.units import duration, number, size
from nbgpudiag.record.vocabulary import FindingKind

SLOWER = 1.5  # last quarter against first; a busy neighbour or a warming card gives less
RISE = 1.1  # twice, from a quarter to the next, with no such fall: a single change of pace is no trend
MIN_SPANS, MIN_STEPS = 4, 24
GROWTH_BYTES = {"GPU": 32 << 20, "Host": 128 << 20}  # caches and allocators' arenas settle below these


def _training(case: Context) -> list[Span]:
    return [span for span in case.record.spans if span.stage == "training"]


def _quarters(count: int) -> list[slice]:
    return [slice(round(n * count / 4), round((n + 1) * count / 4)) for n in range(4)]


def _pace(spans: list[Span]) -> float:
    """The median step's seconds a sample."""
    paces, counts = zip(*sorted((span.seconds / (span.samples or span.steps), span.steps) for span in spans))
    return float(next(pace for pace, count in zip(paces, accumulate(counts)) if 2 * count >= sum(counts)))


def _growing_variable(case: Context) -> tuple[str | None, Location | None]:
    clues = sorted((clue for clue in case.record.clues if clue.kind == "grows"), key=lambda clue: not clue.location)
    return (clues[0].name, clues[0].location) if clues else (None, None)


def slowdown(case: Context) -> Finding | None:
    spans = _training(case)
    if len(spans) < MIN_SPANS or case.training.steps < MIN_STEPS:
        return None
    # The earliest spans are the shortest, and may lack what comes round only now and then, such as an epoch's end.
    while len(spans) > MIN_SPANS and Totals.of(spans[_quarters(len(spans))[0]]).steps < case.training.steps / 10:
        spans = spans[1:]
    groups = [spans[part] for part in _quarters(len(spans))]
    paces = [_pace(group) for group in groups]
    rises = sorted(later / earlier for earlier, later in pairwise(paces))
    if paces[3] < SLOWER * paces[0] or rises[1] < RISE or rises[0] * RISE < 1:
        return None
    first, last = Totals.of(groups[0]), Totals.of(groups[3])
    times = last.seconds / (last.samples or last.steps) / (first.seconds / (first.samples or first.steps))
    if times < SLOWER:
        return None
    phase = max(first.phases, key=lambda name: last.phases[name] / last.steps - first.phases[name] / first.steps)
    # Other processes on the machine slow every phase alike, and a fault in the loop does not.
    rest = [(totals.seconds - totals.phases[phase]) / totals.steps for totals in (first, last)]
    own = [totals.phases[phase] / totals.steps for totals in (first, last)]
    crowded = (case.record.machine.queued_s or 0.0) > CROWDED * case.record.wall_s
    if own[1] * rest[0] < (2 if crowded else 1) * SLOWER * own[0] * rest[1]:
        return None
    # Steps get fewer as they slow, so the line that grows is the one whose time comes late.
    middle_s = (spans[0].start_s + spans[-1].start_s + spans[-1].seconds) / 2
    lateness: dict[Location | None, float] = defaultdict(float)
    for sample in case.record.samples:
        if sample.stage == "training" and sample.location and sample.phase == phase and not sample.worker:
            lateness[sample.location] += sample.seconds * (sample.mean_time_s - middle_s + case.training.seconds / 10)
    return Finding(
        FindingKind.SLOWDOWN,
        f"Steps keep getting slower: {number(times)} times as slow by the end",
        f"A step took {duration(first.step_s)} at first and {duration(last.step_s)} at the end. "
        f"The extra time is in the {phase} phase.",
        "Look for something that grows with every step: a list that is summed, joined or plotted whole, "
        "or a tensor carried from step to step without .detach().",
        max(0.0, 1 - paces[0] * (case.training.samples or case.training.steps) / case.training.seconds),
        max(lateness, key=lambda line: lateness[line], default=None),
    )


def memory_growth(case: Context) -> Finding | None:
    name, location = _growing_variable(case)
    for kind, field in (("GPU", "gpu_bytes"), ("Host", "host_bytes")):
        points = [(span.start_s + span.seconds, value) for span in _training(case) if (value := getattr(span, field))]
        if len(points) < MIN_SPANS:
            continue
        lows = [min(points[part], key=lambda point: point[1]) for part in _quarters(len(points))]
        rates = [(later[1] - earlier[1]) / max(1e-9, later[0] - earlier[0]) for earlier, later in pairwise(lows)]
        grown, seconds = points[-1][1] - points[0][1], points[-1][0] - points[0][0]
        enough = GROWTH_BYTES[kind] * (0.25 if location else 1)
        if min(rates) < max(rates) / 4 or lows[3][1] - lows[0][1] < enough or grown <= 0:
            continue
        card_bytes = case.card and case.card.memory_bytes
        room = (card_bytes and card_bytes - points[-1][1]) if kind == "GPU" else case.record.machine.memory_free_bytes
        left_s = room * seconds / grown if room else None
        if left_s and left_s > 4 * 3600:
            continue
        phase = next((s.phase for s in case.record.samples if s.location == location and location), "other")
        a_step = grown / seconds * (case.training.step_s or 0.0)
        evidence = f"It rose by {size(grown)} in {duration(seconds)}, or {size(a_step)} a step."
        evidence += f" The variable {name} grows with it, in the {phase} phase." if name else ""
        return Finding(
            FindingKind.MEMORY_GROWTH,
            f"{kind} memory keeps rising" + (f": at this rate it runs out in {duration(left_s)}" if left_s else ""),
            evidence,
            "Keep numbers, not tensors, from step to step: a tensor holds its whole graph. "
            "Use .item() or .detach(), and keep only the outputs that you need.",
            None,
            location,
        )
    return None
