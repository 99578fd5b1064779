"""Which of a record's DataLoaders matters most."""

from __future__ import annotations

from collections.abc import Iterable

from nbgpudiag.record.model import Loader, Record


def most_waited_for(loaders: Iterable[Loader]) -> Loader | None:
    """Return the loader that the loop waited for longest, leaving out the one-off start of its workers."""
    return max(loaders, key=lambda loader: loader.wait_s - loader.startup_s, default=None)


def main_loader(record: Record) -> Loader | None:
    """Return the loader that training waited for most; in a cell that only evaluates, any loader qualifies."""
    training_loaders = [loader for loader in record.loaders if loader.training]
    if training_loaders or any(span.stage == "training" for span in record.spans):
        return most_waited_for(training_loaders)
    return most_waited_for(record.loaders)
