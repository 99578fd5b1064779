"""The live panel's widgets. Owns our use of ipywidgets; only its core widgets are used, so any server can show them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import ipywidgets

from nbgpudiag.present import html
from nbgpudiag.present.sections.details import Fold
from nbgpudiag.record.results import Report


@dataclass(frozen=True)
class Choice:
    """A button. With no `action` it is disabled, and its `lines` say why."""

    name: str
    lines: Sequence[str]
    action: Callable[[], object] | None
    primary: bool = True
    best: bool = False


@cache
def _script() -> Any:
    """Shared by all panels. It carries BokehJS in its state, which is not saved in the notebook."""
    output = {"output_type": "display_data", "data": {"application/javascript": html.script()}, "metadata": {}}
    return ipywidgets.Output(outputs=(output,), _dom_classes=["nbg-script"])


def close_script() -> None:
    if _script.cache_info().currsize:
        _script().layout.close()
        _script().close()
        _script.cache_clear()


class View:
    """One panel's widgets. Setting a part to what it already shows sends nothing."""

    def __init__(self, token: str) -> None:
        if _script().comm is None:  # as after ipywidgets.Widget.close_all()
            close_script()
        self._layout, self._style = ipywidgets.Layout(), ipywidgets.widgets.widget_string.HTMLStyle()
        self._button_style = ipywidgets.ButtonStyle()
        self._made = [self._layout, self._style, self._button_style]
        self._choices: dict[Any, Choice] = {}
        self._verdict, self._figures, self._phases, self._folds = (self._html() for _ in range(4))
        self._invitation, self._more, self._progress, self._results = (self._html() for _ in range(4))
        self.stop = self._button("nbg-stop")
        self._top = self._box([self._verdict], "nbg-row")
        self._rerun = self._box([self._progress], "nbg-row", "nbg-progress-row")
        self._offers, self._extra = self._box([], "nbg-offers"), self._box([], "nbg-offers", "nbg-extra")
        twin = f".nbg-twin-{token}"
        hide_twin = f"<style>{twin}, .jp-OutputArea-child:has({twin}) {{ display: none !important; }}</style>"
        styles = self._html(f"{html.style('report.css')}{html.style('panel.css')}{hide_twin}")
        charts = self._html('<nbg-charts class="nbg-charts"></nbg-charts>')
        what_ifs = [self._invitation, self._offers, self._more, self._extra, self._rerun, self._results]
        parts = [styles, _script(), self._top, self._figures, charts, self._phases, *what_ifs, self._folds]
        self._root = self._box(parts, "nbg", "nbg-live")

    def _make(self, kind: Any, classes: Sequence[str] = (), **traits: Any) -> Any:
        self._made.append(kind(layout=self._layout, _dom_classes=classes, **traits))
        return self._made[-1]

    def _html(self, value: str = "") -> Any:
        return self._make(ipywidgets.HTML, value=value, style=self._style)

    def _box(self, children: Sequence[Any], *classes: str) -> Any:
        return self._make(ipywidgets.Box, classes, children=children)

    def _button(self, *classes: str) -> Any:
        return self._make(ipywidgets.Button, classes, style=self._button_style)

    @property
    def bundle(self) -> dict[str, Any]:
        """Blank without widgets, where the static report stands in."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self._root.model_id}
        return {"application/vnd.jupyter.widget-view+json": view, "text/html": "", "text/plain": ""}

    def draw(self, report: Report) -> None:
        record, parts = report.record, html.parts()
        fallback = "" if record.outcome == "running" else parts.pictures(record)  # hidden once Bokeh has drawn
        self._verdict.value = str(parts.verdict(report))
        self._figures.value = str(parts.figures(record))
        self._phases.value = f"{html.feed(record)}{fallback}{parts.phases(record)}"

    def draw_details(self, report: Report, folds: Sequence[Fold]) -> None:
        self._results.value = str(html.parts().results(report.experiments))
        self._folds.value = str(html.parts().details(report, folds))

    def offer(self, choices: Sequence[Choice], limits: str, on_click: Callable[[Choice], None]) -> None:
        """Buttons are reused by name, so that keyboard focus stays where it was."""
        old = {choice.name: button for button, choice in self._choices.items()}
        self._choices = {}
        for choice in choices:
            if (button := old.pop(choice.name, None)) is None:
                button = self._button()
                button.on_click(lambda button: on_click(self._choices[button]) if button in self._choices else None)
            with button.hold_sync():
                button.description = "\n".join(filter(None, [choice.name, *choice.lines])).replace("`", "")
                button._dom_classes = ["nbg-best"] * choice.best
            self._choices[button] = choice
        self._offers.children = [button for button, choice in self._choices.items() if choice.primary]
        self._extra.children = [button for button, choice in self._choices.items() if not choice.primary]
        more = '<details class="nbg-more"><summary>More what-ifs</summary></details>'
        self._more.value = more if self._extra.children else ""
        self._invitation.value = str(html.parts().invitation(limits)) if choices else ""

    def enable(self, enabled: bool) -> None:
        for button, choice in self._choices.items():
            button.disabled = not (enabled and choice.action)

    def say(self, text: str, share: float | None = None) -> None:
        self._progress.value = str(html.parts().progress(text, share)) if text else ""

    def place_stop(self, *, running: bool = False, rerunning: bool = False) -> None:
        """Stop stands beside the verdict during the cell, and beside the progress bar during a rerun."""
        self.stop.description, self.stop.disabled = "Stop", False
        self.stop.tooltip = "Stop at the end of this step"
        self._top.children = [self._verdict, *[self.stop] * running]
        self._rerun.children = [self._progress, *[self.stop] * rerunning]

    def stopping(self) -> None:
        self.stop.description, self.stop.disabled = "Stopping…", True
        self.stop.tooltip = "Waiting for this step to end. To stop at once, interrupt the kernel."

    def close(self) -> None:
        """The static report appears in the panel's place."""
        self._choices = {}
        while self._made:
            self._made.pop().close()
