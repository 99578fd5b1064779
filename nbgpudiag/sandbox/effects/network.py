"""Lets a rerun read over HTTP, and send nothing else. It looks at what any Python client hands to a socket."""

from __future__ import annotations

import dis
import re
import socket
import ssl
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, NoReturn

from nbgpudiag.runtime import user_code
from nbgpudiag.sandbox.effects.scope import Scope, call_outside, refuse, users_line
from nbgpudiag.sandbox.exceptions import NeedsNetwork, Refused

# The audit events whose arguments are a socket and the address that it is about to reach.
ADDRESS_EVENTS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_READING_REQUESTS = (b"GET ", b"HEAD ", b"OPTIONS ", b"CONNECT ")  # the last asks a proxy for a tunnel
# What asyncio sends once it has encrypted a request, which was looked at before that.
# Each record starts with its content type and then with 3, the protocol's major version.
_TLS_RECORDS = tuple(bytes([kind, 3]) for kind in (20, 21, 22, 23))
_HEAD_BYTES = 200  # enough for a request's method and the start of its path
_SHOWN_BYTES = 12  # of a path: enough to recognize the service, and too few for a token
_HTTP_CLIENTS = ("requests", "httpx", "urllib3", "urllib", "http")
_DOWNLOADS = ("urlretrieve", "request_chunked", "endheaders")  # their result is in a file, or comes later
_SENDERS = (
    (socket.socket, ("send", "sendall", "sendto", "sendmsg", "sendfile")),
    (ssl.SSLSocket, ("send", "sendall", "write")),
    (ssl.SSLObject, ("write",)),
)
_WAY_OUT = "A rerun sends nothing. Move that line to another cell, or put it behind a variable and turn that off."


def install(replace: Callable[[Any, str, Callable[..., Any]], None]) -> None:
    """Check all that the rerun sends. `replace` is `Containment.replace`."""
    for owner, names in _SENDERS:
        for name in names:
            if hasattr(owner, name):
                replace(owner, name, _checked(getattr(owner, name), is_encrypting=owner is not socket.socket))


def _checked(send: Callable[..., Any], is_encrypting: bool) -> Callable[..., Any]:
    def checked_send(connection: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(connection, "family", socket.AF_INET) not in _INTERNET:
            return send(connection, data, *args, **kwargs)  # still inside the rerun, so `check_address` is called
        head = _head_of(data)
        if head.startswith(_READING_REQUESTS):
            _check_answer_is_used(head)
        elif head and (is_encrypting or not head.startswith(_TLS_RECORDS)):
            _block(f"{users_line()} sends data over the network{_describe(head)}. {_WAY_OUT}")
        return call_outside(send, connection, data, *args, **kwargs)  # `sendall` may call `send` for each part

    return checked_send


def _head_of(data: Any) -> bytes:
    """The first bytes, or a question mark for a file or an iterator."""
    if isinstance(data, list | tuple) and data:
        data = data[0]
    try:
        return bytes(memoryview(data).cast("B")[:_HEAD_BYTES])
    except TypeError:
        return b"?"


def _describe(head: bytes) -> str:
    """The method and the start of the path. The rest may be a webhook's secret."""
    method, _, rest = head.partition(b" /")
    if not (rest and method.isalpha()):
        return ""
    first_name = re.split(rb"[ /?]", rest)[0][:_SHOWN_BYTES]
    return f" ({method.decode()} /{first_name.decode(errors='replace')}…)"


def _check_answer_is_used(head: bytes) -> None:
    """Some webhooks are a GET. One whose answer the user's own line throws away is no read."""
    called = None  # the outermost frame of a library's
    for frame in user_code.stack(sys._getframe()):
        if user_code.package_of(frame.f_code.co_filename) is None:
            if called is not None and _returns_the_answer(called) and _discards_the_result(frame):
                _block(f"{users_line()} calls a web address and ignores the answer{_describe(head)}. {_WAY_OUT}")
            return
        called = frame


def _returns_the_answer(frame: FrameType) -> bool:
    """Whether this is the frame of an HTTP client's function whose result is the server's answer."""
    module = str(frame.f_globals.get("__name__"))
    if frame.f_code.co_name in _DOWNLOADS or module == "http.client":
        return False
    return module.partition(".")[0] in _HTTP_CLIENTS


def _discards_the_result(frame: FrameType) -> bool:
    """Whether the call that this frame is making is a statement of its own."""
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > frame.f_lasti:
            return instruction.opname == "POP_TOP"
    return False


def check_address(connection: socket.socket, address: Any, ports: Collection[int] | None, scratch: str) -> None:
    """Check one of `ADDRESS_EVENTS`. `ports` are those that the system allows, or None if it allows all."""
    if address is None:  # `sendmsg` on a socket that is connected, and so has been checked
        return
    if connection.family not in _INTERNET:
        is_own = isinstance(address, str) and (address.startswith(scratch) or "pymp-" in address)
        if not is_own:
            _block(f"{users_line()} talks to another program through the socket {address!r}. {_WAY_OUT}")
        return
    if connection.type != socket.SOCK_STREAM or ports is None:
        return

    port = address[1]
    if port not in ports:
        error = NeedsNetwork(f"{users_line()} connects to port {port}.", port)
        if _is_wanted_by_the_cell():
            refuse(error)
        _block(error)


def _is_wanted_by_the_cell() -> bool:
    """False on a library's background thread, whose connection is more likely telemetry."""
    return user_code.user_frame(sys._getframe()) is not None


def _block(reason: str | Refused) -> NoReturn:
    assert Scope.current
    Scope.current.block(Refused(reason) if isinstance(reason, str) else reason)
