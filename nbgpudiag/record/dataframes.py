"""A record as pandas DataFrames, one function for each of `Run`'s tables."""

from __future__ import annotations

from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd

from nbgpudiag.record.kernels import Kernel
from nbgpudiag.record.model import PHASES, LineSample, Location, Rank, Reading, Record
from nbgpudiag.record.ranks import own_s
from nbgpudiag.record.totals import whole

_LINE_KEYS = ["file", "line", "source"]
_LINE_TIMES = ["seconds", "cpu_s", "worker_s"]
_RANK_LABELS = ["rank", "host", "outcome", "error"]
_RANK_FIGURES = ["steps", "step_s", "throughput", "gpu_utilization"]
_OWNER_TYPES = {"bytes": int, "kind": str, "counted_bytes": int, "graph_bytes": int, "grows": bool, "leftover": bool}
_OWNER_MERGING = {
    "bytes": "sum",
    "kind": "first",
    "counted_bytes": "sum",
    "graph_bytes": "sum",
    "grows": "any",
    "leftover": "all",
}
_LAYER_TYPES = {
    "kind": "object",
    "calls": "int64",
    "forward_s": "float64",
    "backward_s": "float64",
    "recompute_s": "float64",
    "flops": "float64",
    "parameter_bytes": "int64",
    "activation_bytes": "float64",
    "frozen": "bool",
    "parent": "object",
}
_MODEL_TYPES = {
    "name": "object",
    "parameters": "Int64",
    "start_s": "float64",
    "seconds": "float64",
    "steps": "int64",
    "batch_size": "Int64",
    "step_s": "float64",
    "throughput": "float64",
    "gpu_bytes": "Int64",
    "count": "int64",
}


def phase_names(record: Record) -> list[str]:
    """Return the phases to show. `communication` appears only with several ranks."""
    names = list(PHASES)
    communicates = any("communication" in span.sampled for span in record.spans)
    if not communicates:
        names.remove("communication")
    return names


def phases(record: Record) -> pd.DataFrame:
    """Return one row for each phase, with its seconds and its share of the whole cell."""
    totals = whole(record)
    names = phase_names(record)
    columns = {
        "seconds": [totals.phases[name] for name in names],
        "share": [totals.share(name) for name in names],
    }
    return pd.DataFrame(columns, index=pd.Index(names, name="phase"))


def steps(record: Record) -> pd.DataFrame:
    """Return one row for each step. The phases are NaN in steps that were not timed, as are unknown sample counts."""
    source = record.steps
    count = len(source.samples)
    timed_rows = np.asarray(source.timed, int)
    is_timed = np.zeros(count, bool)
    is_timed[timed_rows] = True

    samples: np.ndarray[Any, Any] = np.asarray(source.samples, np.int64)
    is_unknown = samples < 0
    if is_unknown.any():  # otherwise the column keeps its integer type
        samples = np.where(is_unknown, np.nan, samples)

    columns = {
        "training": np.asarray(source.training, bool),
        "timed": is_timed,
        "samples": samples,
        "seconds": np.asarray(source.seconds, float),
    }
    for name in phase_names(record):
        column = np.full(count, np.nan)
        column[timed_rows] = source.phases.get(name, 0.0)
        columns[name] = column
    return pd.DataFrame(columns).rename_axis("step")


def gpu(record: Record) -> pd.DataFrame:
    """Return one row for each `Reading`."""
    rows = [asdict(reading) for reading in record.readings]
    table = pd.DataFrame(rows, columns=_field_names(Reading))
    return table.astype(float).astype({"card": "Int64"})


def lines(record: Record) -> pd.DataFrame:
    """Return one row for each source line, with the most time first.

    DataLoader workers run in parallel with the cell, so their time has a column of its own.
    """
    # Longest first, so that a line's first row has its main phase.
    samples = sorted(record.samples, key=lambda sample: -sample.seconds)
    rows = [_line_row(sample, sample.location) for sample in samples if sample.location]
    by_sample = pd.DataFrame(rows, columns=[*_LINE_KEYS, "phase", *_LINE_TIMES])
    by_sample = by_sample.astype(dict.fromkeys(_LINE_TIMES, float))

    by_line = by_sample.groupby(_LINE_KEYS)
    table = by_line[_LINE_TIMES].sum(min_count=1)
    table["phase"] = by_line["phase"].first()
    table = table.reset_index()
    table["share"] = table["seconds"] / record.wall_s
    return table.sort_values(["seconds", "worker_s"], ascending=False, ignore_index=True)


