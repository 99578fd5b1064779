"""The widgets of a panel's what-if buttons."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from nbgpudiag.present import edit_box, html, ipywidgets_link
from nbgpudiag.present.widget_group import WidgetGroup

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


class WhatIfButtons:
    """The buttons that start reruns, with their introduction and the edit box. The panel places `rows`."""

    def __init__(self, group: WidgetGroup) -> None:
        self._group = group
        self._choice_by_button: dict[Any, Choice] = {}
        self._edit_box: edit_box.EditBox | None = None  # made when it is first offered
        self._enabled = True
        self._waiting: Collection[str] = ()
        self._invitation = group.add_html()
        self._more_toggle = group.add_html()
        self._primary_buttons = group.add_box([], "nbg-offers")
        self._more_row = group.add_box([self._more_toggle], "nbg-row", "nbg-more-row")
        self._more_buttons = group.add_box([], "nbg-offers", "nbg-extra")
        self._edit_area = group.add_box([], "nbg-edit")
        self.rows = [self._invitation, self._primary_buttons, self._more_row, self._more_buttons, self._edit_area]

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
                button = self._group.add_button()
                button.on_click(partial(self._forward_click, on_click))
            button.description = _label(choice)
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
        self._show_states()
        self._more_toggle.value = (_MORE_TOGGLE if more else "") + (edit_box.TOGGLE if edit else "")
        self._invitation.value = str(html.load_macros().invitation(introduction)) if choices else ""

    def _offer_edit(self, edit: edit_box.EditOffer | None, on_click: Callable[[Choice], None]) -> None:
        if edit is None:
            self._edit_area.children = []
            return
        if self._edit_box is None:
            group = self._group
            self._edit_box = edit_box.EditBox(group.add, group.add_html(), group.add_button(), edit.text)
            self._edit_box.button.on_click(partial(self._forward_click, on_click))
            self._group.adopt(self._edit_box.style)
        box = self._edit_box
        box.describe(edit)
        self._choice_by_button[box.button] = Choice("Your edit", [], action=lambda: edit.measure(box.typed))
        self._edit_area.children = box.widgets

    def _forward_click(self, on_click: Callable[[Choice], None], button: Any) -> None:
        choice = self._choice_by_button.get(button)
        if choice:  # the button may have been withdrawn while the click was on its way
            on_click(choice)

    def set_states(self, *, enabled: bool, waiting: Collection[str]) -> None:
        """Enable or disable the buttons, and mark by name those whose clicks wait for their turn.

        A button without an action, or one that is waiting, stays disabled.
        """
        self._enabled = enabled
        self._waiting = waiting
        self._show_states()

    def _show_states(self) -> None:
        for button, choice in list(self._choice_by_button.items()):  # a click may come on another thread
            is_waiting = choice.name in self._waiting
            css_classes = ["nbg-recommended"] if choice.recommended else []
            if is_waiting:
                css_classes.append("nbg-waiting")
            with button.hold_sync():
                button.disabled = is_waiting or not self._enabled or choice.action is None
                ipywidgets_link.set_css_classes(button, css_classes)

    def forget(self) -> None:
        """Let go of the buttons' actions, which hold the run."""
        self._choice_by_button = {}


def _label(choice: Choice) -> str:
    lines = [line for line in (choice.name, *choice.lines) if line]
    separator = " · " if choice.compact else "\n"
    return separator.join(lines).replace("`", "")  # a button shows only plain text
