"""Why the loop waits for data."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath

from nbgpudiag.diagnose import limits
from nbgpudiag.diagnose.context import CROWDED, Context, seconds_of, top_line
from nbgpudiag.record.model import LineSample, Loader, Location
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, percent
from nbgpudiag.record.vocabulary import FindingKind

MOSTLY_WAITING = 0.5  # of the time in which a batch is made: then removing all computation could not halve it
MOSTLY_PLUMBING = 0.7
PLUMBING_S = 0.0005  # a sample; the slowest plain row access, pandas' iloc with a few columns, takes about half of it
THROTTLED = 0.15
_PLUMBING = ("index", "collate", "sampler", "wait for workers", "pandas")
_CONVERSIONS = r"(tensor|Tensor|from_numpy|array|float|long|int|astype|to_numpy|unsqueeze|view|reshape|item|dict|len)"
_WORDS = {
    "read": "reading files",
    "decode": "decoding",
    "tokenize": "tokenizing",
    "collate": "joining samples into batches",
    "collate function": "your collate function",
    "pin": "pinning memory",
    "index": "fetching rows",
    "sampler": "choosing the rows",
    "network": "waiting for the network",
    "wait for workers": "passing batches between processes",
    "start workers": "starting workers",
}


@dataclass(frozen=True)
class Supply:
    """Where batches come from: a DataLoader, or the loop's own generator or reads."""

    share: float  # of the loop's time, waiting for them
    loader: Loader | None
    samples: list[LineSample]  # of whichever processes make the batches
    waiting: float | None  # share of that work not spent computing, once queueing for a core is taken out
    batch_s: float | None

    @property
    def line(self) -> Location | None:
        known = (self.loader.reads_at or self.loader.used_at) if self.loader else None
        return top_line(self.samples) or known


def _restart_s(case: Context) -> float:
    return min(case.idle_s("data"), sum(loader.restart_s for loader in case.record.loaders))


def supply(case: Context) -> Supply:
    samples, loader = [sample for sample in case.samples if sample.loading], case.loader
    own = [sample for sample in samples if sample.phase != "data"]
    between_s = seconds_of(sample for sample in case.samples if sample.phase == "other")
    own_s = case.idle_s("other") * min(1.0, seconds_of(own) / between_s) if between_s else 0.0
    loader_s = case.idle_s("data") - _restart_s(case)
    if own_s > loader_s:
        queued = (case.record.machine.queued_s or 0.0) / case.record.wall_s
        known = all(sample.cpu_s is not None for sample in own)
        computing = sum(sample.cpu_s or 0.0 for sample in own) / seconds_of(own)
        waiting = max(0.0, 1 - computing / max(0.1, 1 - queued)) if known else None
        return Supply(case.share(own_s), None, own, waiting, case.per_step(seconds_of(own)))
    in_workers = bool(loader and loader.num_workers)
    samples = [sample for sample in samples if sample.phase == "data" and sample.worker == in_workers]
    effort = loader and loader.effort
    if not effort or not effort.seconds or not effort.batches:
        return Supply(case.share(loader_s), loader, samples, None, None)
    return Supply(
        case.share(loader_s),
        loader,
        samples,
        effort.waiting_s / (effort.waiting_s + effort.cpu_s or 1.0),
        effort.seconds / effort.batches,
    )


def waiting_for_data(case: Context) -> Finding | None:
    """One of slow-storage, loader-overhead and slow-loading."""
    source = supply(case)
    if not source.share:
        return None
    return _slow_storage(case, source) or _loader_overhead(case, source) or _slow_loading(case, source)


def _parts(samples: list[LineSample]) -> list[tuple[str, float]]:
    """The stages of the pipeline in words, each with its share, largest first."""
    parts: dict[str, float] = defaultdict(float)
    for sample in samples:
        name = sample.activity
        own = f"line {sample.location.line}" if sample.location else "the data set's own code"
        words = f"the {name.split()[1]} transform" if name.startswith("transform ") else _WORDS.get(name, name or own)
        parts[words] += sample.seconds / seconds_of(samples)
    return sorted(parts.items(), key=lambda part: -part[1])


