"""The changes that a what-if can make, and what a set of them means for a run.

To add one, write a subclass of `Change` and list it in `ALL`.
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbgpudiag.diagnose.memory_cause import ran_out
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import whole
from nbgpudiag.whatif import obstacles
from nbgpudiag.whatif.changes.base import Change, Changes, Setup
from nbgpudiag.whatif.changes.batch_size import BatchSize
from nbgpudiag.whatif.changes.cache_frozen import CacheFrozen
from nbgpudiag.whatif.changes.cached_batch import CachedBatch
from nbgpudiag.whatif.changes.ceiling import Ceiling
from nbgpudiag.whatif.changes.channels_last import ChannelsLast
from nbgpudiag.whatif.changes.checkpointing import Checkpointing
from nbgpudiag.whatif.changes.compiled import Compile
from nbgpudiag.whatif.changes.cuda_debugging import CudaDebugging
from nbgpudiag.whatif.changes.expandable_segments import ExpandableSegments
from nbgpudiag.whatif.changes.fused_optimizer import FusedOptimizer
from nbgpudiag.whatif.changes.local_data import LocalData
from nbgpudiag.whatif.changes.on_gpu import Device
from nbgpudiag.whatif.changes.pin_memory import PinMemory
from nbgpudiag.whatif.changes.precision import TF32, CudnnBenchmark, MixedPrecision
from nbgpudiag.whatif.changes.sparse_embeddings import SparseEmbeddings
from nbgpudiag.whatif.changes.text_edit import TextEdit
from nbgpudiag.whatif.changes.trim_padding import TrimPadding
from nbgpudiag.whatif.changes.variables import Variables
from nbgpudiag.whatif.changes.workers import NumWorkers, PersistentWorkers, PrefetchFactor, shared_memory_obstacle
from nbgpudiag.whatif.prediction import Prediction, predict_step
from nbgpudiag.whatif.step_model import StepModel
from nbgpudiag.whatif.whole_loop import evaluation_share, loop_speedup

__all__ = [
    "ALL",
    "KEYS",
    "Change",
    "Changes",
    "Setup",
    "apply",
    "apply_or_watch",
    "caution",
    "check",
    "check_allowed",
    "ends_recompiles",
    "kernel_obstacle",
    "label",
    "may_resize_batches",
    "needs_epoch_end",
    "needs_loader",
    "obstacle",
    "only_edit_source",
    "parse",
    "predict",
    "prediction",
    "reads_local_copy",
    "selected",
    "source_edits",
    "step_growth",
    "timed_card",
    "unchanged_share",
    "unset_at_start",
    "values",
    "with_values",
    "without_values",
]

# Changes are applied and modelled in this order, so a later one overrides an earlier one.
ALL: tuple[Change, ...] = (
    NumWorkers(),
    BatchSize(),
    PrefetchFactor(),
    PinMemory(),
    PersistentWorkers(),
    LocalData(),
    CachedBatch(),
    TrimPadding(),
    MixedPrecision(),
    TF32(),
    CudnnBenchmark(),
    Checkpointing(),
    CacheFrozen(),
    SparseEmbeddings(),
    ExpandableSegments(),
    CudaDebugging(),
    Device(),
    ChannelsLast(),
    FusedOptimizer(),
    Compile(),
    Variables(),
    TextEdit(),
    Ceiling(),
)
_BY_KEY = {change.key: change for change in ALL}
KEYS = tuple(_BY_KEY)

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(\[{]*[)\]}])")


def selected(changes: Changes) -> list[tuple[Change, Any]]:
    """Return each of these changes with its value, in the order of `ALL`."""
    values = [(change, changes[change.key]) for change in ALL if change.key in changes]
    return [(change.for_value(value), value) for change, value in values]


def check(changes: Changes) -> dict[str, Any]:
    """Return the changes with plain values. Raises ValueError, naming the choices, for a bad key or value."""
    checked = {}
    for key, value in changes.items():
        if key not in _BY_KEY:
            raise ValueError(f"Unknown change {key!r}. The choices are {', '.join(KEYS)}.")
        checked[key] = _BY_KEY[key].check(value)
    return checked


def parse(text: str) -> dict[str, Any]:
    """Read `KEY=VALUE[,KEY=VALUE]...`. A variable is written `variables.NAME=VALUE` or `variables={'NAME': VALUE}`."""
    changes: dict[str, Any] = {}
    for part in _split(text):
        key, equals, written = (piece.strip() for piece in part.partition("="))
        if not equals or not written:
            raise ValueError(f"Write a what-if as KEY=VALUE, not {part!r}. The keys are {', '.join(KEYS)}.")
        prefix, dot, name = key.partition(".")
        if prefix == Variables.key:
            variables = {name: _literal(written)} if dot else _literal(written)
            changes.setdefault(prefix, {}).update(Variables().check(variables))
        else:
            changes.update(check({key: _literal(written)}))
    return check(changes)


def _split(text: str) -> list[str]:
    """Split at the commas between changes, and not at those within a value's brackets or quotes."""
    parts: list[str] = []
    for piece in _COMMA_OUTSIDE_BRACKETS.split(text):  # it knows neither nested brackets nor quotes
        if parts and _is_unfinished(parts[-1]):
            parts[-1] += f",{piece}"
        else:
            parts.append(piece)
    return parts


