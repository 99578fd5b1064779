"""What every change provides, and what it is given to work with."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from nbgpudiag.frameworks.framework import Arguments
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif.first_step import FirstCalls, OnModel
from nbgpudiag.whatif.loader_overrides import Loaders, Replace
from nbgpudiag.whatif.obstacles import Blocked
from nbgpudiag.whatif.source_edit import Code, Sources
from nbgpudiag.whatif.step_model import StepModel

Changes = Mapping[str, Any]  # values by key, such as {"num_workers": 4}
NO_MODULE = "The loop called no torch.nn.Module with weights, so there is no model to change. Try what_if(edit={...})."


@dataclass
class Setup:
    """A rerun whose cell is about to start. The runner gives the first six fields, and changes fill in the rest."""

    record: Record  # of the profiled run
    stack: ExitStack  # closed when the cell has ended
    replace: Replace  # patches a function for the rerun's threads, until the rerun ends
    tensors: Iterable[torch.Tensor]  # those that the cell can reach
    loaders: Loaders  # not yet installed
    namespace: dict[str, Any]  # the cell's globals
    pinned: dict[str, Any] = field(default_factory=dict)  # variables to set again after each top-level statement
    after_first_step: list[Callable[[], None]] = field(default_factory=list)
    is_preparing: Callable[[], bool] = lambda: False  # asked after each step; timing begins with the first that is not
    first_calls: FirstCalls = field(default_factory=FirstCalls)

    def on_first_call(self, listener: OnModel) -> None:
        """Hand each model to `listener` just before it is first called, until the first step has ended."""
        self.first_calls.listen(listener)
        self.after_first_step.append(self.first_calls.stop)
        self.stack.callback(self.first_calls.stop)


@dataclass(frozen=True)
class Button:
    """A change's button, before its obstacles are known."""

    name: str
    value: Any
    position: int  # buttons that are otherwise equal are shown in rising order
    answers: tuple[FindingKind, ...] = ()  # with one of these findings it is shown up front, if it may gain
    unadvised: tuple[FindingKind, ...] = ()  # of those, the ones that advise another fix, so it is not highlighted
    useless: str | None = None  # why it is disabled even if nothing is in its way
    needs_room: bool = False  # it is up front only if the first row of buttons has room
    is_the_fix: bool = False  # of the findings that it answers, so it is up front whatever is predicted
    detail: str = ""  # in the place of the change's own
    caution: str | None = None  # likewise


@dataclass(frozen=True)
class SearchState:
    """Where Tune's search stands."""

    record: Record
    best: Changes
    waits_for_files: bool
    whole_passes: bool  # epochs are so short that they are timed whole
    predict: Callable[[Changes], float | None]  # the speed-up of a set of changes
    left_s: float = 0.0  # for the search


