"""Why a rerun gave no result, in the user's terms."""

from __future__ import annotations

from dataclasses import replace

from nbgpudiag.errors import Error
from nbgpudiag.record.results import Experiment
from nbgpudiag.record.units import duration
from nbgpudiag.sandbox.errors import Crashed, MovedToHost, OutOfTime, Refused, StoppedByUser
from nbgpudiag.whatif import obstacles
from nbgpudiag.whatif.changes import Changes, selected

LONGEST_ERROR = 300  # characters
_CUDA_IN_A_WORKER = ("re-initialize CUDA", "cannot pin 'torch.cuda")


class Failed(Error):
    """The cell could not run with these changes."""


def is_out_of_gpu_memory(error: str | None) -> bool:
    return error is not None and ("OutOfMemory" in error or "out of memory" in error)


def explained(error: str, line: str | None, changes: Changes) -> Exception:
    """The refusal or failure for an error of the cell's, such as "ValueError: …"."""
    if any(text in error for text in _CUDA_IN_A_WORKER) or ("worker" in error and "initialization error" in error):
        return Refused(obstacles.ON_CARD)
    chosen = [change for change, _ in selected(changes)]
    if is_out_of_gpu_memory(error):
        advice = [change.advice_on_memory for change in chosen if change.advice_on_memory]
        return Failed(" ".join(["The GPU ran out of memory.", *advice]))
    if "shared memory" in error or "Bus error" in error:
        return Failed(
            "A worker ran out of /dev/shm. Use fewer workers or a smaller batch, or ask for a larger /dev/shm."
        )
    kind, _, message = error.partition(": ")
    lines = message.strip().splitlines() or [""]
    is_from_worker = message.startswith("Caught ")  # PyTorch then quotes the worker's whole traceback
    told = lines[-1] if is_from_worker else f"{kind}: {lines[0]}".removesuffix(": ")
    subject = "The rerun with the change" if changes else "The unchanged rerun"
    place = f", at {line}," if line else ""
    advice = [change.advice_on_error for change in chosen if change.advice_on_error]
    if not changes:
        advice = ["If it needs something that an earlier cell set up inside a library, do that in this cell."]
    return Failed(" ".join([f"{subject}{place} raised {told[:LONGEST_ERROR].rstrip('.')}.", *advice]))


def reason_for(error: Exception, seconds: float) -> str:
    if isinstance(error, StoppedByUser):
        return "Stopped before one round had finished."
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
    if isinstance(error, OutOfTime):
        return replace(blank, verdict="undecided", reason=reason)
    return replace(blank, verdict="refused" if isinstance(error, Refused) else "failed", reason=reason)
