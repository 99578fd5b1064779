"""Where release 0.1.0 kept the type of `Run.watcher` and the error of `Run.trace`, for programs that import them."""

from nbgpudiag.sandbox.deadline import Watcher
from nbgpudiag.sandbox.exceptions import Refused

__all__ = ["Refused", "Watcher"]
