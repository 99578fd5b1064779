"""A record as DataFrames."""

from __future__ import annotations

from dataclasses import asdict, fields

import numpy as np
import pandas as pd

from nbgpudiag.record.kernels import Kernel
from nbgpudiag.record.model import PHASES, Reading, Record
from nbgpudiag.record.ranks import own_s
from nbgpudiag.record.totals import whole


def phase_names(record: Record) -> list[str]:
    """`communication` appears only with several ranks."""
    communicates = any("communication" in span.sampled for span in record.spans)
    return [name for name in PHASES if name != "communication" or communicates]


def phases(record: Record) -> pd.DataFrame:
    totals, names = whole(record), phase_names(record)
    columns = {"seconds": [totals.phases[name] for name in names], "share": [totals.share(name) for name in names]}
    return pd.DataFrame(columns, index=pd.Index(names, name="phase"))


def steps(record: Record) -> pd.DataFrame:
    source = record.steps
    rows, samples = np.asarray(source.timed, int), np.asarray(source.samples, np.int64)
    timed = np.zeros(len(samples), bool)
    timed[rows] = True
    table = {
        "training": np.asarray(source.training, bool),
        "timed": timed,
        "samples": np.where(samples < 0, np.nan, samples) if (samples < 0).any() else samples,
        "seconds": np.asarray(source.seconds, float),
    }
    for name in phase_names(record):
        table[name] = np.full(len(samples), np.nan)
        table[name][rows] = source.phases.get(name, 0.0)
    return pd.DataFrame(table).rename_axis("step")


def gpu(record: Record) -> pd.DataFrame:
    names = [column.name for column in fields(Reading)]
    table = pd.DataFrame([asdict(reading) for reading in record.readings], columns=names)
    return table.astype(float).astype({"card": "Int64"})


def lines(record: Record) -> pd.DataFrame:
    """Time by source line, most first. Workers run beside the cell, so their time has a column of its own."""
    columns = ["file", "line", "source", "phase", "seconds", "cpu_s", "worker_s"]
    rows = [
        (at.file, at.line, at.source, s.phase, *((0.0, None, s.seconds) if s.worker else (s.seconds, s.cpu_s, 0.0)))
        for s in sorted(record.samples, key=lambda sample: -sample.seconds)
        if (at := s.location)
    ]
    by_line = pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(columns[4:], float)).groupby(columns[:3])
    table = by_line[columns[4:]].sum(min_count=1).assign(phase=by_line["phase"].first()).reset_index()
    table["share"] = table["seconds"] / record.wall_s
    return table.sort_values(["seconds", "worker_s"], ascending=False, ignore_index=True)


def kernels(record: Record) -> pd.DataFrame:
    """`share` is of all kernels' time."""
    traced = record.kernels
    rows = [asdict(kernel) for kernel in traced.by_name] if traced else []
    table = pd.DataFrame(rows, columns=[column.name for column in fields(Kernel)])
    table = table.astype({"count": int, "seconds": float, "median_s": float})
    table["share"] = table["seconds"] / table["seconds"].sum()
    table.attrs["note"] = traced.missing if traced else "Nothing has been traced: call run.trace()."
    return table


def ranks(record: Record) -> pd.DataFrame:
    """`own_s` and the phases are seconds a step."""
    labels, figures = ["host", "outcome", "error"], ["steps", "step_s", "throughput", "gpu_utilization"]
    rows = [
        {name: getattr(rank, name) for name in ("rank", *labels, *figures)}
        | ({"own_s": own_s(rank), **rank.phases} if rank.steps else {})
        for rank in record.ranks
    ]
    figures += ["own_s", *PHASES]
    table = pd.DataFrame(rows, columns=["rank", *labels, *figures]).astype(dict.fromkeys(figures, float))
    return table.astype({"rank": int, "steps": "Int64"}).set_index("rank")
