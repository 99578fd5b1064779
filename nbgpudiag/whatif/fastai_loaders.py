"""Changing fastai's loaders, which are no DataLoaders. Owns our use of their private API.

Each gets a twin: a real DataLoader with the same settings. A rerun changes the twin like any other loader, and its
settings are then written back. The twin also starts fastai's iterators, so that each pass is seen.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from nbgpudiag import frameworks
from nbgpudiag.frameworks.fastai import LOADER_MODULE
from nbgpudiag.runtime.patches import Patches

# The first use of a loader is through one of these. `one_batch` turns the workers off and then puts them back.
_FIRST_USES = ("__len__", "__iter__", "one_batch")
_TWIN = "_nbgpudiag_twin"  # an attribute of the stand-in, which in a rerun is a copy


def install(replace: Callable[[Any, str, Callable[..., Any]], None], patches: Patches) -> None:
    """Give each fastai loader a twin when it is first used. Call this after DataLoader has been hooked."""
    module = sys.modules.get(LOADER_MODULE)
    if module is None:
        return
    with_workers, without_workers = module._loaders

    class Twin(DataLoader[Any]):
        """It is defined here so that the hooks on DataLoader's subclasses end with the rerun."""

        stand_in: Any

        def _get_iterator(self) -> Any:
            iterator_class = with_workers if self.stand_in.num_workers else without_workers
            return iterator_class(self.stand_in)

    def start(iterator_class: Any, stand_in: Any) -> Any:
        twin = vars(stand_in).get(_TWIN)
        return iterator_class(stand_in) if twin is None else twin._get_iterator()

    def after_pairing(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def use(loader: Any) -> Any:
            _pair(loader, Twin, patches)
            return original(loader)

        return use

    patches.set(module, "_loaders", (partial(start, with_workers), partial(start, without_workers)))
    for name in _FIRST_USES:
        replace(module.DataLoader, name, after_pairing(getattr(module.DataLoader, name)))


def is_twin(loader: Any) -> bool:
    """Whether this DataLoader stands for one of fastai's, which draws its rows without the twin's sampler."""
    return type(loader).__module__ == __name__


def _pair(loader: Any, twin_class: Any, patches: Patches) -> None:
    stand_in = vars(loader).get("fake_l")
    view = frameworks.view_loader(stand_in)
    if view is None or _TWIN in vars(stand_in):
        return
    twin = twin_class(  # the rerun's changes are made as it is constructed
        view.dataset,
        batch_size=view.batch_size,
        sampler=range(view.rows),
        drop_last=view.drop_last,
        num_workers=stand_in.num_workers,
        pin_memory=stand_in.pin_memory,
    )
    twin.stand_in = stand_in
    vars(twin)["persistent_workers"] = False  # fastai starts its workers anew in each epoch, whatever it is told
    patches.set(stand_in, _TWIN, twin)
    patches.set(stand_in, "num_workers", twin.num_workers)
    patches.set(stand_in, "pin_memory", twin.pin_memory)
    patches.set(loader, "pin_memory", twin.pin_memory)
    patches.set(loader, "bs", twin.batch_size)
