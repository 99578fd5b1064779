"""Keras 3, on its PyTorch backend."""

from nbgpudiag.frameworks import parts
from nbgpudiag.frameworks.framework import Framework, keyword
from nbgpudiag.frameworks.parts import Part, interval_at

_PARTS = (
    Part(
        parts.CHECKPOINTS,
        "Save less often: `save_freq` takes a number of batches, and `save_best_only=True` skips most epochs.",
        classes=("ModelCheckpoint",),
        read_interval=interval_at("save_freq", "save_freq"),
        interval_call="ModelCheckpoint",
    ),
    Part(
        parts.LOGGING,
        "Log less: TensorBoard's `update_freq` and `histogram_freq` set how often.",
        classes=("TensorBoard", "CSVLogger", "RemoteMonitor"),
    ),
    Part(
        parts.PROGRESS_BAR,
        "Print one line an epoch instead of a progress bar.",
        "fit(..., verbose=2)",
        classes=("ProgbarLogger",),
    ),
    Part(
        parts.METRICS,
        "Keras updates and computes each metric in every step. Take the costly ones out of `compile(metrics=...)`, "
        "and compute them after training.",
        frames=r"keras/src/trainers/compile_utils\.py:(update_state|result)",
    ),
    parts.callbacks("Callback", "on_epoch_end"),
)

KERAS = Framework(
    name="Keras",
    packages=("keras",),
    settings_call="fit",
    settings={"batch_size": keyword("batch_size")},
    fit_frames=r"keras/src/backend/torch/trainer\.py:(fit|evaluate|predict)",
    dispatchers={r"keras/src/callbacks/callback_list\.py:_?on_\w+": "callback"},
    essential_classes=("History",),
    parts=_PARTS,
    settings_name="fit",
    own_loaders=("ArrayDataset", "ConverterIterableDataset"),
    without_workers=(
        "Keras makes these batches itself, on the model's device, so they can have neither workers nor pinned memory. "
        "Pass a DataLoader to fit(), or give your PyDataset `workers`."
    ),
    gpu_command='with keras.device("cuda"):\n    model = ...\n    model.compile(...)\n    model.fit(...)',
    precision_command='keras.mixed_precision.set_global_policy("mixed_float16")  # before the model is made',
    accumulation="keras.optimizers.Adam(..., gradient_accumulation_steps={steps})\nmodel.fit(..., batch_size={size})",
    interval_keywords=("save_freq",),
    evaluation_advice="In fit(), `validation_freq` sets how often, and `validation_batch_size` the batch.",
)
