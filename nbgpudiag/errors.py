"""The base of our errors, and the wording of anyone's."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import NamedTuple

MAX_CHARS = 2000  # a message may quote a whole batch

# PyTorch raises the error of a DataLoader worker or of a replica again, with its whole traceback as the message.
_RAISED_AGAIN = re.compile(r"Caught \S+ (.+)\.\nOriginal ")
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n((?: .*\n)+)[\w.<>]*?(\w+)(?:: |\n|$)")


class Error(Exception):
    """The base of every error that nbgpudiag defines. Each also has the built-in base that suits it."""


class QuotedError(NamedTuple):
    """An error from another process or thread, as the message of the one that stands for it has it."""

    type: str
    message: str
    place: str  # such as "in DataLoader worker process 0"
    frames: str  # as a traceback prints them

    def __str__(self) -> str:
        return f"{self.type} {self.place}: {self.message}".removesuffix(": ")


def find_quoted(message: str) -> QuotedError | None:
    """The error that PyTorch quotes in this message, if any. Of a chain of errors, it is the last."""
    opening = _RAISED_AGAIN.match(message)
    tracebacks = list(_TRACEBACK.finditer(message)) if opening else []
    if not opening or not tracebacks:
        return None
    last = tracebacks[-1]
    return QuotedError(type=last[2], message=message[last.end() :].strip(), place=opening[1], frames=last[1])


def message_of(error: BaseException) -> str:
    """Its whole message, or nothing if `str` fails."""
    with suppress(Exception):
        return str(error)
    return ""


def describe_error(error: BaseException) -> str:
    """Its class and message. For a worker's error these are the real ones, without the traceback between them."""
    message = message_of(error)
    if quoted := find_quoted(message):
        return str(quoted)[:MAX_CHARS]
    return f"{type(error).__name__}: {message}"[:MAX_CHARS].removesuffix(": ")
