"""The record of one run: every measurement, as frozen dataclasses.

Times are seconds from the cell's start, shares run from 0 to 1, and `None` means unknown, never zero.
Field names are part of the saved format, so they never change. In them, "card" means a GPU.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import Literal

from nbgpudiag.record.embeddings import EmbeddingTable, TableOptimizer
from nbgpudiag.record.frozen import FrozenWork
from nbgpudiag.record.graph_work import GraphWork
from nbgpudiag.record.host_memory import HostMemory
from nbgpudiag.record.kernels import Kernels
from nbgpudiag.record.layers import LayerProfile
from nbgpudiag.record.location import Location as Location
from nbgpudiag.record.memory import GpuMemory
from nbgpudiag.record.model_parts import ModelPart, Optimizer
from nbgpudiag.record.plan import Plan
from nbgpudiag.record.sequences import Sequences

PHASES = ("data", "transfer", "forward", "backward", "optimizer", "sync", "other", "communication")
COMPUTE_PHASES = ("forward", "backward", "optimizer")

Outcome = Literal["running", "finished", "stopped", "interrupted", "failed"]
# `outside` is before the first step and after the last; `warm-up` is the first few steps.
Stage = Literal["outside", "warm-up", "training", "evaluation"]


@dataclass(frozen=True)
class Steps:
    """Every step of the run, as columns with one row a step.

    Only some steps are timed by phase. `timed` lists their rows, and each column in `phases` runs parallel to it.
    """

    training: array[int] = field(default_factory=lambda: array("b"))
    samples: array[int] = field(default_factory=lambda: array("i"))  # -1 where unknown
    seconds: array[float] = field(default_factory=lambda: array("f"))
    timed: array[int] = field(default_factory=lambda: array("i"))
    phases: dict[str, array[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Span:
    """Consecutive steps of one stage, added up. A record holds a bounded number of spans, however long the run.

    `seconds`, `steps` and `samples` are exact. The three dicts hold seconds by phase, from which `Totals` estimates
    a breakdown of `seconds`.
    """

    stage: Stage
    start_s: float
    seconds: float
    steps: int = 0
    samples: int = 0
    sampled: dict[str, float] = field(default_factory=dict)  # the timed steps, scaled up to all of the steps
    stalls: dict[str, float] = field(default_factory=dict)  # rare long pauses, whether their step was timed or not
    busy: dict[str, float] = field(default_factory=dict)  # the part of `sampled` in which the GPU had work queued
    gpu_bytes: int | None = None  # held by tensors, at a step's start
    host_bytes: int | None = None
    cpu_s: float | None = None  # the training thread was on a core
    queued_s: float | None = None  # it waited for one
    model: int | None = None  # an index into `Record.models`; None if the span holds steps of several


@dataclass(frozen=True)
class FrameworkPart:
    """The part of a training framework's loop that a stack sample was in."""

    framework: str  # such as "Lightning"
    kind: str  # such as "callbacks", "logging", "metrics" or "checkpoints"
    name: str | None = None  # the class of the callback, logger or metric
    below_line: bool = True  # the user's line called it; false if that line runs inside it, as in their own callback
    argument: str | None = None  # the framework's argument for how often it runs,
    every: int | None = None  # and that argument's value

    def __str__(self) -> str:
        return f"{self.kind} ({self.name})" if self.name else self.kind


@dataclass(frozen=True)
class LineSample:
    """The sum of the stack samples that found one line in one phase and activity.

    `activity` says what ran below the line: a `vocabulary.Activity`, a transform's name or a package's name.
    """

    location: Location | None
    stage: Stage
    phase: str
    activity: str
    seconds: float
    cpu_s: float | None = None
    mean_time_s: float = 0.0  # when in the run this time was spent, on average
    loading: bool = False  # in a DataLoader, or in a generator or data set that the loop reads itself
    worker: bool = False  # in a DataLoader worker, so in parallel with the cell
    part: FrameworkPart | None = None  # inside a training framework
    callee: str | None = None  # the library's function that the line called, such as "time.sleep"
    operands: str | None = None  # what the line worked on: a `vocabulary.Operands`
    in_hook: bool = False  # on autograd's thread: in a hook, or in the `backward` of a custom function
    in_acting: bool = False  # its line was seen between an agent's choice of an action and the model's next call
    cpu_speed: float | None = None  # the core's mean speed during `cpu_s`: Python's additions in a microsecond


