"""Preparing strings for display: bounding their size, and finding the code in them."""

from __future__ import annotations

import re
from typing import NamedTuple

MAX_TEXT_BYTES = 1000  # an error message or a generated source line can run to megabytes
# Single backticks around part of a line, with no space just inside them. A stray one in the user's text stays as it is.
_CODE_IN_BACKTICKS = re.compile(r"(?<![`\w])`(?!\s)([^`\n]+)(?<!\s)`(?!`)")


class Fragment(NamedTuple):
    """A piece of a sentence: either prose, or code that was in backticks."""

    text: str
    is_code: bool


def clip(text: str) -> str:
    """Cut `text` to `MAX_TEXT_BYTES` of UTF-8, with "…" where it was cut.

    Also replaces lone surrogates, which undecodable file names hold and no encoder accepts.
    """
    encoded = text[: MAX_TEXT_BYTES + 1].encode(errors="replace")
    clipped = encoded[:MAX_TEXT_BYTES].decode(errors="ignore")
    if len(encoded) > MAX_TEXT_BYTES:
        return clipped + "…"
    return clipped


def clip_to(text: str, characters: int) -> str:
    """Cut `text` to this many characters, the last of which is then "…"."""
    if len(text) <= characters:
        return text
    return text[: characters - 1] + "…"


def split_at_backticks(sentence: str) -> list[Fragment]:
    """Clip a sentence and split it into prose and code, which alternate."""
    pieces = _CODE_IN_BACKTICKS.split(clip(sentence))
    return [Fragment(piece, is_code=index % 2 == 1) for index, piece in enumerate(pieces)]
