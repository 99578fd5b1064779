"""Fitting the model of a step to a record."""

from __future__ import annotations

from dataclasses import replace

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.supply import loader_effort, supply
from nbgpudiag.diagnose.thresholds import CROWDED_SHARE
from nbgpudiag.diagnose.worker_gain import hand_over
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import COMPUTE_PHASES, Loader, Record
from nbgpudiag.record.totals import Totals, steady
from nbgpudiag.whatif.step_model import COOLING_SHARE, StepModel, cpu_arithmetic_s

# Round figures for a current server. They matter only where the record cannot say.
TYPICAL_LAUNCHING_S = 2e-3  # Python's part of a small model's step
HIDDEN_LAUNCHING_SHARE = 1 / 4  # at most this much of a GPU-bound step is assumed to be launching
MOST_ARITHMETIC_SHARE = 0.9  # on the CPU, some of the model's time is always Python's
# After a long fetch, a small model's step takes twice as long. The code to reload does not grow with the model.
MOST_COLD_SHARE = 1 / 2
MOST_COLD_S = 1.5e-3
LEAST_MAKING_SHARE = 0.1  # of a worker's time on a batch, the part that is left if sending explains all of it
SYNCS_A_STEP = 0.5  # from here, most steps wait for the GPU


def fit(record: Record) -> StepModel | None:
    """Fit the model to the run's steady loop. Returns None if it had none."""
    loop = steady(record)
    if not loop.steps or not loop.seconds:
        return None
    context = Context(record)
    phase_s = {name: seconds / loop.steps for name, seconds in loop.phases.items()}
    samples = loop.samples / loop.steps or 1.0
    launching_s, kernels_s = _split_computing(context, loop, samples)
    step = StepModel(
        launching_s=launching_s,
        host_s=phase_s["other"] + phase_s["sync"],
        kernels_s=kernels_s,
        copying_s=phase_s["transfer"],
        making_s=phase_s["data"],
        updating_s=loop.busy["optimizer"] / loop.steps,
        samples=samples,
        blocking=_copies_block(context),
        autocast=record.model.autocast,
        on_gpu=record.on_gpu,
        cores=record.machine.cores or 1.0,
        running_share=_running_share(context),
        crowded=context.queued_share > CROWDED_SHARE and not any(loader.num_workers for loader in record.loaders),
    )
    if loader := main_loader(record):
        loader = replace(loader, effort=loader_effort(context, loader))
        step = _with_loader(step, loader, phase_s["data"])
        fetching_s = phase_s["data"]
    else:
        step = _with_own_reads(step, context, loop)
        fetching_s = step.making_s + step.waiting_s
    if context.calls_per_step("sync") >= SYNCS_A_STEP:
        step = _with_syncs(step, fetching_s)
    return _with_cold_caches(step, fetching_s)


def _split_computing(context: Context, loop: Totals, samples: float) -> tuple[float, float]:
    """Return a step's seconds of launching and of kernels. On a GPU they overlap."""
    computing_s = loop.seconds_in(*COMPUTE_PHASES) / loop.steps
    if not context.record.on_gpu:
        arithmetic_s = max(cpu_arithmetic_s(context.record, samples), computing_s - TYPICAL_LAUNCHING_S)
        kernels_s = min(MOST_ARITHMETIC_SHARE * computing_s, arithmetic_s)
        return computing_s - kernels_s, kernels_s
    kernels_s = min(computing_s, context.busy * loop.seconds / loop.steps)
    queued_s = sum(loop.busy[name] for name in COMPUTE_PHASES) / loop.steps
    if context.overcounted_share:  # events took slow Python before a large kernel for the GPU's work
        queued_s = min(queued_s, kernels_s)
    if queued_s < computing_s / 2:  # the GPU mostly waits, so the host sets the pace
        return computing_s, kernels_s
    hidden_s = min(computing_s * HIDDEN_LAUNCHING_SHARE, TYPICAL_LAUNCHING_S)
    return max(computing_s - queued_s, hidden_s), kernels_s


def _running_share(context: Context) -> float:
    """Return the share of the loop's time on a core, out of that in which it wanted one."""
    cpu_s = sum(sample.cpu_s or 0.0 for sample in context.samples if not sample.worker)
    if not cpu_s:
        return 1.0
    return cpu_s / (cpu_s + context.queued_share * context.loop.seconds)


def _copies_block(context: Context) -> bool:
    """Whether the host spends most of the copies' time inside their calls, or no call was seen."""
    calls = context.calls("transfer")
    if not calls or any(call.pageable_bytes for call in calls):
        return True
    return sum(call.host_s for call in calls) >= context.loop.phases["transfer"] / 2


