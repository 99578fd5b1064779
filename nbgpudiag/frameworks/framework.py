"""What nbgpudiag needs to know about a training framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Arguments = dict[str, str | None]  # source text by keyword; None removes the argument
Setting = Callable[[Any], Arguments]  # from a what-if's value to the arguments that keep it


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

    def arguments_for(self, key: str, value: Any) -> Arguments:
        """Return the arguments of `settings_call` that keep a what-if, or none if the framework has no such setting."""
        if key not in self.settings:
            return {}
        return self.settings[key](value)


def keyword(name: str) -> Setting:
    """Return a setting that passes the what-if's value on, as the argument `name`."""
    return lambda value: {name: repr(value)}
