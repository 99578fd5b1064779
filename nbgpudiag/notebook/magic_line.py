"""Splitting a magic's line into words, before `options` parses them."""

from __future__ import annotations

import re

from IPython.core.error import UsageError

_WHAT_IF = "--what-if"
_QUOTED = "'[^']*'|\"[^\"]*\""
_WORD = re.compile(rf"""(?:{_QUOTED}|[^\s'"])+""")
_LITERAL_PIECE = re.compile(rf"""{_QUOTED}|\s+|[^'"]""")  # a string, white space or one other character


def split(line: str) -> list[str]:
    """Split as a shell would, up to a comment. Backslashes stay, for Windows paths.

    The value of `--what-if` is Python: it goes on after a comma and within brackets, and keeps the quotes in those.
    """
    words: list[str] = []
    rest = line.strip()
    while rest and not rest.startswith("#"):
        follows_what_if = bool(words) and words[-1] == _WHAT_IF
        if follows_what_if or rest.startswith(f"{_WHAT_IF}="):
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
    word = re.sub(_QUOTED, lambda quoted: _unquote(quoted[0]), written)
    return word, text.removeprefix(written)


def _unquote(quoted: str) -> str:
    return quoted[1:-1]


def _take_changes(text: str) -> tuple[str, str]:
    """The value of a `--what-if`, and what follows it."""
    word = ""
    depth = 0  # of brackets
    while found := _LITERAL_PIECE.match(text):
        piece = found[0]
        rest = text.removeprefix(piece)
        if piece.isspace() and not depth and not _value_continues(word, rest):
            break
        if piece in ("(", "[", "{"):
            depth += 1
        elif piece in (")", "]", "}") and depth:
            depth -= 1
        elif piece.startswith(("'", '"')) and not depth:
            piece = _unquote(piece)
        word += piece
        text = rest
    return word, text


def _value_continues(before: str, after: str) -> bool:
    """Whether the space between `before` and `after` is inside the value: beside a comma or an equals sign."""
    if after.startswith(("--", "-o", "#")):
        return False
    return before.endswith((",", "=")) or after.startswith((",", "="))
