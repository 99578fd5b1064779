"""Making a probe: a wrapper that reports a call to our code, and passes everything through unchanged."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from nbgpudiag.measure.steps.dispatch import RAISED, Dispatcher
from nbgpudiag.runtime.guard import guarded, skipped
from nbgpudiag.runtime.patches import Patches

Before = Callable[..., Any]  # is given the call's args and kwargs. Returns None if the call is of no interest
After = Callable[..., None]  # is given what `Before` returned, and the call's result or `RAISED`


def ignore_result(*_: Any) -> None:
    """An `After` with nothing to do."""


class ProbeFactory:
    """Makes probes that are silent while the dispatcher is not armed, and whose errors go to `on_error`."""

    def __init__(self, dispatcher: Dispatcher, on_error: Callable[[Exception], None]) -> None:
        self.dispatcher = dispatcher
        self.patches = Patches()
        self._on_error = on_error

    def guard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, made safe to call from inside the user's code. Its time counts as the probes' cost."""
        return guarded(function, self._on_error, self.dispatcher.tracker.cost)

    def around(self, original: Any, before: Before, after: After) -> Callable[..., Any]:
        """A probe around `original`."""
        before = self.guard(before)
        after = self.guard(after)
        dispatcher = self.dispatcher

        @functools.wraps(original)
        @skipped
        def probe(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if torch.compiler.is_dynamo_compiling() or not dispatcher.armed:
                return original(*args, **kwargs)
            token = before(args, kwargs)
            if token is None:
                return original(*args, **kwargs)
            result = RAISED
            try:
                result = original(*args, **kwargs)
                return result
            finally:
                after(token, result)

        return probe

    def wrap(self, owner: Any, name: str, before: Before, after: After = ignore_result) -> None:
        """Put a probe around an attribute, until `patches` are undone."""
        self.patches.set(owner, name, self.around(getattr(owner, name), before, after))
