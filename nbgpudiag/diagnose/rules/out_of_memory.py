"""`out-of-memory`: the run ended because the GPU's memory ran out."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.memory_cause import MemoryCause, avoidable_bytes, find_cause, free_bytes
from nbgpudiag.record.memory import FREE_CALL, GpuMemory, MemoryOwner, OwnerKind, deletion_line
from nbgpudiag.record.model import Failure, Location, Record
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import size
from nbgpudiag.record.vocabulary import FindingKind

MENTION_SHARE = 0.1  # of the card; a second cause that holds less would not change the advice
MAX_MENTIONED = 3  # variables or processes in one sentence
# If the model's state leaves less than a fifth of the room, a batch that fits would be too small to train with.
MODEL_SHARE = 0.8
DATA_SHARE = 0.3  # of the room; a variable of this size is worth moving before the batch is cut

_DURING = {
    "data": " while a batch was loaded",
    "transfer": " while the model was moved to the GPU",
    "forward": " in the forward pass",
    "backward": " in the backward pass",
    "optimizer": " in the optimizer's step",
}
_ALSO = {
    MemoryCause.EVALUATION_GRAPH: "a graph that evaluation does not need",
    MemoryCause.GROWTH: "what has grown from step to step",
    MemoryCause.LEFTOVERS: "what earlier cells left",
    MemoryCause.OTHER_PROCESS: "what is outside PyTorch",
    MemoryCause.FRAGMENTATION: "gaps in PyTorch's cache",
}
_FREE_FIRST = "Before you try again, free this step's tensors with `nbgpudiag.free_memory()`."


class _Explanation(NamedTuple):
    """What is said of one cause. Without a `location`, the finding points at the line that failed."""

    title: str  # continues "Out of GPU memory"
    evidence: str
    advice: str
    location: Location | None = None
    command: str | None = None


def out_of_memory(context: Context) -> Finding | None:
    """Report the error with its cause. An error that the user's code caught is not in the record."""
    record = context.record
    failure = record.failure
    if failure is None or not failure.out_of_memory:
        return None
    cause = find_cause(record)
    sentences = [_describe_request(record, failure)]
    if record.memory is None or cause == MemoryCause.UNKNOWN:
        explanation = _unknown(record.memory)
        sentences.append(explanation.evidence)
    else:
        explanation = _EXPLAINERS[cause](record, failure, record.memory)
        sentences += [explanation.evidence, _describe_other_causes(record.memory, cause)]
    return Finding(
        FindingKind.OUT_OF_MEMORY,
        title=f"Out of GPU memory{explanation.title}",
        evidence=" ".join(filter(None, sentences)),
        advice=explanation.advice,
        location=explanation.location or failure.location,
        command=explanation.command,
    )


def _describe_request(record: Record, failure: Failure) -> str:
    steps = sum(span.steps for span in record.spans)
    when = f"In step {steps:,}" if steps else "Before the first step"
    request = f"a request for {size(failure.requested_bytes)}" if failure.requested_bytes else "an allocation"
    sentence = f"{when}, {request} was refused{_DURING.get(failure.phase or '', '')}"
    memory = record.memory
    if memory is None or free_bytes(memory) is None:
        return f"{sentence}."
    sentence += f", with {size(free_bytes(memory))} free of {size(memory.limit_bytes or memory.total_bytes)}"
    return f"{sentence}, which is all that this process is allowed." if memory.limit_bytes else f"{sentence}."


def _describe_other_causes(memory: GpuMemory, cause: MemoryCause) -> str:
    held = avoidable_bytes(memory)
    # These two may count the same bytes, so only one of them is kept.
    if cause == MemoryCause.EVALUATION_GRAPH:
        del held[MemoryCause.GROWTH]
    else:
        del held[MemoryCause.EVALUATION_GRAPH]
    least_bytes = MENTION_SHARE * (memory.limit_bytes or memory.total_bytes or 0)
    parts = [
        f"{size(held[other])} to {_ALSO[other]}" for other in held if other != cause and held[other] >= least_bytes
    ]
    return f"Also lost: {', and '.join(parts)}." if parts else ""


def _unknown(memory: GpuMemory | None) -> _Explanation:
    advice = f"Try a smaller batch. {_FREE_FIRST}"
    if memory is None or memory.allocated_bytes is None or memory.total_bytes is None:
        return _Explanation("", "Who held the memory is unknown, as the allocator gave no figures.", advice)
    return _Explanation(
        "",
        "The card was far from full, and CUDA's libraries also report this after an error in an earlier kernel.",
        "Restart the kernel with CUDA_LAUNCH_BLOCKING=1, so that an earlier error is raised at its own line.",
    )


