"""Recognising a notebook cell from one run to the next, without keeping its text."""

from __future__ import annotations

import hashlib
from typing import Any

from nbgpudiag.record.model import CellIdentity

# Hexadecimal digits. With 32 bits, two lines of a notebook are unlikely to collide. Saved runs hold these digests,
# so a change to how they are made would part new runs from old ones.
DIGEST_CHARS = 8


def identify_cell(shell: Any, body: str) -> CellIdentity:
    """Identify the running cell. `body` is its text below the magic's line, so the options do not count."""
    lines = [line.strip() for line in body.splitlines()]  # indenting a line does not make it another line
    digests = tuple(_digest(line) for line in lines if line)
    return CellIdentity(running_cell_id(shell), digests)


def running_cell_id(shell: Any) -> str | None:
    """The front end's id for the running cell, which stays the same when the cell is edited or run again.

    JupyterLab sends it as `cellId` in the execute request's metadata, and ipykernel hands it to IPython, which keeps
    it as `ExecutionInfo.cell_id`. Colab sends it under a key of its own. It is None in a terminal, and with a front end
    that sends none.
    """
    request = getattr(shell, "parent_header", None) or {}  # despite its name, the whole message
    info = getattr(shell.displayhook.exec_result, "info", None)
    cell_id = getattr(info, "cell_id", None) or requested_cell_id(request.get("metadata"))
    if isinstance(cell_id, str) and cell_id:  # nothing on the way checks what the front end sent
        return cell_id
    return None


def requested_cell_id(metadata: object) -> str | None:
    """The cell's id in the metadata of an execute request, as JupyterLab or Colab sends it."""
    match metadata:
        case {"cellId": str(cell_id)} | {"colab": {"cell_id": str(cell_id)}}:
            return cell_id
    return None


def _digest(line: str) -> str:
    encoded = line.encode(errors="surrogatepass")
    return hashlib.sha256(encoded).hexdigest()[:DIGEST_CHARS]
