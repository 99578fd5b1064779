"""The report as plain text, and a shorter one as Markdown."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator

from nbgpudiag.present import summary
from nbgpudiag.present.sections.details import busiest_lines, folds
from nbgpudiag.present.tables import Table
from nbgpudiag.record.results import Experiment, Finding, Report
from nbgpudiag.record.units import duration, percent

WIDTH = 110
BAR_WIDTH = 30
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these


def render(report: Report) -> str:
    record, (first, *others) = report.record, report.findings
    parts = summary.breakdown(record)
    phases = [
        (p.phase, percent(p.share).rjust(5), p.time.rjust(7), "█" * round(p.share * BAR_WIDTH)) for p in parts.parts
    ]
    lines = [
        (duration(sum(seconds.values())).rjust(7), str(at), at.source.strip()[:80])
        for at, seconds in busiest_lines((sample for sample in record.samples if not sample.worker), 5).items()
    ]
    figures = "   ".join(f"{figure.value} {figure.name}" for figure in summary.figures(record))
    sections = [
        _finding(first),
        _prose(f"{summary.status(record)} ({summary.hardware(record)}).", summary.ending(record), figures),
        _section(parts.title, [*_columns(phases), *_prose(parts.rest)]),
        _section("What if", (line for e in report.experiments[-summary.MOST_EXPERIMENTS :] for line in _experiment(e))),
        _section("Other findings", (line for finding in others for line in _finding(finding))),
        _section("Lines", _columns(lines)),
        *(_section(f.title, (line for t in f.tables for line in _table(t))) for f in folds(report) if f.prominent),
        _prose(summary.idle_cards(record), *(f"Note: {note}" for note in record.notes), summary.overhead(record)),
    ]
    text = "\n\n".join("\n".join(summary.clip(line).rstrip() for line in section) for section in sections if section)
    return _CONTROL.sub("�", text)


def _prose(*sentences: str | None) -> list[str]:
    """Long words stay whole, as they are paths that someone will copy."""
    return [
        line
        for sentence in sentences
        for line in textwrap.wrap(summary.clip(sentence or ""), WIDTH, break_long_words=False, break_on_hyphens=False)
    ]


def _indent(lines: Iterable[str]) -> list[str]:
    return ["  " + line for line in lines]


def _section(title: str, lines: Iterable[str]) -> list[str]:
    body = _indent(lines)
    return [title, *body] if body else []


def _columns(rows: Iterable[Iterable[object]]) -> list[str]:
    cells = [[str(cell)[:WIDTH] for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)) for row in cells]


def _table(table: Table) -> list[str]:
    rows = _columns([table.head, *table.rows] if table.head and table.rows else table.rows)
    return [*_prose(table.title), *_indent(rows), *_prose(table.note)]


def _finding(finding: Finding) -> list[str]:
    at = finding.location
    where = [f"{at}:  {at.source.strip()}"] if at else []
    command = _indent((finding.command or "").splitlines())
    return [finding.title, *_indent([*where, *_prose(finding.evidence, finding.advice), *command])]


def _experiment(experiment: Experiment) -> Iterator[str]:
    yield f"{summary.tried(experiment)}:  {summary.outcome(experiment)}   {summary.comparison(experiment)}"
    after = experiment.after.bottleneck if experiment.after and experiment.verdict == "faster" else None
    yield from _indent(_prose(experiment.reason, after and f"With the change: {after}"))
    if experiment.code and experiment.verdict == "faster":
        where = f" at {experiment.code_at}" if experiment.code_at else ""
        yield from _indent([f"To keep it{where}:", *_indent(experiment.code.splitlines())])


def markdown(report: Report) -> str:
    """A summary for a forum post or a ticket."""
    record, (first, *others) = report.record, report.findings
    blocks = [f"**{_plain(first.title)}**"]
    if first.location:
        blocks += [_plain(f"{first.location}:"), _fenced(first.location.source.strip())]
    figures = ", ".join(f"{figure.value} {figure.name}" for figure in summary.figures(record))
    software = ", ".join(f"{name} {version}" for name, version in record.machine.versions.items())
    facts = [
        f"{summary.status(record)} ({summary.hardware(record)}). {summary.ending(record) or ''}",
        figures,
        summary.idle_cards(record),
        *(f"Also: {finding.title}" for finding in others[:3]),
        *(f"Tried {summary.tried(e)}: {summary.outcome(e)}" for e in report.experiments[-summary.MOST_EXPERIMENTS :]),
        *(f"Note: {note}" for note in record.notes[:3]),
        f"Measured with nbgpudiag ({software})" if software else "Measured with nbgpudiag",
    ]
    blocks += [_plain(first.evidence), _plain(first.advice), _fenced(first.command) if first.command else ""]
    if parts := summary.breakdown(record).parts:
        rows = [f"| {part.phase} | {percent(part.share)} | {part.time} |" for part in parts]
        blocks.append("\n".join(["| Phase | Share | Time |", "|---|--:|--:|", *rows]))
    blocks.append("\n".join(f"- {_plain(fact)}" for fact in facts if fact))
    return _CONTROL.sub("�", "\n\n".join(filter(None, blocks))) + "\n"


def _plain(text: str) -> str:
    """One line that Markdown shows as it is. An underscore inside a word is no emphasis, and stays readable."""
    line = " ".join(summary.clip(text).split())
    line = re.sub(r"[\\`*\[\]|~$&]|^[#+-]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    return line.replace("<", "&lt;").replace(">", "&gt;")


def _fenced(code: str) -> str:
    code = summary.clip(code)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", code))])
    return f"{fence}\n{code}\n{fence}"
