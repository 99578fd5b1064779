"""A panel's two outputs in the notebook: the live widgets, and the static view that is saved."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any
from uuid import uuid4

from nbgpudiag.notebook import ipykernel_link
from nbgpudiag.present import html, ipywidgets_link, widgets
from nbgpudiag.present.sections import build_sections
from nbgpudiag.record.results import Report
from nbgpudiag.runtime.patches import Patches

REDISPLAY_S = 1.0  # a loop that clears its output more often than this would make the panel flicker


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
        self._is_cleared = False  # the cell has cleared its output since the panel was displayed
        kernel = ipykernel_link.find_kernel(shell)
        self._update_static_view = ipykernel_link.make_display_updater(kernel, self._panel_id)
        self.view: widgets.PanelWidgets | None = None
        if ipykernel_link.is_attended(kernel):
            self.view = widgets.PanelWidgets(self._panel_id)

    def display(self) -> None:
        """Add both outputs to the running cell."""
        publisher = self._shell.display_pub
        if self.view:
            publisher.publish(self.view.bundle)
        publisher.publish(self._static_view, transient={"display_id": self._panel_id})
        self._is_cleared = False

    def display_if_cleared(self) -> None:
        """Display the panel again if the cell's last `clear_output` removed it."""
        if self._is_cleared:
            self.display()

    def draw(self, report: Report, *, full: bool, send: bool = True) -> None:
        """Update the verdict, figures and charts; if `full`, also the details and the static view.

        Pass `send=False` before `display`, when there is no static view in the notebook to update.
        """
        if self.view:
            self.view.draw(report)
        if not full:
            return
        sections = build_sections(report, self.sources) if report.findings else []
        if self.view:
            self.view.draw_details(report, sections)
        self._static_view = html.bundle(report, sections, self._panel_id)
        if send:
            self._update_static_view(self._static_view)

    def show_message(self, text: str, share_done: float | None = None) -> None:
        """Show a line below the buttons. Empty text clears it."""
        if self.view:
            self.view.show_message(text, share_done)

    def enable_buttons(self, enabled: bool) -> None:
        """Enable or disable the what-if buttons."""
        if self.view:
            self.view.buttons.enable(enabled)

    @contextmanager
    def surviving_clear_output(self) -> Iterator[None]:
        """Display the panel again when the cell clears its output, as loops that redraw a loss curve do."""
        publisher = self._shell.display_pub
        original = publisher.clear_output
        cleared_at = -REDISPLAY_S
        is_active = True  # someone may keep the patched method, and call it from a later cell

        def clear_output(*args: Any, **kwargs: Any) -> None:
            nonlocal cleared_at
            original(*args, **kwargs)
            if not is_active or ipywidgets_link.is_capturing_output():
                return
            self._is_cleared = True
            now = monotonic()
            gap_s = now - cleared_at
            cleared_at = now
            if gap_s >= REDISPLAY_S:
                self.display()

        with Patches() as patches:
            try:
                patches.set(publisher, "clear_output", clear_output)
                yield
            finally:
                is_active = False

    def close(self) -> None:
        """Close the widgets, which reveals the static view."""
        if self.view:
            self.view.close()
        self.view = None