def _with_loader(step: StepModel, loader: Loader, data_s: float) -> StepModel:
    """Add what is known of the DataLoader, for which the GPU waited `data_s` in a step."""
    workers = loader.num_workers
    sending_s, receiving_s = hand_over(loader)
    step = replace(
        step,
        workers=workers,
        persistent=loader.persistent_workers,
        batch_bytes=loader.batch_bytes or 0,
        sending_s=sending_s,
        receiving_s=receiving_s,
    )
    if loader.passes > 1 and loader.batches:
        step = replace(step, epoch_steps=loader.batches / loader.passes)
    if not workers:  # with workers, the cost of abandoned epochs is in the measured restarts
        step = replace(step, abandoned_share=_abandoned_share(loader))
        return _with_loading_in_loop(step, loader, data_s)

    if loader.passes > 1 and loader.restart_s:
        restart_s = min(loader.restart_s / (loader.passes - 1), data_s * step.epoch_steps)
        step = replace(step, worker_start_s=restart_s / workers)
        data_s -= restart_s / step.epoch_steps
    return _with_loading_in_workers(step, loader, data_s)


def _abandoned_share(loader: Loader) -> float:
    """Return the share of passes that the loop left early, as `next(iter(loader))` does. The last may be cut short."""
    if not loader.length or loader.passes < 2:
        return 0.0
    return max(0.0, 1 - loader.batches / loader.length / (loader.passes - 1))


def _with_loading_in_loop(step: StepModel, loader: Loader, data_s: float) -> StepModel:
    """By the host's clock a batch may take longer than `data_s`, as far as the GPU has a backlog to work on."""
    backlog_s = max(0.0, step.kernels_s - step.launching_s) if step.on_gpu else 0.0
    hidden_s = loader.wait_s / max(1, loader.batches) - data_s
    batch_s = data_s + min(max(0.0, hidden_s), backlog_s)
    effort = loader.effort
    waiting_s = batch_s * effort.waiting_s / effort.seconds if effort and effort.seconds else 0.0
    return replace(step, making_s=batch_s - waiting_s, waiting_s=waiting_s)


def _with_loading_in_workers(step: StepModel, loader: Loader, data_s: float) -> StepModel:
    """A worker's time on a batch includes putting it into shared memory, which a loop without workers is spared."""
    in_parallel = max(1, min(step.workers, step.cores))
    effort = loader.effort
    if effort and effort.batches:
        computing_s = effort.cpu_s / effort.batches
        waiting_s = effort.waiting_s / effort.batches
    else:
        computing_s = data_s * in_parallel
        waiting_s = 0.0
    making_s = max(computing_s - step.sending_s, LEAST_MAKING_SHARE * computing_s)
    step = replace(step, making_s=making_s, waiting_s=waiting_s)
    # If the workers' own work explains under half of the wait, the limit is passing their batches on.
    if (computing_s + waiting_s) / in_parallel < data_s / 2:
        return replace(step, receiving_s=data_s)
    return step


def _with_own_reads(step: StepModel, context: Context, loop: Totals) -> StepModel:
    """With no DataLoader, the loop's own reads are among its other lines."""
    source = supply(context)
    reading_s = min(step.host_s, source.share * loop.seconds / loop.steps)
    waiting_s = reading_s * (source.waiting or 0.0)
    making_s = step.making_s + reading_s - waiting_s
    return replace(step, host_s=step.host_s - reading_s, making_s=making_s, waiting_s=waiting_s)


def _with_syncs(step: StepModel, exposed_s: float) -> StepModel:
    """Where the loop reads a result back in each step, only as much overlaps as was seen to."""
    backlog_s = step.kernels_s - step.launching_s
    if backlog_s <= 0:
        return step
    fetching_s = step.receiving_s if step.workers else step.making_s + step.waiting_s
    hidden_s = max(0.0, fetching_s - exposed_s)
    return replace(step, overlap=min(1.0, hidden_s / backlog_s))


def _with_cold_caches(step: StepModel, fetching_s: float) -> StepModel:
    """Set apart the host's time that a quicker fetch would also save."""
    busy_s = step.launching_s + step.host_s
    cold_s = min(MOST_COLD_SHARE * busy_s, MOST_COLD_S, COOLING_SHARE * fetching_s)
    if not cold_s:
        return step
    warm_share = 1 - cold_s / busy_s
    return replace(step, launching_s=step.launching_s * warm_share, host_s=step.host_s * warm_share, cold_s=cold_s)
