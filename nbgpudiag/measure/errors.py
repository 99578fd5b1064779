"""Naming an exception, whatever its class does."""

from __future__ import annotations

from contextlib import suppress

MAX_CHARS = 2000  # a message may quote a whole batch


def describe_error(error: BaseException) -> str:
    """Its class and message, or the class alone if `str` fails."""
    with suppress(Exception):
        return f"{type(error).__name__}: {error}"[:MAX_CHARS].removesuffix(": ")
    return type(error).__name__
