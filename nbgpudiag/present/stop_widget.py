"""The widget of a panel's Stop button."""

from __future__ import annotations

from typing import Any, Literal

from nbgpudiag.present.widget_group import WidgetGroup

# buttons.css also shows these on the button once it has been pressed.
_TOOLTIPS = {
    "cell": "Takes effect when a step ends. To stop at once, interrupt the kernel.",
    "rerun": "Ends this rerun.",
}


class StopWidget:
    """Stop stands at the end of `cell_row` while the cell runs, and at the end of `rerun_row` during a rerun."""

    def __init__(self, group: WidgetGroup, cell_row: Any, rerun_row: Any) -> None:
        self._button = group.add_button("nbg-stop")
        self._rows = {"cell": cell_row, "rerun": rerun_row}

    @property
    def comm_id(self) -> str:
        """The id by which the browser's messages name the button."""
        return str(self._button.model_id)

    def show(self, stops: Literal["cell", "rerun"]) -> None:
        """Put the button in the row for what it stops."""
        self.hide()
        self._button.description = "Stop"
        self._button.disabled = False
        self._button.tooltip = _TOOLTIPS[stops]
        row = self._rows[stops]
        row.children = [*row.children, self._button]

    def hide(self) -> None:
        """Take the button out of the panel."""
        for row in self._rows.values():
            row.children = [child for child in row.children if child is not self._button]

    def show_stopping(self) -> None:
        """Show that the button has been pressed."""
        self._button.description = "Stopping…"
        self._button.disabled = True
