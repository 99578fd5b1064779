"""The report as HTML, whole or in the parts that the live panel updates. Jinja escapes all that the user wrote."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from nbgpudiag.present import (
    charts,
    comparisons,
    ending,
    figures,
    memory_bar,
    phases,
    strings,
    summary,
    svg,
    text,
    what_ifs,
)
from nbgpudiag.present.sections import Section, build_sections
from nbgpudiag.present.sections.model_layers import LayerTable
from nbgpudiag.present.table import Bar, Code, Table
from nbgpudiag.record import units
from nbgpudiag.record.comparison import RunChange
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report

ASSETS = Path(__file__).with_name("assets")
MAX_BUNDLE_BYTES = 80_000  # the notebook's own indentation then leaves a saved report under 100 KB
# A static view from the middle of a run may be the last that the notebook gets.
SNAPSHOT = (
    "This is a snapshot from before the cell's end. If it no longer changes, the kernel has ended or the page was "
    "reloaded. Run the cell again, or `%gpudiag` in another cell if the kernel still has the run."
)


@cache
def load_macros(file_name: str = "report.html") -> Any:
    """Load the macros of a template in assets/, as the functions of one object."""
    return _create_environment().get_template(file_name).module


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(ASSETS),
        autoescape=True,
        finalize=_clip_unless_markup,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        SNAPSHOT=SNAPSHOT,
        charts=charts,
        comparisons=comparisons,
        describe_snapshot=_describe_snapshot,
        ending=ending,
        figures=figures,
        load_style=load_style,
        memory_bar=memory_bar,
        phases=phases,
        strings=strings,
        summary=summary,
        svg=svg,
        units=units,
        what_ifs=what_ifs,
    )
    environment.tests.update(
        bar=lambda cell: isinstance(cell, Bar),
        code=lambda cell: isinstance(cell, Code),
        layers=lambda table: isinstance(table, LayerTable) and table.picture is not None,
    )
    return environment


def _clip_unless_markup(value: object) -> object:
    """Applied to every value that the template prints."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return strings.clip(value)
    return value


@cache
def load_style(file_name: str) -> Markup:
    """Load a style sheet from assets/, as a `<style>` element on one line and without comments."""
    sheet = (ASSETS / file_name).read_text("utf-8")
    rules = re.sub(r"/\*.*?\*/", "", sheet, flags=re.DOTALL)
    one_line = " ".join(rules.split())
    return Markup(f"<style>{one_line}</style>")


def page(report: Report) -> str:
    """The report as one self-contained page."""
    body = _render_static_view(report, build_sections(report))
    return str(load_macros().page(report.findings[0].title, body))


def render_comparison(change: RunChange) -> str:
    """A comparison by itself, as a notebook shows it."""
    return str(load_style("report.css") + load_macros().comparison_view(change))


def comparison_page(change: RunChange) -> str:
    """A comparison as one self-contained page."""
    return str(load_macros().page(comparisons.describe(change), Markup(render_comparison(change))))


def _render_static_view(report: Report, sections: Sequence[Section], panel_id: str = "", revision: int = 0) -> Markup:
    view = load_macros("static_view.html").static_view(report, sections, panel_id, revision)
    return Markup(load_style("report.css") + load_style("static_view.css") + view)


def _render_static_text(report: Report) -> str:
    record = report.record
    rendered = text.render(report) if report.findings else "Measuring…"
    if record.outcome != "running":
        return rendered
    rendered = rendered.replace(summary.describe_status(record), _describe_snapshot(record), 1)
    return f"{SNAPSHOT}\n\n{rendered}"


def _describe_snapshot(record: Record) -> str:
    """In place of the status "Running", which a saved report would claim for ever."""
    return f"Snapshot after {units.duration(record.wall_s)}"


def bundle(report: Report, sections: Sequence[Section], panel_id: str, revision: int = 0) -> dict[str, str]:
    """The static view as a MIME bundle, which a notebook saves. It has no script, and is cut to `MAX_BUNDLE_BYTES`.

    The live panel with the same `panel_id` hides it, and tells by its `revision` whether it is up to date.
    """
    forms: dict[str, str] = {}
    for shown_report, shown_sections in _shorten_stepwise(report, sections):
        forms = {
            "text/html": str(_render_static_view(shown_report, shown_sections, panel_id, revision)),
            "text/plain": _render_static_text(shown_report),
        }
        saved = json.dumps(forms, ensure_ascii=False).encode()
        if len(saved) <= MAX_BUNDLE_BYTES:
            break
    return forms


def _shorten_stepwise(report: Report, sections: Sequence[Section]) -> Iterator[tuple[Report, Sequence[Section]]]:
    """Yield the whole report, and then ever shorter ones.

    The picture of the layers first gives way to its table. Then the sections go, then the earliest experiments,
    then the lesser findings and the earlier notes, and last the latest note.
    """
    report = replace(report, experiments=what_ifs.select_latest(report.experiments))
    yield report, sections
    if report.record.layers:
        sections = [replace(section, tables=list(map(_drop_picture, section.tables))) for section in sections]
        yield report, sections
    while sections:
        sections = sections[1:]
        yield report, sections
    while len(report.experiments) > 1:
        report = replace(report, experiments=report.experiments[1:])
        yield report, sections
    record = replace(report.record, notes=report.record.notes[-1:])
    report = replace(report, record=record, findings=report.findings[:1])
    yield report, sections
    yield replace(report, record=replace(record, notes=())), sections


def _drop_picture(table: Table) -> Table:
    return replace(table, picture=None) if isinstance(table, LayerTable) else table


def render_chart_data(record: Record) -> str:
    """The charts' data as JSON, in the hidden element that assets/panel.js reads.

    Each update holds all of the data, so that a view which opens late shows the same as an early one.
    """
    data = json.dumps(charts.build_charts(record), default=vars, separators=(",", ":"))
    escaped = data.replace("<", "\\u003c").replace("&", "\\u0026")
    return f"<nbg-feed hidden>{escaped}</nbg-feed>"
