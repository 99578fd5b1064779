"""Finding the function that a sampled frame is calling, since compiled code leaves no frame of its own.

Python handles a tick at the end of a call into C, while the frame still stands at the call's instruction. The
instructions before that say where the function came from, and it is looked up again without running any code.
"""

from __future__ import annotations

import dis
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FrameType
from typing import NamedTuple

from nbgpudiag.runtime import passive
from nbgpudiag.runtime.user_code import local_variables

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD")
_CALL_PREFIXES = ("PRECALL", "EXTENDED_ARG")  # a frame may stand at one of these during the call that follows
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF")  # as prefixes
_SUBSCRIPTS = ("BINARY_SUBSCR", "BINARY_SLICE")


class Callee(NamedTuple):
    """What a frame is calling."""

    name: str  # a compiled function's own name, or else that of the attribute called; never a variable's
    function: object  # None if finding it would run code, as for the method in `rows[i].tolist()`
    follows_arithmetic: bool  # operators ran since the previous call, and their ticks are handled here too


class _CallSite(NamedTuple):
    """Where the function of one call instruction comes from."""

    variable: str | None  # None if the attributes are those of a computed value
    is_global: bool
    attributes: tuple[str, ...]
    follows_arithmetic: bool


def callee_of(frame: FrameType | None) -> Callee | None:
    """Return what `frame` is calling, or None if it stands at no call that can be followed."""
    if frame is None:
        return None
    site = _call_site(frame.f_code, frame.f_lasti)
    if site is None:
        return None
    function = _look_up(site, frame)
    name = site.attributes[-1] if site.attributes else ""
    if type(function) is BuiltinFunctionType:
        name = function.__name__
    return Callee(name, function, site.follows_arithmetic)


def _look_up(site: _CallSite, frame: FrameType) -> object:
    if site.variable is None:
        return None
    if site.is_global:
        value = frame.f_globals.get(site.variable, frame.f_builtins.get(site.variable))
    else:
        value = local_variables(frame).get(site.variable)
    for name in site.attributes:
        value = passive.attribute(value, name)
    return value


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


@lru_cache(maxsize=1024)
def _call_site(code: CodeType, offset: int) -> _CallSite | None:
    instructions = _instructions(code)
    index = sum(instruction.offset <= offset for instruction in instructions) - 1
    while index >= 0 and instructions[index].opname in _CALL_PREFIXES:
        index += 1
    if index < 0 or instructions[index].opname not in _CALLS:
        return None
    call = instructions[index]
    earlier = [instruction for instruction in instructions[:index] if instruction.opname != "EXTENDED_ARG"]
    if earlier[-1].opname == "PRECALL":
        earlier.pop()
    follows_arithmetic = _ends_in_arithmetic(earlier)
    if not _drop_arguments(earlier, call):
        return None

    attributes: list[str] = []
    while earlier[-1].opname in _ATTRIBUTE_LOADS:
        attributes.insert(0, earlier.pop().argval)
    load = earlier[-1]
    is_global = load.opname in _GLOBAL_LOADS
    variable = None
    if (is_global or load.opname.startswith(_LOCAL_LOADS)) and not _is_joined_branch(load, instructions):
        variable = load.argval[-1] if type(load.argval) is tuple else load.argval  # one instruction may load two
    return _CallSite(variable, is_global, tuple(attributes), follows_arithmetic)


def _drop_arguments(earlier: list[dis.Instruction], call: dis.Instruction) -> bool:
    """Remove the instructions that compute the call's arguments. Returns False if branches hide where they begin."""
    values = call.arg or 0
    if call.opname.endswith("_KW"):
        values += 1  # the keywords' names
    while values > 0 and earlier:
        instruction = earlier.pop()
        if "JUMP" in instruction.opname:
            return False
        values -= dis.stack_effect(instruction.opcode, instruction.arg)
    if earlier and earlier[-1].opname == "PUSH_NULL":
        earlier.pop()
    return values == 0 and bool(earlier)


def _is_joined_branch(load: dis.Instruction, instructions: tuple[dis.Instruction, ...]) -> bool:
    """Whether another branch may have supplied the value in place of `load`, as in `(f if fast else g)(x)`."""
    return next(later for later in instructions if later.offset > load.offset).is_jump_target


def _ends_in_arithmetic(earlier: list[dis.Instruction]) -> bool:
    """Whether an operator other than indexing comes after the last call among these instructions."""
    for instruction in reversed(earlier):
        if instruction.opname.startswith("CALL"):
            return False
        is_indexing = instruction.opname in _SUBSCRIPTS or instruction.argrepr == "[]"
        if instruction.opname.startswith(("BINARY_", "INPLACE_")) and not is_indexing:
            return True
    return False