def _too_large(record: Record, failure: Failure, memory: GpuMemory) -> _Explanation:
    room_bytes = memory.room_bytes or 0
    state_bytes = memory.state_bytes
    activation_bytes = memory.bytes_of(OwnerKind.ACTIVATIONS)
    has_steps = any(span.steps for span in record.spans)
    state = f"The weights, gradients and optimizer state hold {size(state_bytes)}"
    data = max(_variables_in_use(memory), key=lambda owner: owner.bytes, default=None)
    if data and data.bytes >= max(DATA_SHARE * room_bytes, state_bytes, activation_bytes):
        return _Explanation(
            f": {data.name} takes {size(data.bytes)} of the card",
            f"The variable `{data.name}` holds more than the model or the step does.",
            "If it is the data set, keep it in host memory and move one batch at a time. "
            f"If it is a batch or its result, make the batch smaller. {_FREE_FIRST}",
        )
    if failure.phase == "transfer":
        return _Explanation(
            ": the model is too large for this GPU",
            f"By then {size(state_bytes)} of its weights were there.",
            f"Load it in half precision or quantized, or use a smaller model or a larger GPU. {_FREE_FIRST}",
        )
    # Gradients that are still to come are as large as the weights, unless those are frozen.
    is_in_gradients = failure.phase == "backward" and state_bytes > activation_bytes + (failure.requested_bytes or 0)
    if failure.phase == "optimizer" or state_bytes >= MODEL_SHARE * room_bytes or is_in_gradients:
        return _Explanation(
            ": the model is too large to train on this GPU",
            f"{state} so far, whatever the batch size.",
            "A smaller batch will hardly help. Train fewer weights (freeze layers, or use LoRA), choose an optimizer "
            f"with less state, such as SGD or Adafactor, or use a larger GPU. {_FREE_FIRST}",
        )
    if not has_steps:
        return _Explanation(
            ": this is too large for the GPU",
            "",
            f"Keep the data in host memory, and move or compute it a part at a time. {_FREE_FIRST}",
        )
    batch = f"a batch of {memory.batch_size:,}" if memory.batch_size else "the batch"
    evidence = f"{state}, and the step's activations had reached {size(activation_bytes)}."
    if len(memory.largest_batch_shape) > 1:
        evidence += f" The largest input was {' × '.join(map(str, memory.largest_batch_shape))}."
    smaller = "Use shorter or smaller inputs" if memory.batch_size == 1 else "Use a smaller batch"
    return _Explanation(
        f": {batch} is too large",
        evidence,
        f"{smaller}; accumulating gradients over several keeps the effective batch. "
        f"Mixed precision and activation checkpointing also save memory. {_FREE_FIRST}",
    )


def _variables_in_use(memory: GpuMemory) -> list[MemoryOwner]:
    return [owner for owner in memory.owners if owner.kind == OwnerKind.VARIABLE and owner.name and not owner.leftover]


def _find_growing(record: Record, memory: GpuMemory) -> tuple[MemoryOwner | None, Location | None]:
    """The growing variable and the line that adds to it, preferring a variable whose line is known."""
    lines = {clue.name: clue.location for clue in record.clues if clue.kind == "grows"}
    growing = [owner for owner in _variables_in_use(memory) if owner.grows]
    owner = max(growing, key=lambda owner: (lines.get(owner.label) is not None, owner.bytes), default=None)
    return owner, lines.get(owner.label) if owner else None


def _growth(record: Record, failure: Failure, memory: GpuMemory) -> _Explanation:
    owner, location = _find_growing(record, memory)
    advice = "Keep only what you need from each step, as a number (.item()) or in host memory (.detach().cpu())."
    if owner is None:
        evidence = f"It rose by {size(memory.grown_bytes)} from step to step, in no variable of yours that was found."
        return _Explanation(": memory grows with each step", evidence, f"{advice} {_FREE_FIRST}")
    is_partly_counted = memory.bytes_of(OwnerKind.UNTRACED, OwnerKind.UNNAMED) > MENTION_SHARE * memory.grown_bytes
    evidence = (
        f"The variable `{owner.name}` has grown to {'at least ' if is_partly_counted else ''}{size(owner.bytes)}."
    )
    if owner.graph_bytes > owner.bytes / 2:
        evidence += f" Of that, {size(owner.graph_bytes)} is the autograd graphs behind its tensors."
        advice = "A tensor holds its step's whole graph. Use .item() or .detach() on what you carry to the next step."
    advice += f" A smaller batch only puts the error off. Before you try again, empty `{owner.name}`"
    return _Explanation(
        f": {owner.name} keeps growing", evidence, f"{advice} and call `nbgpudiag.free_memory()`.", location
    )


