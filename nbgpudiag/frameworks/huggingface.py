"""The Trainer of Hugging Face Transformers."""

from __future__ import annotations

from nbgpudiag.frameworks.framework import Arguments, Framework, keyword


def _precision(half_type: bool | str) -> Arguments:
    if half_type == "bfloat16":
        return {"bf16": "True"}
    return {"fp16": repr(half_type == "float16")}


HUGGING_FACE = Framework(
    name="Hugging Face Trainer",
    packages=("transformers",),
    support_packages=("datasets", "tokenizers"),
    settings_call=".*TrainingArguments",
    settings={
        "amp": _precision,
        "batch_size": keyword("per_device_train_batch_size"),
        "device": lambda device: {"use_cpu": repr(device == "cpu")},
        "num_workers": keyword("dataloader_num_workers"),
        "persistent_workers": keyword("dataloader_persistent_workers"),
        "pin_memory": keyword("dataloader_pin_memory"),
        "prefetch_factor": keyword("dataloader_prefetch_factor"),
        "tf32": keyword("tf32"),
    },
)
