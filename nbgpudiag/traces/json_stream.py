"""Reading a large JSON document one value at a time.

Commas count as white space, because some versions of the profiler write spare ones, which a strict parser refuses.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO, Any

_CHUNK_CHARS = 1 << 20  # a larger read takes more memory, and a smaller one more calls
_MAX_VALUE_CHARS = 16 << 20  # a value that is still incomplete at this length is damage, not worth buffering further
_LOOKAHEAD_CHARS = 64  # more than any number's length: a number cut in two by a chunk's end would still parse

_match_separators = re.compile(r"[\s,]*").match
_decode = json.JSONDecoder(strict=False).raw_decode


class JsonStream:
    """A cursor over JSON text. Every method raises ValueError if the text is damaged or cut short."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._buffer = ""
        self._position = 0

    def accept(self, punctuation: str) -> bool:
        """Consume one character if it comes next, and return whether it did."""
        self._skip_separators()
        if not self._buffer.startswith(punctuation, self._position):
            return False
        self._position += 1
        return True

    def expect(self, punctuation: str) -> None:
        """Consume one character, which must come next."""
        if not self.accept(punctuation):
            raise ValueError(f"expected {punctuation}")

    def read_value(self) -> Any:
        """Consume and return the next whole value."""
        self._skip_separators()
        return self._decode_value()

    def read_items(self) -> Iterator[Any]:
        """Yield the items of an array whose opening bracket has been consumed, and consume its closing one."""
        while not self.accept("]"):
            yield self._decode_value()

    def _decode_value(self) -> Any:
        while True:
            try:
                value, self._position = _decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                buffered_chars = len(self._buffer) - self._position
                if buffered_chars > _MAX_VALUE_CHARS or not self._read_chunk():
                    raise ValueError(error.msg) from None
            else:
                return value

    def _skip_separators(self) -> None:
        while True:
            separators = _match_separators(self._buffer, self._position)
            assert separators  # the pattern also matches nothing
            self._position = separators.end()
            buffered_chars = len(self._buffer) - self._position
            if buffered_chars > _LOOKAHEAD_CHARS or not self._read_chunk():
                return

    def _read_chunk(self) -> bool:
        """Drop the consumed text and append a chunk. Returns False at the end of the file."""
        chunk = self._text.read(_CHUNK_CHARS)
        self._buffer = self._buffer[self._position :] + chunk
        self._position = 0
        return bool(chunk)
