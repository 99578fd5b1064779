"""The base of our errors, and the wording of anyone's."""

from __future__ import annotations

from contextlib import suppress

MAX_CHARS = 2000  # a message may quote a whole batch


class Error(Exception):
    """The base of every error that nbgpudiag defines. Each also has the built-in base that suits it."""


def describe_error(error: BaseException) -> str:
    """Its class and message, or the class alone if `str` fails."""
    with suppress(Exception):
        return f"{type(error).__name__}: {error}"[:MAX_CHARS].removesuffix(": ")
    return type(error).__name__
