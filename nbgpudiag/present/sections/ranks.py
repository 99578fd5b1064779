"""The Ranks fold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from nbgpudiag.present.tables import Bar, Table
from nbgpudiag.record.model import PHASES, Rank
from nbgpudiag.record.ranks import by_speed, name_ranks, own_s, typical
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import UNKNOWN, duration, number, percent

MOST_ROWS = 16  # beyond this, only the extremes and the median get a row
SLOWEST, QUICKEST, MOST_HOSTS = 6, 2, 4
ENDINGS = {"lost": "died", "missing": "never reported", "failed": "failed", "interrupted": "interrupted"}


def tables(report: Report) -> list[Table]:
    if not (ranks := report.record.ranks):
        return []
    ordered, middle = by_speed(ranks), typical(ranks)
    shown, note = list(ranks), "Ranks move in step, so the one that waits least is the slowest."
    if len(ranks) > MOST_ROWS:
        picked = [*ordered[::-1][:SLOWEST], *[middle] * bool(middle), *ordered[:QUICKEST][::-1]]
        shown = list({rank.rank: rank for rank in picked if rank}.values())
        note += f" Shown: the slowest, the median and the quickest of {len(ranks)}. run.ranks has them all."
    columns = {
        "Rank": [f"{rank.rank}{' (median)' * (rank is middle and len(ranks) > MOST_ROWS)}" for rank in shown],
        "Host": [(rank.host or UNKNOWN)[:24] for rank in shown] * (len({r.host for r in ordered}) > 1),
        "A step": [_step(rank, max((r.step_s or 0.0 for r in shown), default=0.0)) for rank in shown],
        "Own work": [duration(own_s(rank) if rank.steps else None) for rank in shown],
        "Waiting": [percent(_waiting(rank)) for rank in shown],
        "Samples/s": [number(rank.throughput) for rank in shown],
        "GPU busy": [percent(r.gpu_utilization) for r in shown] * any(r.gpu_utilization is not None for r in ranks),
    }
    filled = {name: cells for name, cells in columns.items() if cells}
    compared = Table("", tuple(filled), list(zip(*filled.values())), note)
    return [table for table in (compared, _hosts(ordered), _endings(ranks)) if table.rows]


def _waiting(rank: Rank) -> float | None:
    return rank.phases.get("communication", 0.0) / rank.step_s if rank.step_s else None


def _step(rank: Rank, longest_s: float) -> Bar | str:
    if not (rank.step_s and longest_s):
        return ENDINGS.get(rank.outcome, "no steps yet" if rank.outcome == "running" else "no steps")
    return Bar(duration(rank.step_s), {name: rank.phases[name] / longest_s for name in PHASES if rank.phases.get(name)})


def _hosts(ranks: Sequence[Rank]) -> Table:
    """A whole node is often slow, for its disk or its neighbours."""
    hosts = defaultdict(list)
    for rank in ranks:
        hosts[rank.host or UNKNOWN].append(rank)
    if len(hosts) < 2 or len(ranks) <= MOST_ROWS:
        return Table()
    work_s = {host: sum(map(own_s, members)) / len(members) for host, members in hosts.items()}
    rows = [
        (host[:24], name_ranks((rank.rank for rank in hosts[host]), 3), duration(work_s[host]))
        for host in sorted(work_s, key=lambda host: -work_s[host])[:MOST_HOSTS]
    ]
    return Table(f"The slowest of {len(hosts)} hosts", ("Host", "Ranks", "Own work"), rows)


def _endings(ranks: Sequence[Rank]) -> Table:
    groups = defaultdict(list)
    for rank in ranks:
        if rank.outcome in ENDINGS:
            groups[ENDINGS[rank.outcome] + (f": {rank.error[:200]}" if rank.error else "")].append(rank.rank)
    rarest = sorted(groups.items(), key=lambda group: len(group[1]))[:SLOWEST]
    return Table("Ranks that did not finish", rows=[(name_ranks(indices), ending) for ending, indices in rarest])
