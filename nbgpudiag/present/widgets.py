"""The live panel's widgets. Only the core widgets of ipywidgets are used, so that any server can show them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import ipywidgets

from nbgpudiag.present import bokeh_link, edit_box, html, ipywidgets_link
from nbgpudiag.present.sections import Section
from nbgpudiag.record.results import Report

_CHARTS_ELEMENT = '<nbg-charts class="nbg-charts"></nbg-charts>'  # assets/panel.js draws in it
_MORE_TOGGLE = '<details class="nbg-more"><summary>More what-ifs</summary></details>'


@dataclass(frozen=True)
class Choice:
    """A button that starts a rerun. With no `action` it is disabled, and its `lines` say why."""

    name: str
    lines: Sequence[str]
    action: Callable[[], object] | None
    primary: bool = True  # shown up front, and not under "More what-ifs"
    recommended: bool = False
    compact: bool = False  # one line beside "More what-ifs", where it adds no height; this overrides `primary`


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
    static_view = f".nbg-static-{panel_id}"
    selectors = f"{static_view}, .jp-OutputArea-child:has({static_view})"
    hiding_rule = f"<style>{selectors} {{ display: none !important; }}</style>"
    return f"{html.load_style('report.css')}{html.load_style('panel.css')}{hiding_rule}"


class PanelWidgets:
    """One panel's widgets. Setting a part to what it already shows sends nothing to the browser."""

    def __init__(self, panel_id: str) -> None:
        if _script_widget().comm is None:  # as after ipywidgets.Widget.close_all()
            close_script()
        # Layouts and styles are widgets too, so all of the panel's widgets share these three.
        self._layout = ipywidgets.Layout()
        self._html_style = ipywidgets_link.create_html_style()
        self._button_style = ipywidgets.ButtonStyle()
        self._owned = [self._layout, self._html_style, self._button_style]
        self._choice_by_button: dict[Any, Choice] = {}
        self._edit_box: edit_box.EditBox | None = None  # made when it is first offered

        self._verdict = self._add_html()
        self._figures = self._add_html()
        self._phases = self._add_html()
        self._sections = self._add_html()
        self._invitation = self._add_html()
        self._more_toggle = self._add_html()
        self._progress = self._add_html()
        self._results = self._add_html()
        self._stop = self._add_button("nbg-stop")
        self._verdict_row = self._add_box([self._verdict], "nbg-row")
        self._progress_row = self._add_box([self._progress], "nbg-row", "nbg-progress-row")
        self._primary_buttons = self._add_box([], "nbg-offers")
        self._more_row = self._add_box([self._more_toggle], "nbg-row", "nbg-more-row")
        self._more_buttons = self._add_box([], "nbg-offers", "nbg-extra")
        self._edit_area = self._add_box([], "nbg-edit")
        top_to_bottom = [
            self._add_html(_build_styles(panel_id)),
            _script_widget(),
            self._verdict_row,
            self._figures,
            self._add_html(_CHARTS_ELEMENT),
            self._phases,
            self._invitation,
            self._primary_buttons,
            self._more_row,
            self._more_buttons,
            self._edit_area,
            self._progress_row,
            self._results,
            self._sections,
        ]
        self._root = self._add_box(top_to_bottom, "nbg", "nbg-live")

    def _add(self, widget_type: Any, css_classes: Sequence[str] = (), **traits: Any) -> Any:
        widget = ipywidgets_link.create_widget(widget_type, css_classes, layout=self._layout, **traits)
        self._owned.append(widget)
        return widget

    def _add_html(self, value: str = "") -> Any:
        return self._add(ipywidgets.HTML, value=value, style=self._html_style)

    def _add_box(self, children: Sequence[Any], *css_classes: str) -> Any:
        return self._add(ipywidgets.Box, css_classes, children=children)

    def _add_button(self, *css_classes: str) -> Any:
        return self._add(ipywidgets.Button, css_classes, style=self._button_style)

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

    def close(self) -> None:
        """Close the widgets, so that the static view appears in the panel's place."""
        self._choice_by_button = {}
        while self._owned:
            self._owned.pop().close()

    # The report

    def draw(self, report: Report) -> None:
        """Update the verdict, the figures, the charts and the phases."""
        record = report.record
        macros = html.load_macros()
        pictures = ""
        if record.outcome != "running":
            pictures = macros.chart_pictures(record)  # a fallback, hidden once Bokeh has drawn
        self._verdict.value = str(macros.verdict(report))
        self._figures.value = str(macros.headline_figures(record))
        self._phases.value = f"{html.render_chart_data(record)}{pictures}{macros.phase_breakdown(record)}"

    def draw_details(self, report: Report, sections: Sequence[Section]) -> None:
        """Update the experiments' results, the sections and the notes."""
        macros = html.load_macros()
        self._results.value = str(macros.results(report.experiments))
        self._sections.value = str(macros.details(report, sections))

    # The what-if buttons

    def offer(
        self,
        choices: Sequence[Choice],
        introduction: str,
        on_click: Callable[[Choice], None],
        edit: edit_box.EditOffer | None = None,
    ) -> None:
        """Show a button for each choice. Buttons are reused by name, so that keyboard focus stays where it was."""
        reusable = {choice.name: button for button, choice in self._choice_by_button.items()}
        self._choice_by_button = {}
        primary = []
        compact = []
        more = []
        for choice in choices:
            button = reusable.pop(choice.name, None)
            if button is None:
                button = self._add_button()
                button.on_click(partial(self._forward_click, on_click))
            _label_button(button, choice)
            self._choice_by_button[button] = choice
            if choice.compact:
                compact.append(button)
            elif choice.primary:
                primary.append(button)
            else:
                more.append(button)
        self._primary_buttons.children = primary
        self._more_row.children = [self._more_toggle, *compact]
        self._more_buttons.children = more
        self._offer_edit(edit, on_click)
        self._more_toggle.value = (_MORE_TOGGLE if more else "") + (edit_box.TOGGLE if edit else "")
        self._invitation.value = str(html.load_macros().invitation(introduction)) if choices else ""

    def _offer_edit(self, edit: edit_box.EditOffer | None, on_click: Callable[[Choice], None]) -> None:
        if edit is None:
            self._edit_area.children = []
            return
        if self._edit_box is None:
            self._edit_box = edit_box.EditBox(self._add, self._add_html(), self._add_button(), edit.text)
            self._edit_box.button.on_click(partial(self._forward_click, on_click))
            self._owned.append(self._edit_box.style)
        box = self._edit_box
        box.describe(edit)
        self._choice_by_button[box.button] = Choice("Your edit", [], action=lambda: edit.measure(box.typed))
        self._edit_area.children = box.widgets

    def _forward_click(self, on_click: Callable[[Choice], None], button: Any) -> None:
        choice = self._choice_by_button.get(button)
        if choice:  # the button may have been withdrawn while the click was on its way
            on_click(choice)

    def enable(self, enabled: bool) -> None:
        """Enable or disable the what-if buttons. One without an action stays disabled."""
        for button, choice in self._choice_by_button.items():
            button.disabled = not enabled or choice.action is None

    def show_message(self, text: str, share_done: float | None = None) -> None:
        """Show a line below the buttons, with a progress bar if `share_done` is given. Empty text clears it."""
        if text:
            self._progress.value = str(html.load_macros().progress(text, share_done))
        else:
            self._progress.value = ""

    # The Stop button

    @property
    def stop_id(self) -> str:
        """The id by which the browser's messages name the Stop button."""
        return str(self._stop.model_id)

    def show_stop(self, stops: Literal["cell", "rerun"]) -> None:
        """Put Stop beside the verdict during the cell, or beside the progress bar during a rerun."""
        self._stop.description = "Stop"
        self._stop.disabled = False
        self._stop.tooltip = "Stop at the end of this step"
        self._verdict_row.children = [self._verdict, self._stop] if stops == "cell" else [self._verdict]
        self._progress_row.children = [self._progress, self._stop] if stops == "rerun" else [self._progress]

    def hide_stop(self) -> None:
        """Take Stop out of the panel."""
        self._verdict_row.children = [self._verdict]
        self._progress_row.children = [self._progress]

    def show_stopping(self) -> None:
        """Show that Stop has been pressed."""
        self._stop.description = "Stopping…"
        self._stop.disabled = True
        self._stop.tooltip = "Waiting for this step to end. To stop at once, interrupt the kernel."


def _label_button(button: Any, choice: Choice) -> None:
    lines = [line for line in (choice.name, *choice.lines) if line]
    css_classes = ["nbg-recommended"] if choice.recommended else []
    separator = " · " if choice.compact else "\n"
    with button.hold_sync():
        button.description = separator.join(lines).replace("`", "")  # a button shows only plain text
        ipywidgets_link.set_css_classes(button, css_classes)
