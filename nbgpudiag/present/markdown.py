"""A short report as Markdown, for a post or a ticket."""

from __future__ import annotations

import re
from collections.abc import Iterable

from nbgpudiag.present import comparisons, summary, what_ifs
from nbgpudiag.present.figures import build_figures
from nbgpudiag.present.phases import build_breakdown
from nbgpudiag.present.sections import model_layers
from nbgpudiag.present.strings import clip, split_at_backticks
from nbgpudiag.present.text import align, describe_run, join_paragraphs
from nbgpudiag.present.tokens import describe_rates
from nbgpudiag.record.comparison import RunChange
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import percent

MAX_FINDINGS = 3  # besides the verdict
MAX_NOTES = 3
LAYER_COLUMNS = 3  # the layer, its share and its time

_MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*\[\]|~$&]               # special anywhere
    | ^[#+-]                     # a heading or a list item
    | (?<![^\W_])_ | _(?![^\W_]) # an underscore at a word's edge; inside a word it is no emphasis
    """,
    re.VERBOSE,
)
_SHORTEST_FENCE = 3  # backticks


def render(report: Report) -> str:
    """A summary for a forum post or a ticket."""
    verdict = report.findings[0]
    blocks = [f"**{_escape(verdict.title)}**"]
    if location := verdict.location:
        blocks.append(_escape(f"{location}:"))
        blocks.append(_fence(location.source.strip()))
    blocks.append(_format_prose(verdict.evidence))
    blocks.append(_format_prose(verdict.advice))
    if verdict.command:
        blocks.append(_fence(verdict.command))
    blocks.append(_tabulate_phases(report.record))
    blocks += _describe_layers(report.record)
    bullets = [f"- {_format_prose(fact)}" for fact in _list_facts(report)]
    blocks.append("\n".join(bullets))
    return join_paragraphs(block for block in blocks if block) + "\n"


def render_comparison(change: RunChange) -> str:
    """A comparison by itself, for a pull request or a ticket."""
    blocks = [f"**{_escape(comparisons.describe(change))}**", *map(_escape, comparisons.explain(change))]
    for table in comparisons.list_tables(change, history=()):
        head, *rows = [f"| {' | '.join(_escape(str(cell)) for cell in row)} |" for row in (table.head, *table.rows)]
        blocks.append("\n".join([head, "|---" * len(table.head) + "|", *rows]))
    return join_paragraphs(blocks) + "\n"


def _tabulate_phases(record: Record) -> str:
    parts = build_breakdown(record).parts
    if not parts:
        return ""
    lines = ["| Phase | Share | Time |", "|---|--:|--:|"]
    for part in parts:
        lines.append(f"| {part.phase} | {percent(part.share)} | {part.time} |")
    return "\n".join(lines)


def _describe_layers(record: Record) -> list[str]:
    if not record.layers:
        return []
    table = model_layers.build_table(record.layers)
    sentences = [_format_prose(sentence) for sentence in table.lead]
    rows = [row[:LAYER_COLUMNS] for row in (table.head, *table.rows)]
    lines = [" ".join(clip(line).splitlines()).rstrip() for line in align(rows)]
    return [*sentences, _fence_lines(lines)]


def _list_facts(report: Report) -> list[str]:
    record = report.record
    early_end = summary.describe_early_end(report) or ""
    facts = [
        f"{describe_run(record)} {early_end}",
        ", ".join(map(str, build_figures(record))),
    ]
    if rates := describe_rates(record):
        facts.append(rates)
    if report.since_last:
        facts.append(comparisons.describe(report.since_last))
    if idle_gpus := summary.describe_idle_gpus(record):
        facts.append(idle_gpus)
    other_findings = report.findings[1:]
    for finding in other_findings[:MAX_FINDINGS]:
        facts.append(f"Also: {finding.title}")
    for experiment in what_ifs.select_latest(report.experiments):
        changes = what_ifs.describe_changes(experiment)
        facts.append(f"Tried {changes}: {what_ifs.describe_outcome(experiment)}")
    for note in record.notes[:MAX_NOTES]:
        facts.append(f"Note: {note}")
    credit = "Measured with nbgpudiag"
    if software := summary.describe_software(record):
        credit += f" ({software})"
    facts.append(credit)
    return facts


def _escape(text: str) -> str:
    """Make one line that Markdown shows as it is."""
    return _escape_syntax(" ".join(clip(text).split()))


def _format_prose(sentence: str) -> str:
    """Make one line, in which only what is in backticks is set as code."""
    pieces = []
    for fragment in split_at_backticks(sentence.strip()):
        text = re.sub(r"\s+", " ", fragment.text)
        if fragment.is_code and "<" not in text:  # some forums read HTML even there
            pieces.append(f"`{text}`")
        else:
            pieces.append(_escape_syntax(text))
    return "".join(pieces)


def _escape_syntax(text: str) -> str:
    escaped = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)
    return escaped.replace("<", "&lt;").replace(">", "&gt;")


def _fence(code: str) -> str:
    return _fence_lines([clip(code)])


def _fence_lines(lines: Iterable[str]) -> str:
    """Make a code block whose fence is longer than any run of backticks in the code."""
    code = "\n".join(lines)
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(_SHORTEST_FENCE, longest_run + 1)
    return f"{fence}\n{code}\n{fence}"
