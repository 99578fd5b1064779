"""Experiment loggers, which record nothing during a rerun."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Logger(NamedTuple):
    """Functions of one module or class that a rerun silences."""

    module: str
    owner: str  # a class in it, or "" for the module itself
    functions: str  # a pattern for the names of those that do nothing in a rerun


_MLFLOW = r"(log|set|create|delete|update|start|end|register|restore|rename|flush|autolog|download)(_\w+)?"
_WANDB = r"(log|finish|save|watch|unwatch|define_metric|alert|mark|use|link|upsert|login|setup|teardown|agent)(_\w+)?"
_EVENT_FILE = "__init__|add_event|flush|close|reopen|get_logdir"
LOGGERS = (
    Logger("logging", "Handler", "handle"),
    Logger("tensorboard.summary.writer.event_file_writer", "EventFileWriter", _EVENT_FILE),
    Logger("tensorboardX.event_file_writer", "EventFileWriter", _EVENT_FILE),
    Logger("wandb", "", _WANDB),
    Logger("wandb.sdk.wandb_run", "Run", _WANDB),
    Logger("wandb.sdk.wandb_summary", "SummaryDict", "__setitem__|__setattr__|__delitem__|update"),
    Logger("wandb.sdk.wandb_config", "Config", "__setitem__|__setattr__|update|setdefaults"),
    Logger("wandb.sdk.interface.interface_sock", "InterfaceSock", "_publish"),  # all the rest, such as captured prints
    Logger("mlflow.tracking.fluent", "", _MLFLOW),
    Logger("mlflow.tracking.client", "MlflowClient", _MLFLOW),
    Logger("mlflow.models.model", "Model", "log"),
)


class Inert:
    """What a silenced logger returns: it takes any call, and does nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Inert()

    def _same(self, *_: Any, **__: Any) -> Inert:
        return self

    def _nothing(self, *_: Any) -> None:
        pass

    __call__ = __getitem__ = __enter__ = __add__ = _same
    __setitem__ = __exit__ = _nothing

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __str__(self) -> str:
        return "rerun"

    __fspath__ = __str__


def inert_with(attributes: dict[str, Any]) -> Inert:
    """Return an `Inert` that has these attributes."""
    made = Inert()
    vars(made).update(attributes)
    return made


class Config(dict[str, Any]):
    """W&B's settings, which training code reads back."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    __setattr__ = dict.__setitem__

    def update(self, values: Any = None, **_: Any) -> None:  # type: ignore[override]
        super().update(values if hasattr(values, "keys") else getattr(values, "__dict__", {}))


def wandb_run(settings: Any) -> Inert:
    """Return a stand-in for a W&B run whose `config` holds these settings."""
    config = Config()
    config.update(settings)
    return inert_with({"config": config, "summary": Config(), "resumed": False, "step": 0})


def wandb_init(assign: Callable[[str, Any], None]) -> Callable[..., Inert]:
    """Return what a rerun calls in place of `wandb.init`. `assign` sets one of the module's variables."""

    def init(*_: Any, config: Any = None, **__: Any) -> Inert:
        run = wandb_run(config)
        assign("run", run)
        assign("config", run.config)
        assign("summary", run.summary)
        return run

    return init


def silent(name: str) -> Callable[..., Any]:
    """What a rerun calls in place of the function of this name."""
    if name.startswith("__"):
        return lambda *_, **__: None
    return lambda *_, **__: Inert()
