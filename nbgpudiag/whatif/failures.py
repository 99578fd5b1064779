"""Why a rerun gave no result, in the user's terms."""

from __future__ import annotations

from dataclasses import replace

from nbgpudiag.errors import Error, find_quoted
from nbgpudiag.record.model import Failure
from nbgpudiag.record.results import Experiment
from nbgpudiag.record.units import duration
from nbgpudiag.sandbox.exceptions import Crashed, MovedToHost, OutOfTime, Refused, StoppedByUser
from nbgpudiag.sandbox.rerun import text_of
from nbgpudiag.whatif import obstacles
from nbgpudiag.whatif.changes import Changes, selected

LONGEST_ERROR = 300  # characters; a reason is shown as one short paragraph, and a message may quote a whole batch
# PyTorch raises a plain RuntimeError for most faults of CUDA and of workers, so only its words tell them apart.
_CUDA_IN_A_WORKER = ("re-initialize CUDA", "cannot pin 'torch.cuda")


class Failed(Error):
    """The cell could not run with these changes."""


def is_out_of_gpu_memory(failure: Failure | None) -> bool:
    """Whether PyTorch's allocator or CUDA itself ran out, also if a library has wrapped the error in its own."""
    return _mentions(failure, "OutOfMemory", "out of memory")


def spoils_cuda_context(failure: Failure | None) -> bool:
    """Whether the process may be unable to use the GPU any more."""
    return _mentions(failure, "CUDA error")


def _used_cuda_in_a_worker(failure: Failure) -> bool:
    if _mentions(failure, *_CUDA_IN_A_WORKER):
        return True
    return _mentions(failure, "worker") and _mentions(failure, "initialization error")


def _mentions(failure: Failure | None, *phrases: str) -> bool:
    return failure is not None and any(phrase in text_of(failure) for phrase in phrases)


def explained(failure: Failure, changes: Changes) -> Refused | Failed:
    """Return the error to raise for an error of the cell's, with what the user can do about it."""
    if _used_cuda_in_a_worker(failure):
        return Refused(obstacles.ON_CARD)
    chosen = [change for change, _ in selected(changes)]
    if is_out_of_gpu_memory(failure):
        advice = [change.advice_on_memory for change in chosen if change.advice_on_memory]
        return Failed(" ".join(["The GPU ran out of memory.", *advice]))
    if _mentions(failure, "shared memory", "Bus error"):
        return Failed(
            "A worker ran out of /dev/shm. Use fewer workers or a smaller batch, or ask for a larger /dev/shm."
        )

    if changes:
        subject = "The rerun with the change"
        advice = [text for change in chosen if (text := change.advice_on(text_of(failure)))]
    else:
        subject = "The unchanged rerun"
        advice = ["If it needs something that an earlier cell set up inside a library, do that in this cell."]
    place = f", at {failure.location}," if failure.location else ""
    summary = _in_one_line(failure)[:LONGEST_ERROR].rstrip(".")
    return Failed(" ".join([f"{subject}{place} raised {summary}.", *advice]))


def _in_one_line(failure: Failure) -> str:
    if quoted := find_quoted(failure.message):  # a worker's error, with its whole traceback
        return " ".join(str(quoted).split())
    lines = failure.message.strip().splitlines()
    if not lines:
        return failure.type
    return f"{failure.type}: {lines[0]}"


def reason_for(error: Exception, seconds: float) -> str:
    """Say why a what-if with a limit of `seconds` has no result."""
    if isinstance(error, StoppedByUser):
        return "Stopped before there was a result."
    if isinstance(error, OutOfTime):
        return f"The {duration(seconds)} were up before one round had finished. Measure longer, or pass more seconds."
    if isinstance(error, Crashed):
        return f"The rerun's process ended: {str(error).rstrip('.')}. Your kernel is untouched."
    if isinstance(error, Refused | Failed):
        return str(error)
    return f"nbgpudiag could not make the rerun ({error!r}). Your state is as it was. Please report this as a bug."


def without_result(blank: Experiment, error: Exception) -> Experiment:
    """The experiment that `error` ended. An error that the user must act on is raised instead."""
    if isinstance(error, MovedToHost):
        raise error
    reason = reason_for(error, blank.seconds or 0.0)
    if isinstance(error, StoppedByUser):
        return replace(blank, verdict="stopped", reason=reason)
    if isinstance(error, OutOfTime):
        return replace(blank, verdict="undecided", reason=reason)
    return replace(blank, verdict="refused" if isinstance(error, Refused) else "failed", reason=reason)
