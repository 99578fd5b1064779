"""Noticing that a loop has given way to another, which runs a second model with neither a loader nor gradients.

Sampling from an averaged copy after each epoch is such a loop. A decoder that is called for each token is not, since
the earlier steps have called it too.
"""

from __future__ import annotations

from nbgpudiag.measure.steps.step import MAX_SITES, Site, Step
from nbgpudiag.measure.steps.step_size import MIN_BATCH_RATIO, ModuleInput


class LoopChanges:
    """Keeps the calls that the present loop is known to make. A loop is consecutive steps with one opener."""

    def __init__(self) -> None:
        self.usual_sites: set[Site] = set()  # empty until the loop has come round once
        self.interrupted_openers: set[Site] = set()  # of the loops that have given way, and may go on later
        self._has_given_way = False
        self._update_samples = 0  # of the latest training step, if it had no loader

    def step_opens(self, ended: Step, opener: Site) -> None:
        if ended.training:
            self._update_samples = 0 if ended.queues else ended.samples
        if opener == ended.opener:
            self.came_round(ended)
            return
        self.usual_sites.clear()
        if self._has_given_way and len(self.interrupted_openers) < MAX_SITES:
            self.interrupted_openers.add(ended.opener)
        else:
            self.interrupted_openers.clear()
        self._has_given_way = False

    def came_round(self, ended: Step) -> None:
        """The loop has begun another step after `ended`."""
        if len(self.usual_sites) < MAX_SITES:
            self.usual_sites.update(ended.sites)

    def is_unusual(self, site: Site) -> bool:
        """Whether the loop has come round without this call."""
        return bool(self.usual_sites) and site not in self.usual_sites

    def give_way_to(self, given: ModuleInput | None) -> bool:
        """Take an unusual call that a complete step repeats. Returns whether another loop begins with it."""
        may_be_acting = given is not None and 0 < MIN_BATCH_RATIO * given.samples <= self._update_samples
        self._has_given_way = not may_be_acting
        return self._has_given_way
