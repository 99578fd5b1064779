"""`Comparison`, the public interface to how the speed changed between two runs."""

from __future__ import annotations

from dataclasses import astuple
from typing import TYPE_CHECKING

from nbgpudiag.record.comparison import ComparisonVerdict, RunChange

if TYPE_CHECKING:
    import pandas as pd


class Comparison:
    """Two runs held against each other. It keeps neither of them."""

    def __init__(self, change: RunChange) -> None:
        self.change = change

    @property
    def verdict(self) -> ComparisonVerdict:
        """`faster`, `slower`, `no-difference`, `undecided`, or `refused` if the runs cannot be compared."""
        return self.change.verdict

    @property
    def speedup(self) -> float | None:
        """The later run's samples per second, divided by the earlier one's."""
        return self.change.speedup

    @property
    def low(self) -> float | None:
        """The lower end of the interval of `speedup`."""
        return self.change.low

    @property
    def high(self) -> float | None:
        """The upper end of the interval of `speedup`."""
        return self.change.high

    @property
    def reason(self) -> str | None:
        """Why the runs cannot be compared, or what to know about the result."""
        return " ".join(self.change.remarks) or None

    @property
    def phases(self) -> pd.DataFrame:
        """A row for each phase, with `before_s`, `after_s` and `change_s` for one `attrs["unit"]`: sample or step."""
        import pandas as pd

        sides = {"before_s": self.change.before, "after_s": self.change.after}
        table = pd.DataFrame({name: side.phases if side else {} for name, side in sides.items()}, dtype=float)
        table["change_s"] = table["after_s"] - table["before_s"]
        table.index.name = "phase"
        table.attrs["unit"] = self.change.unit
        return table

    @property
    def differences(self) -> pd.DataFrame:
        """A row for each other thing that differs, such as the GPU or the batch size, with `before` and `after`."""
        import pandas as pd

        rows = [astuple(difference) for difference in self.change.differences]
        return pd.DataFrame(rows, columns=["what", "before", "after"]).set_index("what")

    def to_html(self) -> str:
        """Return the comparison as one self-contained page."""
        from nbgpudiag.present import html

        return html.comparison_page(self.change)

    def to_markdown(self) -> str:
        """Return the comparison as Markdown, for a pull request or a ticket."""
        from nbgpudiag.present import markdown

        return markdown.render_comparison(self.change)

    def _repr_html_(self) -> str:
        from nbgpudiag.present import html

        return html.render_comparison(self.change)

    def __str__(self) -> str:
        from nbgpudiag.present import text

        return text.render_comparison(self.change)

    def __repr__(self) -> str:
        from nbgpudiag.present import comparisons

        refusal = f". {self.reason}" if self.verdict == "refused" else ""
        return f"<Comparison: {comparisons.describe(self.change)}{refusal}>"
