"""The parts of a framework's training loop besides the steps, such as its logging: their frames, and their fixes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbgpudiag.runtime import passive

# The kinds that most frameworks have. They are saved in records and shown to the user.
CALLBACKS = "callbacks"
LOGGING = "logging"
PROGRESS_BAR = "the progress bar"
METRICS = "metrics"
CHECKPOINTS = "checkpoints"
STEPS = "the steps and the loop itself"  # all that belongs to no other part


class Interval(NamedTuple):
    """The argument that sets how often a part runs, and its present value."""

    argument: str
    every: int


IntervalReader = Callable[[Any], Interval | None]


@dataclass(frozen=True)
class Part:
    """One part of one framework's loop. Patterns are regular expressions for the end of a frame's "path:function"."""

    kind: str  # unique within the framework, in words that fit "waits for ..."
    advice: str  # for when no interval is known
    command: str | None = None

    # How a stack shows it. One sign is enough.
    frames: str | None = None
    classes: tuple[str, ...] = ()  # the names of base classes, of the objects that `Framework.dispatchers` find
    calls_users_function: str | None = None  # a frame that calls a plain function of the user's, and not a method

    # It is given the matching frame's `self` or the dispatched object. It runs in a stack sample, so it is passive.
    read_interval: IntervalReader | None = None
    interval_call: str | None = None  # the call that takes the interval's argument


def stored(value: Any, path: str) -> Any:
    """Follow a dotted path of attributes without running any code. Returns None if one is missing."""
    for name in path.split("."):
        value = passive.attribute(value, name)
    return value


def interval_at(path: str, argument: str) -> IntervalReader:
    """Return a reader of the positive whole number that is stored at a dotted path, and that `argument` sets."""

    def read(owner: Any) -> Interval | None:
        every = count_at(owner, path)
        return Interval(argument, every) if every else None

    return read


def count_at(owner: Any, path: str) -> int:
    """Return the positive whole number that is stored at a dotted path, or else 0."""
    count = stored(owner, path)
    return count if type(count) is int and count > 0 else 0


def has_early_stopping(owner: Any, path: str) -> bool:
    """Whether the list of callbacks at a dotted path has one for early stopping."""
    callbacks = stored(owner, path)
    classes = [base for callback in callbacks for base in type(callback).__mro__] if type(callbacks) is list else []
    return any(base.__name__.startswith("EarlyStopping") for base in classes)


def callbacks(base_class: str, epoch_hook: str) -> Part:
    """Return the part for the callbacks that are of no other kind."""
    advice = f"Have this callback work only once in many batches, or once an epoch, in `{epoch_hook}`."
    return Part(CALLBACKS, advice, classes=(base_class,))
