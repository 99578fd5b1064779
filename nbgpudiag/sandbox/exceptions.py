"""The ways in which a rerun ends without a result."""

from __future__ import annotations

from nbgpudiag.errors import Error


class Refused(Error):
    """The rerun cannot be made safely. The message gives the reason and the way out."""


class NeedsKernel(Refused):
    """The rerun cannot have a process of its own. `uncopyable` names the class that must be shared, if any."""

    def __init__(self, reason: str, uncopyable: str | None = None) -> None:
        super().__init__(reason)
        self.uncopyable = uncopyable


class NeedsNetwork(Refused):
    """The cell connects to a TCP port that its process was not allowed."""

    def __init__(self, reason: str, port: int = 0) -> None:
        super().__init__(reason)
        self.port = port


class NoRoom(Refused):
    """The copy does not fit on the GPU."""


class Crashed(Error):
    """The rerun's process ended without an answer."""


class Ended(Error):
    """The reruns were ended from outside."""


class StoppedByUser(Ended):
    """The user pressed Stop."""


class OutOfTime(Ended):
    """The time limit was reached."""


class MovedToHost(Error, RuntimeError):
    """Tensors that waited on the host could not return to the GPU. They are intact, and on the CPU."""
