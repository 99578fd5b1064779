"""Writing files atomically, and reading text files whatever their compression and encoding."""

from __future__ import annotations

import errno
import gzip
import io
import json
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from nbgpudiag.errors import Error
from nbgpudiag.record.units import size

# `--save train.py data/` is a slip, and carrying it out would cost the user a file.
_PROTECTED_SUFFIXES = (".py", ".ipynb", ".sh", ".pt", ".pth", ".ckpt", ".safetensors")
_TEMPORARY_NAME_CHARS = 40  # of the target's name, so that the temporary name stays within the file system's limit
_GZIP_LEVEL = 3  # favours speed, since a running job saves its report again and again
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_SIZE_BYTES = 4  # the last field of a gzip file, which holds its unpacked size
_ENCODING_MARK_BYTES = 4  # enough to tell UTF-8, UTF-16 and UTF-32 apart
_CHUNK_BYTES = 2**20
# Once this share of the limit has been unpacked, a stated size above the limit is believed. A lower share refuses a
# huge file sooner, and calls more truncated files too large.
_CONFIRMING_SHARE = 1 / 8


class BadFile(Error, ValueError):
    """A file cannot be loaded. The message names the file and the cause."""


def check_target(path: str | os.PathLike[str]) -> Path:
    """Return the file that `write` would make, with links followed. Raise OSError if writing is bound to fail."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "This is a folder; give a file's name", str(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "There is no such folder to save in", str(target.parent))
    if _is_protected(target):
        raise FileExistsError(errno.EEXIST, "A report will not replace this file; choose another name", str(path))
    if not _is_writable(target):
        raise PermissionError(errno.EACCES, "You may not write here", str(path))
    return target


def write(path: str | os.PathLike[str], content: bytes, *, durable: bool = True) -> Path:
    """Replace `path` atomically, so that a failure leaves what was there, and return the file written.

    A name that ends in .gz is gzipped. With `durable`, the content is flushed to the disk first. Raises OSError.
    """
    target = check_target(path)
    if target.suffix == ".gz":
        content = gzip.compress(content, _GZIP_LEVEL)
    temporary = _temporary_path(target)
    try:
        with temporary.open("xb") as file:
            _copy_permissions(target, temporary)
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"Nothing was saved: {error.strerror or error}", str(path)) from error
    finally:
        with suppress(OSError):
            temporary.unlink()
    return target


@contextmanager
def reading(path: Path, limit_bytes: int | None = None) -> Iterator[IO[str]]:
    """Open a JSON file as text, gzipped or not, in any Unicode encoding.

    Raises `BadFile` if it unpacks to more than `limit_bytes`, and for faults in its compression, encoding or JSON,
    including those that come up within the `with` block.
    """
    if not stat.S_ISREG(path.stat().st_mode):
        raise BadFile(f"{path} is not an ordinary file.")
    try:
        with path.open("rb") as file:
            yield _open_text(path, file, limit_bytes)
    except EOFError:
        raise BadFile(f"{path} is cut short: it was not written or copied to its end.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadFile(f"{path} is damaged, and cannot be unpacked: {error}.") from None
    except BadFile:
        raise
    except ValueError as error:
        raise BadFile(f"{path} is cut short or damaged: it is not valid JSON ({error!s:.200}).") from None
    except RecursionError:
        raise BadFile(f"{path} is damaged: it is nested too deeply.") from None


def _is_protected(target: Path) -> bool:
    """Return whether `target` is a special file, source code or a checkpoint."""
    if not target.exists():
        return False
    return not target.is_file() or target.suffix.lower() in _PROTECTED_SUFFIXES


def _is_writable(target: Path) -> bool:
    if not os.access(target.parent, os.W_OK):
        return False
    return not target.exists() or os.access(target, os.W_OK)


def _temporary_path(target: Path) -> Path:
    """Return an unused name in the target's folder, since a rename is atomic only within one file system."""
    stem = target.name[:_TEMPORARY_NAME_CHARS]
    token = os.urandom(6).hex()
    return target.with_name(f".{stem}.{token}.tmp")


def _copy_permissions(source: Path, destination: Path) -> None:
    with suppress(OSError):  # `source` need not exist, and some file systems have no permissions
        destination.chmod(stat.S_IMODE(source.stat().st_mode))


def _open_text(path: Path, file: io.BufferedReader, limit_bytes: int | None) -> IO[str]:
    is_gzipped = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
    if limit_bytes is not None:
        _check_file_size(path, limit_bytes)
        if is_gzipped:
            _check_unpacked_size(path, file, limit_bytes)
    if is_gzipped:
        file = cast("io.BufferedReader", gzip.GzipFile(fileobj=file))
    first_bytes = file.peek(_ENCODING_MARK_BYTES)[:_ENCODING_MARK_BYTES]
    return io.TextIOWrapper(file, json.detect_encoding(first_bytes), errors="replace", newline="")


def _check_file_size(path: Path, limit_bytes: int) -> None:
    file_bytes = path.stat().st_size
    if file_bytes > limit_bytes:
        raise BadFile(f"{path} is too large: it has {size(file_bytes)}, more than the limit of {size(limit_bytes)}.")


def _check_unpacked_size(path: Path, file: IO[bytes], limit_bytes: int) -> None:
    """Raise `BadFile` if a gzip file unpacks to more than the limit; otherwise rewind it.

    A gzip file ends with its unpacked size, but that field wraps at 4 GB and is lost when the file is truncated.
    So the bytes are counted, and the stated size is believed only once they bear it out in part.
    """
    file.seek(max(0, path.stat().st_size - _GZIP_SIZE_BYTES))
    stated_bytes = int.from_bytes(file.read(_GZIP_SIZE_BYTES), "little")
    file.seek(0)

    excess = f"it unpacks to more than the limit of {size(limit_bytes)}"
    unpacked = gzip.GzipFile(fileobj=file)
    counted_bytes = 0
    while chunk := unpacked.read(_CHUNK_BYTES):
        counted_bytes += len(chunk)
        if counted_bytes > limit_bytes:
            raise BadFile(f"{path} is too large: {excess}.")
        if stated_bytes > limit_bytes and counted_bytes > _CONFIRMING_SHARE * limit_bytes:
            raise BadFile(f"{path} is too large, unless it is cut short: {excess}.")
    file.seek(0)
