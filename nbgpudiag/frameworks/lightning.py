"""PyTorch Lightning, under both of its package names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbgpudiag.frameworks import parts
from nbgpudiag.frameworks.framework import Arguments, Framework, keyword
from nbgpudiag.frameworks.parts import Interval, Part, count_at, interval_at
from nbgpudiag.record.plan import Plan

_PRECISIONS = {False: "32-true", "float16": "16-mixed", "bfloat16": "bf16-mixed"}
_ROOT = r"(lightning/pytorch|pytorch_lightning)"
_LOGGER_CONNECTOR = rf"{_ROOT}/trainer/connectors/logger_connector/logger_connector\.py"
_UPDATES_MADE = "fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed"


def _precision(half_type: bool | str) -> Arguments:
    return {"precision": f'"{_PRECISIONS[half_type]}"'}


def _checkpoint_interval(callback: Any) -> Interval | None:
    by_steps = interval_at("_every_n_train_steps", "every_n_train_steps")
    by_epochs = interval_at("_every_n_epochs", "every_n_epochs")
    return by_steps(callback) or by_epochs(callback)


def _read_plan(variables: Mapping[str, Any]) -> Plan:
    trainer = variables.get("self")
    epochs = count_at(trainer, "fit_loop.max_epochs") - count_at(trainer, "fit_loop.epoch_progress.current.processed")
    updates = count_at(trainer, "fit_loop.epoch_loop.max_steps") - count_at(trainer, _UPDATES_MADE)
    limits = (
        max(0, epochs) * count_at(trainer, "fit_loop.max_batches"),
        max(0, updates) * count_at(trainer, "accumulate_grad_batches"),
    )
    stops_early = parts.has_early_stopping(trainer, "callbacks")
    return Plan(steps=min(filter(None, limits), default=None), may_stop_early=stops_early)


_PARTS = (
    Part(
        parts.CHECKPOINTS,
        "Save less often: once an epoch, or every few minutes.",
        "ModelCheckpoint(..., train_time_interval=datetime.timedelta(minutes=10))",
        classes=("Checkpoint",),
        read_interval=_checkpoint_interval,
        interval_call="ModelCheckpoint",
    ),
    Part(
        parts.LOGGING,
        "Write to the logger less often, with `log_every_n_steps`.",
        frames=rf"{_LOGGER_CONNECTOR}:update_train_step_metrics",
        read_interval=interval_at("trainer.log_every_n_steps", "log_every_n_steps"),
        interval_call="Trainer",
    ),
    Part(
        "logging for validation and epochs",
        "Log fewer values, and in `validation_step` leave `on_step` off.",
        frames=rf"{_LOGGER_CONNECTOR}:log_metrics",
    ),
    Part(
        "calls of self.log",
        "Each call has a fixed cost, whatever `log_every_n_steps` is. Log fewer values, or only once in many steps.",
        "if batch_idx % 50 == 0:\n    self.log(...)",
        frames=rf"{_ROOT}/core/module\.py:log(_dict)?",
    ),
    Part(
        parts.PROGRESS_BAR,
        "Turn the progress bar off, or show fewer values in it (`prog_bar=True`).",
        "Trainer(..., enable_progress_bar=False)",
        classes=("ProgressBar",),
    ),
    Part(
        parts.METRICS,
        "Call only `metric.update(...)` in a step, and compute it once an epoch. Keep costly metrics for validation.",
        'metric.update(predictions, targets)\nself.log("name", metric, on_step=False, on_epoch=True)',
        classes=("Metric", "MetricCollection"),
        frames=r"torchmetrics/functional/.*",
    ),
    parts.callbacks("Callback", "on_train_epoch_end"),
)

LIGHTNING = Framework(
    name="Lightning",
    packages=("lightning", "pytorch_lightning"),
    support_packages=("lightning_fabric", "lightning_utilities"),
    settings_call="Trainer",
    settings={
        "amp": _precision,
        "cudnn_benchmark": keyword("benchmark"),
        "device": lambda device: {"accelerator": f'"{device}"'},
    },
    fit_frames=rf"{_ROOT}/trainer/trainer\.py:_run",
    dispatchers={
        rf"{_ROOT}/trainer/call\.py:_call_callback_hooks": "callback",
        rf"{_LOGGER_CONNECTOR}:log_metrics": "logger",
        r"torchmetrics/(metric|collections)\.py:(forward|wrapped_func|update|compute)": "self",
    },
    essential_classes=("_ResultMetric",),  # what `self.log` keeps each value in
    parts=_PARTS,
    read_plan=_read_plan,
    settings_name="Trainer",
    accumulation="DataLoader(..., batch_size={size})\nTrainer(..., accumulate_grad_batches={steps})",
    accumulation_keyword="accumulate_grad_batches",
    interval_keywords=("every_n_train_steps", "log_every_n_steps", "val_check_interval"),
    evaluation_advice="The Trainer's `check_val_every_n_epoch` and `limit_val_batches` set how often and how much.",
)