def kernels(record: Record) -> pd.DataFrame:
    """Return one row for each traced `Kernel`, with its share of all kernels' time.

    `attrs["note"]` says why there are no rows, if there are none.
    """
    if record.kernels:
        rows = [asdict(kernel) for kernel in record.kernels.by_name]
        note = record.kernels.missing
    else:
        rows = []
        note = "Nothing has been traced: call run.trace()."
    table = pd.DataFrame(rows, columns=_field_names(Kernel))
    table = table.astype({"count": int, "seconds": float, "median_s": float})
    table["share"] = table["seconds"] / table["seconds"].sum()
    table.attrs["note"] = note
    return table


def layers(record: Record) -> pd.DataFrame:
    """Return one row for each `Layer`. `attrs` has the whole step's figures, or a `note` on why there are no rows."""
    profile = record.layers
    listed = profile.layers if profile else ()
    rows = [{name: getattr(layer, name) for name in _LAYER_TYPES} for layer in listed]
    names = pd.Index([layer.name for layer in listed], name="layer")
    table = pd.DataFrame(rows, index=names, columns=list(_LAYER_TYPES)).astype(_LAYER_TYPES)
    table["defined_at"] = [str(layer.defined_at) if layer.defined_at else None for layer in listed]
    if profile is None:
        table.attrs["note"] = "No layers have been measured: call run.profile_layers()."
        return table
    table.attrs = {name: value for name, value in vars(profile).items() if name != "layers"}
    table.attrs.update(flops_per_s=profile.flops_per_s, share_of_matmul_rate=profile.share_of_matmul_rate, note=None)
    return table


def ranks(record: Record) -> pd.DataFrame:
    """Return one row for each rank. `own_s` and the phases are in seconds a step."""
    figures = [*_RANK_FIGURES, "own_s", *PHASES]
    rows = [_rank_row(rank) for rank in record.ranks]
    table = pd.DataFrame(rows, columns=[*_RANK_LABELS, *figures])
    table = table.astype(dict.fromkeys(figures, float))
    table = table.astype({"rank": int, "steps": "Int64"})
    return table.set_index("rank")


def models(record: Record) -> pd.DataFrame:
    """Return one row for each model that was trained, in order. `step_s` and `throughput` leave out its warm-up."""
    rows = [{name: getattr(model, name) for name in _MODEL_TYPES} for model in record.models]
    table = pd.DataFrame(rows, columns=list(_MODEL_TYPES))
    return table.astype(_MODEL_TYPES).rename_axis("model")


def memory(record: Record) -> pd.DataFrame:
    """Return one row for each owner of GPU memory, or none without a GPU. `attrs` has the whole card's figures."""
    rows = []
    for owner in record.memory.owners if record.memory else ():
        counted_bytes = owner.bytes if owner.counted else 0
        rows.append(asdict(owner) | {"owner": owner.label, "kind": str(owner.kind), "counted_bytes": counted_bytes})
    parts = pd.DataFrame(rows, columns=["owner", *_OWNER_TYPES]).astype(_OWNER_TYPES)
    table = parts.groupby("owner", sort=False).agg(_OWNER_MERGING)
    if record.memory:
        table.attrs = {name: value for name, value in vars(record.memory).items() if name != "owners"}
    return table


def _field_names(row_type: type) -> list[str]:
    return [field.name for field in fields(row_type)]


def _line_row(sample: LineSample, location: Location) -> dict[str, object]:
    row: dict[str, object] = {
        "file": location.file,
        "line": location.line,
        "source": location.source,
        "phase": sample.phase,
    }
    if sample.worker:
        row.update(seconds=0.0, cpu_s=None, worker_s=sample.seconds)
    else:
        row.update(seconds=sample.seconds, cpu_s=sample.cpu_s, worker_s=0.0)
    return row


def _rank_row(rank: Rank) -> dict[str, object]:
    row = {name: getattr(rank, name) for name in _RANK_LABELS + _RANK_FIGURES}
    if rank.steps:
        row["own_s"] = own_s(rank)
        row.update(rank.phases)
    return row
