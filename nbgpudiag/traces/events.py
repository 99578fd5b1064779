"""The profiler's Chrome trace format, read as a stream, so that only the events that matter take memory."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from nbgpudiag.record import files
from nbgpudiag.record.files import BadFile
from nbgpudiag.record.model import Gpu, RankId

MAX_BYTES = 2**30  # unpacked
MAX_EVENTS = 5_000_000  # real traces have about 4,000 a megabyte
_CHUNK_CHARS = 1 << 20
_MAX_VALUE_CHARS = 16 << 20

# Before PyTorch 1.10 the categories were Kernel, Memcpy, Memset, Runtime and Operator.
_ON_CARD = {"kernel": "kernel", "memcpy": "copy", "gpu_memcpy": "copy", "memset": "fill", "gpu_memset": "fill"}
_RUNTIME = ("runtime", "cuda_runtime", "cuda_driver")
_OPERATORS = ("operator", "cpu_op", "user_annotation", "")
_ENQUEUES_OR_WAITS = re.compile("Launch|Memcpy|Memset|Synchronize")
# The input whose first dimension is the batch, for operators that models begin with.
_BATCH_INPUT = {f"aten::{name}": 0 for name in ("linear", "conv1d", "conv2d", "conv3d")} | {"aten::embedding": 1}


class Op(NamedTuple):
    """Something that the host did. All times are seconds from an arbitrary origin."""

    start: float
    end: float
    name: str
    thread: str
    annotation: bool = False  # a label around other work, from `record_function`
    correlation: int | None = None  # set for CUDA calls: ties a launch to its work on the card
    batch: int | None = None
    stack: str | None = None  # "file(line): function;…", innermost first


class Work(NamedTuple):
    """A kernel, copy or fill on a card."""

    start: float
    end: float
    name: str
    kind: str
    card: int
    stream: str
    correlation: int | None
    bytes: int


@dataclass
class Trace:
    ops: list[Op] = field(default_factory=list)
    cuda_calls: list[Op] = field(default_factory=list)
    python_calls: list[Op] = field(default_factory=list)  # `stack` is the caller's "file:line"
    work: list[Work] = field(default_factory=list)
    cards: dict[int, Gpu] = field(default_factory=dict)
    capabilities: dict[int, int] = field(default_factory=dict)  # each card's major compute capability
    member: RankId | None = None
    stopped: float = math.inf  # when the profiler did; a label that was still open then has a later, false end
    unreadable: int = 0  # events that lack a usable name or time
    _origin_us: float | None = None

    def add(self, event: dict[str, Any]) -> None:
        category = str(event.get("cat", "")).lower()
        name, length_us = sys.intern(event["name"]), float(event["dur"])
        if self._origin_us is None and abs(float(event["ts"])) < 1e19:
            self._origin_us = float(event["ts"])
        offset_us = float(event["ts"]) - (self._origin_us or 0.0)
        if not (0 <= length_us < 1e12 and abs(offset_us) < 1e13):  # CUPTI leaves some times at zero
            raise ValueError
        start, end = offset_us / 1e6, (offset_us + length_us) / 1e6
        thread, args = sys.intern(str(event.get("tid"))), event.get("args") or {}
        if category in _OPERATORS:
            annotation = category == "user_annotation" or (category != "cpu_op" and "::" not in name)
            stack = sys.intern(args["Call stack"]) if args.get("Call stack") else None
            self.ops.append(Op(start, end, name, thread, annotation, None, _batch(name, args), stack))
        elif category in _RUNTIME and _ENQUEUES_OR_WAITS.search(name):
            self.cuda_calls.append(Op(start, end, name, thread, False, int(args.get("correlation", -1))))
        elif category in _ON_CARD:
            card = args.get("device", event.get("pid"))
            correlation = int(args["correlation"]) if "correlation" in args else None
            card, kind, copied = card if type(card) is int else 0, _ON_CARD[category], int(args.get("bytes", 0))
            self.work.append(Work(start, end, name, kind, card, thread, correlation, copied))
        elif category == "trace":
            self.stopped = end
        elif category == "python_function":
            self.python_calls.append(Op(start, end, name, thread, stack=sys.intern(args.get("CallFrom", ""))))

    def describe(self, key: object, value: Any) -> None:
        if key == "deviceProperties":
            for card in value:
                index = int(card["id"])
                self.cards[index] = Gpu(index, str(card["name"]), int(card["totalGlobalMem"]))
                self.capabilities[index] = int(card["computeMajor"])
        elif key == "distributedInfo" and int(value["world_size"]) > 1:
            self.member = RankId(int(value["rank"]), int(value["world_size"]))


_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)


def read(path: Path) -> Trace:
    """Raises `BadFile`. Odd events are counted and skipped, as they are by the trace viewers."""
    trace = Trace()
    with files.reading(path, MAX_BYTES) as text:
        for count, event in enumerate(_events(_Stream(text), trace)):
            if count >= MAX_EVENTS:
                raise BadFile(f"{path} is too large: it has more than {MAX_EVENTS:,} events. Trace fewer steps.")
            try:
                if event.get("ph") == "X":
                    trace.add(event)
            except _MALFORMED:
                trace.unreadable += 1
    if not (trace.work or trace.cuda_calls or any(not op.annotation or "#" in op.name for op in trace.ops)):
        raise BadFile(f"{path} has no PyTorch operators or GPU kernels: it is empty, or another program's trace.")
    return trace


def _batch(name: str, args: dict[str, Any]) -> int | None:
    if name in _BATCH_INPUT:
        with suppress(*_MALFORMED):
            dimensions = args["Input Dims"][_BATCH_INPUT[name]]
            return int(dimensions[0]) if len(dimensions) > 1 and 0 < dimensions[0] < 2**31 else None
    return None


def _events(stream: _Stream, trace: Trace) -> Iterator[Any]:
    if stream.takes("["):
        yield from stream.items()
        return
    stream.expect("{")
    while not stream.takes("}"):
        key = stream.value()
        stream.expect(":")
        if key == "traceEvents":
            stream.expect("[")
            yield from stream.items()
        else:
            value = stream.value()
            with suppress(*_MALFORMED):
                trace.describe(key, value)


class _Stream:
    """JSON values one at a time. Commas count as white space: some versions of the profiler write spare ones."""

    _skip = re.compile(r"[\s,]*").match
    _decode = json.JSONDecoder(strict=False).raw_decode

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._at = text, "", 0

    def takes(self, mark: str) -> bool:
        self._advance()
        found = self._buffer.startswith(mark, self._at)
        self._at += found
        return found

    def expect(self, mark: str) -> None:
        if not self.takes(mark):
            raise ValueError(f"expected {mark}")

    def items(self) -> Iterator[Any]:
        while not self.takes("]"):
            yield self._value_here()

    def value(self) -> Any:
        self._advance()
        return self._value_here()

    def _value_here(self) -> Any:
        while True:
            try:
                value, self._at = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                if len(self._buffer) - self._at > _MAX_VALUE_CHARS or not self._refill():
                    raise ValueError(error.msg) from None
            else:
                return value

    def _advance(self) -> None:
        """Move to the next mark, with enough text in hand that no number is cut in two."""
        while True:
            self._at = self._skip(self._buffer, self._at).end()  # type: ignore[union-attr]
            if len(self._buffer) - self._at > 64 or not self._refill():
                return

    def _refill(self) -> bool:
        more = self._text.read(_CHUNK_CHARS)
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
