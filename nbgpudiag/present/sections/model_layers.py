"""The Layers section: a step's time, arithmetic and memory by layer, as a tree in HTML and as a table in text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbgpudiag.present import layer_summary
from nbgpudiag.present.layer_tree import Row, build_tree, walk
from nbgpudiag.present.strings import clip_to
from nbgpudiag.present.table import Table
from nbgpudiag.record.layers import LayerProfile
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import arithmetic, duration, percent, size

NOTHING = "–"  # zero, or does not apply; an unknown figure is n/a
TEXT_SHARE = 0.01  # of the step; text cannot fold, so it leaves out smaller layers
MAX_TEXT_NAME_CHARS = 44  # leaves room for the other columns in a line of the text report


@dataclass(frozen=True)
class LayerPicture:
    """What assets/layers.html draws. Shares are of `whole_s`, the sum of all top rows."""

    models: Sequence[Row]
    outside: Sequence[Row]
    whole_s: float
    recomputes: bool

    @property
    def passes(self) -> tuple[str, ...]:
        return ("forward", "backward", "recomputed") if self.recomputes else ("forward", "backward")

    def share(self, seconds: float) -> float:
        return seconds / self.whole_s if self.whole_s else 0.0

    def split_time(self, row: Row) -> dict[str, float]:
        """The row's seconds in each of `passes`; empty for work outside the layers."""
        if not row.total:
            return {}
        return dict(zip(self.passes, (row.total.forward_s, row.total.backward_s, row.total.recompute_s)))

    def format_figures(self, row: Row) -> list[str]:
        """The row's time in each of `passes`, and then its arithmetic, weights and activations."""
        split = self.split_time(row)
        times = [duration(split[name]) if split.get(name) else NOTHING for name in self.passes]
        if not row.total:
            return [*times, NOTHING, NOTHING, NOTHING]
        amounts = (
            (row.total.flops, arithmetic),
            (row.total.parameter_bytes, size),
            (row.total.activation_bytes, size),
        )
        return times + [NOTHING if amount == 0 else show(amount) for amount, show in amounts]


@dataclass(frozen=True)
class LayerTable(Table):
    """The rows that the picture shows at first. HTML draws the picture in their place."""

    picture: LayerPicture | None = None


def build_tables(report: Report, sources: Mapping[str, str]) -> list[Table]:
    """One table; none if the layers have not been profiled."""
    profile = report.record.layers
    return [build_table(profile)] if profile else []


def build_table(profile: LayerProfile) -> LayerTable:
    """The profile's sentences, its picture, and the rows on and beside its costliest path."""
    picture = _build_picture(profile)
    shown = [row for row in walk(picture.models, only_open=True) if picture.share(row.seconds) >= TEXT_SHARE]
    rows = []
    for row in [*shown, *picture.outside]:
        share = percent(picture.share(row.seconds))
        rows.append((_name_in_text(row), share, duration(row.seconds), *picture.format_figures(row)))
    passes = [name.capitalize() for name in picture.passes]
    costliest = layer_summary.describe_costliest(picture.models, picture.outside, picture.whole_s)
    classes = layer_summary.describe_classes(profile, picture.whole_s)
    return LayerTable(
        head=(f"Layer (from {percent(TEXT_SHARE)})", "Share", "Time", *passes, "Arithmetic", "Weights", "Activations"),
        rows=rows,
        note=layer_summary.describe_method(profile),
        lead=(f"{costliest} {classes}".rstrip(), layer_summary.describe_use(profile)),
        picture=picture,
    )


def _build_picture(profile: LayerProfile) -> LayerPicture:
    models = build_tree(profile)
    outside = [
        Row("the loss", "with its gradients", profile.loss_s),
        Row("the optimizer", "updating weights", profile.optimizer_s),
        Row("the rest of the loop", "such as loading", profile.other_s),
    ]
    whole_s = sum(row.seconds for row in [*models, *outside])
    return LayerPicture(models, outside, whole_s, recomputes=any(layer.recompute_s for layer in profile.layers))


def _name_in_text(row: Row) -> str:
    indent = "  " * row.depth
    remarks = ", ".join([row.kind, *row.marks])
    return f"{indent}{clip_to(row.label, MAX_TEXT_NAME_CHARS)} ({clip_to(remarks, MAX_TEXT_NAME_CHARS)})"
