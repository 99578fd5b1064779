"""The work of frozen layers on a loop's batches, as frozen dataclasses."""

from __future__ import annotations

from dataclasses import dataclass

from nbgpudiag.record.location import Location


@dataclass(frozen=True)
class FrozenPart:
    """A module that is not trained, and whose inputs follow from the batch alone."""

    name: str  # of its class
    ordinal: int  # among the modules of that name, in the order in which a step first calls them
    calls: int = 1  # for one batch
    is_last: bool = True  # something other than a frozen part reads its results


@dataclass(frozen=True)
class FrozenWork:
    """What the frozen parts of a training step cost, and whether their inputs come again."""

    parts: tuple[FrozenPart, ...]
    seconds: float  # in one step, on the clock of the device that runs them
    parameters: int
    sample_bytes: int  # of the results that the rest of the step reads
    location: Location | None = None  # the line that calls the slowest part
    samples_repeated: int = 0  # that were drawn again and compared; each was unchanged
    table_samples: int | None = None  # with no loader: the rows of the unchanged tensor from which batches are taken
    training_layers: tuple[str, ...] = ()  # the classes of dropout and batch normalization that are in training mode
    by_sample: bool = True  # each result has one row for each sample
    has_hooks: bool = False  # a part has forward hooks, which may keep what it computes