def _evaluation_graph(record: Record, failure: Failure, memory: GpuMemory) -> _Explanation:
    evidence = f"Autograd had saved {size(memory.evaluation_graph_bytes)} for a backward pass that does not come."
    owner, location = _find_growing(record, memory)
    if owner:
        evidence += f" The variable `{owner.name}` keeps it from batch to batch"
        evidence += f", at {location}." if location else "."
    return _Explanation(
        ": evaluation keeps its autograd graph",
        evidence,
        f"Evaluate inside torch.no_grad(); model.eval() alone does not turn autograd off. {_FREE_FIRST}",
        failure.called_at,
        "with torch.no_grad():",
    )


def _leftovers(record: Record, failure: Failure, memory: GpuMemory) -> _Explanation:
    held_bytes = avoidable_bytes(memory)[MemoryCause.LEFTOVERS]
    leftovers = [owner for owner in memory.owners if owner.leftover or owner.kind == OwnerKind.UNNAMED]
    leftovers = [owner for owner in leftovers if owner.bytes >= MENTION_SHARE * held_bytes] or leftovers
    leftovers.sort(key=lambda owner: owner.bytes, reverse=True)
    parts = []
    for owner in leftovers[:MAX_MENTIONED]:
        place = f" (from {owner.made_at})" if owner.made_at else ""
        parts.append(f"{size(owner.bytes)} in " + (f"`{owner.name}`{place}" if owner.name else owner.label))
    deletion = deletion_line(leftovers)
    advice = "Delete the variables that you no longer need, and free the rest" if deletion else "Free it"
    return _Explanation(
        f": earlier cells left {size(held_bytes)} on the card",
        f"This cell has no use for {', '.join(parts)}.",
        f"{advice}, which ends %debug. Then run the cell again, to see whether that is enough.",
        command="\n".join(filter(None, [deletion, FREE_CALL])),
    )


def _other_process(record: Record, failure: Failure, memory: GpuMemory) -> _Explanation:
    others_bytes = memory.bytes_of(OwnerKind.OTHER_PROCESSES)
    context_bytes = memory.bytes_of(OwnerKind.CONTEXT)
    left = f"That leaves PyTorch {size(memory.room_bytes)}."
    if context_bytes > others_bytes:
        return _Explanation(
            f": another library in this kernel holds {size(context_bytes)}",
            left,
            "TensorFlow and JAX take most of a card when they start. Restart the kernel, and keep them on the CPU, or "
            "set TF_FORCE_GPU_ALLOW_GROWTH=true or XLA_PYTHON_CLIENT_PREALLOCATE=false before importing them.",
        )
    advice = "Shut down the kernels of your other notebooks. If the memory is someone else's, choose another GPU."
    if not others_bytes:
        evidence = f"{left} NVML cannot tell whether another process has it, or another library in this kernel."
        return _Explanation(
            f": {size(memory.outside_bytes)} is held outside PyTorch", evidence, advice, None, "!nvidia-smi"
        )
    pids = ", ".join(map(str, memory.other_pids[:MAX_MENTIONED]))
    evidence = f"{left} Other processes on the card, by id: {pids}." if pids else left
    return _Explanation(
        f": another process holds {size(others_bytes)} of the card", evidence, advice, None, "!nvidia-smi"
    )


def _fragmentation(record: Record, failure: Failure, memory: GpuMemory) -> _Explanation:
    cached = size(memory.bytes_of(OwnerKind.CACHE))
    if failure.requested_bytes is None:  # a library that allocates for itself cannot use the cache
        return _Explanation(
            f": PyTorch's cache holds {cached} that another library needed",
            "PyTorch keeps freed memory for itself.",
            "Call torch.cuda.empty_cache() before this line.",
        )
    return _Explanation(
        ": the free memory is in pieces",
        f"PyTorch's cache had {cached} unused, but fragmented: tensors that are still alive lie between the pieces.",
        "Restart the kernel, and run this before anything uses the GPU. Batches of fewer different sizes also help.",
        command='import os\nos.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"',
    )


_EXPLAINERS: dict[MemoryCause, Callable[[Record, Failure, GpuMemory], _Explanation]] = {
    MemoryCause.TOO_LARGE: _too_large,
    MemoryCause.GROWTH: _growth,
    MemoryCause.EVALUATION_GRAPH: _evaluation_graph,
    MemoryCause.LEFTOVERS: _leftovers,
    MemoryCause.OTHER_PROCESS: _other_process,
    MemoryCause.FRAGMENTATION: _fragmentation,
}
