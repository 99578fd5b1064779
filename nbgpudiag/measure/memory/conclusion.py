"""GPU memory by owner at a run's end: as it was when memory ran out, or else at the peak."""

from __future__ import annotations

from dataclasses import replace
from types import FrameType

import torch

from nbgpudiag.measure import failure
from nbgpudiag.measure.memory import owners as owner_lists
from nbgpudiag.measure.memory.card import CardMemory, read_card
from nbgpudiag.measure.memory.census import AFTER_RUN_BUDGET, THOROUGH_BUDGET, Census
from nbgpudiag.measure.memory.loop_notes import LoopNotes
from nbgpudiag.measure.memory.peak import PeakTracker
from nbgpudiag.measure.memory.rise import find_growth
from nbgpudiag.record.memory import GpuMemory, MemoryOwner, OwnerKind
from nbgpudiag.record.model import Record
from nbgpudiag.runtime import allocator, cuda, user_code

FULL_CARD_BYTES = 256 * 2**20  # with less free, cuBLAS or cuDNN may be unable to load or to make a workspace
MESSAGE_ROUNDING_BYTES = 11 * 2**20  # PyTorch's message gives two figures, each to a hundredth of a GiB


def find_gpu(record: Record, error: BaseException | None) -> int | None:
    """The index of the GPU that ran out of memory, or else of the one that the run used."""
    cause = failure.find_out_of_memory(error) if error else None
    named = failure.read_figures(cause).gpu if cause else None
    if not torch.cuda.is_initialized():
        return None
    if named is not None and named < torch.cuda.device_count():
        return named
    if record.on_gpu:
        return torch.device(record.model.device or "cuda").index or 0
    if record.model.device and not cause:
        return None
    if cause:
        return torch.cuda.current_device()  # on a full card, even the context may have failed
    return cuda.active_device()


def add_memory(record: Record, error: BaseException | None, gpu: int, peak: PeakTracker, notes: LoopNotes) -> Record:
    """`record` with its `memory`, and with the variables that grew if memory ran out."""
    stats = peak.read()
    card = read_card(gpu, stats.reserved_bytes if stats else None)
    cause = _find_cause(error, card) if record.failure else None
    if cause and record.failure:
        record = replace(record, failure=replace(record.failure, out_of_memory=True))
    if cause and card.total_bytes is None:
        card = _card_in_message(failure.read_figures(cause))
    frames = failure.frames_of(error, cause) if error else []
    failed_shape = notes.note_input(frames) if cause else None
    memory = GpuMemory(
        gpu,
        "failure" if cause else "peak",
        owner_lists.arrange(list(card.owners)),
        total_bytes=card.total_bytes,
        limit_bytes=_limit_bytes(gpu, card) if stats else None,
        batch_size=_batch_size(record, failed_shape),
        largest_batch_shape=notes.largest_shape,
        other_pids=card.other_pids,
    )
    if stats is None:
        return replace(record, memory=memory)
    return _add_owners(record, memory, cause, frames, stats, peak, notes)


def _add_owners(
    record: Record,
    memory: GpuMemory,
    cause: BaseException | None,
    frames: list[FrameType],
    stats: allocator.Stats,
    peak: PeakTracker,
    notes: LoopNotes,
) -> Record:
    """`record` with `memory`, which has only the owners outside PyTorch so far, and with those inside it."""
    census = _take_census(record, memory.gpu, notes, frames, stats.allocated_bytes if cause else None)
    growth = find_growth(census, notes.baseline, notes.levels.risen_bytes, _users_files(frames, notes))
    owners = owner_lists.merge_step_results(growth.owners, census)
    owners = owner_lists.restore_model_state(owners, census, notes.census)
    owners.append(owner_lists.untraced(census, stats.allocated_bytes))
    if cause:
        allocated_bytes, cached_bytes = _at_failure(failure.read_figures(cause), stats)
        if not peak.is_exact:
            peak.include(allocated_bytes)
        unwound_bytes = max(0, allocated_bytes - stats.allocated_bytes)
        evaluation_graph_bytes = _evaluation_graph_bytes(record, owners, census, notes, unwound_bytes)
        memory = replace(memory, evaluation_graph_bytes=evaluation_graph_bytes)
        names = {observation.name for observation in growth.observations}
        record = replace(record, clues=(*growth.observations, *(old for old in record.clues if old.name not in names)))
    else:
        allocated_bytes = peak.peak_bytes or 0
        cached_bytes = max(0, peak.most_reserved_bytes - allocated_bytes)
        owners += _missing_gradients(record, census, notes)
    owners = owner_lists.fill_up(owners, allocated_bytes)
    owners += [MemoryOwner(OwnerKind.CACHE, cached_bytes), *memory.owners]

    memory = replace(memory, owners=owner_lists.arrange(owners))
    batch_bytes = memory.bytes_of(OwnerKind.ACTIVATIONS)
    if not cause:  # the gradients may not all exist at the peak, so some of their bytes may be activations
        batch_bytes += memory.bytes_of(OwnerKind.GRADIENTS)
    memory = replace(
        memory,
        allocated_bytes=allocated_bytes,
        start_bytes=peak.start_bytes,
        peak_bytes=peak.peak_bytes,
        peak_is_exact=peak.is_exact,
        fixed_bytes=allocated_bytes - batch_bytes,
        batch_bytes=batch_bytes,
        grown_bytes=growth.bytes,
    )
    return replace(record, memory=memory)


