"""A chart as a picture that needs no script, and reads on a light or a dark page.

The plotting area stretches with the picture's width, and the labels keep their size.
"""

from __future__ import annotations

import math
from base64 import b64encode
from typing import NamedTuple

from nbgpudiag.present.charts import Chart, Series

# The picture's size, and the edges of the plotting area within it, in pixels from the top left.
WIDTH = 440  # where no style sheet sets another
HEIGHT = 150
LEFT = 62
TOP = 8
BOTTOM = 128
AREA_PERCENT = 77  # of the picture's width: what `LEFT` leaves of the narrowest picture, which has 310 pixels
AREA_UNITS = 400  # across the plotting area, however wide it is shown
LABEL_MARGIN = 6
LABEL_DROP = 4  # from a grid line to its label's baseline, which centres the text on the line

AXIS_COLOUR = "#878d94"  # readable on light and dark themes alike
AREA_OPACITY = 0.22
MAX_TIME_INTERVALS = 5  # between labels; with more, the labels would crowd the narrowest picture
LABELLED_TIME_SHARE = 0.94  # a label nearer the axis's end would be cut off by the picture's edge


class _BinEdges(NamedTuple):
    """The sides of one bin, in the plotting area's units."""

    left: int
    right: int


def data_uri(chart: Chart) -> str:
    """The chart as the `src` of an `<img>`. It holds no text of the user's.

    An untrusted notebook drops inline SVG, but keeps an image.
    """
    encoded = b64encode(_draw(chart).encode())
    return "data:image/svg+xml;base64," + encoded.decode()


def _draw(chart: Chart) -> str:
    axes = "".join(_draw_value_axis(chart) + _draw_time_axis(chart))
    data = "".join(_draw_series(chart))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="{HEIGHT}" fill="{AXIS_COLOUR}" font-size="11" '
        f'font-family="system-ui,sans-serif"><svg x="{LEFT}" width="{AREA_PERCENT}%" overflow="visible">{axes}'
        f'<svg viewBox="0 0 {AREA_UNITS} {HEIGHT}" preserveAspectRatio="none">{data}</svg></svg></svg>'
    )


def _draw_series(chart: Chart) -> list[str]:
    shapes = []
    edges = []
    for left, right in zip(chart.left, chart.right):
        edges.append(_BinEdges(_to_x(chart, left), _to_x(chart, right)))
    floors = [0.0] * len(edges)  # the height of each bin's stack so far
    for series in chart.series:
        if series.shape == "stack":
            shapes.append(_draw_bars(chart, series, edges, floors, opacity=1))
            floors = [floor + (value or 0.0) for floor, value in zip(floors, series.values)]
            continue
        if series.shape == "area":
            shapes.append(_draw_bars(chart, series, edges, floors, opacity=AREA_OPACITY))
        shapes.append(_draw_line(chart, series, edges, floors))
    return shapes


def _to_x(chart: Chart, time: float) -> int:
    share = min(1.0, time / chart.end)
    return round(AREA_UNITS * share)


def _to_y(chart: Chart, value: float) -> int:
    share = min(1.0, value / chart.top)
    return round(BOTTOM - (BOTTOM - TOP) * share)


def _draw_value_axis(chart: Chart) -> list[str]:
    """Labelled grid lines at the bottom, the middle and the top."""
    shapes = []
    for value in (0, chart.top / 2, chart.top):
        y = _to_y(chart, value)
        label = f"{value:g} {chart.unit}".replace("1 cores", "1 core")
        shapes.append(f'<line x2="100%" y1="{y}" y2="{y}" stroke="{AXIS_COLOUR}" opacity=".3"/>')
        shapes.append(_draw_label(label, x=f"-{LABEL_MARGIN}", y=y + LABEL_DROP, anchor="end"))
    return shapes


def _draw_time_axis(chart: Chart) -> list[str]:
    interval = _choose_interval(chart.end / MAX_TIME_INTERVALS)
    last_index = int(LABELLED_TIME_SHARE * chart.end / interval)
    shapes = []
    for index in range(last_index + 1):
        time = index * interval
        label = f"{time:g} {chart.time_unit}"
        shapes.append(_draw_label(label, x=f"{time / chart.end:.1%}", y=HEIGHT - LABEL_MARGIN, anchor="middle"))
    return shapes


def _choose_interval(at_least: float) -> float:
    """The next number that is 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(at_least))
    intervals = (factor * power for factor in (1, 2, 5, 10))
    return next(interval for interval in intervals if interval >= at_least)


def _draw_label(label: str, *, x: str, y: int, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{label}</text>'


def _draw_bars(chart: Chart, series: Series, edges: list[_BinEdges], floors: list[float], *, opacity: float) -> str:
    """One path with a rectangle for each known value, standing on its bin's floor."""
    path = ""
    for (left, right), floor, value in zip(edges, floors, series.values):
        if value is None:
            continue
        bottom = _to_y(chart, floor)
        top = _to_y(chart, floor + value)
        if top != bottom:
            visible_right = max(right, left + 1)
            path += f"M{left} {bottom}V{top}H{visible_right}V{bottom}z"
    return f'<path d="{path}" fill="{series.colour}" opacity="{opacity}" shape-rendering="crispEdges"/>'


def _draw_line(chart: Chart, series: Series, edges: list[_BinEdges], floors: list[float]) -> str:
    """A stepped line, with a break where a value is unknown."""
    path = ""
    continues = False
    for (left, right), floor, value in zip(edges, floors, series.values):
        if value is None:
            continues = False
            continue
        y = _to_y(chart, floor + value)
        if continues:
            path += f"V{y}H{right}"
        else:
            path += f"M{left} {y}H{right}"
        continues = True
    dashes = ' stroke-dasharray="5 3"' if series.shape == "dashes" else ""
    stroke = f'stroke="{series.colour}" stroke-width="1.8" vector-effect="non-scaling-stroke"{dashes}'
    return f'<path d="{path}" fill="none" {stroke}/>'
