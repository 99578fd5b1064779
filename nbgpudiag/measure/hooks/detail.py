"""Switching the detail probes, which only timed steps need: those on optimizers, copies and synchronizing calls."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

from nbgpudiag.runtime.patches import Patches

# Python 3.13 stops caching a class's attributes for good once the class has been changed 1,000 times.
# Each switch changes `torch.Tensor` twice.
MAX_SWITCHES = 400 if sys.version_info >= (3, 13) else math.inf


class _Probe(NamedTuple):
    owner: Any
    name: str
    replaced: Any  # the owner's own attribute of that name, if it had one
    probe: Any


class DetailProbes:
    """A set of probes that are put on and taken off together. They start on."""

    switches_left = MAX_SWITCHES  # in the life of the process

    def __init__(self) -> None:
        self.on = True
        self._probes: list[_Probe] = []
        self._patches = Patches()
        self._installed = True

    def add(self, owner: Any, name: str, probe: Any) -> None:
        self._probes.append(_Probe(owner, name, vars(owner).get(name), probe))
        if self._installed:
            self._patches.set(owner, name, probe)

    def switch(self, on: bool) -> None:
        """Once the process has used up its switches, the probes stay in place, and only `on` silences them."""
        self.on = on
        if on and not self._installed:
            DetailProbes.switches_left -= 1
            self._installed = True
            for owner, name, replaced, probe in self._probes:
                if vars(owner).get(name) is replaced:  # or else someone has patched it meanwhile
                    self._patches.set(owner, name, probe)
        elif not on and DetailProbes.switches_left > 0:
            self._installed = False
            self._patches.undo()

    def remove(self) -> None:
        self._probes.clear()
        self._patches.undo()
