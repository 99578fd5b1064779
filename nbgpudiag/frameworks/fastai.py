"""fastai's Learner."""

from __future__ import annotations

from typing import Any

from nbgpudiag.frameworks import parts
from nbgpudiag.frameworks.framework import Framework, LoaderView, keyword
from nbgpudiag.frameworks.parts import Part, interval_at, stored

LOADER_MODULE = "fastai.data.load"


def _view_loader(stand_in: Any) -> LoaderView | None:
    """A loader over a stream has no view, and neither has a language model's, whose rows depend on its batch size."""
    kind = type(stand_in)
    if kind.__name__ != "_FakeLoader" or kind.__module__ != LOADER_MODULE:
        return None
    loader = stored(stand_in, "d")
    rows = stored(loader, "n")
    is_language_models = any(base.__name__ == "LMDataLoader" for base in type(loader).__mro__)
    if type(rows) is not int or stored(loader, "indexed") is not True or is_language_models:
        return None
    batch_size = stored(loader, "bs")
    return LoaderView(
        dataset=stored(loader, "dataset"),
        rows=rows,
        batch_size=batch_size if type(batch_size) is int else None,
        drop_last=stored(loader, "drop_last") is True,
    )


_PARTS = (
    Part(
        parts.CHECKPOINTS,
        "Save the model only once, when training ends.",
        "SaveModelCallback(..., every_epoch=False, at_end=True)",
        classes=("SaveModelCallback",),
        read_interval=interval_at("every_epoch", "every_epoch"),
        interval_call="SaveModelCallback",
    ),
    Part(
        parts.LOGGING,
        "Take this logger out of `cbs`, or have it log less.",
        classes=("CSVLogger", "ShowGraphCallback", "TensorBoardBaseCallback", "WandbCallback"),
    ),
    Part(
        parts.PROGRESS_BAR,
        "Turn the progress bar off.",
        "with learn.no_bar():\n    learn.fit(...)",
        classes=("ProgressCallback",),
    ),
    Part(
        parts.METRICS,
        "Take costly metrics out of `Learner(metrics=...)`, and compute them once after training, from `get_preds()`.",
        classes=("Metric",),
    ),
    parts.callbacks("Callback", "after_epoch"),
)

FASTAI = Framework(
    name="fastai",
    packages=("fastai",),
    support_packages=("fastcore", "fasttransform"),
    settings_call="dataloaders|from_(dsets|dblock|folder|df|csv|lists|(name|path|label)_(func|re))",
    settings={
        "batch_size": keyword("bs"),
        "num_workers": keyword("num_workers"),
        "pin_memory": keyword("pin_memory"),
    },
    view_loader=_view_loader,
    fit_frames=r"fastai/learner\.py:_with_events",
    dispatchers={
        r"fastai/callback/core\.py:__call__": "self",
        r"fastai/(learner|metrics)\.py:(accumulate|value)": "self",
    },
    essential_classes=(
        "TrainEvalCallback",
        "Recorder",
        "CastToTensor",
        "ParamScheduler",
        "MixedPrecision",
        "GradientAccumulation",
        "GatherPredsCallback",
        "AvgLoss",
        "AvgSmoothLoss",
    ),
    parts=_PARTS,
    settings_name="dataloaders",
    own_loaders=True,
    gpu_command="learn.dls.cuda()  # fit() moves the model to the same device",
    precision_command="learn = learn.to_fp16()",
    accumulation="dataloaders(..., bs={size})\nLearner(..., cbs=GradientAccumulation({samples}))",
    evaluation_advice="fastai validates after every epoch; `val_bs` sets that batch size.",
)
