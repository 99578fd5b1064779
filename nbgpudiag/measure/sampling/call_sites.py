"""Reading bytecode: what an instruction calls, and which variables the work up to it reads.

Python handles a tick only at a call or a loop's turn. So a stack sample at an instruction stands for that instruction,
and for the operators and subscripts since the previous call.
"""

from __future__ import annotations

import dis
import sys
from bisect import bisect_right
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

NamePath = tuple[str, ...]  # a variable and its attributes: `self.net.weight` is ("self", "net", "weight")

_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "CONTAINS_OP", "STORE_SUBSCR", "STORE_SLICE")
_LOGICAL_OPERATORS = ("UNARY_INVERT", "BINARY_AND", "BINARY_OR", "&", "|")
# These leave what remains on the stack as it was.
_NO_RESULT = ("PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "POP_", "STORE_", "JUMP")


class Term(NamedTuple):
    """What is known of a value on the interpreter's stack."""

    start: int  # the index of the first instruction that computes it
    path: NamePath | None = None  # where it is just a variable, or an attribute of one
    attribute: str | None = None  # where it is an attribute, also of a computed value
    is_comparison: bool = False
    mask_sources: tuple[NamePath, ...] = ()  # it is a mask if one of these is, as in `~done` or `a & b`


class BytecodeOperator(NamedTuple):
    """An instruction that may do work and yet handles no tick: arithmetic, a comparison or a subscript."""

    line: int
    start: int  # the index of the first instruction that computes its operands
    reads: tuple[NamePath, ...]  # by its operands
    key: Term | None = None  # where it reads `container[key]`


class BytecodeSite(NamedTuple):
    """The work that a stack sample at one instruction stands for."""

    callee: Term | None = None  # None unless the instruction is a call
    arguments: int | None = None  # of that call
    call_reads: tuple[NamePath, ...] = ()  # by the callee and its arguments
    operator_reads: tuple[NamePath, ...] = ()  # by the operators and subscripts since the previous call
    words: tuple[str, ...] = ()  # the attribute names and string constants in all of that work
    operators: tuple[BytecodeOperator, ...] = ()  # since the previous call


def site_of(frame: FrameType) -> BytecodeSite:
    """The site of the instruction that a frame is at."""
    return _site(frame.f_code, frame.f_lasti)


def has_just_begun(frame: FrameType) -> bool:
    """Whether a function has run nothing yet, so that a tick which it handles fell in its caller."""
    return frame.f_lasti <= _entry_offset(frame.f_code)


@lru_cache(maxsize=4096)
def _entry_offset(code: CodeType) -> int:
    resume = dis.opmap.get("RESUME")  # Python 3.10 has none
    return -1 if resume is None else 2 * code.co_code[::2].find(resume)


@lru_cache(maxsize=1024)
def _site(code: CodeType, offset: int) -> BytecodeSite:
    return _listing(code).site(offset)


@lru_cache(maxsize=64)
def _listing(code: CodeType) -> _Listing:
    return _Listing(code)


class _Listing:
    """One pass over a function's instructions, which follows the interpreter's stack."""

    def __init__(self, code: CodeType) -> None:
        self._instructions = list(dis.get_instructions(code))
        self._stack: dict[int, Term] = {}  # by depth, which is only relative within an exception handler
        # These are by an instruction's index.
        self._paths: dict[int, list[NamePath]] = {}
        self._callees: dict[int, Term] = {}
        self._operators: dict[int, BytecodeOperator] = {}

        line_starting_at = dict(dis.findlinestarts(code))
        self._line = code.co_firstlineno
        depth_at: dict[int, int] = {}
        depth = 0
        for index, instruction in enumerate(self._instructions):
            self._line = line_starting_at.get(instruction.offset) or self._line
            depth = depth_at.get(instruction.offset, depth)
            if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
                depth_at[instruction.argval] = depth + dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
            new_depth = depth + dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
            self._follow(index, depth, new_depth)
            depth = new_depth

    def site(self, offset: int) -> BytecodeSite:
        instructions = self._instructions
        index = self._index_at(offset)
        if index < 0:
            return BytecodeSite()
        # Python 3.11 may run a call, or a comparison's jump, from the instruction before.
        name = instructions[index].opname
        if name == "PRECALL" or (name == "COMPARE_OP" and "JUMP_BACKWARD" in instructions[index + 1].opname):
            index += 1
        previous_call = max((call for call in self._callees if call < index), default=-1)
        first = previous_call + 1
        if "JUMP_BACKWARD" in instructions[index].opname:  # what lies before a loop is no part of its turn
            first = max(first, self._index_at(instructions[index].argval))
        operators = {at: self._operators[at] for at in range(first, index + 1) if at in self._operators}
        of_operators = sorted({each for at, operator in operators.items() for each in range(operator.start, at)})
        callee = self._callees.get(index)
        of_call = list(range(callee.start, index)) if callee else []
        return BytecodeSite(
            callee=callee,
            arguments=instructions[index].arg if callee else None,
            call_reads=self._reads(of_call),
            operator_reads=self._reads(of_operators),
            words=self._words(of_operators + of_call),
            operators=tuple(operators.values()),
        )

    def _index_at(self, offset: int) -> int:
        return bisect_right(self._instructions, offset, key=lambda instruction: instruction.offset) - 1

    def _add_operator(self, index: int, start: int, key: Term | None = None) -> None:
        self._operators[index] = BytecodeOperator(self._line, start, self._reads(list(range(start, index))), key)

    def _reads(self, indices: list[int]) -> tuple[NamePath, ...]:
        return tuple(dict.fromkeys(path for index in indices for path in self._paths.get(index, ())))

    def _words(self, indices: list[int]) -> tuple[str, ...]:
        instructions = [self._instructions[index] for index in indices]
        values = [each.argval for each in instructions if each.opname in (*_ATTRIBUTE_LOADS, "LOAD_CONST")]
        return tuple(value for value in values if isinstance(value, str))

    def _follow(self, index: int, depth: int, new_depth: int) -> None:
        """Apply one instruction to the stack, whose depth it changes to `new_depth`."""
        instruction = self._instructions[index]
        name = instruction.opname
        stack = self._stack
        top = new_depth - 1
        if name.startswith(_VARIABLE_LOADS):
            self._load_variables(index, depth, new_depth)
        elif name in _ATTRIBUTE_LOADS:
            term = self._load_attribute(stack.get(depth - 1, Term(index)), instruction.argval)
            stack[depth - 1] = term
            stack[top] = term  # a method takes two slots
        elif name.startswith("CALL") and "INTRINSIC" not in name:
            self._callees[index] = stack.get(top, Term(index))
            stack[top] = Term(self._callees[index].start)
        elif name == "COPY":
            stack[top] = stack.get(depth - instruction.argval, Term(index))
        elif new_depth > depth:
            stack.update({slot: Term(index) for slot in range(depth, new_depth)})
        elif name.startswith("STORE_") and name.startswith(_OPERATORS):
            self._add_operator(index, stack.get(new_depth, Term(index)).start)
        elif not name.startswith(_NO_RESULT):
            stack[top] = self._combine(index, [stack.get(slot, Term(index)) for slot in range(top, depth)])

    def _load_variables(self, index: int, depth: int, new_depth: int) -> None:
        instruction = self._instructions[index]
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if instruction.opname.startswith("STORE"):
            names = names[1:]
        self._paths[index] = [(name,) for name in names]
        for slot, name in enumerate(names, new_depth - len(names)):
            self._stack[slot] = Term(index, (name,))
        # A callable takes two slots, and the call's result takes the lower. Both hold the callable's term here.
        loads_empty_slot = instruction.opname == "LOAD_GLOBAL" and new_depth - depth == 2
        follows_empty_slot = sys.version_info < (3, 13) and self._instructions[index - 1].opname == "PUSH_NULL"
        if loads_empty_slot or follows_empty_slot:
            self._stack[new_depth - 2] = self._stack[new_depth - 1]

    def _load_attribute(self, owner: Term, name: str) -> Term:
        if not owner.path:
            return Term(owner.start, attribute=name)
        path = (*owner.path, name)
        self._paths[owner.start][-1] = path
        longer = Term(owner.start, path, name)
        self._stack.update({slot: longer for slot, term in self._stack.items() if term is owner})
        return longer

    def _combine(self, index: int, operands: list[Term]) -> Term:
        """The result of an instruction that replaces its operands with one value."""
        instruction = self._instructions[index]
        name = instruction.opname
        start = min(operand.start for operand in operands)
        # What is indexed to give a callable, as in `self.layers[i](x)`, no longer is the callable.
        self._stack.update({slot: Term(start) for slot, term in self._stack.items() if term is operands[0]})
        if name.startswith(_OPERATORS):
            is_subscript = name == "BINARY_SUBSCR" or instruction.argrepr == "[]"
            self._add_operator(index, start, key=operands[-1] if is_subscript else None)
        # `x[:, mask]` is as much a masking as `x[mask]`.
        if name in _LOGICAL_OPERATORS or instruction.argrepr in _LOGICAL_OPERATORS or name == "BUILD_TUPLE":
            sources = tuple(
                source for operand in operands for source in (*operand.mask_sources, operand.path) if source
            )
            has_comparison = any(operand.is_comparison for operand in operands)
            return Term(start, is_comparison=has_comparison, mask_sources=sources)
        return Term(start, is_comparison=name == "COMPARE_OP")
