"""The answer to a page that asks for all widgets, as a reloaded one does. It follows ipywidgets' control protocol."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbgpudiag.present.ipywidgets_link import open_widgets, separate_buffers

REQUEST = b'"request_states"'


class Answer(NamedTuple):
    """The parts of a comm's message."""

    data: dict[str, Any]
    buffers: list[Any]


def build_answer() -> Answer:
    """The state of every open widget. The page asks only once, so the user's own must be among them."""
    states = {model_id: _describe(widget) for model_id, widget in open_widgets().items()}
    states, paths, buffers = separate_buffers(states)
    return Answer({"method": "update_states", "states": states, "buffer_paths": paths}, buffers)


def _describe(widget: Any) -> dict[str, Any]:
    state = widget.get_state()
    return {
        "model_name": state["_model_name"],
        "model_module": state["_model_module"],
        "model_module_version": state["_model_module_version"],
        "state": state,
    }
