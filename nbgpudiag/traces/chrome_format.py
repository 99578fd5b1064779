"""Parsing the profiler's Chrome trace format as a stream, so that only the events that matter take memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from sys import intern
from typing import Any

from nbgpudiag.record import files
from nbgpudiag.record.files import BadFile
from nbgpudiag.record.model import Gpu, RankId
from nbgpudiag.traces.events import GpuEvent, GpuEventKind, HostEvent, Trace
from nbgpudiag.traces.json_stream import JsonStream

# These two bound the time and memory that a file can cost.
MAX_BYTES = 2**30  # unpacked
MAX_EVENTS = 5_000_000  # real traces have about 4,000 a megabyte

# Times beyond these limits are damage. CUPTI leaves some times at zero, which is decades from the others.
_MAX_ORIGIN_US = 1e19  # above Unix time even in nanoseconds; NaN and infinity fail the test too
_MAX_DURATION_US = 1e12  # 12 days
_MAX_OFFSET_US = 1e13  # 116 days from the first event
_US_PER_S = 1e6
_BATCH_SIZE_LIMIT = 2**31  # a record holds a step's samples in 32 bits

# In lower case. Before PyTorch 1.10 the categories were Kernel, Memcpy, Memset, Runtime and Operator.
_OPERATOR_CATEGORIES = ("operator", "cpu_op", "user_annotation", "")
_CUDA_CALL_CATEGORIES = ("runtime", "cuda_runtime", "cuda_driver")
_GPU_CATEGORIES: dict[str, GpuEventKind] = {
    "kernel": "kernel",
    "memcpy": "copy",
    "gpu_memcpy": "copy",
    "memset": "fill",
    "gpu_memset": "fill",
}
_COMPLETE_EVENT = "X"  # the format's type for an event with a start and a duration
_QUEUES_OR_WAITS = re.compile("Launch|Memcpy|Memset|Synchronize")
# For the operators that models begin with, the position of the input whose first dimension is the batch.
_BATCH_INPUTS = {
    "aten::linear": 0,
    "aten::conv1d": 0,
    "aten::conv2d": 0,
    "aten::conv3d": 0,
    "aten::embedding": 1,
}
# What using a JSON value of the wrong shape raises.
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)


def read_trace(path: Path) -> Trace:
    """Parse a trace file, plain or gzipped. Raises `BadFile`.

    Malformed events are counted and skipped, as they are by the trace viewers.
    """
    trace = Trace()
    parser = _EventParser(trace)
    with files.reading(path, MAX_BYTES) as text:
        for count, event in enumerate(_read_events(JsonStream(text), trace)):
            if count >= MAX_EVENTS:
                raise BadFile(f"{path} is too large: it has more than {MAX_EVENTS:,} events. Trace fewer steps.")
            try:
                if event.get("ph") == _COMPLETE_EVENT:
                    parser.add(event)
            except _MALFORMED:
                trace.unreadable_count += 1
    if not _is_from_pytorch(trace):
        raise BadFile(f"{path} has no PyTorch operators or GPU kernels: it is empty, or another program's trace.")
    return trace


def _is_from_pytorch(trace: Trace) -> bool:
    if trace.gpu_events or trace.cuda_calls:
        return True
    # PyTorch's own annotations have a "#", as in "ProfilerStep#3".
    return any(not event.is_annotation or "#" in event.name for event in trace.operators)


def _read_events(stream: JsonStream, trace: Trace) -> Iterator[Any]:
    """Yield the raw events, and put the metadata in `trace`. A file is an array of events, or an object with one."""
    if stream.accept("["):
        yield from stream.read_items()
        return
    stream.expect("{")
    while not stream.accept("}"):
        key = stream.read_value()
        stream.expect(":")
        if key == "traceEvents":
            stream.expect("[")
            yield from stream.read_items()
            continue
        value = stream.read_value()
        with suppress(*_MALFORMED):
            if key == "deviceProperties":
                _add_gpus(trace, value)
            elif key == "distributedInfo":
                _add_rank(trace, value)


def _add_gpus(trace: Trace, devices: Any) -> None:
    for device in devices:
        index = int(device["id"])
        name = str(device["name"])
        memory_bytes = int(device["totalGlobalMem"])
        trace.gpus[index] = Gpu(index, name, memory_bytes)
        trace.capabilities[index] = int(device["computeMajor"])


def _add_rank(trace: Trace, distributed: Any) -> None:
    world_size = int(distributed["world_size"])
    if world_size > 1:
        trace.rank = RankId(int(distributed["rank"]), world_size)


class _EventParser:
    """Adds raw events to a trace, with times relative to the first event's, and with repeated strings interned."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._origin_us: float | None = None

    def add(self, event: dict[str, Any]) -> None:
        """Add one event, unless a record has no use for it. Raises one of `_MALFORMED` if it cannot be read.

        This runs up to `MAX_EVENTS` times, so it makes few calls, and passes the events' fields by position.
        """
        name = intern(event["name"])
        duration_us = float(event["dur"])
        timestamp_us = float(event["ts"])
        if self._origin_us is None:
            if not abs(timestamp_us) < _MAX_ORIGIN_US:
                raise ValueError
            self._origin_us = timestamp_us
        offset_us = timestamp_us - self._origin_us
        if not (0 <= duration_us < _MAX_DURATION_US and abs(offset_us) < _MAX_OFFSET_US):
            raise ValueError
        start_s = offset_us / _US_PER_S
        end_s = (offset_us + duration_us) / _US_PER_S
        thread = intern(str(event.get("tid")))  # for a GPU event, the stream
        category = str(event.get("cat", "")).lower()
        arguments = event.get("args") or {}

        if category in _OPERATOR_CATEGORIES:
            # Old traces give annotations the operators' category. Only an operator's name has a namespace.
            is_annotation = category == "user_annotation" or (category != "cpu_op" and "::" not in name)
            stack = arguments.get("Call stack")
            stack = intern(stack) if stack else None
            batch_size = _batch_size(name, arguments) if name in _BATCH_INPUTS else None
            operator = HostEvent(start_s, end_s, name, thread, is_annotation, None, batch_size, stack)
            self._trace.operators.append(operator)
        elif category in _CUDA_CALL_CATEGORIES:
            if _QUEUES_OR_WAITS.search(name):
                call_id = int(arguments.get("correlation", -1))
                call = HostEvent(start_s, end_s, name, thread, correlation=call_id)
                self._trace.cuda_calls.append(call)
        elif category in _GPU_CATEGORIES:
            gpu_index = arguments.get("device", event.get("pid"))
            if type(gpu_index) is not int:
                gpu_index = 0
            correlation = int(arguments["correlation"]) if "correlation" in arguments else None
            copied_bytes = int(arguments.get("bytes", 0))
            kind = _GPU_CATEGORIES[category]
            gpu_event = GpuEvent(start_s, end_s, name, kind, gpu_index, thread, correlation, copied_bytes)
            self._trace.gpu_events.append(gpu_event)
        elif category == "python_function":
            caller = intern(arguments.get("CallFrom", ""))
            call = HostEvent(start_s, end_s, name, thread, stack=caller)
            self._trace.python_calls.append(call)
        elif category == "trace":  # the one event that spans the profiler's whole run
            self._trace.stopped_s = end_s


def _batch_size(name: str, arguments: dict[str, Any]) -> int | None:
    """Return the first dimension of a layer's input, or None if the trace has no shapes or the input is no batch."""
    try:
        dimensions = arguments["Input Dims"][_BATCH_INPUTS[name]]
        if len(dimensions) > 1 and 0 < dimensions[0] < _BATCH_SIZE_LIMIT:
            return int(dimensions[0])
    except _MALFORMED:
        pass
    return None