def _with_workers(case: Context, source: Supply) -> tuple[str, str | None]:
    """Advice on workers that fits the job, and its code."""
    machine, loader = case.record.machine, source.loader
    if loader is None:
        return "load through a DataLoader with workers, so that loading overlaps training", None
    if case.record.from_trace:  # it tells neither the cores nor how many workers there are
        code = None if loader.num_workers else "DataLoader(..., num_workers=4)"
        return f"load with {'more ' * bool(loader.num_workers)}workers, up to one for each of the job's cores", code
    count = limits.useful_workers(machine, loader, source.waiting or 0.0)
    if count > loader.num_workers and ((machine.cores or 1) >= 2 or (source.waiting or 0) >= MOSTLY_WAITING):
        shard = " (first make the stream split its items between workers)" if loader.iterable else ""
        return f"load with {counted(count, 'worker')}{shard}", f"DataLoader(..., num_workers={count})"
    if limits.worker_room(machine, loader) <= loader.num_workers < limits.MAX_WORKERS:
        return "ask for more memory or a larger /dev/shm, as no further worker fits", None
    return f"{limits.more_cores(machine)}, as more workers cannot help on {limits.cores_in_words(machine)}", None


def _sleeps(source: Supply) -> bool:
    line = source.line
    networking = seconds_of(sample for sample in source.samples if sample.activity == "network")
    return bool(line and "sleep(" in line.source) or networking > seconds_of(source.samples) / 3


def _slow_storage(case: Context, source: Supply) -> Finding | None:
    storage, machine = case.record.storage, case.record.machine
    if not storage or not source.batch_s or not source.waiting or source.waiting < MOSTLY_WAITING or _sleeps(source):
        return None
    rows = (source.loader and source.loader.batch_size) or case.batch_size
    count, unit = (
        (storage.files_per_batch, "file") if storage.files_per_batch else (rows, "sample") if rows else (1, "batch")
    )
    where = f"{storage.mount} is {storage.kind}" if storage.mount else f"The files are in {storage.folder}"
    evidence = (
        f"{where}: {duration(source.waiting * source.batch_s / count)} a {unit}. "
        f"Loading spends {percent(source.waiting)} of its time waiting for {storage.folder}, not computing."
    )
    workers, command = _with_workers(case, source)
    advice = f"Pack the data into a few large files or hold it in memory, or {workers}."
    if storage.remote and machine.local_folder:
        scratch = f'"${machine.local_variable}"' if machine.local_variable else shlex.quote(machine.local_folder)
        name = f"{PurePath(storage.folder).name}-local"
        copy = PurePath(machine.local_folder, name)
        advice = f"Copy the data to node-local disk and read it from {copy}, or {workers}."
        command = f"cp -r {shlex.quote(storage.folder)} {scratch}/{shlex.quote(name)}"
    place = "files on a network drive" if storage.remote else "files on disk"
    title = f"{case.waiter} waits {percent(source.share)} of the time for {place}"
    return Finding(FindingKind.SLOW_STORAGE, title, evidence, advice, source.share, source.line, command)


def _is_plumbing(sample: LineSample) -> bool:
    """The loader's own work, or a line that only picks a row and converts it."""
    if sample.activity in _PLUMBING:
        return True
    text = sample.location.source.partition("#")[0] if sample.location else "("
    picks = "[" in text or text.startswith(("def __getitem__", "return"))
    return (
        not sample.activity and picks and not re.search(r"\w\(|@|\bfor\b", re.sub(rf"({_CONVERSIONS}|__)\(", " ", text))
    )


def _loader_overhead(case: Context, source: Supply) -> Finding | None:
    loader = source.loader
    if not loader or loader.iterable or (source.waiting or 0.0) >= MOSTLY_WAITING:
        return None
    total_s, rows = seconds_of(source.samples), loader.batch_size or 1
    plain = [s for s in source.samples if _is_plumbing(s) or (s.activity == "pin" and loader.batch_size)]
    plumbing = seconds_of(plain) / total_s if total_s else float(loader.in_memory)
    light = loader.in_memory or (source.batch_s is not None and source.batch_s / rows < PLUMBING_S)
    if plumbing < MOSTLY_PLUMBING or not light:
        return None
    evidence = f"The data ({loader.dataset}) is already in memory, but each batch is put together row by row"
    evidence += f" and sent over from {counted(loader.num_workers, 'worker')}" if loader.num_workers else ""
    evidence += f": the loop waits {duration(case.per_step(source.share * case.loop.seconds))} a step for it."
    return Finding(
        FindingKind.LOADER_OVERHEAD,
        f"{case.waiter} waits {percent(source.share)} of the time for batches of data that is already in memory",
        evidence,
        "Keep the data in tensors, on the GPU if they fit, and take each batch with one index, with no workers.",
        source.share,
        source.line,
        f"for rows in torch.randperm(len(X)).split({rows}):\n    x, y = X[rows], Y[rows]",
    )


