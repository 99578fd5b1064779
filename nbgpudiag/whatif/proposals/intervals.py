"""Edits that do a chore less often. Each function returns None where that is not known to be safe."""

from __future__ import annotations

import ast
import itertools
import re
from typing import NamedTuple

from nbgpudiag.diagnose.framework_advice import times_rarer
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.results import Finding
from nbgpudiag.whatif.editing.document import Splice, called_name, called_names
from nbgpudiag.whatif.proposals.blamed import LOOPS, Place, UserCode, names_in
from nbgpudiag.whatif.proposals.safe_edits import Proposal, nested, replacing

# Functions of libraries that only write out or show what they are given, and need no other call to complete that.
_OUTPUT = re.compile(
    r"save|savez|savez_compressed|savetxt|savefig|save_image|save_file|save_state|save_pretrained|imwrite|imsave|to_csv"
    r"|print|set_postfix|set_description|add_(scalars?|histogram|images?|figure)|log|log_metrics?|info|flush"
)
_WITH_EFFECTS = re.compile(r"next|pop\w*|step|update|reset|compute|\w*rand\w*|\w+[^_]_")  # not skipped as arguments
_SETTING = re.compile(r"(\w+)\(\.\.\., (\w+)=(\d+)\)")  # a finding's command that sets a framework's interval
_SKIPS_OUTPUT = "Other steps write nothing, so the last may not."


class _Guard(NamedTuple):
    """The test of an `if counter % interval == remainder`."""

    test: ast.expr
    interval: ast.expr
    steps: int


def output_less_often(place: Place, code: UserCode, share: float, namespace: dict[str, object]) -> Proposal | None:
    """Save, draw or log only once in many steps. A call under any other condition or in a `with` is left alone."""
    document = place.document
    statement = place.statement
    loop = place.loop
    if not isinstance(statement, ast.Expr) or not isinstance(statement.value, ast.Call):
        return None
    names = called_names(statement)
    if not _OUTPUT.fullmatch(called_name(statement.value)) or any(map(_WITH_EFFECTS.fullmatch, names)):
        return None
    if names & code.functions.keys() or names_in([statement], ast.Store) or code.calls_model(document, statement):
        return None
    if not isinstance(loop, ast.For) or not is_step_loop(place, loop, code):
        return None
    between = place.around[: place.around.index(loop)]
    if not between:
        return _under_new_guard(place, loop, code, share)
    guard = _guard_of(between[0], loop, namespace)
    steps = guard and _longer_interval(guard.steps, share, place, code)
    if len(between) > 1 or not guard or not steps or statement not in getattr(between[0], "body", ()):
        return None
    splice: Splice | None = replacing(document, guard.interval, str(steps))
    if getattr(between[0], "body", None) != [statement] or getattr(between[0], "orelse", None):
        test = document.data[document.start(guard.test) : document.start(guard.interval)].decode() + str(steps)
        test += document.data[document.end(guard.interval) : document.end(guard.test)].decode()
        splice = nested(place, f"if {test}:")
    return Proposal(f"Every {steps} steps", _SKIPS_OUTPUT, document, (splice,)) if splice else None


def _under_new_guard(place: Place, loop: ast.For, code: UserCode, share: float) -> Proposal | None:
    document = place.document
    steps = _longer_interval(1, share, place, code)
    if steps is None:
        return None
    counter = _counter_from_zero(loop)
    splices = []
    if counter is None:
        taken = {word for text in code.sources.texts.values() for word in re.findall(r"\w+", text)}
        choices = itertools.chain(["step", "step_index"], (f"step_{number}" for number in itertools.count(2)))
        counter = next(name for name in choices if name not in taken)
        target = document.segment(loop.target)
        if isinstance(loop.target, ast.Tuple):
            target = ast.unparse(loop.target)  # with its parentheses
        items = ast.unparse(loop.iter) if isinstance(loop.iter, ast.Tuple) else document.segment(loop.iter)
        splices = [
            replacing(document, loop.target, f"{counter}, {target}"),
            replacing(document, loop.iter, f"enumerate({items})"),
        ]
    guarded = nested(place, f"if ({counter} + 1) % {steps} == 0:")
    return Proposal(f"Every {steps} steps", _SKIPS_OUTPUT, document, (*splices, guarded)) if guarded else None