class Change(ABC):
    """One key of a what-if. Instances hold no state: each method is given the value, as `check` returned it.

    Only `apply` and `watch` run in the rerun. All other methods run in the kernel, where they must not initialize CUDA.
    """

    key: ClassVar[str]
    needs_gpu: ClassVar[bool] = False  # unless its value is false
    needs_loader: ClassVar[bool] = False
    may_edit_loader: ClassVar[bool] = False  # its code may change the DataLoader call, although it needs no loader
    runs_on_cpu: ClassVar[bool] = False  # it takes the model off the GPU
    runs_on_gpu: ClassVar[bool] = False  # it puts the model there
    kernel_obstacle: ClassVar[str | None] = None  # why it cannot be tried inside the kernel, with the way out
    needs_epoch_end: ClassVar[bool] = False  # its effect shows only if an epoch's end is timed too
    modelled: ClassVar[bool] = True  # false if the step model leaves its effect out
    opt_in: ClassVar[bool] = False  # it alters the results, so Tune tries it only when allowed
    group: ClassVar[str | None] = None  # a name that allows it together with others
    tuned_first: ClassVar[bool] = False  # Tune tries it before the others, whatever its predicted gain
    edits_source: ClassVar[bool] = False  # it is made by running its `code`, and not by `apply`
    keeps_no_code: ClassVar[bool] = False  # it only measures a bound, so its edits must never be pasted
    may_resize_batches: ClassVar[bool] = False  # so steps per second are no fair measure of it
    training_only: ClassVar[bool] = False  # its code to keep leaves evaluation as it is
    alters_batches: ClassVar[bool] = False  # a step sees other samples, so its loss is not compared with the baseline's
    alters_random_numbers: ClassVar[bool] = False  # from the same seed, dropout draws other masks
    ends_recompiles: ClassVar[bool] = False  # so the run's recompiles are charged to the baseline, and not timed
    unset_at_start: ClassVar[tuple[str, ...]] = ()  # environment variables without which its process must start
    advice_on_memory: ClassVar[str | None] = None  # for a rerun that ran out of GPU memory
    advice_on_error: ClassVar[str | None] = None  # for one that raised another error

    @abstractmethod
    def check(self, value: Any) -> Any:
        """Return the value in plain form, or raise the error from `invalid`."""

    @abstractmethod
    def label(self, value: Any, record: Record) -> str:
        """Describe the change in a few words, such as "workers 0 → 6"."""

    def apply(self, value: Any, setup: Setup) -> None:  # noqa: B027
        """Make the change in a rerun, before the cell starts."""

    def for_value(self, value: Any) -> Change:
        """Return the change that serves this value, where one key stands for several."""
        return self

    def advice_on(self, error: str) -> str | None:
        """Say what to do about a rerun that ended in this error, given as Python prints it."""
        return self.advice_on_error

    def extra_s(self, value: Any, record: Record) -> float:
        """Return the seconds that it needs on top of a what-if's usual time limit."""
        return 0.0

    def invalid(self, value: Any, choices: str) -> ValueError:
        return ValueError(f"{self.key} must be {choices}, not {value!r}.")

    def caution(self, value: Any, record: Record) -> str | None:
        """Say what changes besides the speed, if anything."""
        return None

    def obstacle(self, value: Any, record: Record, changes: Changes) -> str | None:
        """Say why the change cannot apply to this run as one of `changes`, and give the way out."""
        return None

    def blocked_by(self, value: Any, workers_now: int) -> set[Blocked]:
        """Return the kinds of obstacle that rule the change out, for a DataLoader with that many workers."""
        return set()

    def step_growth(self, value: Any, record: Record) -> float:
        """Return how many times longer a step, and larger its activations, may get."""
        return 1.0

    def values(self, value: Any) -> dict[str, Any]:
        """Return the user's variables that it overrides. Their new values reach a rerun as copies."""
        return {}

    def with_values(self, value: Any, values: Mapping[str, Any]) -> Any:
        """Return the value with these in the place of those that `values` gave."""
        return value

    def reads_local_copy(self, value: Any) -> bool:
        """Whether the rerun reads its data files from a copy on local disk."""
        return False

    def had_no_effect(self, value: Any, record: Record, batch_before: float, batch_after: float) -> str | None:
        """Say why the first round shows that the change did not reach the loop. The batches are samples a step."""
        return None

    def predict(self, value: Any, step: StepModel, record: Record) -> StepModel | None:
        """Return the modelled step with the change made, or None if nothing can be predicted with it."""
        return step

    def offer(self, report: Report) -> Button | None:
        """Return the change's button, if this run should have one."""
        return None

    def remedy(self, report: Report) -> Button | None:
        """Return its button for a run that ran out of GPU memory, if the cell may fit with it."""
        return None

    def detail(self, value: Any, record: Record) -> str:
        """Return the text beside the button's name."""
        return ""

    def candidates(self, search: SearchState) -> list[Any]:
        """Return the values that Tune should try on top of its best so far, the likeliest first."""
        return []

    def adjust_candidate(self, candidate: Changes, search: SearchState) -> Changes:
        """Add or drop the other changes that Tune should or should not try together with this one."""
        return candidate

    def changes_nothing(self, value: Any, record: Record) -> bool:
        """Whether the profiled run is known to have had this value already."""
        return False

    def loader_arguments(self, value: Any, sources: Sources) -> Arguments:
        """Return the arguments that keep the change in the user's DataLoader call."""
        return {}

    def code(self, value: Any, sources: Sources) -> Code:
        """Return the other edits that keep the change."""
        return []

    def watch(self, value: Any, setup: Setup) -> Callable[[Record], bool]:
        """Stand in for `apply` in a rerun of the code to keep.

        Returns a function that is given the rerun's record, and tells whether that code has made the change.
        """
        return lambda record: True

    def framework_value(self, value: Any, record: Record) -> Any:
        """Return the value to write into a framework's setting for this key. See `Framework.settings`."""
        return value


class Switch(Change):
    """A change that is on or off."""

    noun: ClassVar[str]
    caution_when_on: ClassVar[str | None] = None

    def check(self, value: Any) -> Any:
        if not isinstance(value, bool):
            raise self.invalid(value, "True or False")
        return value

    def label(self, value: Any, record: Record) -> str:
        return self.noun if value else f"without {self.noun}"

    def caution(self, value: Any, record: Record) -> str | None:
        return self.caution_when_on if value else None


class OnlyOn(Switch):
    """A change that can only be turned on."""

    def check(self, value: Any) -> Any:
        if value is not True:
            raise self.invalid(value, "True")
        return value


class LoaderArgument(Change):
    """A change to the argument of the training DataLoader that has the same name as its key."""

    needs_loader = True
    training_only = True

    def current(self, record: Record) -> Any:
        """Return the value in the profiled run, or None if it had none."""
        return getattr(main_loader(record), self.key, None)

    def changes_nothing(self, value: Any, record: Record) -> bool:
        return bool(self.current(record) == value)

    def apply(self, value: Any, setup: Setup) -> None:
        setup.loaders.override(self.key, value)

    def loader_arguments(self, value: Any, sources: Sources) -> Arguments:
        return {self.key: repr(value)}

    def watch(self, value: Any, setup: Setup) -> Callable[[Record], bool]:
        return lambda record: bool(self.current(record) == value)


class LoaderCount(LoaderArgument):
    """An argument of the DataLoader that is a whole number."""

    noun: ClassVar[str]
    least: ClassVar[int]

    def check(self, value: Any) -> int:
        is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
        if not is_whole or operator.index(value) < self.least:
            raise self.invalid(value, f"a whole number, {self.least} or more")
        return operator.index(value)

    def label(self, value: int, record: Record) -> str:
        return f"{self.noun} {self.detail(value, record) or value}"

    def detail(self, value: int, record: Record) -> str:
        current = self.current(record)
        return "" if current is None else f"{current} → {value}"


def has_finding(report: Report, kind: FindingKind) -> bool:
    return any(finding.id == kind for finding in report.findings)