def _slow_loading(case: Context, source: Supply) -> Finding:
    loader, parts = source.loader, _parts(source.samples)
    makers = counted(loader.num_workers, "worker") if loader and loader.num_workers else "no workers"
    makers = makers.replace("1 worker", "workers") if case.record.from_trace else makers
    evidence = f"Making a batch takes {duration(source.batch_s)}, with {makers}" if source.batch_s else ""
    evidence = (
        evidence or f"The loop waits {duration(case.per_step(source.share * case.loop.seconds))} a step, with {makers}"
    )
    notable = [f"{percent(share)} in {words}" for words, share in parts[:3] if share >= 0.05]
    evidence += f": {', '.join(notable)}." if notable else "."
    workers, command = _with_workers(case, source)
    advice = f"{workers[0].upper()}{workers[1:]}. Or do the costly part once, ahead of training, and keep the result."
    if (source.waiting or 0.0) >= MOSTLY_WAITING:
        evidence += f" For {percent(source.waiting)} of that it waits and does not compute."
    cause = f": mostly {parts[0][0]}" if parts and parts[0][1] >= 0.5 and not parts[0][0].startswith("line ") else ""
    title = f"{case.waiter} waits {percent(source.share)} of the time for data to be prepared{cause}"
    return Finding(FindingKind.SLOW_LOADING, title, evidence, advice, source.share, source.line, command)


def worker_restarts(case: Context) -> Finding | None:
    loader = max(case.record.loaders, key=lambda one: one.restart_s, default=None)
    if not loader or not loader.restart_s or loader.passes < 2:
        return None
    share, each_step = case.share(_restart_s(case)), loader.batches < 2 * loader.passes and (loader.length or 2) > 1
    period = "step" if each_step else "epoch"
    return Finding(
        FindingKind.WORKER_RESTARTS,
        f"{case.waiter} waits {percent(share)} of the time for workers that start again every {period}",
        f"The loader's workers were started {loader.passes} times for {loader.batches} batches, "
        f"at {duration(loader.restart_s / (loader.passes - 1))} a time.",
        "Call iter(loader) once, before the loop, and only next() within it."
        if each_step
        else "Keep the workers between epochs, and make the DataLoader once, outside the loop.",
        share,
        loader.used_at,
        "batches = iter(loader)  # before the loop" if each_step else "DataLoader(..., persistent_workers=True)",
    )


def cpu_limit(case: Context) -> Finding | None:
    machine, loader, wall_s = case.record.machine, case.loader, case.record.wall_s
    if machine.cores is None:
        return None
    cores, fit, has = machine.cores, max(1, int(machine.cores)), limits.cores_in_words(machine)
    queued, throttled = (machine.queued_s or 0.0) / wall_s, min(1.0, (machine.throttled_s or 0.0) / wall_s)
    paused = f" The quota paused the job for {percent(throttled)} of the time." if throttled >= THROTTLED else ""
    source, effort = supply(case), loader and loader.effort
    idle = 1 - case.busy  # queueing for a core costs nothing while the card has work
    if loader and effort and effort.seconds and loader.num_workers * (1 - (source.waiting or 0.0)) > cores + 0.5:
        crowded = (effort.queued_s or 0.0) / effort.seconds
        if crowded >= CROWDED or paused:
            return Finding(
                FindingKind.CPU_LIMIT,
                f"{counted(loader.num_workers, 'busy worker')} share {has}, and cannot keep up",
                f"The workers spend {percent(crowded)} of their working time queueing for a core, "
                f"and the loop waits {percent(source.share)} of the time for them.{paused}",
                f"More workers will not help. Use {counted(fit, 'worker')}, "
                f"and make loading cheaper or {limits.more_cores(machine)}.",
                max(source.share, min(queued, idle)),
                source.line,
                f"DataLoader(..., num_workers={fit})",
            )
    threads = machine.torch_threads or 1
    if threads > cores and (queued >= THROTTLED or paused):
        return Finding(
            FindingKind.CPU_LIMIT,
            f"PyTorch runs {threads} threads on {has}",
            f"The threads hold each other up: the loop queues for a core {percent(queued)} of the time.{paused}",
            f"Use {counted(fit, 'thread')}, or {limits.more_cores(machine)}.",
            min(idle, max(queued, throttled)),
            top_line(sample for sample in case.samples if not sample.worker),
            f"torch.set_num_threads({fit})",
        )
    if paused and machine.cores_limited_by == "quota" and idle > THROTTLED:
        title = f"The job's CPU quota of {counted(cores, 'core')} keeps pausing it"
        advice = f"Use fewer workers or threads, or {limits.more_cores(machine)}."
        return Finding(FindingKind.CPU_LIMIT, title, paused.strip(), advice, min(throttled, idle))
    return None