@dataclass(frozen=True)
class Call:
    """One line's copies to the GPU (`transfer`) or synchronizing calls (`sync`), scaled up from the timed steps."""

    location: Location | None
    phase: str
    name: str
    count: float
    host_s: float  # the host was inside the call
    blocked_s: float  # of that, waiting for earlier GPU work
    bytes: float = 0
    pageable_bytes: float = 0
    stage: Stage | None = None  # None in a trace, and in a run that the first release saved
    non_blocking: bool | None = None  # whether a copy passed that argument; None in the same cases


@dataclass(frozen=True)
class ThreadTime:
    """How the threads that made batches spent their time: on a core, queued for one, or else waiting."""

    seconds: float = 0.0
    cpu_s: float = 0.0
    queued_s: float | None = None
    batches: int = 0

    @property
    def waiting_s(self) -> float:
        """The seconds neither on a core nor queued for one: blocked on I/O or a lock, or asleep."""
        queued_s = self.queued_s or 0.0
        return max(0.0, self.seconds - self.cpu_s - queued_s)


@dataclass(frozen=True)
class Storage:
    """The folder and file system of the files that loading waited for."""

    folder: str
    mount: str | None
    kind: str | None  # "NFS", "Lustre", "FUSE (sshfs)", "ext4" and so on
    remote: bool
    files_per_batch: int | None = None  # unknown when C code opens them
    largest_file_bytes: int | None = None  # of the few files that were seen


@dataclass(frozen=True)
class Loader:
    """One DataLoader that the cell read. Loaders made again and again at one line count as one."""

    dataset: str  # the class name
    batch_size: int | None
    num_workers: int
    pin_memory: bool = False
    persistent_workers: bool = False
    prefetch_factor: int | None = None
    start_method: str | None = None
    iterable: bool = False
    in_memory: bool = False  # plain tensors or arrays, with no code of the user's per row
    length: int | None = None  # batches in an epoch
    batch_bytes: int | None = None
    training: bool = False  # it fed training steps
    batches: int = 0
    samples: int = 0
    passes: int = 0  # times it was started
    wait_s: float = 0.0  # the loop waited for it, by the host's clock
    startup_s: float = 0.0  # of that, for workers to start the first time
    restart_s: float = 0.0  # and for them to stop and start again
    effort: ThreadTime | None = None  # of the workers, or of the main thread if there are none
    workers_seen: bool = True  # false for workers that started before the cell
    worker_busy: float | None = None  # share of the workers' lives spent making batches
    pin_s: float | None = None  # CPU time of the pinning thread
    unused: bool = False  # over several steps its batches never reached the loss
    used_at: Location | None = None  # the loop that reads it
    reads_at: Location | None = None  # the data set's own method
    batch_tensors: int | None = None  # in one batch, however they are nested
    batch_read_bytes: int | None = None  # read from files to make one batch; measured only where that is slow
    objects: int | None = None  # the DataLoader objects that this entry stands for


@dataclass(frozen=True)
class Gpu:
    """A GPU that this process may use. `index` is PyTorch's."""

    index: int
    name: str
    memory_bytes: int | None = None
    in_use: bool = False
    mig: bool = False
    max_clock_mhz: int | None = None
    other_processes: int | None = None
    other_load: float | None = None  # utilization that other processes cause
    capability: float | None = None  # CUDA's compute capability, such as 8.6
    exclusive: bool = False  # it admits one process at a time
    energy_j: float | None = None  # that the whole card drew during the run, by NVML's counter


@dataclass(frozen=True)
class Reading:
    """One GPU, and this job's CPU use, averaged over the `seconds` up to `time_s`. With no GPU, `card` is None."""

    time_s: float
    seconds: float
    card: int | None = None
    utilization: float | None = None
    memory_bytes: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    clock_mhz: float | None = None
    throttled: float | None = None  # share of the time slowed by heat or power
    cpu_cores: float | None = None  # cores kept busy by the process and its workers


@dataclass(frozen=True)
class Machine:
    """The job's limits and software."""

    cores: float | None = None  # usable: the least of affinity, quota and Slurm's allocation
    cores_limited_by: str | None = None  # "affinity", "quota", "Slurm", or None for the whole host
    host_cores: int | None = None
    torch_threads: int | None = None
    throttled_s: float | None = None  # the job was paused by its CPU quota
    queued_s: float | None = None  # the training thread waited for a core
    memory_free_bytes: int | None = None
    shm_free_bytes: int | None = None
    local_folder: str | None = None  # node-local scratch
    local_variable: str | None = None  # the environment variable that names it
    job_ends_at: float | None = None  # Slurm's limit, in Unix time
    no_cuda_reason: str | None = None  # why PyTorch cannot use a GPU that is there
    versions: dict[str, str] = field(default_factory=dict)
    other_thread_queued_s: float | None = None  # the longest that any other thread of the process waited for a core