def _users_files(frames: list[FrameType], notes: LoopNotes) -> list[str]:
    """The user's files in a traceback, innermost first, and then the others that were seen to run."""
    in_traceback = [frame.f_code.co_filename for frame in reversed(frames)]
    filenames = dict.fromkeys([*in_traceback, *notes.variables.filenames])
    return [filename for filename in filenames if user_code.is_users_file(filename)]


def _find_cause(error: BaseException | None, card: CardMemory) -> BaseException | None:
    """The error that says, or on a full card suggests, that memory ran out."""
    is_full = card.free_bytes is not None and card.free_bytes < FULL_CARD_BYTES
    return failure.find_out_of_memory(error, card_is_full=is_full) if error else None


def _card_in_message(figures: failure.AllocatorFigures) -> CardMemory:
    """The GPU as the error's message describes it, for when neither CUDA nor NVML can be asked."""
    total_bytes, free_bytes = figures.total_bytes, figures.free_bytes
    if total_bytes is None or free_bytes is None:
        return CardMemory()
    outside_bytes = total_bytes - free_bytes - (figures.allocated_bytes or 0) - (figures.cached_bytes or 0)
    return CardMemory(total_bytes, free_bytes, (MemoryOwner(OwnerKind.OUTSIDE, max(0, outside_bytes), counted=False),))


def _take_census(
    record: Record, gpu: int, notes: LoopNotes, frames: list[FrameType], bytes_to_find: int | None
) -> Census:
    """Count the tensors at the run's end. The search is thorough if it has `bytes_to_find`."""
    budget = AFTER_RUN_BUDGET if bytes_to_find is None else THOROUGH_BUDGET
    census = Census(gpu, budget, notes.variables.namespace)
    names = census.count_in_use(notes.variables, frames, in_first_step=len(record.steps.samples) <= 1)
    census.count_variables(but=names, leftover=True)
    census.count_shell()
    if bytes_to_find:
        census.count_unnamed(bytes_to_find)
    census.close()
    return census


def _limit_bytes(gpu: int, card: CardMemory) -> int | None:
    share = allocator.allowed_share(gpu) if cuda.has_context(gpu) else 1.0
    return round(share * card.total_bytes) if card.total_bytes and share < 1 else None


def _batch_size(record: Record, failed_shape: tuple[int, ...] | None) -> int | None:
    """The samples in the step that ran out of memory, or else in the largest step.

    `failed_shape` is that of the model's input, empty if memory ran out elsewhere, and None if it did not.
    """
    samples = record.steps.samples
    if not samples:
        return None
    size = max(samples) if failed_shape is None else samples[-1]
    if failed_shape and record.steps.training[-1] and size not in failed_shape:  # a call that followed the last step
        size = failed_shape[0]
    return size if size > 0 else None


def _at_failure(figures: failure.AllocatorFigures, stats: allocator.Stats) -> tuple[int, int]:
    """The allocated and the cached bytes. Unwinding has freed some since, so the error's own figures come first."""
    if figures.allocated_bytes is None or figures.cached_bytes is None:
        return stats.allocated_bytes, stats.reserved_bytes - stats.allocated_bytes
    reserved_bytes = figures.allocated_bytes + figures.cached_bytes
    if abs(reserved_bytes - stats.reserved_bytes) > MESSAGE_ROUNDING_BYTES:  # the cache has been emptied since
        return figures.allocated_bytes, figures.cached_bytes
    allocated_bytes = max(stats.allocated_bytes, stats.reserved_bytes - figures.cached_bytes)
    return allocated_bytes, stats.reserved_bytes - allocated_bytes


def _missing_gradients(record: Record, census: Census, notes: LoopNotes) -> list[MemoryOwner]:
    """An estimate of the gradients if `zero_grad` has freed them. They are as large as the trained weights."""
    if not any(record.steps.training) or census.bytes_of(OwnerKind.GRADIENTS):
        return []
    trainable_bytes = census.trainable_bytes or (notes.census.trainable_bytes if notes.census else 0)
    return [MemoryOwner(OwnerKind.GRADIENTS, trainable_bytes, counted=False)]


def _evaluation_graph_bytes(
    record: Record, owners: list[MemoryOwner], census: Census, notes: LoopNotes, unwound_bytes: int
) -> int:
    """What autograd has saved, if the evidence is that no backward pass was to use it.

    The error has freed `unwound_bytes`. If they had grown from batch to batch, they were a list under construction.
    """
    if record.failure is None or record.failure.phase in ("backward", "optimizer"):
        return 0
    training = record.steps.training
    last_step_did_not_train = len(training) >= 2 and not training[-2] and not training[-1]
    cannot_train = not census.met_optimizer and not any(training)
    owners = [owner for owner in owners if not owner.leftover]
    if not (last_step_did_not_train and notes.levels.risen_bytes and census.in_graph_bytes[None]):
        unwound_bytes = 0
    if census.training_modes == {False}:  # a model can also be trained in eval mode
        evaluates = last_step_did_not_train or cannot_train or notes.trains_in_train_mode
    else:  # the losses of several batches can also be added up for one backward pass
        evaluates = last_step_did_not_train and (cannot_train or any(training))
        if not cannot_train:  # this step may be the first to train again, and then it needs its own graph
            owners = [owner for owner in owners if owner.grows]
            unwound_bytes = 0
    if not evaluates:
        return 0
    levels = [span.gpu_bytes for span in record.spans if span.stage == "training" and span.gpu_bytes]
    kept_by_training_bytes = max(0, levels[-1] - levels[0]) if levels else 0
    return max(0, sum(owner.graph_bytes for owner in owners) + unwound_bytes - kept_by_training_bytes)