def _counter_from_zero(loop: ast.For) -> str | None:
    match loop:
        case ast.For(ast.Name(name), ast.Call(ast.Name("range"), [_], [])):
            pass
        case ast.For(ast.Tuple([ast.Name(name), _]), ast.Call(ast.Name("enumerate"), [_], [])):
            pass
        case _:
            return None
    return None if any(other.id == name for other in names_in(loop.body, ast.Store)) else name


def is_step_loop(place: Place, loop: ast.For | ast.While, code: UserCode) -> bool:
    """Whether each round of a loop is one training step, unlike that of a loop over epochs."""
    nodes = [(one, node) for one, scope in code.reached(place.document, loop) for node in ast.walk(scope)]
    inner = [(one, node) for one, node in nodes if isinstance(node, LOOPS) and node is not loop]
    return code.trains(place.document, loop) and not any(code.trains(one, node) for one, node in inner)


def _guard_of(statement: ast.stmt, loop: ast.stmt, namespace: dict[str, object]) -> _Guard | None:
    match statement:
        case ast.If(ast.Compare(ast.BinOp(counter, ast.Mod(), interval), [ast.Eq()], [ast.Constant()]) as test):
            steps = namespace.get(interval.id) if isinstance(interval, ast.Name) else getattr(interval, "value", None)
        case _:
            return None
    counts = {name.id for name in names_in([counter])} & {name.id for name in names_in([loop], ast.Store)}
    return _Guard(test, interval, steps) if counts and type(steps) is int and steps > 0 else None


def _longer_interval(steps: int, share: float, place: Place, code: UserCode) -> int | None:
    """Return a multiple of an interval that the loop's counter still reaches twice, so that the chore is not lost."""
    loader = main_loader(code.record)
    if loader and loader.length and getattr(loader.used_at, "line", None) == getattr(place.loop, "lineno", 0):
        rounds = loader.length
    elif place.function is None and sum(isinstance(one, LOOPS) for one in place.around) == 1:
        rounds = sum(code.record.steps.training)
    else:
        match place.loop:
            case ast.For(iter=ast.Call(ast.Name("range"), [ast.Constant(int(rounds))])):
                pass
            case _:
                return None
    times = min(times_rarer(share), rounds // 2 // steps)
    return steps * times if times > 1 else None


def evaluation_less_often(place: Place, code: UserCode, share: float, namespace: dict[str, object]) -> Proposal | None:
    """Raise the interval of an evaluation on which the training does not depend. `place` is its `if`."""
    document = place.document
    statement = place.statement
    loop = place.loop
    guard = loop and _guard_of(statement, loop, namespace)
    if not loop or not guard or getattr(statement, "orelse", None) or not is_step_loop(place, loop, code):
        return None
    nodes = [node for _, scope in code.reached(document, statement) for node in ast.walk(scope)]
    steers = any(isinstance(node, ast.Break | ast.Continue | ast.Return) for node in ast.walk(statement))
    sets_state = any(isinstance(node, ast.Attribute) and node.attr == "param_groups" for node in nodes)
    if steers or sets_state or code.names_called(document, statement) & {"step", "load_state_dict"}:
        return None
    inside = names_in([statement])
    outside = [name for name in names_in([loop]) if name not in inside]
    results = {name.id for name in inside if isinstance(name.ctx, ast.Store)}
    results -= {name.id for name in outside if isinstance(name.ctx, ast.Store)}
    steps = _longer_interval(guard.steps, share, place, code)
    if not steps or any(name.id in results for name in outside):
        return None
    splice = replacing(document, guard.interval, str(steps))
    return Proposal(
        f"Evaluate every {steps} steps", "All that is under this `if` runs less often.", document, (splice,)
    )


def setting_less_often(finding: Finding, code: UserCode) -> Proposal | None:
    """Raise a framework's own interval as the finding advises, if one call of the user's may set it."""
    advised = _SETTING.fullmatch(finding.command or "")
    if advised is None:
        return None
    name, argument, interval = advised.groups()
    calls = code.sources.current_calls(name)
    if len(calls) > 1:
        calls = [call for call in calls if any(keyword.arg == argument for keyword in call.node.keywords)]
    if len(calls) != 1:
        return None
    rewrite = calls[0].edited({argument: interval})
    return Proposal(
        f"{argument}={interval}", "A run with fewer steps saves or logs nothing.", rewrite.document, rewrite.splices
    )
