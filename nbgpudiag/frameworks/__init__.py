"""The training frameworks that nbgpudiag knows by name. To add one, write its file and list it in `FRAMEWORKS`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from nbgpudiag.frameworks import accelerate, fastai, huggingface, ignite, keras, lightning, skorch
from nbgpudiag.frameworks.framework import Framework, LoaderView

# Where a loop runs in several, the first whose settings are found in the user's code gets the changes.
FRAMEWORKS: tuple[Framework, ...] = (
    huggingface.HUGGING_FACE,
    lightning.LIGHTNING,
    accelerate.ACCELERATE,
    fastai.FASTAI,
    keras.KERAS,
    skorch.SKORCH,
    ignite.IGNITE,
)


def in_use(packages: Collection[str]) -> list[Framework]:
    """Return the frameworks that run a loop, given the top-level packages on the loop's stack."""
    return [framework for framework in FRAMEWORKS if any(name in packages for name in framework.packages)]


def named(name: str) -> Framework | None:
    """Return the framework of this name. A saved run may name one that this version does not know."""
    return next((framework for framework in FRAMEWORKS if framework.name == name), None)


def view_loader(stand_in: Any) -> LoaderView | None:
    """Return the loader behind a framework's stand-in for a DataLoader and its data set, or None for other objects."""
    views = (framework.view_loader(stand_in) for framework in FRAMEWORKS if framework.view_loader)
    return next(filter(None, views), None)


def without_workers(dataset_class: type) -> str | None:
    """Say why a framework's own class of data set can have neither workers nor pinned memory, if that is so."""
    package = str(dataset_class.__module__).partition(".")[0]
    for framework in in_use([package]):
        if isinstance(framework.own_loaders, tuple) and dataset_class.__name__ in framework.own_loaders:
            return framework.without_workers
    return None


def loop_packages() -> tuple[str, ...]:
    """Return the top-level packages that run a training loop for the user."""
    return tuple(name for framework in FRAMEWORKS for name in framework.packages)


def all_packages() -> tuple[str, ...]:
    """Return `loop_packages`, and the packages that come with them."""
    support = (name for framework in FRAMEWORKS for name in framework.support_packages)
    return (*loop_packages(), *support)


def shared_state_classes() -> tuple[str, ...]:
    """Return the full names of the classes whose instances share one `__dict__`."""
    return tuple(name for framework in FRAMEWORKS for name in framework.shared_state_classes)


def machine_probing_modules() -> tuple[str, ...]:
    """Return the modules that start programs only to look at the machine."""
    return tuple(name for framework in FRAMEWORKS for name in framework.machine_probing_modules)
