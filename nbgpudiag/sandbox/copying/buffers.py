"""The bytes of tensors and arrays, stored once in a file in memory that each rerun maps privately.

Ranges of host memory that overlap are stored as one, so views, and a tensor over an array, still share memory.
"""

from __future__ import annotations

import bisect
import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

ALIGNMENT = 64  # as PyTorch's allocator has it; vector instructions are slower without
CHUNK_BYTES = 32 * 2**20  # between two checks of the deadline; also what a copy from the GPU needs on the host
# A private mapping of a file may have been written to, so it is copied unless it is larger than this.
LARGEST_PRIVATE_BYTES = 2**30
# Linux's values, which Python's `mmap` module may lack.
_MADV_POPULATE_READ = 22
_MAP_NORESERVE = 0x4000


class Region(NamedTuple):
    address: int
    size_bytes: int
    offset: int  # in the file
    is_shared: bool  # by several tensors or arrays


class FileRange(NamedTuple):
    """Memory that is a file on disk, mapped. A rerun maps it again."""

    path: str
    offset: int


@dataclass(frozen=True)
class FileLayout:
    """Where everything lies in the file."""

    regions: list[Region]
    gpu_offsets: list[int]  # by the storage's number
    host_end: int
    end: int


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    """A new tensor over the storage, so that writing to it changes no other tensor's version."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class BufferWriter:
    """Collects memory while the objects are pickled, and writes it once its size is known."""

    def __init__(self) -> None:
        self.gpu_storages: list[torch.UntypedStorage] = []
        self._ranges: list[tuple[int, int]] = []
        self._owners: list[Any] = []  # keep the ranges valid
        self._mappings = list(_file_mappings())

    def file_at(self, address: int, size_bytes: int) -> FileRange | None:
        """The file that can be mapped again in place of this memory, if there is one."""
        index = bisect.bisect_right(self._mappings, address, key=lambda mapping: mapping.start) - 1
        if index < 0 or address + size_bytes > self._mappings[index].end:
            return None
        mapping = self._mappings[index]
        if not mapping.equals_file and size_bytes <= LARGEST_PRIVATE_BYTES:
            return None
        return FileRange(mapping.path, mapping.offset + address - mapping.start)

    def add_host(self, owner: Any, address: int, size_bytes: int) -> int | FileRange:
        """Returns what `BufferReader.host` takes."""
        if in_file := self.file_at(address, size_bytes):
            return in_file
        self._ranges.append((address, address + size_bytes))
        self._owners.append(owner)
        return address

    def add_gpu(self, storage: torch.UntypedStorage) -> int:
        """Returns what `BufferReader.gpu` takes."""
        self.gpu_storages.append(storage)
        return len(self.gpu_storages) - 1

    def layout(self, offset: int) -> FileLayout:
        """For a file whose first `offset` bytes are taken."""
        regions = []
        for group in _merged(self._ranges):
            size_bytes = group.end - group.start
            offset += (group.start - offset) % ALIGNMENT  # aligned in the file as it is in memory
            regions.append(Region(group.start, size_bytes, offset, group.is_shared))
            offset += size_bytes
        host_end = offset
        gpu_offsets = []
        for storage in self.gpu_storages:
            gpu_offsets.append(offset)
            offset += storage.nbytes()
        return FileLayout(regions, gpu_offsets, host_end, offset)

    def write(self, file: IO[bytes], layout: FileLayout, check: Callable[[], None]) -> None:
        for region in layout.regions:
            file.seek(region.offset)
            for start, end in _chunks(region.size_bytes):
                file.write((ctypes.c_char * (end - start)).from_address(region.address + start))
                check()
        for storage, offset in zip(self.gpu_storages, layout.gpu_offsets):
            file.seek(offset)
            for start, end in _chunks(storage.nbytes()):
                file.write(as_bytes(storage)[start:end].cpu().numpy().data)
                check()
        file.flush()
        self._owners.clear()


def _chunks(size_bytes: int) -> Iterator[tuple[int, int]]:
    for start in range(0, size_bytes, CHUNK_BYTES):
        yield start, min(start + CHUNK_BYTES, size_bytes)


@dataclass(slots=True)
class _Overlap:
    """The addresses that one or more overlapping ranges cover."""

    start: int
    end: int
    is_shared: bool = False  # by several ranges


def _merged(ranges: list[tuple[int, int]]) -> list[_Overlap]:
    groups: list[_Overlap] = []
    for start, end in sorted(ranges):
        if groups and start < groups[-1].end:
            latest = groups[-1]
            latest.end = max(latest.end, end)
            latest.is_shared = True
        else:
            groups.append(_Overlap(start, end))
    return groups


class _Mapping(NamedTuple):
    start: int
    end: int
    path: str
    offset: int
    equals_file: bool


def _file_mappings() -> Iterator[_Mapping]:
    """This process's mappings of files that still exist, by address."""
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return
    for line in lines:
        addresses, permissions, offset, _, _, *names = os.fsdecode(line).split(maxsplit=5)
        path = names[0] if names else ""
        is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
        if path.startswith("/") and not is_device and not path.endswith(" (deleted)"):
            start, end = (int(address, 16) for address in addresses.split("-"))
            equals_file = "s" in permissions or "w" not in permissions  # shared, or read-only
            yield _Mapping(start, end, path, int(offset, 16), equals_file)


