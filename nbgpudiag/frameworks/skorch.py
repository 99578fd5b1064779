"""skorch's NeuralNet."""

from nbgpudiag.frameworks import parts
from nbgpudiag.frameworks.framework import Framework, keyword
from nbgpudiag.frameworks.parts import Part

_PARTS = (
    Part(
        parts.CHECKPOINTS,
        "Save only once, with TrainEndCheckpoint, or only the weights.",
        "Checkpoint(..., f_optimizer=None, f_criterion=None, f_history=None)",
        classes=("Checkpoint",),
    ),
    Part(
        parts.LOGGING,
        "Take this logger out of `callbacks`, or have it log less. `verbose=0` silences PrintLog.",
        classes=("PrintLog", "TensorBoard", "WandbLogger", "MlflowLogger", "NeptuneLogger", "SacredLogger"),
    ),
    Part(parts.PROGRESS_BAR, "Take ProgressBar out of `callbacks`.", classes=("ProgressBar",)),
    Part(
        "metrics for each batch",
        "Compute the score once an epoch.",
        "EpochScoring(...)  # instead of BatchScoring",
        classes=("BatchScoring",),
    ),
    Part(
        parts.METRICS,
        "Compute costly scores once, after training. With `use_caching=False`, a score also predicts all rows again.",
        classes=("EpochScoring",),
    ),
    parts.callbacks("Callback", "on_epoch_end"),
)

SKORCH = Framework(
    name="skorch",
    packages=("skorch",),
    settings_call=r"NeuralNet\w*",
    settings={
        "batch_size": keyword("batch_size"),
        "device": lambda device: {"device": f'"{device}"'},
        "num_workers": keyword("iterator_train__num_workers"),
        "persistent_workers": keyword("iterator_train__persistent_workers"),
        "pin_memory": keyword("iterator_train__pin_memory"),
        "prefetch_factor": keyword("iterator_train__prefetch_factor"),
    },
    fit_frames=r"skorch/net\.py:(partial_fit|forward_iter)",
    dispatchers={r"skorch/net\.py:notify": "cb"},
    essential_classes=("EpochTimer", "PassthroughScoring", "LRScheduler", "GradientNormClipping"),
    parts=_PARTS,
    settings_name="NeuralNet",
    own_loaders=True,
    precision_command='AcceleratedNet(..., accelerator=Accelerator(mixed_precision="bf16"))  # with AccelerateMixin',
    evaluation_advice="In skorch, `train_split` sets how much, and `iterator_valid__batch_size` the batch.",
)