@dataclass(frozen=True)
class Model:
    """The model that the cell trained or evaluated."""

    device: str | None = None  # "cpu", "cuda:0", "mps:0"
    parameters: int | None = None
    autocast: bool = False  # it computes in half precision, through autocast or with such weights
    compiled: bool = False
    gpu_peak_bytes: int | None = None  # this run's peak, with the cache that the run itself made PyTorch reserve
    called_at: Location | None = None
    parts: tuple[ModelPart, ...] = ()  # those that look alike count as one
    optimizers: tuple[Optimizer, ...] = ()


@dataclass(frozen=True)
class TrainedModel:
    """One of the models that the cell trained one after another, as in a sweep. A GAN's two modules are one model."""

    name: str | None  # the class of its largest module
    parameters: int | None
    start_s: float
    seconds: float  # with its set-up and its evaluation
    steps: int  # of training
    steady_s: float = 0.0  # these three are of the training steps after its warm-up
    steady_steps: int = 0
    steady_samples: int = 0
    gpu_bytes: int | None = None  # held by tensors between its steps
    count: int = 1  # the last entry of a very long sweep stands for all the remaining models

    @property
    def step_s(self) -> float | None:
        return self.steady_s / self.steady_steps if self.steady_steps else None

    @property
    def throughput(self) -> float | None:
        return self.steady_samples / self.steady_s if self.steady_samples and self.steady_s else None

    @property
    def batch_size(self) -> int | None:
        """The mean samples in a step."""
        return round(self.steady_samples / self.steady_steps) if self.steady_samples else None


@dataclass(frozen=True)
class Observation:
    """Something seen in the user's program: a `debug` switch that is on, or a variable that `grows`."""

    kind: Literal["debug", "grows"]
    name: str
    location: Location | None = None
    stops_at_s: float | None = None  # the earliest that a container with a bound will stop growing


@dataclass(frozen=True)
class PythonLoop:
    """A loop of the user's that repeats tensor operations within a training step. The counts are from one step."""

    location: Location  # the line in its body that makes the most operations
    lines: tuple[Location, ...]  # all lines whose time is the loop's, also in the functions that it calls
    repeats: int  # how often `location` ran
    operations: int
    gpu_operations: int = 0
    mean_elements: float = 0.0  # of an operation's result
    graph_share: float = 0.0  # its part of the nodes that the step added to the autograd graph
    follows_batch: bool | None = None  # `repeats` grows with the batch size
    over_parameters: bool = False
    complete: bool = True  # false if counting ended before the step did, so that the counts are too low


RecompileCause = Literal["shape", "value", "object"]


@dataclass(frozen=True)
class Compiling:
    """What `torch.compile` did during the run. The steps in which it compiled count as warm-up."""

    seconds: float = 0.0
    graphs: int = 0  # from the first compile of each function
    graph_operations: int = 0  # in those graphs together
    recompiles: int = 0  # later steps that compiled a function again, other than for a switch to or from evaluation
    recompile_s: float = 0.0
    cause: RecompileCause | None = None  # of most recompiles: a tensor's shape, a Python value or a new object
    reason: str | None = None  # in Dynamo's words
    called_at: Location | None = None  # the line whose call was compiled again
    limit_reached: bool = False  # Dynamo has stopped compiling a function, and runs new cases of it as plain Python
    breaks: int = 0  # places at which a graph ends early
    skipped_functions: int = 0  # that run as plain Python because of such a break
    break_reason: str | None = None
    break_at: Location | None = None


@dataclass(frozen=True)
class DenseEmbeddings:
    """Large tables that are updated whole, although a step uses few of their rows. From the first few steps."""

    tables: tuple[EmbeddingTable, ...]  # the largest first
    trained_elements: int  # of all the weights that get a gradient, the tables included
    gradient_s: float  # a step's backward pass takes this long to make the tables' gradients
    optimizer: TableOptimizer | None = None  # None if no optimizer was seen to update them
    defined_at: tuple[Location, ...] = ()  # the lines that make them, as far as those were found


@dataclass(frozen=True)
class Recomputation:
    """What activation checkpointing costs and saves."""

    step_s: float  # of a training step's backward pass, repeating parts of the forward pass
    saved_bytes: int  # the further memory that keeping the activations would take, for the largest batch
    checkpoints: int  # that are recomputed in one pass
    called_at: tuple[Location, ...] = ()  # the user's lines below which checkpoints were made
    enabled_at: Location | None = None  # the line that turns them on, if a library makes them


@dataclass(frozen=True)
class RankId:
    """One process's place in a `torch.distributed` job."""

    rank: int
    world_size: int
    host: str | None = None
    job: str | None = None  # the launcher's name for the job, which tells its files from an earlier one's


