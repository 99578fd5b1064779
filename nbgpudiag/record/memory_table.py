"""GPU memory by owner as a pandas DataFrame, which is `Run.memory`."""

from __future__ import annotations

from dataclasses import asdict

import pandas as pd

from nbgpudiag.record.memory import GpuMemory

_TYPES = {"bytes": int, "kind": str, "counted_bytes": int, "graph_bytes": int, "grows": bool, "leftover": bool}
_MERGING = {
    "bytes": "sum",
    "kind": "first",
    "counted_bytes": "sum",
    "graph_bytes": "sum",
    "grows": "any",
    "leftover": "all",
}


def build_table(memory: GpuMemory | None) -> pd.DataFrame:
    """Return one row for each owner, or none if the run used no GPU. `attrs` has the other fields of `memory`."""
    rows = []
    for owner in memory.owners if memory else ():
        counted_bytes = owner.bytes if owner.counted else 0
        rows.append(asdict(owner) | {"owner": owner.label, "kind": str(owner.kind), "counted_bytes": counted_bytes})
    parts = pd.DataFrame(rows, columns=["owner", *_TYPES]).astype(_TYPES)
    table = parts.groupby("owner", sort=False).agg(_MERGING)
    if memory:
        table.attrs = {name: value for name, value in vars(memory).items() if name != "owners"}
    return table
