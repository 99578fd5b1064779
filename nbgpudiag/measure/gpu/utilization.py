"""The share of a run in which a kernel ran, from NVML's late and coarse readings and from the events."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from nbgpudiag.record.model import COMPUTE_PHASES, Gpu, Record
from nbgpudiag.record.totals import Totals

SHORTEST_PERIOD_S, LONGEST_PERIOD_S = 0.2, 1.0  # over which NVML averages, by product
MIN_COVERAGE = 0.8  # of the run with readings, for NVML's figure to stand
NEIGHBOUR_LOAD = 0.05  # above this, NVML's figure is not ours


@dataclass
class Meter:
    """One card's readings. Each describes the last whole period, so it is about one period late."""

    area: float = 0.0
    covered_s: float = 0.0
    last_s: float = 0.0
    last: float | None = None
    lowest: float = 1.0
    early: list[tuple[float, float, float]] = field(default_factory=list)  # from, to, value
    _changed_s: float | None = None
    _quickest_s: float | None = None

    def add(self, time_s: float, value: float | None) -> None:
        if value is not None:
            mean = value if self.last is None else (value + self.last) / 2
            self.area += mean * (time_s - self.last_s)
            self.covered_s += time_s - self.last_s
            self.lowest = min(self.lowest, value)
            if self.last_s < LONGEST_PERIOD_S:
                self.early.append((self.last_s, time_s, mean))
            if self.last is not None and value != self.last:
                if self._changed_s is not None:
                    self._quickest_s = min(self._quickest_s or LONGEST_PERIOD_S, time_s - self._changed_s)
                self._changed_s = time_s
        self.last_s, self.last = time_s, value

    @property
    def period_s(self) -> float:
        return max(SHORTEST_PERIOD_S, self._quickest_s or 0.0)

    def share(self, wall_s: float) -> float | None:
        """The first period's readings are of the time before the cell; the last reading stands for the unseen end."""
        period_s = self.period_s
        if self.last is None or wall_s < 2 * period_s or self.covered_s < MIN_COVERAGE * wall_s - 0.5:
            return None
        before = sum(value * (min(end, period_s) - start) for start, end, value in self.early if start < period_s)
        return min(1.0, max(0.0, self.area - before + self.last * period_s) / max(self.covered_s, period_s))


def add_to(record: Record, meters: dict[int, Meter], totals: Totals, ended: bool) -> Record:
    """Fill in the utilization of the model's card, and what other processes add to it."""
    index = int((record.model.device or "").partition(":")[2] or 0) if record.on_gpu else None
    card = next((card for card in record.cards if (card.in_use if index is None else card.index == index)), None)
    card = card or next(iter(record.cards), None)
    if card is None:
        return record
    meter = meters.get(card.index, Meter())
    measured = meter.share(record.wall_s)
    if not record.on_gpu or not totals.seconds:
        return replace(record, gpu_utilization=measured)
    estimate = min(1.0, sum(totals.busy.values()) / totals.seconds)
    unsure = totals.idle_s(*COMPUTE_PHASES) / totals.seconds  # kernels too short to build a backlog may have run
    doubt = meter.period_s / record.wall_s  # the share of the run that no reading covers
    if card.other_processes and card.other_load is None and measured is not None:
        # What our own work cannot explain, or what was still there when our work had ended.
        load = max(0.0, measured - estimate - unsure - doubt, meter.lowest if ended else 0.0)
        card = replace(card, other_load=load)
        record = replace(record, cards=tuple(card if one.index == card.index else one for one in record.cards))
    if measured is None or (card.other_load or 0.0) > NEIGHBOUR_LOAD:
        note = f"GPU utilization is estimated from CUDA events, as {_why_estimated(card, meter, measured)}."
        return replace(record, gpu_utilization=estimate, utilization_estimated=True, notes=(*record.notes, note))
    if unsure < 0.05:  # the events account for nearly all kernels, and are the sharper at the run's two ends
        doubt *= max(meter.last or 0.0, 1 - (meter.last or 0.0))  # the most that the last reading can be off by
        measured = min(max(estimate, measured - doubt), measured + doubt)
    return replace(record, gpu_utilization=measured)


def _why_estimated(card: Gpu, meter: Meter, measured: float | None) -> str:
    if measured is not None:
        return "NVML's figure includes another process"
    if card.mig:
        return "NVML has none for a MIG slice"
    if meter.last is not None and meter.last_s < 2 * LONGEST_PERIOD_S:
        return "the run is too short for NVML's readings"
    return "NVML stopped answering" if meter.covered_s else "NVML gave no readings"
