"""Owns our use of the private parts of ipywidgets 7 and 8. Importing this module does not import ipywidgets."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any


def open_widgets() -> dict[str, Any]:
    """A snapshot of the widgets that are open in this process, by model id."""
    module = sys.modules.get("ipywidgets.widgets.widget")
    if module is None:
        return {}
    if hasattr(module, "_instances"):
        return dict(module._instances)
    return dict(module.Widget.widgets)  # ipywidgets 7


def is_capturing_output() -> bool:
    """Whether outputs go into an `Output` widget of the user's, and not below the cell."""
    return any(getattr(widget, "msg_id", "") for widget in open_widgets().values())


def separate_buffers(state: dict[str, Any]) -> tuple[dict[str, Any], list[Any], list[Any]]:
    """Return the state without its binary values, the path to each of them, and the values."""
    from ipywidgets.widgets.widget import _remove_buffers

    plain_state, paths, buffers = _remove_buffers(state)
    return plain_state, paths, buffers


def create_widget(widget_type: Any, css_classes: Sequence[str], **traits: Any) -> Any:
    """Create a widget that has its CSS classes from the start; `add_class` would send a message for each."""
    return widget_type(_dom_classes=css_classes, **traits)


def set_css_classes(widget: Any, css_classes: Sequence[str]) -> None:
    """Replace all of a widget's CSS classes."""
    widget._dom_classes = css_classes


def create_html_style() -> Any:
    """Create the style of an `HTML` widget, whose class differs between versions and is not exported."""
    import ipywidgets

    return ipywidgets.HTML.style.klass()
