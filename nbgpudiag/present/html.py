"""The report as HTML, whole or in the parts that the live panel updates. Jinja escapes all that the user wrote."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from nbgpudiag.present import charts, summary, svg, tables, text
from nbgpudiag.present.sections.details import Fold, folds
from nbgpudiag.record import units
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report

ASSETS = Path(__file__).with_name("assets")
MOST_BYTES = 80_000  # the notebook's own indentation then leaves a saved report under 100 KB


def _shown(value: object) -> object:
    return summary.clip(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def parts() -> Any:
    """The macros of assets/report.html, as functions."""
    environment = Environment(
        loader=FileSystemLoader(ASSETS),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(summary=summary, charts=charts, svg=svg, units=units)
    environment.tests.update(bar=lambda x: isinstance(x, tables.Bar), code=lambda x: isinstance(x, tables.Code))
    return environment.get_template("report.html").module


@cache
def style(name: str) -> Markup:
    return Markup(f"<style>{' '.join((ASSETS / name).read_text('utf-8').split())}</style>")


def _static(report: Report, details: Sequence[Fold], token: str = "") -> Markup:
    return Markup(style("report.css") + parts().static(report, details, token))


def page(report: Report) -> str:
    return str(parts().page(report, _static(report, folds(report))))


def bundle(report: Report, details: Sequence[Fold], token: str) -> dict[str, str]:
    """The report as a notebook saves it, with no script. A live panel with the same `token` hides it.

    One that would be too large loses its folds, and then its earliest results and its lesser findings and notes.
    """
    report = replace(report, experiments=report.experiments[-summary.MOST_EXPERIMENTS :])
    while True:
        plain = text.render(report) if report.findings else "Measuring…"
        forms = {"text/html": str(_static(report, details, token)), "text/plain": plain}
        if len(json.dumps(forms, ensure_ascii=False).encode()) <= MOST_BYTES:
            return forms
        if details:
            details = details[1:]
        elif report.experiments[1:]:
            report = replace(report, experiments=report.experiments[1:])
        elif report.findings[1:] or report.record.notes[1:]:
            record = replace(report.record, notes=report.record.notes[-1:])
            report = replace(report, record=record, findings=report.findings[:1])
        else:
            return forms


def feed(record: Record) -> str:
    """The charts' whole window of data, so that a view which opens late is as right as an early one."""
    data = json.dumps(charts.charts(record), default=vars, separators=(",", ":"))
    return "<nbg-feed hidden>" + data.replace("<", "\\u003c").replace("&", "\\u0026") + "</nbg-feed>"


def script() -> str:
    """BokehJS from the installed package, kept apart from any `window.Bokeh` of the user's, and our use of it.

    The charts are built in the browser, so the kernel never pays for importing Bokeh.
    """
    package = find_spec("bokeh")
    if not (package and package.origin):
        raise ModuleNotFoundError("No module named 'bokeh'")
    folder = Path(package.origin).parent / "server" / "static" / "js"
    files = [folder / "bokeh.min.js", folder / "bokeh-api.min.js", ASSETS / "panel.js"]
    code = "\n;".join(file.read_text("utf-8") for file in files)
    return f'if (!customElements.get("nbg-charts")) (function () {{\n{code}\n}}).call({{}});'
