"""Linux's Landlock, with which a process gives up rights for good. Owns its system calls."""

from __future__ import annotations

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

# The numbers are those of <linux/landlock.h>. The system calls' are the same on x86-64 and ARM64.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_VERSION = 1
_PATH_RULE = 1
_PORT_RULE = 2
_NO_NEW_PRIVILEGES = 38  # PR_SET_NO_NEW_PRIVS, without which only root may restrict itself

_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))  # from REMOVE_DIR to MAKE_SYM
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14
_CONNECT_TCP = 1 << 1
_SCOPE_SIGNALS = 1 << 1

# The first version with each right.
MOVE_VERSION = 2
TRUNCATE_VERSION = 3
NETWORK_VERSION = 4
SIGNAL_VERSION = 6


def _call(number: int, *arguments: int | bytes | None) -> int:
    values = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), *values)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


def version() -> int:
    """The version of Landlock's interface, or 0 if this system has none."""
    if sys.platform != "linux":
        return 0
    try:
        return _call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def devices() -> list[str]:
    """What a GPU's driver and ordinary programs write to. CUDA names its threads in /proc, and fails if it cannot."""
    paths = ["/proc", "/dev/dri", "/dev/nvidia-caps", "/dev/nvidia-caps-imex-channels", "/dev/infiniband"]
    return paths + [str(path) for path in Path("/dev").iterdir() if path.is_char_device() and not path.is_symlink()]


def confine(writable: Iterable[str], ports: Collection[int], abi: int) -> None:
    """From now on this thread, and all that start from it, write only to `writable` and connect only to `ports`."""
    file_rights = _WRITE_FILE
    if abi >= TRUNCATE_VERSION:
        file_rights |= _TRUNCATE
    folder_rights = file_rights | _REMOVE_AND_MAKE
    if abi >= MOVE_VERSION:
        folder_rights |= _MOVE_BETWEEN_FOLDERS
    network_rights = _CONNECT_TCP if abi >= NETWORK_VERSION else 0
    scopes = _SCOPE_SIGNALS if abi >= SIGNAL_VERSION else 0

    # What the ruleset handles is denied, except where a rule allows it.
    handled = struct.pack("=QQQ", folder_rights, network_rights, scopes)
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    try:
        for path in writable:
            with suppress(FileNotFoundError, PermissionError):
                _allow(ruleset, path, file_rights, folder_rights)
        if network_rights:
            for port in ports:
                _call(_ADD_RULE, ruleset, _PORT_RULE, struct.pack("=QQ", _CONNECT_TCP, port), 0)
        ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, file_rights: int, folder_rights: int) -> None:
    descriptor = os.open(path, os.O_PATH | os.O_CLOEXEC)
    try:
        rights = folder_rights if stat.S_ISDIR(os.fstat(descriptor).st_mode) else file_rights
        _call(_ADD_RULE, ruleset, _PATH_RULE, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)
