"""Making a panel's widgets, and closing them together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ipywidgets

from nbgpudiag.present import ipywidgets_link


class WidgetGroup:
    """Widgets that are closed together. Layouts and styles are widgets too, so the group's widgets share them."""

    def __init__(self) -> None:
        self._layout = ipywidgets.Layout()
        self._html_style = ipywidgets_link.create_html_style()
        self._button_style = ipywidgets.ButtonStyle()
        self._owned = [self._layout, self._html_style, self._button_style]

    def adopt(self, widget: Any) -> None:
        """Close `widget` with the group."""
        self._owned.append(widget)

    def add(self, widget_type: Any, css_classes: Sequence[str] = (), **traits: Any) -> Any:
        widget = ipywidgets_link.create_widget(widget_type, css_classes, layout=self._layout, **traits)
        self.adopt(widget)
        return widget

    def add_html(self, value: str = "") -> Any:
        return self.add(ipywidgets.HTML, value=value, style=self._html_style)

    def add_box(self, children: Sequence[Any], *css_classes: str) -> Any:
        return self.add(ipywidgets.Box, css_classes, children=children)

    def add_button(self, *css_classes: str) -> Any:
        return self.add(ipywidgets.Button, css_classes, style=self._button_style)

    def resend(self) -> None:
        """Send the state of the widgets again. Not that of a text box, as that would undo what is being typed."""
        for widget in self._owned.copy():
            if not isinstance(widget, ipywidgets.Textarea):
                widget.send_state()

    def close(self) -> None:
        while self._owned:
            self._owned.pop().close()
