"""A cell's compiled statements, which run in any namespace and any process."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Coroutine
from dataclasses import dataclass
from types import CodeType
from typing import Any

from nbgpudiag.sandbox.pinning import pin

CANCELLING_S = 1.0  # for tasks that the cell has left running; one that ignores being cancelled must not hang it


@dataclass(frozen=True)
class Program:
    """A cell's top-level statements, each compiled by itself."""

    statements: tuple[CodeType, ...]

    @property
    def awaits(self) -> bool:
        return any(code.co_flags & inspect.CO_COROUTINE for code in self.statements)

    def run(self, namespace: dict[str, Any], local_variables: dict[str, Any], pinned: dict[str, Any]) -> object:
        """Run to the end, and return the last statement's value. The `pinned` variables are set before each."""
        if self.awaits:
            return _wait_for(self.run_async(namespace, local_variables, pinned))
        value = None
        for code in self.statements:
            pin(namespace, pinned)
            value = eval(code, namespace, local_variables)
        return value

    async def run_async(
        self, namespace: dict[str, Any], local_variables: dict[str, Any], pinned: dict[str, Any]
    ) -> object:
        """As `run`, in the event loop that is running."""
        value = None
        for code in self.statements:
            pin(namespace, pinned)
            value = eval(code, namespace, local_variables)
            if code.co_flags & inspect.CO_COROUTINE:
                value = await value
        return value


def _wait_for(coroutine: Coroutine[Any, Any, object]) -> object:
    """Run on this thread in an event loop of its own. A kernel's loop, which is running below, is set aside."""
    outer = asyncio._get_running_loop()
    outer_task = asyncio.current_task() if outer else None
    loop = asyncio.new_event_loop()
    try:
        if outer and outer_task:
            asyncio._leave_task(outer, outer_task)
        asyncio._set_running_loop(None)
        try:
            return loop.run_until_complete(coroutine)
        finally:
            _cancel_tasks(loop)
    finally:
        loop.close()
        asyncio._set_running_loop(outer)
        if outer and outer_task:
            asyncio._enter_task(outer, outer_task)


def _cancel_tasks(loop: asyncio.AbstractEventLoop) -> None:
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    if tasks:
        loop.run_until_complete(asyncio.wait(tasks, timeout=CANCELLING_S))
