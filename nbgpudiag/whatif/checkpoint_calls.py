"""Taking activation checkpointing out of the user's code."""

from __future__ import annotations

import ast

from nbgpudiag.whatif.editing.call_site import CallSite
from nbgpudiag.whatif.editing.document import Rewrite
from nbgpudiag.whatif.source_edit import Sources

# The keywords that `checkpoint` takes for itself. It passes any other on to its function.
_OWN_KEYWORDS = (
    "use_reentrant",
    "preserve_rng_state",
    "context_fn",
    "determinism_check",
    "debug",
    "early_stop",
    "respect_saved_tensors_hooks",
)
_ARGUMENTS = ("activation_checkpointing", "gradient_checkpointing")  # of Transformers: its newer and its older name
_METHODS = tuple(f"{name}_enable" for name in _ARGUMENTS)
_SWITCHES = "|".join([*_METHODS, r"\w*TrainingArguments", r"\w*Config", "set_grad_checkpointing", "checkpoint_wrapper"])
_CALLABLE_AS_WRITTEN = ast.Name | ast.Attribute | ast.Subscript | ast.Call


def without_checkpoints(sources: Sources) -> list[Rewrite]:
    """Return the rewrites of the calls that made the run's checkpoints, or else of those that turned them on."""
    recomputation = sources.record.recomputation
    # Only lines that made checkpoints count, since `checkpoint` is also a common name for saving a model.
    lines = recomputation.called_at if recomputation else ()
    direct = [call for line in lines for call in sources.calls_at(line)]
    if rewrites := _rewrite_all(direct, sources):
        return rewrites
    return _rewrite_all(sources.current_calls(_SWITCHES), sources)


def _rewrite_all(calls: list[CallSite], sources: Sources) -> list[Rewrite]:
    """Of two calls within each other, only the outer one can be replaced."""
    rewrites = []
    replaced: set[ast.AST] = set()
    for call in calls:
        if call.node not in replaced and (rewrite := _rewrite(call, sources.imported_name(call))):
            replaced.update(ast.walk(call.node))
            rewrites.append(rewrite)
    return rewrites


def _rewrite(call: CallSite, name: str) -> Rewrite | None:
    document = call.document
    if name in _METHODS:
        method = document.segment(call.node.func).removesuffix("enable")
        return document.replacing(call.node, f"{method}disable()")
    if name == "set_grad_checkpointing":
        return call.edited({"enable": "False"}, {"enable": 0})
    if name == "checkpoint_sequential":  # the last segment is never recomputed, and the layers may be a plain list
        return call.edited({"segments": "1"}, {"segments": 1})
    if name == "checkpoint_wrapper" and (module := call.argument("module", 0)):
        return document.replacing(call.node, document.segment(module))
    if name == "checkpoint" and (function := call.argument("function", 0)):
        return document.replacing(call.node, _direct_call(call, function))
    written = [argument for argument in _ARGUMENTS if call.argument(argument)]
    return call.edited(dict.fromkeys(written, "False")) if written else None


def _direct_call(call: CallSite, function: ast.expr) -> str:
    """Write `checkpoint(block, x, use_reentrant=False)` as `block(x)`."""
    segment = call.document.segment
    keywords = [keyword for keyword in call.node.keywords if keyword.arg not in ("function", *_OWN_KEYWORDS)]
    arguments = [*map(segment, call.node.args[1:]), *map(segment, keywords)]
    callee = segment(function) if isinstance(function, _CALLABLE_AS_WRITTEN) else f"({segment(function)})"
    return f"{callee}({', '.join(arguments)})"
