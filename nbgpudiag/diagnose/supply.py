"""Where the loop's batches come from, and how long it waits for them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.samples import top_line, total_s
from nbgpudiag.diagnose.thresholds import MOSTLY_WAITING_SHARE
from nbgpudiag.record.model import LineSample, Loader, Location, ThreadTime
from nbgpudiag.record.vocabulary import Activity

# A thread is taken to be off the run queue for at least this share of the time, so that on a very crowded machine
# the correction for queueing cannot multiply an error in its CPU time by more than ten.
MIN_UNQUEUED_SHARE = 0.1


@dataclass(frozen=True)
class Supply:
    """The source of batches that holds the loop up most: a DataLoader, or the loop's own generator or reads."""

    share: float  # of the loop's time, in which the GPU is idle for want of a batch
    loader: Loader | None  # None if the loop reads its data itself
    samples: list[LineSample]  # of whichever processes make the batches
    waiting: float | None = None  # the share of making a batch that is I/O wait; queueing for a core is left out
    batch_s: float | None = None  # the time to make one batch, again without queueing
    pace_share: float = 1.0  # of the loop's time, in which its batches are being made; workers do so throughout

    @property
    def mostly_waits(self) -> bool:
        """Whether making a batch is known to be mostly waiting for I/O."""
        return self.waiting is not None and self.waiting >= MOSTLY_WAITING_SHARE

    def share_of(self, *activities: str) -> float:
        """Return the share of the samples' time that is in these activities."""
        sampled_s = total_s(self.samples)
        if not sampled_s:
            return 0.0
        return total_s(sample for sample in self.samples if sample.activity in activities) / sampled_s

    def saving(self, part: float) -> float:
        """Return the share of the loop's time that goes if making a batch gets shorter by the share `part`."""
        return min(self.share, part * self.pace_share)

    @property
    def line(self) -> Location | None:
        """The user's line at which batches are made."""
        sampled = top_line(self.samples)
        if sampled or self.loader is None:
            return sampled
        return self.loader.reads_at or self.loader.used_at


def supply(context: Context) -> Supply:
    """Return the source of batches that the judged steps wait for most. Restarting workers does not count."""
    loading = [sample for sample in context.samples if sample.loading]
    # The loop's own reads stay in the `other` phase, since only a DataLoader's time is `data`.
    own_reads = [sample for sample in loading if sample.phase != "data"]
    own_reads_idle_s = _own_reads_idle_s(context, own_reads)
    loader_idle_s = context.idle_s("data") - restart_idle_s(context)
    if own_reads_idle_s > loader_idle_s:
        source = _own_reads_supply(context, own_reads, own_reads_idle_s)
    else:
        source = _loader_supply(context, loading, loader_idle_s)
    if source.waiting is None:
        return source
    return replace(source, waiting=max(0.0, source.waiting - _computing_in_threads(context, source.samples)))


def loader_effort(context: Context, loader: Loader) -> ThreadTime | None:
    """Return the time spent on a loader's batches, with the work of a library's threads counted as CPU time."""
    effort = loader.effort
    if effort is None:
        return None
    share = _computing_in_threads(context, _samples_of(loader, context.samples))
    return replace(effort, cpu_s=effort.cpu_s + min(effort.waiting_s, share * effort.seconds))


def _computing_in_threads(context: Context, samples: list[LineSample]) -> float:
    """Return the share of loading that waits for a library's threads, which on a local disk may well be computing."""
    storage = context.record.storage
    if not total_s(samples) or (storage and storage.remote):
        return 0.0
    return total_s(sample for sample in samples if sample.activity == Activity.READ_IN_THREADS) / total_s(samples)


def _samples_of(loader: Loader | None, samples: Iterable[LineSample]) -> list[LineSample]:
    """Return the samples of whichever processes make this loader's batches."""
    has_workers = bool(loader and loader.num_workers)
    return [sample for sample in samples if sample.loading and sample.phase == "data" and sample.worker == has_workers]


def restart_idle_s(context: Context) -> float:
    """Return the seconds in which the GPU was idle while DataLoader workers stopped and started again."""
    restart_s = sum(loader.restart_s for loader in context.record.loaders)
    return min(context.idle_s("data"), restart_s)


def wait_per_step_s(context: Context, source: Supply) -> float:
    """Return the seconds in each judged step in which the GPU is idle for want of a batch."""
    return context.per_step(source.share * context.loop.seconds)


def waiting_share(effort: ThreadTime | None) -> float | None:
    """Return the share of making a batch that is waiting, or None if that was not measured."""
    if not effort or not effort.seconds or not effort.batches:
        return None
    unqueued_s = effort.waiting_s + effort.cpu_s
    if not unqueued_s:
        return 0.0
    return effort.waiting_s / unqueued_s


def _own_reads_idle_s(context: Context, own_reads: list[LineSample]) -> float:
    """Return the part of the `other` phase's idle time that falls to the loop's own reads."""
    other_s = total_s(context.samples_in("other"))
    if not other_s:
        return 0.0
    reads_share = min(1.0, total_s(own_reads) / other_s)
    return context.idle_s("other") * reads_share


def _own_reads_supply(context: Context, own_reads: list[LineSample], idle_s: float) -> Supply:
    reading_s = total_s(own_reads)
    unqueued_share = max(MIN_UNQUEUED_SHARE, 1 - context.queued_share)
    waiting = None
    if all(sample.cpu_s is not None for sample in own_reads):
        cpu_s = sum(sample.cpu_s or 0.0 for sample in own_reads)
        computing_share = cpu_s / reading_s / unqueued_share
        waiting = max(0.0, 1 - computing_share)
    return Supply(
        share=context.share(idle_s),
        loader=None,
        samples=own_reads,
        waiting=waiting,
        batch_s=context.per_step(reading_s) * unqueued_share,
        pace_share=context.share(max(reading_s, idle_s)),
    )


def _loader_supply(context: Context, loading: list[LineSample], idle_s: float) -> Supply:
    loader = context.slowest_loader
    has_workers = bool(loader and loader.num_workers)
    samples = _samples_of(loader, loading)
    waiting = waiting_share(loader.effort) if loader else None
    batch_s = None
    if loader and loader.effort and waiting is not None:
        batch_s = (loader.effort.cpu_s + loader.effort.waiting_s) / loader.effort.batches
    pace_share = 1.0
    if loader and not has_workers:
        idle_s *= _without_extra_queueing(context, loader)
        pace_share = context.share(max(idle_s, context.judged.phases["data"], total_s(samples)))
    return Supply(
        share=context.share(idle_s),
        loader=loader,
        samples=samples,
        waiting=waiting,
        batch_s=batch_s,
        pace_share=pace_share,
    )


def _without_extra_queueing(context: Context, loader: Loader) -> float:
    """Return the part of a loader's time that is left if it queued for a core no more than the rest of the loop.

    A few long turns in the queue can be most of a quick loader's time. Queueing that is spread evenly changes no share.
    """
    effort = loader.effort
    if not effort or not effort.seconds or not effort.queued_s:
        return 1.0
    loader_unqueued = max(0.0, 1 - effort.queued_s / effort.seconds)
    loop_unqueued = max(MIN_UNQUEUED_SHARE, 1 - context.queued_share)
    return min(1.0, loader_unqueued / loop_unqueued)
