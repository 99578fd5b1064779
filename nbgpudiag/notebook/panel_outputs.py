"""A panel's two outputs in the notebook: the live widgets, and the static view that is saved."""

from __future__ import annotations

from typing import Any
from uuid import uuid4

from nbgpudiag.notebook import ipykernel_link
from nbgpudiag.notebook.clear_output import ClearOutputGuard, Content
from nbgpudiag.notebook.page_listener import PageListener
from nbgpudiag.present import html, widgets
from nbgpudiag.present.sections import build_sections
from nbgpudiag.record.results import Report


class PanelOutputs:
    """Draws a report in both outputs. The static view is hidden for as long as the widgets live.

    `view` is None where nobody can click, as under nbconvert, and after `close`. What only concerns the widgets
    then does nothing.
    """

    def __init__(self, shell: Any, sources: dict[str, str]) -> None:
        self.sources = sources  # each cell's code by its name, for the Lines section
        self._shell = shell
        self._panel_id = uuid4().hex
        self._static_view = {"text/plain": ""}  # a MIME bundle
        self._revision = 0  # of the static view
        kernel = ipykernel_link.find_kernel(shell)
        self._update_static_view = ipykernel_link.make_display_updater(kernel, self._panel_id)
        self.view: widgets.PanelWidgets | None = None
        self._page: PageListener | None = None
        if ipykernel_link.is_attended(kernel):
            self.view = widgets.PanelWidgets(self._panel_id)
            self._page = PageListener(kernel, self.view)

    def display(self) -> None:
        """Add both outputs to the running cell."""
        for content in self._list_displays():
            self._shell.display_pub.publish(**content)

    def _list_displays(self) -> list[Content]:
        static = {"data": self._static_view, "metadata": {}, "transient": {"display_id": self._panel_id}}
        if view := self.view:
            return [{"data": view.bundle, "metadata": {}}, static]
        return [static]

    def draw(self, report: Report, *, full: bool, send: bool = True) -> None:
        """Update the verdict, figures and charts; if `full`, also the details and the static view.

        Pass `send=False` before `display`, when there is no static view in the notebook to update.
        """
        if self.view:
            self.view.draw(report)
        if not full:
            return
        sections = build_sections(report, self.sources) if report.findings else []
        self._revision += 1
        self._static_view = html.bundle(report, sections, self._panel_id, self._revision)
        if self.view:
            self.view.draw_details(report, sections)
            self.view.expect_revision(self._revision)
        if send:
            self._update_static_view(self._static_view)

    def show_message(self, text: str, share_done: float | None = None) -> None:
        """Show a line below the buttons. Empty text clears it."""
        if self.view:
            self.view.show_message(text, share_done)

    def surviving_clear_output(self) -> ClearOutputGuard:
        """A context manager within which the cell's `clear_output` leaves the panel in place."""
        return ClearOutputGuard(self._shell, self._list_displays)

    def listen(self) -> None:
        """Attend to the page from now on, as the kernel will be busy."""
        if self._page:
            self._page.start()

    def stop_listening(self) -> None:
        if self._page:
            self._page.stop()

    def close(self) -> None:
        """Close the widgets, which reveals the static view."""
        if self._page:
            self._page.close()
        self._page = None
        if self.view:
            self.view.close()
        self.view = None
