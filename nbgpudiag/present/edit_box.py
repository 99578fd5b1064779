"""The widgets of "Try an edit": a box that holds a statement of the user's, and a button that measures their edit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ipywidgets

from nbgpudiag.present import html

TOGGLE = '<details class="nbg-edit-toggle"><summary>Try an edit</summary></details>'  # panel.css unfolds the box
SPARE_ROWS = 2  # an edit often adds a line or two, such as an `if`
MAX_ROWS = 14  # a longer statement scrolls, so that the button stays in view


@dataclass(frozen=True)
class EditOffer:
    """What the box starts with. `measure` takes the text that the user has made of it."""

    place: str
    text: str
    caution: str
    measure: Callable[[str], object]


class EditBox:
    """The kernel writes to the box only once, since any update of that widget would undo what is being typed.

    `add` makes a widget that belongs to the panel, from its type, CSS classes and traits.
    """

    def __init__(self, add: Callable[..., Any], caption: Any, button: Any, text: str) -> None:
        self._caption = caption
        self.button = button
        self.button.description = "Measure this edit"
        rows = min(MAX_ROWS, text.count("\n") + 1 + SPARE_ROWS)
        # The browser holds back a value while an earlier one is on its way, and a click would overtake it.
        # So the value is not sent at each key, but once, when the focus leaves for the button.
        self._input = add(ipywidgets.Textarea, value=text, rows=rows, continuous_update=False)
        self.style = self._input.style  # a widget too, which the panel must close
        self.widgets = [caption, self._input, button]

    @property
    def typed(self) -> str:
        return str(self._input.value)

    def describe(self, offer: EditOffer) -> None:
        self._caption.value = str(html.load_macros().edit_caption(offer.place, offer.caution))