def _is_unfinished(part: str) -> bool:
    """Whether the value of `KEY=VALUE` begins with a bracket or a quote, and is no whole expression."""
    _, _, written = part.partition("=")
    if not written.strip().startswith(("(", "[", "{", "'", '"')):
        return False
    try:
        ast.parse(written.strip(), mode="eval")
    except SyntaxError:
        return True
    return False


def _literal(written: str) -> Any:
    """Read a Python literal, or true or false in any case. Anything else is a string."""
    if written.lower() in ("true", "false"):
        return written.lower() == "true"
    try:
        return ast.literal_eval(written)
    except (ValueError, SyntaxError, TypeError):
        return written


def check_allowed(allow: str | Iterable[str]) -> tuple[str, ...]:
    """Return the opt-in keys that Tune's `allow` names, singly or by group. Raises ValueError for any other name."""
    names = [allow] if isinstance(allow, str) else list(allow)
    opt_in = [change for change in ALL if change.opt_in]
    choices = [change.key for change in opt_in]
    choices += sorted({change.group for change in opt_in if change.group})
    for name in names:
        if name not in choices:
            raise ValueError(f"Cannot allow {name!r}. The choices are {', '.join(choices[:-1])} and {choices[-1]}.")
    return tuple(change.key for change in opt_in if change.key in names or change.group in names)


def label(record: Record, changes: Changes) -> str:
    """Describe the changes in the order given, such as "workers 0 → 6, pinned memory"."""
    parts = [_BY_KEY[key].label(value, record) for key, value in changes.items()]
    return ", ".join(parts) or "no change"


def caution(record: Record, changes: Changes) -> str | None:
    """Say what changes besides the speed, if anything."""
    notes = [change.caution(value, record) for change, value in selected(changes)]
    return " ".join(note for note in notes if note) or None


def predict(record: Record, changes: Changes) -> float | None:
    """Return the expected speed-up in samples per second, or None where the record cannot say."""
    expected = prediction(record, changes)
    return expected.gain if expected else None


def prediction(record: Record, changes: Changes) -> Prediction | None:
    """Return the least and the most that the changes may gain, or None where the model leaves them out."""
    chosen = selected(changes)
    if chosen and not any(change.modelled for change, _ in chosen):
        return None

    def make_changes(step: StepModel) -> StepModel | None:
        for change, value in chosen:
            changed = change.predict(value, step, record)
            if changed is None:
                return None
            step = changed
        return step

    expected = predict_step(record, make_changes)
    if expected is None:
        return None
    share = unchanged_share(record, changes)
    return Prediction(loop_speedup(expected.worst, share), loop_speedup(expected.best, share))


def unchanged_share(record: Record, changes: Changes) -> float:
    """Return the share of the loop that is evaluation, if the changes leave that as it is, and else 0."""
    leaves_evaluation = all(change.training_only for change, _ in selected(changes))
    return evaluation_share(record) if leaves_evaluation else 0.0


def step_growth(record: Record, changes: Changes) -> float:
    """Return how many times longer a step, and larger its activations, may get. Below 1 for a smaller batch."""
    return math.prod((change.step_growth(value, record) for change, value in selected(changes)), start=1.0)


def needs_loader(changes: Changes) -> bool:
    """Whether the changes have no effect unless training reads a DataLoader."""
    return any(change.needs_loader for change, _ in selected(changes))


def needs_epoch_end(changes: Changes) -> bool:
    """Whether the changes must be timed across an epoch's end."""
    return any(change.needs_epoch_end for change, _ in selected(changes))


def may_resize_batches(changes: Changes) -> bool:
    return any(change.may_resize_batches for change, _ in selected(changes))


def ends_recompiles(changes: Changes) -> bool:
    return any(change.ends_recompiles for change, _ in selected(changes))


def unset_at_start(changes: Changes) -> set[str]:
    """Return the environment variables that the process of a rerun with these changes must not have."""
    return {name for change, _ in selected(changes) for name in change.unset_at_start}


def reads_local_copy(changes: Changes) -> bool:
    return any(change.reads_local_copy(value) for change, value in selected(changes))


def source_edits(changes: Changes) -> dict[str, Any]:
    """Return those of the changes that are made by editing the source."""
    return {change.key: value for change, value in selected(changes) if change.edits_source}


def only_edit_source(changes: Changes) -> bool:
    return source_edits(changes).keys() == changes.keys()


