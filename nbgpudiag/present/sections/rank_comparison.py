"""The Ranks section: the ranks of a distributed job side by side, its slowest hosts, and the ranks that failed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from nbgpudiag.present.table import Bar, Row, Table
from nbgpudiag.record.model import PHASES, Rank
from nbgpudiag.record.ranks import by_speed, name_ranks, own_s, typical
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import UNKNOWN, duration, number, percent

# These limits keep the section to about one screen, however large the job.
MAX_RANK_ROWS = 16  # in a larger job, only the extremes and the median get a row
SLOWEST_SHOWN = 6
QUICKEST_SHOWN = 2
MAX_HOST_ROWS = 4
MAX_RANK_RANGES = 3  # such as "8–15", in a host's row
MAX_ENDING_ROWS = 6
MAX_HOST_CHARS = 24
MAX_ERROR_CHARS = 200

_EARLY_ENDINGS = {
    "lost": "died",
    "missing": "never reported",
    "failed": "failed",
    "interrupted": "interrupted",
}


def build_tables(report: Report, sources: Mapping[str, str]) -> list[Table]:
    """The ranks' tables that have rows; none unless several ranks' records were merged."""
    ranks = report.record.ranks
    if not ranks:
        return []
    tables = [
        _comparison_table(ranks),
        _hosts_table(by_speed(ranks)),
        _endings_table(ranks),
    ]
    return [table for table in tables if table.rows]


def _comparison_table(ranks: Sequence[Rank]) -> Table:
    note = "Ranks move in step, so the one that waits least is the slowest."
    shown = list(ranks)
    median = None
    if len(ranks) > MAX_RANK_ROWS:
        median = typical(ranks)
        shown = _select_extremes(ranks, median)
        note += f" Shown: the slowest, the median and the quickest of {len(ranks)}. run.ranks has them all."
    hosts = {rank.host for rank in ranks if rank.steps}
    has_utilization = any(rank.gpu_utilization is not None for rank in ranks)
    longest_s = max((rank.step_s or 0.0 for rank in shown), default=0.0)

    head: Sequence[str] = ()
    rows: list[Row] = []
    for rank in shown:
        cells = _describe_rank(rank, longest_s, is_median=rank is median)
        if len(hosts) < 2:
            del cells["Host"]
        if not has_utilization:
            del cells["GPU busy"]
        head = tuple(cells)
        rows.append(tuple(cells.values()))
    return Table(head=head, rows=rows, note=note)


def _select_extremes(ranks: Sequence[Rank], median: Rank | None) -> list[Rank]:
    """The slowest ranks, the median and the quickest, in that order and each once."""
    slowest_first = by_speed(ranks)[::-1]
    selected = slowest_first[:SLOWEST_SHOWN]
    if median:
        selected.append(median)
    selected += slowest_first[-QUICKEST_SHOWN:]
    by_index = {rank.rank: rank for rank in selected}
    return list(by_index.values())


def _describe_rank(rank: Rank, longest_s: float, *, is_median: bool) -> dict[str, str | Bar]:
    """A rank's cells, by column."""
    label = str(rank.rank)
    if is_median:
        label += " (median)"
    host = rank.host or UNKNOWN
    return {
        "Rank": label,
        "Host": host[:MAX_HOST_CHARS],
        "A step": _describe_step(rank, longest_s),
        "Own work": duration(own_s(rank)) if rank.steps else UNKNOWN,
        "Waiting": percent(_waiting_share(rank)),
        "Samples/s": number(rank.throughput),
        "GPU busy": percent(rank.gpu_utilization),
    }


def _waiting_share(rank: Rank) -> float | None:
    if not rank.step_s:
        return None
    return rank.phases.get("communication", 0.0) / rank.step_s


def _describe_step(rank: Rank, longest_s: float) -> Bar | str:
    """A bar of the rank's phases, or why there is none."""
    if not rank.step_s or not longest_s:
        if rank.outcome == "running":
            return "no steps yet"
        return _EARLY_ENDINGS.get(rank.outcome, "no steps")
    shares = {}
    for phase in PHASES:
        if seconds := rank.phases.get(phase):
            shares[phase] = seconds / longest_s
    return Bar(duration(rank.step_s), shares)


def _hosts_table(ranks: Sequence[Rank]) -> Table:
    """The slowest hosts of a large job. A whole node is often slow, because of its disk or of other jobs on it."""
    by_host = defaultdict(list)
    for rank in ranks:
        by_host[rank.host or UNKNOWN].append(rank)
    if len(by_host) < 2 or len(ranks) <= MAX_RANK_ROWS:
        return Table()

    mean_work_s = {}
    for host, members in by_host.items():
        mean_work_s[host] = sum(map(own_s, members)) / len(members)
    slowest_first = sorted(by_host, key=lambda host: mean_work_s[host], reverse=True)

    rows = []
    for host in slowest_first[:MAX_HOST_ROWS]:
        indices = [rank.rank for rank in by_host[host]]
        named = name_ranks(indices, MAX_RANK_RANGES)
        rows.append((host[:MAX_HOST_CHARS], named, duration(mean_work_s[host])))
    return Table(f"The slowest of {len(by_host)} hosts", ("Host", "Ranks", "Own work"), rows)


def _endings_table(ranks: Sequence[Rank]) -> Table:
    """The ranks that ended early, grouped by their error, the rarest error first."""
    by_ending = defaultdict(list)
    for rank in ranks:
        if ending := _EARLY_ENDINGS.get(rank.outcome):
            if rank.error:
                ending += f": {rank.error[:MAX_ERROR_CHARS]}"
            by_ending[ending].append(rank.rank)
    rarest_first = sorted(by_ending, key=lambda ending: len(by_ending[ending]))
    rows = [(name_ranks(by_ending[ending]), ending) for ending in rarest_first[:MAX_ENDING_ROWS]]
    return Table("Ranks that did not finish", rows=rows)
