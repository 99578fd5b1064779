"""What nbgpudiag needs to know about a training framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbgpudiag.frameworks.parts import Part
from nbgpudiag.record.model import Loader
from nbgpudiag.record.plan import Plan

Arguments = dict[str, str | None]  # source text by keyword; None removes the argument
Setting = Callable[[Any], Arguments]  # from a what-if's value to the arguments that keep it


class LoaderView(NamedTuple):
    """The settings of a framework's loader that is no DataLoader, and hands PyTorch's iterators a stand-in."""

    dataset: Any
    rows: int
    batch_size: int | None
    drop_last: bool

    @property
    def length(self) -> int:
        """The batches in an epoch."""
        full, rest = divmod(self.rows, self.batch_size or 1)
        return full + 1 if rest and not self.drop_last else full


@dataclass(frozen=True)
class Framework:
    """A library that runs the training loop for the user. It is described by names, and never imported.

    Steps, batches and mixed precision are observed in PyTorch itself, so they need no entry here.
    """

    name: str
    # The top-level packages whose code runs the loop.
    packages: tuple[str, ...]
    # Other top-level packages that come with it. They are library code, but do not run the loop.
    support_packages: tuple[str, ...] = ()
    # A regular expression for the name of the call that takes its settings, such as "Trainer".
    settings_call: str | None = None
    # Its settings, by the key of the what-if that each one keeps. The value of "amp" is False, "float16" or "bfloat16".
    settings: Mapping[str, Setting] = field(default_factory=dict)
    # The classes, by full name, whose instances all use the class's `_shared_state` as their `__dict__`.
    # A rerun gets a copy of that dict, and the original is put back afterwards.
    shared_state_classes: tuple[str, ...] = ()
    # The modules that start programs only to look at the machine. A rerun lets them.
    machine_probing_modules: tuple[str, ...] = ()
    # The method, by full name, whose result must be on the device in its settings. It returns a step's loss.
    loss_on_own_device: str | None = None
    # The module and the name of its tokenizers' base class, whose `__call__` takes `padding="longest"`.
    tokenizer_class: tuple[str, str] | None = None
    # Reads its stand-in for a DataLoader without running any code. It returns None for any other object.
    view_loader: Callable[[Any], LoaderView | None] | None = None

    # The split of its time. Patterns are regular expressions for the end of a frame's "path:function".
    # A frame that is on the stack while it trains. None if the user writes the loop.
    fit_frames: str | None = None
    # The frames that call callbacks, loggers or metrics, each with the variable that holds the object.
    dispatchers: Mapping[str, str] = field(default_factory=dict)
    # The names of the classes of such objects that every loop needs. Their time is the loop's own.
    essential_classes: tuple[str, ...] = ()
    # Where a stack shows several, the outermost counts, since that one decides how often the others run.
    parts: tuple[Part, ...] = ()
    # Reads the length of its training from the variables of a frame of `fit_frames`, during the first step.
    read_plan: Callable[[Mapping[str, Any]], Plan] | None = None

    # Advice in its terms.
    # The name of `settings_call` in a command, such as "TrainingArguments".
    settings_name: str | None = None
    # Whether it makes the DataLoader: True, False, or only for the data sets with these class names.
    own_loaders: bool | tuple[str, ...] = False
    # Why its own loaders can have neither workers nor pinned memory, with the way out.
    without_workers: str | None = None
    # The code that turns mixed precision on, where that is none of its `settings`.
    precision_command: str | None = None
    # The code that puts the model and its batches on the GPU, where that is none of its `settings`.
    gpu_command: str | None = None
    # The code that makes an update from `steps` batches of `size`, which is `samples` in all. A format string.
    accumulation: str | None = None
    # The argument of `settings_call` that holds the number of those steps.
    accumulation_keyword: str | None = None
    # The arguments that make it save, log or evaluate once in so many updates.
    interval_keywords: tuple[str, ...] = ()
    # A sentence on how to evaluate less often, or in larger batches.
    evaluation_advice: str | None = None
    # For a loop that waits because the framework itself reads a tensor back, by the tensor's method that it calls.
    reading_back_advice: Mapping[str, str] = field(default_factory=dict)

    def made(self, loader: Loader | None) -> bool:
        """Whether the framework made this loader, so that the user has no DataLoader call to edit."""
        if loader is None:
            return False
        if isinstance(self.own_loaders, bool):
            return self.own_loaders
        return loader.dataset in self.own_loaders

    def part(self, kind: str) -> Part | None:
        """Return its part of this kind, if it has one."""
        return next((part for part in self.parts if part.kind == kind), None)

    def arguments_for(self, key: str, value: Any) -> Arguments:
        """Return the arguments of `settings_call` that keep a what-if, or none if the framework has no such setting."""
        if key not in self.settings:
            return {}
        return self.settings[key](value)


def keyword(name: str) -> Setting:
    """Return a setting that passes the what-if's value on, as the argument `name`."""
    return lambda value: {name: repr(value)}
