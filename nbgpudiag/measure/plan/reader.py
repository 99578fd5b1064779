"""From the loops on the stack of a backward pass to the plan of the whole training."""

from __future__ import annotations

import math
import re
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from types import CodeType, FrameType
from typing import NamedTuple

from nbgpudiag import frameworks
from nbgpudiag.measure.data.lengths import LengthFinder
from nbgpudiag.measure.plan import loop_nest
from nbgpudiag.measure.plan.iterables import Iterables
from nbgpudiag.measure.plan.loop_nest import Condition, Loop
from nbgpudiag.record.plan import Plan
from nbgpudiag.runtime import user_code

Place = tuple[CodeType, int]


class _Level(NamedTuple):
    """One loop or condition around the backward pass."""

    statement: Loop | Condition
    length: int | None = None
    is_loader: bool = False


def statements_around(frame: FrameType) -> frozenset[Place]:
    """Return the places of the user's loops and conditions on this stack."""
    return frozenset(
        (user.f_code, statement.line)
        for user in user_code.user_frames(frame)
        for statement in loop_nest.around(user.f_code, user.f_lineno)
    )


def _inside(user: FrameType, outside: frozenset[Place]) -> list[Loop | Condition]:
    """Return a frame's loops and conditions, without those that were entered before the profile began."""
    statements = loop_nest.around(user.f_code, user.f_lineno)
    return [statement for statement in statements if (user.f_code, statement.line) not in outside]


def outermost_loop(frame: FrameType, outside: frozenset[Place]) -> Place | None:
    """Return the place of the user's outermost loop on this stack, or else of their outermost call."""
    frames = user_code.user_frames(frame)[::-1]
    for user in frames:
        for statement in _inside(user, outside):
            if isinstance(statement, Loop):
                return user.f_code, statement.line
    return (frames[0].f_code, frames[0].f_lineno) if frames else None


def read_plan(frame: FrameType, lengths: LengthFinder, outside: frozenset[Place]) -> Plan:
    """Read the plan during the loop's first step. It is empty where the loop's length cannot be known."""
    for fit in user_code.stack(frame):
        if plan := _framework_plan(fit):
            return _repeated(plan, _levels(fit, lengths, outside))
    levels = _levels(frame, lengths, outside)
    for depth, level in enumerate(levels):
        if level.is_loader:
            once = Plan(passes=1, may_stop_early=_may_leave([level]))
            return _repeated(once, _without_choice_of_loader(levels, depth))
    return _plan_without_loader(levels)


def _framework_plan(frame: FrameType) -> Plan | None:
    place = f"{frame.f_code.co_filename}:{frame.f_code.co_name}".replace("\\", "/")
    for framework in frameworks.FRAMEWORKS:
        if framework.read_plan and re.search(f"/{framework.fit_frames}$", place):
            return framework.read_plan(user_code.local_variables(frame))
    return None


def _levels(frame: FrameType, lengths: LengthFinder, outside: frozenset[Place]) -> list[_Level]:
    """Return the loops and conditions on this stack, from the outermost loop inwards."""
    levels: list[_Level] = []
    for user in reversed(user_code.user_frames(frame)):
        statements = _inside(user, outside)
        is_readable = statements and not user_code.uses_own_snapshot(user.f_code)
        variables = ChainMap(user_code.local_variables(user), user.f_globals) if is_readable else {}
        iterables = Iterables(variables, lengths)
        for statement in statements:
            if isinstance(statement, Loop) and statement.items:
                levels.append(
                    _Level(statement, iterables.length(statement.items), iterables.is_loader(statement.items))
                )
            elif levels or isinstance(statement, Loop):
                levels.append(_Level(statement))
    return levels


def _without_choice_of_loader(levels: list[_Level], depth: int) -> list[_Level]:
    """Return the levels above a loader's loop, without one like `for phase in ("train", "val")`."""
    loader_loop = levels[depth].statement
    assert isinstance(loader_loop, Loop)
    assert loader_loop.items
    trains_sometimes = any(isinstance(level.statement, Condition) for level in levels[depth:])
    chosen_by = loop_nest.names_in(loader_loop.items) if trains_sometimes else frozenset()
    return [level for level in levels[:depth] if chosen_by.isdisjoint(getattr(level.statement, "variables", ()))]


def _plan_without_loader(levels: list[_Level]) -> Plan:
    if not levels or not levels[-1].length:
        return Plan()
    *outer, innermost = levels
    epoch_steps = innermost.length if outer else None
    once = Plan(steps=innermost.length, epoch_steps=epoch_steps, may_stop_early=_may_leave([innermost]))
    return _repeated(once, outer)


def _repeated(plan: Plan, levels: Sequence[_Level]) -> Plan:
    """Return the plan of running `plan` within these levels. One unknown length makes the whole unknown."""
    times = math.prod(level.length or 0 for level in levels)
    return replace(
        plan,
        passes=(plan.passes or 0) * times or None,
        steps=(plan.steps or 0) * times or None,
        may_stop_early=plan.may_stop_early or _may_leave(levels),
    )


def _may_leave(levels: Sequence[_Level]) -> bool:
    return any(isinstance(level.statement, Loop) and level.statement.may_leave for level in levels)
