"""Which of a function's instructions are clean-up: `except` and `finally` bodies, and the exits of `with` blocks.

They are found in the bytecode, because the source is not always there. Python compiles a `finally` body twice, once
as an exception handler and once for the normal path. Only the handler can be recognised, so the other copy is found
by the handler's line numbers.
"""

from __future__ import annotations

import dis
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

_INSTRUCTION_BYTES = 2
_JUMP_OPCODES = frozenset(dis.hasjrel + dis.hasjabs)
_UNCONDITIONAL_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_ABSOLUTE")
_HANDLER_START = "PUSH_EXC_INFO"  # Python 3.11 and later
_HANDLER_SETUPS = ("SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH")  # Python 3.10: the argument is the handler
_HANDLER_ENDS = ("POP_EXCEPT", "RERAISE", "RAISE_VARARGS", "RETURN_VALUE", "RETURN_CONST", "END_ASYNC_FOR")
_WITH_EXIT_PREAMBLE = ("NOP", "POP_BLOCK", "SWAP", "ROT_TWO")  # these may come before the arguments of `__exit__`


@dataclass(frozen=True)
class Cleanup:
    """Clean-up instructions, by line where a whole line is clean-up and by offset otherwise."""

    lines: frozenset[int | None]
    offsets: frozenset[int]


@lru_cache(maxsize=64)  # asked at every line of the frames that are unwinding
def find_cleanup(code: CodeType, current_line: int | None) -> Cleanup:
    """The clean-up still to come. A handler that holds `current_line` is under way, and counts as ordinary code."""
    instructions = list(dis.get_instructions(code))
    line_at = _lines_by_offset(code)
    lines: set[int | None] = set()
    offsets = _with_exit_offsets(instructions)
    for handler in _exception_handlers(instructions):
        offsets.add(handler[0].offset)
        handler_offsets = [instruction.offset for instruction in handler]
        if _is_with_handler(handler):
            # The handler has the line of the `with` statement. That line also enters the block, which is not clean-up.
            offsets.update(handler_offsets)
            continue
        handler_lines = {line_at.get(offset) for offset in handler_offsets}
        handler_lines.discard(None)
        if current_line not in handler_lines:
            lines.update(handler_lines)
    return Cleanup(frozenset(lines), frozenset(offsets))


def _lines_by_offset(code: CodeType) -> dict[int, int | None]:
    """Each instruction's line, which is None for some that the compiler adds."""
    lines = {}
    for start, end, line in code.co_lines():
        for offset in range(start, end, _INSTRUCTION_BYTES):
            lines[offset] = line
    return lines


def _exception_handlers(instructions: list[dis.Instruction]) -> list[list[dis.Instruction]]:
    """The instructions of each exception handler, with the handler's entry first."""
    index_at = {instruction.offset: index for index, instruction in enumerate(instructions)}
    starts = []
    for index, instruction in enumerate(instructions):
        if instruction.opname == _HANDLER_START:
            starts.append(index)
        elif instruction.opname in _HANDLER_SETUPS:
            starts.append(index_at[instruction.argval])
    return [_trace_handler(start, instructions, index_at) for start in starts]


def _trace_handler(start: int, instructions: list[dis.Instruction], index_at: dict[int, int]) -> list[dis.Instruction]:
    """All instructions that can be reached from index `start` while the exception is being handled."""
    reached: dict[int, dis.Instruction] = {}
    pending = [start]
    while pending:
        index = pending.pop()
        if index in reached or index >= len(instructions):
            continue
        instruction = instructions[index]
        reached[index] = instruction
        if instruction.opname in _HANDLER_ENDS:
            continue
        if instruction.opcode in _JUMP_OPCODES:
            pending.append(index_at[instruction.argval])
        if instruction.opname not in _UNCONDITIONAL_JUMPS:
            pending.append(index + 1)
    return list(reached.values())


def _is_with_handler(handler: list[dis.Instruction]) -> bool:
    """Whether the handler calls `__exit__`: in its first instruction in Python 3.10, and its second since."""
    return any(instruction.opname == "WITH_EXCEPT_START" for instruction in handler[:2])


def _with_exit_offsets(instructions: list[dis.Instruction]) -> set[int]:
    """The offsets at which a call `__exit__(None, None, None)` may begin."""
    offsets = set()
    for index, instruction in enumerate(instructions):
        if not _pushes_three_nones(instructions[index : index + 3]):
            continue
        offsets.add(instruction.offset)
        for earlier in reversed(instructions[:index]):
            if earlier.opname not in _WITH_EXIT_PREAMBLE:
                break
            offsets.add(earlier.offset)
    return offsets


def _pushes_three_nones(window: list[dis.Instruction]) -> bool:
    """Python 3.10 loads None once and duplicates it. Later versions load it three times."""
    if len(window) < 3:
        return False
    first, *others = window
    return _loads_none(first) and all(_loads_none(other) or other.opname == "DUP_TOP" for other in others)


def _loads_none(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and instruction.argval is None
