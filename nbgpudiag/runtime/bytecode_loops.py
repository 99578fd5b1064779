"""Finding the loops of a function in its bytecode: `for`, `while` and comprehensions alike."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
# The next instruction never follows one whose name begins like this.
_BLOCK_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


def innermost_loop(code: CodeType, offset: int) -> range | None:
    """The offsets of the innermost loop around the instruction at `offset`, or None if it is in no loop."""
    around = [loop for loop in _loops(code) if offset in loop]
    return min(around, key=len, default=None)


def control_lines(code: CodeType, loop: range) -> set[int]:
    """The numbers of the lines on which a loop takes its next item and jumps back."""
    ends = (loop[0], loop[-1])
    return {line for start, stop, line in code.co_lines() if line and any(start <= end < stop for end in ends)}


@lru_cache(maxsize=256)
def _loops(code: CodeType) -> tuple[range, ...]:
    """A loop has several backward jumps if it branches or has a `continue`, and those are joined."""
    loops: list[range] = []
    for jump in _backward_jumps(code):
        same = [loop for loop in loops if jump.start in loop]
        start = min(loop.start for loop in [jump, *same])
        loops = [loop for loop in loops if loop not in same]
        loops.append(range(start, jump.stop))
    return tuple(loops)


def _backward_jumps(code: CodeType) -> Iterator[range]:
    """Yield the offsets that each one spans.

    From Python 3.12, exception handlers come last and jump back without being loops. They are left out, as code
    that neither a jump nor the previous instruction leads to.
    """
    targets: set[int] = set()
    is_reached = True
    for instruction in dis.get_instructions(code):
        if not is_reached and instruction.offset not in targets:
            continue
        is_reached = not instruction.opname.startswith(_BLOCK_ENDS)
        if instruction.opcode in _JUMPS:
            targets.add(instruction.argval)
            if instruction.argval <= instruction.offset:
                yield range(instruction.argval, instruction.offset + 1)
