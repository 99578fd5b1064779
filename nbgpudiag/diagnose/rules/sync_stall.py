"""`sync-stall`: reading results back from the GPU keeps Python from queueing work ahead of it."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from nbgpudiag.diagnose import host_work
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.wording import STOP_FREEING_MEMORY
from nbgpudiag.record.model import Location
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, percent
from nbgpudiag.record.vocabulary import FindingKind

_CALL_WORDS = {
    "__bool__": "testing a tensor",
    "__float__": "float()",
    "__int__": "int()",
    "__repr__": "printing a tensor",
    "synchronize": "synchronize()",
    "empty_cache": "empty_cache()",
    "__getitem__": "indexing with a mask",
}


class _Remedy(NamedTuple):
    cause: str
    advice: str
    command: str | None


_READING_BACK = _Remedy(
    cause="Reading results back from the GPU",
    advice=(
        "Keep running sums and counts as tensors on the GPU, work on whole batches, "
        "and call .item(), .cpu() or print only once in many steps."
    ),
    command="total += loss.detach()  # and total.item() after the loop",
)
_BRANCHING = _Remedy(
    cause="Testing a value that is on the GPU",
    advice="Test it only once in many steps, or decide on the GPU: with torch.where, torch.minimum or torch.clamp.",
    command=None,
)
_EMPTYING_CACHE = _Remedy(
    cause="Emptying PyTorch's cache on the GPU",
    advice=STOP_FREEING_MEMORY,
    command=None,
)
_SYNCHRONIZING = _Remedy(
    cause="Stopping to wait for the GPU",
    advice="Remove this call: PyTorch keeps its work in order by itself. To time GPU work, use torch.cuda.Event.",
    command=None,
)
_SELECTING = _Remedy(
    cause="Selecting elements by their values on the GPU",
    advice=(
        "Keep every shape fixed: multiply by the mask, or use torch.where(mask, a, b) or a loss's ignore_index. "
        "Or select on the CPU, before the copy."
    ),
    command=None,
)
_SELECTING_CALLS = ("__getitem__", "nonzero", "argwhere", "where", "masked_select", "unique", "unique_consecutive")
_REMEDIES = {
    "__bool__": _BRANCHING,
    "empty_cache": _EMPTYING_CACHE,
    "synchronize": _SYNCHRONIZING,
    **dict.fromkeys(_SELECTING_CALLS, _SELECTING),
}


class _Wait(NamedTuple):
    """One line's time in one function that waits for the GPU."""

    location: Location | None
    name: str


def sync_stall(context: Context) -> Finding | None:
    """Report the GPU's idle time that is due to synchronizing calls such as `.item()`."""
    waits = _seconds_by_wait(context)
    if not context.record.on_gpu or not waits:
        return None
    idle_s = _idle_due_to_calls_s(context)
    share = context.share(idle_s)
    longest = max(waits, key=lambda wait: waits[wait])
    call_words = _CALL_WORDS.get(longest.name, f".{longest.name}()")
    remedy = _REMEDIES.get(longest.name, _READING_BACK)
    return Finding(
        FindingKind.SYNC_STALL,
        title=f"{remedy.cause} leaves it idle {percent(share)} of the loop's time",
        evidence=(
            f"Python stops to wait for the GPU {_how_often(context, longest)}, mostly in {call_words}. "
            f"Each time the GPU runs out of work: {duration(context.per_step(idle_s))} a step in all."
        ),
        advice=remedy.advice,
        share=share,
        location=longest.location,
        command=remedy.command,
    )


def _seconds_by_wait(context: Context) -> dict[_Wait, float]:
    seconds: dict[_Wait, float] = defaultdict(float)
    for call in context.calls("sync"):
        seconds[_Wait(call.location, call.name)] += call.host_s
    for sample in context.unprobed_waits:
        function = (sample.callee or "").rpartition(".")[2]
        seconds[_Wait(sample.location, function)] += sample.seconds
    return seconds


def _how_often(context: Context, longest: _Wait) -> str:
    """Return a phrase such as "3 times a step" or "for 2 ms a step".

    Only probes count calls, so a wait that stack samples found is given as a time.
    """
    if any(sample.location == longest.location for sample in context.unprobed_waits):
        return f"for {duration(context.per_step(context.blocked_s))} a step"
    step_calls = round(context.calls_per_step("sync"), 1)
    return "once a step" if step_calls == 1 else f"{counted(step_calls, 'time')} a step"


def _idle_due_to_calls_s(context: Context) -> float:
    """Return the calls' own cost, plus the idle time that running ahead of the GPU would have hidden.

    Waiting for real GPU work costs nothing in itself. The cost is that the GPU is idle afterwards, while Python does
    the work that it could have done during the wait.
    """
    around_calls_s = host_work.idle_around_waits_s(context)
    loader = context.slowest_loader
    has_workers = bool(loader and loader.num_workers)
    loading_s = 0.0 if has_workers else context.idle_s("data")  # workers run ahead anyway
    between_steps_s = max(0.0, context.idle_s("other") - _rare_pauses_s(context))
    python_work_s = between_steps_s + context.compute_idle_s - around_calls_s + loading_s
    return context.idle_s("sync") + around_calls_s + min(context.blocked_s, python_work_s)


def _rare_pauses_s(context: Context) -> float:
    """Return the time of chores such as checkpoints. They need the GPU's results, so running ahead cannot hide them."""
    return sum(span.stalls.get("other", 0.0) for span in context.record.spans if span.stage == "training")
