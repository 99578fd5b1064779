"""Splitting a magic's line into words."""

from __future__ import annotations

import re

from IPython.core.error import UsageError

_WHAT_IF = "--what-if"
_QUOTED = "'[^']*'|\"[^\"]*\""
_WORD = re.compile(rf"""(?:{_QUOTED}|[^\s'"])+""")
_LITERAL_PIECE = re.compile(rf"""{_QUOTED}|\s+|[^'"]""")


def split(line: str) -> list[str]:
    """Split as a shell would, up to a comment. Backslashes stay, for Windows paths.

    The value of `--what-if` is Python: it goes on after a comma and within brackets, and keeps the quotes in those.
    """
    words: list[str] = []
    rest = line.strip()
    while rest and not rest.startswith("#"):
        if words[-1:] == [_WHAT_IF] or rest.startswith(f"{_WHAT_IF}="):
            word, rest = _take_changes(rest)
        else:
            word, rest = _take_word(rest)
        if rest.startswith(("'", '"')):
            raise UsageError(f"No closing quotation in {line.strip()!r}")
        words.append(word)
        rest = rest.lstrip()
    return words


def _take_word(text: str) -> tuple[str, str]:
    """The first word without its quotes, and what follows it."""
    found = _WORD.match(text)
    written = found[0] if found else ""
    return re.sub(_QUOTED, lambda quoted: quoted[0][1:-1], written), text[len(written) :]


def _take_changes(text: str) -> tuple[str, str]:
    word = ""
    depth = 0
    while found := _LITERAL_PIECE.match(text):
        piece = found[0]
        rest = text[len(piece) :]
        if piece.isspace() and not depth and not _goes_on(word, rest):
            break
        if piece in ("(", "[", "{"):
            depth += 1
        elif piece in (")", "]", "}") and depth:
            depth -= 1
        elif piece.startswith(("'", '"')) and not depth:
            piece = piece[1:-1]
        word += piece
        text = rest
    return word, text


def _goes_on(before: str, after: str) -> bool:
    """Whether a space between these is only one around a comma or an equals sign."""
    if after.startswith(("--", "-o", "#")):
        return False
    return before.endswith((",", "=")) or after.startswith((",", "="))