def values(changes: Changes) -> dict[str, Any]:
    """Return the user's variables that the changes override, with their new values."""
    return {name: new for change, value in selected(changes) for name, new in change.values(value).items()}


def with_values(changes: Changes, others: Mapping[str, Any]) -> dict[str, Any]:
    """Return the changes with other new values for those variables."""
    return {change.key: change.with_values(value, others) for change, value in selected(changes)}


def without_values(changes: Changes) -> dict[str, Any]:
    """Return the changes without the user's objects, so that they can be sent to a rerun."""
    return with_values(changes, dict.fromkeys(values(changes)))


def timed_card(record: Record, changes: Changes) -> int | None:
    """Return the index of the GPU that the model runs on with these changes, or None for the CPU."""
    if any(change.runs_on_gpu for change, _ in selected(changes)):
        return 0
    if not record.on_gpu or any(change.runs_on_cpu for change, _ in selected(changes)):
        return None
    _, _, index = (record.model.device or "").partition(":")
    return int(index or 0)


def obstacle(record: Record, changes: Changes, loader_obstacles: Mapping[str, obstacles.Found]) -> str | None:
    """Say why the changes cannot apply to this run, and give the way out; None if nothing is known against them.

    `loader_obstacles` is what `obstacles.watch` noted during the profiled run.
    """
    if reason := _run_obstacle(record) or _device_obstacle(record, changes):
        return reason
    loader = main_loader(record)
    found = loader_obstacles.get(loader.dataset, {}) if loader else {}
    if needs_loader(changes):
        if loader is None:
            return "The cell read no DataLoader. Use one, or try what_if(variables={'NAME': value})."
        if obstacles.Blocked.EVERYTHING in found:
            return found[obstacles.Blocked.EVERYTHING]
    for change, value in selected(changes):
        if reason := change.obstacle(value, record, changes):
            return reason
    if loader is None:
        return None
    too_large = shared_memory_obstacle(record, loader, changes, step_growth(record, changes))
    return too_large or _loader_obstacle(changes, found, loader.num_workers)


def kernel_obstacle(changes: Changes) -> str | None:
    """Say why the changes cannot be tried in a cell that can be rerun only inside the kernel, if so."""
    reasons = [change.kernel_obstacle for change, _ in selected(changes) if change.kernel_obstacle]
    return f"This cell can be rerun only inside the kernel, and {reasons[0]}" if reasons else None


def _run_obstacle(record: Record) -> str | None:
    if record.member or record.ranks:
        return (
            "Several ranks train together, and a rerun would have to start and contain all of "
            "them. Try the change with one process."
        )
    if whole(record).steps:
        return None
    if ran_out(record):
        return (
            "Memory ran out before the first step began, so there is no step to rerun. "
            "Follow the finding's advice, and run the cell again."
        )
    if record.outcome != "finished":  # it may well be the cell that runs the loop
        return "The run made no step before it ended, so there is none to rerun."
    return "The run made no step, so there is nothing to time. Profile the cell that runs the loop."


def _device_obstacle(record: Record, changes: Changes) -> str | None:
    need_gpu = [change for change, value in selected(changes) if change.needs_gpu and value]
    if need_gpu and not record.on_gpu and timed_card(record, changes) is None:
        advice = "Move the model and each batch to the card first." if record.cards else "Try it on a machine with one."
        return f"`{need_gpu[0].key}` needs a model on a GPU, and this one ran on the CPU. {advice}"
    stay_on_gpu = [change for change in need_gpu if not change.runs_on_cpu]
    if stay_on_gpu and timed_card(record, changes) is None:
        return f"`{stay_on_gpu[0].key}` has no effect on the CPU. Try it without device='cpu'."
    return None


def _loader_obstacle(changes: Changes, found: obstacles.Found, workers_now: int) -> str | None:
    """Return the first of one loader's obstacles that is in the way of these changes."""
    in_the_way: set[obstacles.Blocked] = set()
    for change, value in selected(changes):
        in_the_way |= change.blocked_by(value, workers_now)
    return next((reason for kind, reason in found.items() if kind in in_the_way), None)


def apply(changes: Changes, setup: Setup) -> None:
    """Make the changes in a rerun. Call it before `setup.loaders.install`, and before the cell starts."""

    def loader_obstacle(loader: Any) -> str | None:
        return _loader_obstacle(changes, obstacles.of_loader(loader), loader.num_workers)

    if needs_loader(changes):
        setup.loaders.obstacle = loader_obstacle
    for change, value in selected(changes):
        change.apply(value, setup)


def apply_or_watch(changes: Changes, setup: Setup, *, only_watches: bool) -> list[Callable[[Record], bool]]:
    """Make the changes; or, if edited source is meant to, return the tests of whether it has."""
    if only_watches:
        return [change.watch(value, setup) for change, value in selected(changes)]
    apply(changes, setup)
    return []
