"""A probe on a method of tensors that stays cheap however often a step calls it.

Each call site goes through the full probe only for its first calls in a step. Its further calls are timed together,
without marks, and after some dozens they are only counted.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch

from nbgpudiag.measure.hooks.detail import DetailProbes
from nbgpudiag.measure.hooks.probe import After, Before, ProbeFactory
from nbgpudiag.measure.timing.phase_tracker import Invocation, RepeatedCalls
from nbgpudiag.runtime.guard import skipped
from nbgpudiag.runtime.patches import InstanceMethod

TIMED_REPEATS = 64  # a site's calls that are timed between two marks; their median stands for the rest
MAX_SITES = 1000  # bounds memory where code is made without end
# An estimate of what a call costs that gets no full probe. It is too short to time as it runs.
LOOKUP_S = 0.6e-6


class CallSite:
    """One instruction that calls the method. `probe` is its full probe, which fills in `state` and `call`."""

    probe: Callable[..., Any]

    def __init__(self, method: Callable[..., Any], now: Callable[[], float]) -> None:
        self.step = -1  # the number of the step in which it has made `calls`
        self.calls = 0
        self.state = ""
        self.call: Invocation | None = None  # None if the latest call neither copied to the GPU nor waited for it
        self.repeats: RepeatedCalls | None = None
        self._method = method
        self._now = now

    @skipped
    def time_repeat(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        repeats = self.repeats
        began = self._now()
        result = self._method(*args, **kwargs)
        if repeats:
            repeats.timed_s.append(self._now() - began)
        return result


class TensorMethod(InstanceMethod):
    """Stands in for one method of `torch.Tensor`. `before` is given the `CallSite` first."""

    def __init__(
        self,
        name: str,
        before: Before,
        after: After,
        factory: ProbeFactory,
        details: DetailProbes,
        *,
        probed_calls: int,
        on_gpu_only: bool,
    ) -> None:
        """`on_gpu_only` leaves CPU tensors alone, of which an optimizer may read thousands a step."""
        original = getattr(torch.Tensor, name)
        installed = vars(torch.Tensor).get(name)  # a what-if may have its own
        self._unprobed = installed if isinstance(installed, InstanceMethod) else original
        self._method = installed.wrapper if isinstance(installed, InstanceMethod) else original
        self._before = before
        self._after = after
        self._factory = factory
        self._tracker = factory.dispatcher.tracker
        self._details = details
        self._probed_calls = probed_calls
        self._on_gpu_only = on_gpu_only
        self._sites: dict[tuple[int, int], CallSite] = {}
        self._other_site = self._make_site()
        self._add_site = factory.guard(self._make_site_at)
        self._count_calls = factory.guard(self._tracker.count_calls)
        super().__init__(original, self._other_site.probe)

    @skipped
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """This is written out in one function, since a further call would double its cost."""
        if instance is None or not self._details.on:
            return self._unprobed.__get__(instance, owner)
        if self._on_gpu_only and not (type(instance) is torch.Tensor and instance.is_cuda):
            return self._unprobed.__get__(instance, owner)
        try:
            caller = sys._getframe(1)
        except ValueError:  # on a thread that runs no Python code
            return MethodType(self.wrapper, instance)
        key = (id(caller.f_code), caller.f_lasti)
        site = self._sites.get(key) or self._add_site(key) or self._other_site

        tracker = self._tracker
        if site.step != tracker.step:
            site.step = tracker.step
            site.calls = 0
        site.calls += 1
        if site.calls <= self._probed_calls:
            site.call = None
            return MethodType(site.probe, instance)

        tracker.cost.seconds += LOOKUP_S
        if site.call is None or not tracker.marks:
            return self._unprobed.__get__(instance, owner)
        repeats = site.repeats
        if repeats is None or repeats.after_mark != tracker.marks_made:
            repeats = self._count_calls(site.state, site.call)
            site.repeats = repeats
        if repeats is None:  # measuring has failed
            return self._unprobed.__get__(instance, owner)
        repeats.count += 1
        if repeats.count <= TIMED_REPEATS:
            return MethodType(site.time_repeat, instance)
        return self._unprobed.__get__(instance, owner)

    def _make_site_at(self, key: tuple[int, int]) -> CallSite | None:
        if len(self._sites) < MAX_SITES:
            self._sites[key] = self._make_site()
        return self._sites.get(key)

    def _make_site(self) -> CallSite:
        site = CallSite(self._method, self._tracker.clock.now)
        site.probe = self._factory.around(self._method, partial(self._before, site), self._after)
        return site
