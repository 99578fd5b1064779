"""Which of a function's instructions are clean-up: `except` and `finally` bodies, and the exits of `with` blocks.

Read from the bytecode, because the source is not always there. Python compiles a `finally` body twice, once for
errors and once for the normal path. Only the first copy can be recognised, so the second is found by its lines.
"""

from __future__ import annotations

import dis
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_ABSOLUTE")
_ENDS_HANDLER = ("POP_EXCEPT", "RERAISE", "RAISE_VARARGS", "RETURN_VALUE", "RETURN_CONST", "END_ASYNC_FOR")
_NAMES_HANDLER = ("SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH")  # Python 3.10
_BEFORE_EXIT = ("NOP", "POP_BLOCK", "SWAP", "ROT_TWO")


@dataclass(frozen=True)
class Cleanup:
    """Clean-up instructions, by line where a whole line is clean-up and by offset otherwise."""

    lines: frozenset[int | None]
    offsets: frozenset[int]


@lru_cache(maxsize=64)  # asked at every line of the frames that are unwinding
def find_cleanup(code: CodeType, current_line: int | None) -> Cleanup:
    """The clean-up still to come. A handler that holds `current_line` is under way, and counts as ordinary code."""
    instructions = list(dis.get_instructions(code))
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    lines: set[int | None] = set()
    offsets = _with_exits(instructions)
    for handler in _handlers(instructions):
        offsets.add(handler[0].offset)
        if any(instruction.opname == "WITH_EXCEPT_START" for instruction in handler[:2]):
            # Its line also enters the block, which is not clean-up.
            offsets.update(instruction.offset for instruction in handler)
            continue
        handler_lines = {line_at.get(instruction.offset) for instruction in handler} - {None}
        if current_line not in handler_lines:
            lines.update(handler_lines)
    return Cleanup(frozenset(lines), frozenset(offsets))


def _handlers(instructions: list[dis.Instruction]) -> list[list[dis.Instruction]]:
    index_at = {instruction.offset: index for index, instruction in enumerate(instructions)}
    starts = []
    for index, instruction in enumerate(instructions):
        if instruction.opname == "PUSH_EXC_INFO":
            starts.append(index)
        elif instruction.opname in _NAMES_HANDLER:
            starts.append(index_at[instruction.argval])
    return [_handler_from(start, instructions, index_at) for start in starts]


def _handler_from(start: int, instructions: list[dis.Instruction], index_at: dict[int, int]) -> list[dis.Instruction]:
    """All that can run from `start` while the error is being handled, beginning with the first instruction."""
    reached: dict[int, dis.Instruction] = {}
    pending = [start]
    while pending:
        index = pending.pop()
        if index in reached or index >= len(instructions):
            continue
        instruction = instructions[index]
        reached[index] = instruction
        if instruction.opname in _ENDS_HANDLER:
            continue
        if instruction.opcode in _JUMPS:
            pending.append(index_at[instruction.argval])
        if instruction.opname not in _ALWAYS_JUMPS:
            pending.append(index + 1)
    return list(reached.values())


def _with_exits(instructions: list[dis.Instruction]) -> set[int]:
    """Where the calls `__exit__(None, None, None)` begin."""
    offsets = set()
    for index in range(len(instructions) - 2):
        first, second, third = instructions[index : index + 3]
        if _loads_none(first) and all(_loads_none(other) or other.opname == "DUP_TOP" for other in (second, third)):
            offsets.add(first.offset)
            for earlier in reversed(instructions[:index]):
                if earlier.opname not in _BEFORE_EXIT:
                    break
                offsets.add(earlier.offset)
    return offsets


def _loads_none(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and instruction.argval is None
