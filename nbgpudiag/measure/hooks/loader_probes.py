"""The probes on DataLoaders, their iterators and their samplers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from nbgpudiag.measure.data.loader_internals import BASE_ITERATOR, LIBRARIES, NEXT_INDEX_METHOD, SHUTDOWN_METHOD
from nbgpudiag.measure.hooks.probe import ProbeFactory
from nbgpudiag.measure.steps.module_call import Args, Kwargs
from nbgpudiag.runtime.guard import skipped


class _NoticedMethod:
    """Calls `listener` when the method is looked up. Unlike a wrapper, it adds no frame for a warning to point at."""

    def __init__(self, original: Any, listener: Callable[[], None]) -> None:
        self._original = original
        self._listener = listener

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is not None:
            self._listener()
        return self._original.__get__(instance, owner)


class LoaderProbes:
    """Covers PyTorch's DataLoader, and each library of loaders as soon as it has been imported."""

    def __init__(self, factory: ProbeFactory) -> None:
        self._factory = factory
        self._dispatcher = factory.dispatcher
        self._loaders = factory.dispatcher.loaders
        self._libraries_left = list(LIBRARIES)

    def install(self) -> None:
        factory = self._factory
        self._cover_libraries()
        # Every loader's constructor calls this, so a library that the cell itself imports is noticed in time.
        check = _NoticedMethod(
            dataloader.DataLoader.check_worker_number_rationality, factory.guard(self._cover_libraries)
        )
        factory.patches.set(dataloader.DataLoader, "check_worker_number_rationality", check)
        factory.wrap(dataloader.DataLoader, "__len__", _first_argument, self._loaders.after_len)

        factory.patches.set(BASE_ITERATOR, "__next__", self._fetch_probe(BASE_ITERATOR.__next__))
        next_index = getattr(BASE_ITERATOR, NEXT_INDEX_METHOD)
        factory.patches.set(BASE_ITERATOR, NEXT_INDEX_METHOD, self._batch_size_probe(next_index))

    def _cover_libraries(self) -> None:
        factory = self._factory
        dispatcher = self._dispatcher
        for library in list(self._libraries_left):
            module = sys.modules.get(library.module)
            loader = getattr(module, library.loader, None)
            worker_iterator = getattr(module, library.worker_iterator, None)
            if loader is None or worker_iterator is None:
                continue
            self._libraries_left.remove(library)

            before_pass = functools.partial(dispatcher.before_pass, library.worker_module)
            factory.wrap(loader, "__iter__", before_pass, dispatcher.after_pass)
            factory.wrap(worker_iterator, SHUTDOWN_METHOD, dispatcher.before_shutdown, dispatcher.after_shutdown)
            if "state_dict" in vars(loader):
                before_state_dict = functools.partial(self._loaders.before_state_dict, library.worker_module)
                factory.wrap(loader, "state_dict", before_state_dict, self._loaders.after_state_dict)
            factory.patches.set(sys.modules[library.sampler_module], "len", self._length_probe())

    def _fetch_probe(self, original: Any) -> Callable[[Any], Any]:
        dispatcher = self._dispatcher
        full_path = self._factory.around(original, dispatcher.before_fetch, dispatcher.after_fetch)
        on_failed_fetch = self._factory.guard(dispatcher.after_failed_fast_fetch)
        return dispatcher.fast_path.wrap_fetch(original, full_path, on_failed_fetch)

    def _length_probe(self) -> Callable[[Any], int]:
        """Stands in for `len` among the stock samplers, which ask the user's data set for its length anyway."""
        remember = self._factory.guard(self._loaders.lengths.remember)

        @skipped
        def probe(sized: Any) -> int:
            __tracebackhide__ = True
            length = len(sized)
            if type(sized) is not list:
                remember(sized, length)
            return length

        return probe

    def _batch_size_probe(self, original: Any) -> Callable[[Any], Any]:
        """The sampler's list of rows gives a batch's size, whatever shape the batch has."""
        dispatcher = self._dispatcher
        passes = self._loaders.passes
        pass_of = self._factory.guard(self._loaders.pass_of)

        @skipped
        def probe(iterator: Any) -> Any:
            rows = original(iterator)
            # An iterable data set's sampler gives a list of None, whatever the batch turns out to hold.
            if dispatcher.armed and type(rows) is list and rows and rows[0] is not None:
                batches = passes.get(id(iterator)) or pass_of(iterator)
                if batches:
                    batches.sizes.append(len(rows))
            return rows

        return probe


def _first_argument(args: Args, _: Kwargs) -> Any:
    return args[0]
