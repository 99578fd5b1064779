"""The live panel's widgets. Only the core widgets of ipywidgets are used, so that any server can show them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import ipywidgets

from nbgpudiag.present import bokeh_link, html, ipywidgets_link
from nbgpudiag.present.sections import Section
from nbgpudiag.present.stop_widget import StopWidget
from nbgpudiag.present.what_if_buttons import WhatIfButtons
from nbgpudiag.present.widget_group import WidgetGroup
from nbgpudiag.record.results import Report

_CHARTS_ELEMENT = '<nbg-charts class="nbg-charts"></nbg-charts>'  # assets/panel.js draws in it
_STYLE_SHEETS = ("report.css", "panel.css", "buttons.css", "states.css")


@cache
def _script_widget() -> Any:
    """The widget that carries BokehJS, shared by all panels. A widget's state is not saved in the notebook."""
    output = {
        "output_type": "display_data",
        "data": {"application/javascript": bokeh_link.build_script()},
        "metadata": {},
    }
    return ipywidgets_link.create_widget(ipywidgets.Output, ["nbg-script"], outputs=(output,))


def close_script() -> None:
    """Close the widget that carries BokehJS, if there is one. The next panel makes another."""
    if _script_widget.cache_info().currsize:
        widget = _script_widget()
        widget.layout.close()
        widget.close()
        _script_widget.cache_clear()


def _build_styles(panel_id: str) -> str:
    """The panel's style sheets, with a rule that hides its static view for as long as the widgets are shown."""
    sheets = "".join(html.load_style(name) for name in _STYLE_SHEETS)
    hiding_rule = html.load_macros("states.html").hiding_rule(panel_id)
    return f"{sheets}{hiding_rule}"


def _ignore_clicks(button: Any) -> None:
    """Handling a click sets off IPython's `post_execute`, which closes a running cell's figures.

    Other messages must get through: a reloaded page may ask each widget for its state, and waits for them all.
    """
    handle = button.comm.handle_msg

    def handle_unless_click(message: dict[str, Any]) -> None:
        if message["content"]["data"].get("method") != "custom":
            handle(message)

    button.comm.handle_msg = handle_unless_click


class PanelWidgets:
    """One panel's widgets. Setting a part to what it already shows sends nothing to the browser."""

    def __init__(self, panel_id: str) -> None:
        if _script_widget().comm is None:  # as after ipywidgets.Widget.close_all()
            close_script()
        self.has_bokeh = False  # whether Bokeh draws in the page; if so, no pictures are sent during the run
        self._panel_id = panel_id
        self._group = group = WidgetGroup()
        self._verdict = group.add_html()
        self._figures = group.add_html()
        self._phases = group.add_html()
        self._sections = group.add_html()
        self._progress = group.add_html()
        self._results = group.add_html()
        self._revision_rule = group.add_html()
        self._drawn = group.add_button("nbg-drawn")  # hidden; assets/states.js clicks it
        _ignore_clicks(self._drawn)
        verdict_row = group.add_box([self._verdict], "nbg-row")
        progress_row = group.add_box([self._progress], "nbg-row", "nbg-progress-row")
        self.buttons = WhatIfButtons(group)
        self.stop = StopWidget(group, cell_row=verdict_row, rerun_row=progress_row)
        top_to_bottom = [
            group.add_html(_build_styles(panel_id)),
            _script_widget(),
            self._drawn,
            verdict_row,
            self._figures,
            group.add_html(_CHARTS_ELEMENT),
            self._phases,
            *self.buttons.rows,
            progress_row,
            self._revision_rule,
            group.add_html(str(html.load_macros("states.html").unsaved_notice())),
            self._results,
            self._sections,
        ]
        self._root = group.add_box(top_to_bottom, "nbg", "nbg-live", f"nbg-live-{panel_id}")

    @property
    def drawn_id(self) -> str:
        """The id of the button that the page clicks once Bokeh has drawn."""
        return str(self._drawn.model_id)

    @property
    def bundle(self) -> dict[str, Any]:
        """The MIME bundle that shows the panel. A front end without widgets shows nothing for it."""
        reference = {
            "version_major": 2,
            "version_minor": 0,
            "model_id": self._root.model_id,
        }
        return {
            "application/vnd.jupyter.widget-view+json": reference,
            "text/html": "",
            "text/plain": "",
        }

    def resend(self) -> None:
        """Send the page all that the panel shows."""
        self._group.resend()

    def close(self) -> None:
        """Close the widgets, so that the static view appears in the panel's place."""
        self.buttons.forget()
        self._group.close()

    def draw(self, report: Report) -> None:
        """Update the verdict, the figures, the charts and the phases."""
        record = report.record
        macros = html.load_macros()
        states = html.load_macros("states.html")
        is_running = record.outcome == "running"
        pictures = ""
        if not is_running or not self.has_bokeh:
            pictures = states.fallback(macros.chart_pictures(record))  # hidden once Bokeh has drawn
        silence_notice = states.silence_notice(record.wall_s) if is_running else ""
        self._verdict.value = f"{macros.verdict(report)}{silence_notice}"
        self._figures.value = str(macros.headline_figures(record))
        self._phases.value = f"{html.render_chart_data(record)}{pictures}{macros.phase_breakdown(record)}"

    def draw_details(self, report: Report, sections: Sequence[Section]) -> None:
        """Update the experiments' results, the sections and the notes."""
        macros = html.load_macros()
        self._results.value = str(macros.results(report.experiments))
        self._sections.value = str(macros.details(report, sections))

    def expect_revision(self, revision: int) -> None:
        """Say that the report is not saved, in any page whose static view is not this one."""
        self._revision_rule.value = str(html.load_macros("states.html").revision_rule(self._panel_id, revision))

    def show_message(self, text: str, share_done: float | None = None) -> None:
        """Show a line below the buttons, with a progress bar if `share_done` is given. Empty text clears it."""
        if text:
            self._progress.value = str(html.load_macros().progress(text, share_done))
        else:
            self._progress.value = ""
