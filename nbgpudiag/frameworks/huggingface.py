"""The Trainer of Hugging Face Transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbgpudiag.frameworks import parts
from nbgpudiag.frameworks.framework import Arguments, Framework, keyword
from nbgpudiag.frameworks.parts import Interval, IntervalReader, Part, count_at, interval_at, stored
from nbgpudiag.record.plan import Plan

_TRAINER = r"transformers/trainer\.py"


def _precision(half_type: bool | str) -> Arguments:
    if half_type == "bfloat16":
        return {"bf16": "True"}
    return {"fp16": repr(half_type == "float16")}


def _checkpointing(is_on: bool) -> Arguments:
    """The argument cannot turn off what the model has turned on, so that is done where the user asked for it."""
    return {"gradient_checkpointing": "True"} if is_on else {}


def _steps_of(action: str) -> IntervalReader:
    """Read `logging_steps` or `save_steps`, which count only under the strategy "steps"."""
    read_steps = interval_at(f"state.{action}_steps", f"{action}_steps")  # the state has a ratio as a number of steps

    def read(trainer: Any) -> Interval | None:
        strategy = stored(trainer, f"args.{action}_strategy")
        return read_steps(trainer) if "steps" in (strategy, stored(strategy, "_value_")) else None

    return read


def _read_plan(variables: Mapping[str, Any]) -> Plan:
    trainer = variables.get("self")
    updates = count_at(trainer, "state.max_steps") - count_at(trainer, "state.global_step")
    steps = updates * count_at(trainer, "args.gradient_accumulation_steps")
    return Plan(steps=steps or None, may_stop_early=parts.has_early_stopping(trainer, "callback_handler.callbacks"))


_PARTS = (
    Part(
        parts.CHECKPOINTS,
        "Save less often, or leave the optimizer's state out with `save_only_model=True`.",
        'TrainingArguments(..., save_strategy="steps", save_steps=1000)',
        frames=rf"{_TRAINER}:_save_checkpoint",
        read_interval=_steps_of("save"),
        interval_call="TrainingArguments",
    ),
    Part(
        parts.LOGGING,
        "Log less often, or to fewer places (`report_to`).",
        'TrainingArguments(..., logging_strategy="steps", logging_steps=500)',
        frames=rf"{_TRAINER}:log",
        read_interval=_steps_of("logging"),
        interval_call="TrainingArguments",
    ),
    Part(
        "emptying the GPU's cache",
        "Leave `torch_empty_cache_steps` out: PyTorch reuses freed memory by itself.",
        "TrainingArguments(..., torch_empty_cache_steps=None)",
        frames=r"accelerate/utils/memory\.py:clear_device_cache",
    ),
    Part(
        parts.METRICS,
        "Evaluate less often (`eval_steps`), or hand `compute_metrics` less: `preprocess_logits_for_metrics` can "
        "reduce the logits on the GPU.",
        calls_users_function=rf"{_TRAINER}:evaluation_loop",
    ),
    Part(
        parts.PROGRESS_BAR,
        "Turn the progress bar off.",
        "TrainingArguments(..., disable_tqdm=True)",
        classes=("ProgressCallback", "NotebookProgressCallback"),
    ),
    parts.callbacks("TrainerCallback", "on_epoch_end"),
)

HUGGING_FACE = Framework(
    name="Hugging Face Trainer",
    packages=("transformers",),
    support_packages=("datasets", "tokenizers"),
    settings_call=".*TrainingArguments",
    settings={
        "amp": _precision,
        "batch_size": keyword("per_device_train_batch_size"),
        "checkpointing": _checkpointing,
        "device": lambda device: {"use_cpu": repr(device == "cpu")},
        "fused_optimizer": lambda name: {"optim": '"adamw_torch_fused"'} if name == "AdamW" else {},
        "num_workers": keyword("dataloader_num_workers"),
        "persistent_workers": keyword("dataloader_persistent_workers"),
        "pin_memory": keyword("dataloader_pin_memory"),
        "prefetch_factor": keyword("dataloader_prefetch_factor"),
        "tf32": keyword("tf32"),
    },
    tokenizer_class=("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
    loss_on_own_device="transformers.trainer.Trainer.training_step",
    fit_frames=rf"{_TRAINER}:(train|evaluate|predict)",
    dispatchers={r"transformers/trainer_callback\.py:call_event": "callback"},
    essential_classes=("DefaultFlowCallback",),
    parts=_PARTS,
    read_plan=_read_plan,
    settings_name="TrainingArguments",
    own_loaders=True,
    accumulation="TrainingArguments(..., per_device_train_batch_size={size}, gradient_accumulation_steps={steps})",
    accumulation_keyword="gradient_accumulation_steps",
    interval_keywords=("save_steps", "logging_steps", "eval_steps", "torch_empty_cache_steps"),
    evaluation_advice="In TrainingArguments, `eval_steps` sets how often, and `per_device_eval_batch_size` the batch.",
    reading_back_advice={
        "__bool__": "The Trainer tests the loss for NaN in every step. `logging_nan_inf_filter=False` ends that.",
        "item": "Each log entry reads the loss back. Raise `logging_steps`.",
        "empty_cache": "Emptying the cache waits for the GPU. Leave `torch_empty_cache_steps` out.",
    },
)
