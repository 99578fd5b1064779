"""`memory-growth`: GPU or host memory keeps rising, and will be full within the job's time."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.memory_forecast import Holder, MemoryForecast, job_left_s, soonest_forecast
from nbgpudiag.record.model import Location, Record
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration, size
from nbgpudiag.record.vocabulary import FindingKind

_KEEP_NUMBERS = (
    "Keep numbers, not tensors, from step to step: a tensor holds its whole graph. "
    "Use .item() or .detach(), and keep only the outputs that you need."
)
_ADVICE = {
    Holder.GPU: _KEEP_NUMBERS,
    Holder.PROCESS: _KEEP_NUMBERS,
    Holder.BATCHES: "Keep only what you need of a batch, as numbers or as a .clone(): a slice holds its whole tensor.",
    Holder.WORKERS: "Look for a list or cache in the data set that grows with each sample.",
    Holder.WORKERS_COPIES: (
        "Hold the data set's items in NumPy arrays, tensors or an Arrow table, not in lists or dicts of Python "
        "objects. Or use fewer workers."
    ),
}
_WHERE = {
    Holder.BATCHES: "The rise is in shared memory, in which DataLoader workers send their batches.",
    Holder.WORKERS: "The rise is in the DataLoader's workers.",
    Holder.WORKERS_COPIES: "The DataLoader's workers are copying the Python objects that they read.",
}


def memory_growth(context: Context) -> Finding | None:
    """Report the steady rise that will fill its memory first."""
    forecast = soonest_forecast(context)
    return describe_forecast(context.record, forecast) if forecast else None


def describe_forecast(record: Record, forecast: MemoryForecast) -> Finding:
    """Say when the memory will be full, and what fills it."""
    rise = forecast.rise
    variable = forecast.variable
    title = f"{'GPU' if forecast.holder is Holder.GPU else 'Host'} memory keeps rising"
    sentences = [f"It rose by {size(rise.bytes)} in {duration(rise.seconds)}, or {size(rise.step_bytes)} a step."]
    if forecast.holder in _WHERE:
        sentences.append(_WHERE[forecast.holder])
    if variable:
        phase = _phase_of(record, variable.location)
        sentences.append(f"The variable {variable.name} grows with it, in the {phase} phase.")
    if forecast.free_bytes is not None:
        title += f": at this rate it runs out in {duration(forecast.left_s)}"
        sentences.append(_describe_room(record, forecast))
    return Finding(
        FindingKind.MEMORY_GROWTH,
        title=title,
        evidence=" ".join(sentences),
        advice=_ADVICE[forecast.holder],
        location=_blamed_line(record, forecast),
    )


def _describe_room(record: Record, forecast: MemoryForecast) -> str:
    sentence = f"{size(forecast.free_bytes)} is left"
    if forecast.holder is not Holder.GPU and record.host_memory:
        sentence += f" of {record.host_memory.room}"
    if left_s := job_left_s(record):
        sentence += f", and the job has {duration(left_s)} to go"
    return f"{sentence}."


def _blamed_line(record: Record, forecast: MemoryForecast) -> Location | None:
    if forecast.holder in (Holder.WORKERS, Holder.WORKERS_COPIES):
        return next((loader.reads_at for loader in record.loaders if loader.training and loader.num_workers), None)
    return forecast.variable.location if forecast.variable else None


def _phase_of(record: Record, location: Location | None) -> str:
    """Return the phase in which a line was sampled, or "other" if it never was."""
    for sample in record.samples:
        if location and sample.location == location:
            return sample.phase
    return "other"