def map_privately(descriptor: int, size_bytes: int, offset: int = 0) -> mmap.mmap:
    """Writable, while the file stays as it is. No swap is reserved, so a file may be larger than memory."""
    if sys.platform != "linux":
        return mmap.mmap(descriptor, size_bytes, access=mmap.ACCESS_COPY, offset=offset)
    return mmap.mmap(descriptor, size_bytes, mmap.MAP_PRIVATE | _MAP_NORESERVE, offset=offset)


def read_to_gpu(file: IO[bytes], offset: int, storage: torch.UntypedStorage) -> None:
    """In chunks, so that the bytes are never in this process's host memory all at once."""
    target = as_bytes(storage)
    chunk = torch.empty(min(CHUNK_BYTES, storage.nbytes()), dtype=torch.uint8, device="cpu")
    with open(file.fileno(), "rb", buffering=0, closefd=False) as unbuffered:
        unbuffered.seek(offset)
        for start, end in _chunks(storage.nbytes()):
            unbuffered.readinto(chunk[: end - start].numpy().data)
            target[start:end].copy_(chunk[: end - start])


class BufferReader:
    """One rerun's view of the buffers. What it writes is its own, and what it only reads takes no memory."""

    def __init__(self, file: IO[bytes], layout: FileLayout) -> None:
        self._file = file
        self._layout = layout
        self._addresses = [region.address for region in layout.regions]
        self.memory = map_privately(file.fileno(), layout.host_end)
        if sys.platform == "linux":
            with suppress(OSError):  # or the first epoch would be timed with a page fault for every row
                self.memory.madvise(_MADV_POPULATE_READ)

    def host(self, where: int | FileRange, size_bytes: int) -> tuple[memoryview, bool]:
        """The memory, and whether it must stay where it is: others share it, or it is a file on disk."""
        if isinstance(where, FileRange):
            skipped = where.offset % mmap.ALLOCATIONGRANULARITY
            with Path(where.path).open("rb") as file:
                memory = map_privately(file.fileno(), skipped + size_bytes, where.offset - skipped)
            return memoryview(memory)[skipped:], True
        region = self._layout.regions[bisect.bisect_right(self._addresses, where) - 1]
        start = region.offset + where - region.address
        return memoryview(self.memory)[start : start + size_bytes], region.is_shared

    def gpu(self, number: int, size_bytes: int, device: torch.device) -> torch.UntypedStorage:
        storage = torch.empty(size_bytes, dtype=torch.uint8, device=device).untyped_storage()
        read_to_gpu(self._file, self._layout.gpu_offsets[number], storage)
        return storage
