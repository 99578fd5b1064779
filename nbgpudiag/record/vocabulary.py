"""The fixed terms that measuring, diagnosis and presentation share: finding ids and activities.

The values are saved in files and seen by users, so a released value never changes. Compare them with `==`, not `is`:
a plain string may stand where a member is expected.
"""

from __future__ import annotations

from enum import Enum


class PlainStrEnum(str, Enum):
    """An enum whose members compare, hash, print and format exactly as their plain strings do.

    `enum.StrEnum` needs Python 3.11, and its `repr` shows the class, which would change every printed list of ids.
    """

    def __str__(self) -> str:
        return str.__str__(self)

    def __repr__(self) -> str:
        return str.__repr__(self)

    def __format__(self, format_spec: str) -> str:
        return str.__format__(self, format_spec)


class FindingKind(PlainStrEnum):
    """The id of a finding. docs/findings.md explains each one.

    Findings that are equally important are listed in the order of these members.
    """

    # The run ended in an error
    OUT_OF_MEMORY = "out-of-memory"
    ERROR = "error"  # any other; it leads the report, and is not among `Run.findings`
    # The run may be killed
    MEMORY_LIMIT = "memory-limit"
    # Mistakes
    GPU_UNUSED = "gpu-unused"
    UNUSED_BATCH = "unused-batch"
    DEBUG_MODE = "debug-mode"
    # One slow rank, and trends
    STRAGGLER = "straggler"
    SLOWDOWN = "slowdown"
    MEMORY_GROWTH = "memory-growth"
    # Causes that cost a share of the loop's time
    EVALUATION = "evaluation"
    CPU_LIMIT = "cpu-limit"
    SLOW_STORAGE = "slow-storage"
    LOADER_OVERHEAD = "loader-overhead"
    SLOW_LOADING = "slow-loading"
    WORKER_RESTARTS = "worker-restarts"
    SLOW_TRANSFER = "slow-transfer"
    SYNC_STALL = "sync-stall"
    RECOMPILING = "recompiling"
    PYTHON_LOOP = "python-loop"
    LAUNCH_BOUND = "launch-bound"
    SHARED_GPU = "shared-gpu"
    THROTTLED = "throttled"
    HOST_CODE = "host-code"
    COMMUNICATION = "communication"
    FROZEN_RECOMPUTED = "frozen-recomputed"
    PADDING = "padding"
    DENSE_EMBEDDING = "dense-embedding"
    NEEDLESS_CHECKPOINTING = "needless-checkpointing"
    # A healthy loop
    GPU_BOUND = "gpu-bound"
    CPU_BOUND = "cpu-bound"
    # Not healthy, but with no cause that a rule can name
    UNEXPLAINED = "unexplained"
    # No verdict
    NO_TRAINING = "no-training"
    TOO_SHORT = "too-short"  # also any other run that cannot be judged, such as one on an unsupported device


FAILURE_KINDS = frozenset({FindingKind.OUT_OF_MEMORY, FindingKind.ERROR})
HEALTHY_KINDS = frozenset({FindingKind.GPU_BOUND, FindingKind.CPU_BOUND})
INCONCLUSIVE_KINDS = frozenset({FindingKind.NO_TRAINING, FindingKind.TOO_SHORT})


class Activity(PlainStrEnum):
    """The fixed values of `LineSample.activity`, which says what ran below the user's line.

    Two more sorts of value are open-ended: see `transform_activity` and `package_activity`.
    """

    OWN_WORK = ""  # the line itself; false in a condition, like any empty string
    IMPORT = "import"
    PROFILER = "profiler"  # nbgpudiag's own work, such as drawing the panel
    CHECKPOINT = "checkpoint"  # `torch.save`, or safetensors' equivalent
    SLEEP = "sleep"
    # The stages of loading
    READ = "read"
    NETWORK = "network"
    DECODE = "decode"
    DECOMPRESS = "decompress"
    READ_IN_THREADS = "read in threads"  # a library's, which also decompress, while the calling thread waits
    PARSE = "parse"  # of text such as CSV or JSON
    CONVERT = "convert"  # between lists, arrays, Arrow and tensors, or between data types
    TOKENIZE = "tokenize"
    TRANSFORMS = "transforms"  # from a trace, which does not give the transform's class
    INDEX = "index"
    SAMPLER = "sampler"
    COLLATE = "collate"
    COLLATE_FUNCTION = "collate function"  # the user's own
    PIN = "pin"
    START_WORKERS = "start workers"
    WAIT_FOR_WORKERS = "wait for workers"


class Operands(PlainStrEnum):
    """The values of `LineSample.operands`, which says what a line worked on."""

    HOST = "host"  # only data on the CPU, so it launched nothing
    GPU = "gpu"  # tensors on the GPU
    TRAINING = "training"  # the model, its optimizer, or tensors that need a gradient


# What these compute, they compute on the CPU.
CPU_ONLY_PACKAGES = frozenset(
    {"numpy", "scipy", "sklearn", "skimage", "pandas", "PIL", "cv2", "matplotlib", "networkx", "librosa", "tokenizers"}
)
MASK_INDEXING = "torch.Tensor.__getitem__"  # the `callee` of a wait in `tensor[mask]`

ACTIVITY_WORDS: dict[str, str] = {
    Activity.OWN_WORK: "your own code",
    Activity.IMPORT: "importing modules",
    Activity.PROFILER: "nbgpudiag's own work",
    Activity.CHECKPOINT: "saving to a file",
    Activity.SLEEP: "sleeping",
    Activity.READ: "reading files",
    Activity.NETWORK: "waiting for the network",
    Activity.DECODE: "decoding",
    Activity.DECOMPRESS: "decompressing",
    Activity.READ_IN_THREADS: "reading and decompressing",
    Activity.PARSE: "parsing text",
    Activity.CONVERT: "converting formats",
    Activity.TOKENIZE: "tokenizing",
    Activity.TRANSFORMS: "transforms",
    Activity.INDEX: "fetching rows",
    Activity.SAMPLER: "choosing the order",
    Activity.COLLATE: "joining samples into batches",
    Activity.COLLATE_FUNCTION: "your collate function",
    Activity.PIN: "pinning memory",
    Activity.START_WORKERS: "starting workers",
    Activity.WAIT_FOR_WORKERS: "waiting for workers",
}
_TRANSFORM_PREFIX = "transform "


def transform_activity(class_name: str) -> str:
    """Return the activity of a data transform's class, such as "transform Resize"."""
    return _TRANSFORM_PREFIX + class_name


def transform_name(activity: str) -> str | None:
    """Return the class name in a `transform_activity`, or None for any other activity."""
    if activity.startswith(_TRANSFORM_PREFIX):
        return activity.removeprefix(_TRANSFORM_PREFIX)
    return None


def package_activity(package: str) -> str:
    """Return the activity of a call into a top-level package, such as "numpy". It is the package's name."""
    return package


def package_name(activity: str) -> str | None:
    """Return the package in a `package_activity`, or None for any other activity."""
    if activity in ACTIVITY_WORDS or activity.startswith(_TRANSFORM_PREFIX):
        return None
    return activity


def describe_activity(activity: str) -> str:
    """Return any activity in words that fit both a table's row and "40% in ..."."""
    class_name = transform_name(activity)
    if class_name is not None:
        return f"the {class_name} transform"
    return ACTIVITY_WORDS.get(activity, activity)
