"""What a rule is, and the tiers in which the engine applies the rules."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.results import Finding


class Tier(Enum):
    """When a rule is applied, and where its finding is listed."""

    FAILURE = auto()  # why the run ran out of GPU memory; listed before all else
    MISTAKE = auto()  # listed first, and applied even to a run that is too short to judge
    WARNING = auto()  # listed next, whatever its share of the time
    EVALUATION = auto()  # a cause which, if it is major, takes the evaluation steps out of the other causes' view
    CAUSE = auto()  # ranked by its share of the loop's time, and dropped if that is small
    AFTER_CAUSES = auto()  # listed after the causes; it says nothing of the loop's health
    NO_CAUSE = auto()  # applied only if no rule found anything wrong with the loop


class Rule(NamedTuple):
    """A check of a record, which returns a finding if it has the evidence for one and None otherwise.

    A check is a pure function of its `Context`, so the order in which the rules are applied does not matter.
    """

    check: Callable[[Context], Finding | None]
    tier: Tier