@dataclass(frozen=True)
class Rank:
    """One rank at steady state. A `lost` rank died without a last report; a `missing` one never reported."""

    rank: int
    outcome: Outcome | Literal["lost", "missing"]
    error: str | None = None
    host: str | None = None
    steps: int | None = None  # at steady state
    step_s: float | None = None
    throughput: float | None = None
    phases: dict[str, float] = field(default_factory=dict)  # seconds a step
    evaluation_s: float = 0.0  # its own evaluation work, spread over these steps
    noise_s: float | None = None  # standard error of its own work a step
    gpu_utilization: float | None = None
    cards: tuple[int, ...] = ()  # the indices of the GPUs that it uses
    record: Record | None = None  # kept, without its steps, for the slowest rank only


@dataclass(frozen=True)
class CellIdentity:
    """What tells one notebook cell from another across runs. It holds none of the cell's text, which may be secret."""

    id: str | None  # the front end's id for the cell, if it sent one
    line_digests: tuple[str, ...] = ()  # a short hash of each line of code, by which an edited cell is recognised


@dataclass(frozen=True)
class Failure:
    """The exception that ended a run."""

    type: str  # the class's name, such as "OutOfMemoryError"
    message: str
    phase: str | None = None  # the loop's phase when it was raised
    location: Location | None = None  # the innermost line of the user's own in its traceback
    requested_bytes: int | None = None  # the size of the allocation, if that is what failed
    out_of_memory: bool = False  # the GPU's memory ran out, in this error or in one that it wraps
    called_at: Location | None = None  # the user's line that called the model, if the model raised it


@dataclass(frozen=True)
class Record:
    """One run, finished or so far. While it runs, `steps` is empty, so that a snapshot costs the same at any length."""

    wall_s: float
    outcome: Outcome = "finished"
    error: str | None = None  # "ValueError: …" when failed; why it ended when stopped
    started_at: float | None = None  # Unix time
    steps: Steps = field(default_factory=Steps)
    spans: tuple[Span, ...] = ()
    samples: tuple[LineSample, ...] = ()  # stack samples, not training examples
    calls: tuple[Call, ...] = ()
    loaders: tuple[Loader, ...] = ()
    storage: Storage | None = None
    cards: tuple[Gpu, ...] = ()
    readings: tuple[Reading, ...] = ()
    gpu_utilization: float | None = None
    utilization_estimated: bool = False  # from CUDA events, as NVML could not say
    machine: Machine = field(default_factory=Machine)
    model: Model = field(default_factory=Model)
    clues: tuple[Observation, ...] = ()  # debugging switches that were on, and variables that grew
    overhead_s: float | None = None  # the time of our own code; overhead.py estimates what that cost
    from_trace: bool = False  # read from a `torch.profiler` trace, not measured
    kernels: Kernels | None = None  # once a few steps have been traced
    member: RankId | None = None  # the rank that this record describes: of several, a typical one
    ranks: tuple[Rank, ...] = ()  # every rank, once their records have been merged
    notes: tuple[str, ...] = ()  # what could not be measured, and why, in plain sentences
    failure: Failure | None = None
    memory: GpuMemory | None = None  # once the run has ended, if it used a GPU
    cell: CellIdentity | None = None  # None unless `%%gpudiag` made the run
    python_loops: tuple[PythonLoop, ...] = ()  # empty also if no step's operations were counted
    compiling: Compiling | None = None  # None if nothing was compiled, or if PyTorch does not say
    package_version: str | None = None  # of the nbgpudiag that made the record; the first release did not say
    models: tuple[TrainedModel, ...] = ()  # more than one in a sweep or k-fold
    host_memory: HostMemory | None = None  # None in a very short run, and where there is no /proc
    sequences: Sequences | None = None  # None unless the model was seen to work on sequences
    padded_at: Location | None = None  # the line that seems to make their padding
    dense_embeddings: DenseEmbeddings | None = None  # None unless such tables were seen
    recomputation: Recomputation | None = None  # None unless a checkpoint was seen to be recomputed
    layers: LayerProfile | None = None  # once `profile_layers` has run
    frozen: FrozenWork | None = None  # None unless layers that are not trained compute on unchanging batches
    graph_work: GraphWork | None = None  # None unless a model trains on a GPU
    plan: Plan | None = None  # None unless a backward pass was seen

    @property
    def on_gpu(self) -> bool:
        """Whether the model is on a CUDA device."""
        device = self.model.device or ""
        return device.startswith("cuda")


# The names under which these types were released.
Card = Gpu
Clue = Observation
Effort = ThreadTime
Member = RankId
Sample = LineSample
