"""The report as plain text. Each `_format` function returns a list of lines."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence

from nbgpudiag.present import comparisons, summary, what_ifs
from nbgpudiag.present.ending import warn_of_job
from nbgpudiag.present.figures import build_figures
from nbgpudiag.present.memory_bar import build_bar, format_bar
from nbgpudiag.present.phases import build_breakdown
from nbgpudiag.present.sections import Section, build_sections
from nbgpudiag.present.sections.busiest_lines import find_busiest
from nbgpudiag.present.strings import clip
from nbgpudiag.present.table import Table
from nbgpudiag.present.tokens import describe_rates
from nbgpudiag.record.comparison import PastRun, RunChange
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Experiment, Finding, Report
from nbgpudiag.record.units import duration, percent

# Widths in characters, for a notebook's output area or a wide terminal.
LINE_WIDTH = 110
BAR_WIDTH = 30
CODE_WIDTH = 80
SHARE_WIDTH = len("100 %")
TIME_WIDTH = len("0.12 ms")
# Text cannot collapse its detail, so it shows less than HTML does.
MAX_BUSIEST_LINES = 5

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


class _Code(str):
    """A line that the user will paste, so that it is neither indented nor cut."""

    __slots__ = ()


def render(report: Report) -> str:
    """The report as plain text, safe to print in a terminal."""
    record = report.record
    verdict, *other_findings = report.findings
    memory = format_bar(build_bar(record.memory)) if record.memory and record.memory.owners else []
    ran_out = record.memory is not None and record.memory.moment == "failure"
    blocks = [
        _format_finding(verdict),
        memory if ran_out else [],
        _wrap(warn_of_job(report)),
        _format_overview(report),
        _format_breakdown(record),
        _format_comparison(report.since_last, report.history) if report.since_last else [],
        [] if ran_out else memory,
        _format_experiments(what_ifs.select_latest(report.experiments)),
        _format_other_findings(other_findings),
        _format_busiest_lines(record),
    ]
    for section in build_sections(report):
        if section.in_text:
            blocks.append(_format_section(section))
    blocks.append(_format_notes(record))
    return _join_blocks(blocks)


def render_experiment(experiment: Experiment) -> str:
    """One experiment as the report would show it."""
    return _join_blocks([_format_experiments([experiment])])


def render_comparison(change: RunChange) -> str:
    """A comparison by itself as plain text, safe to print in a terminal."""
    return _join_blocks([_format_comparison(change, history=())])


def _join_blocks(blocks: Iterable[list[str]]) -> str:
    paragraphs = []
    for block in blocks:
        if block:
            lines = [line if isinstance(line, _Code) else clip(line).rstrip() for line in block]
            paragraphs.append("\n".join(lines))
    return join_paragraphs(paragraphs)


def join_paragraphs(paragraphs: Iterable[str]) -> str:
    """Join with blank lines, and replace the control characters that a terminal would obey."""
    return _CONTROL_CHARACTER.sub("�", "\n\n".join(paragraphs))


def _format_finding(finding: Finding) -> list[str]:
    body = []
    if location := finding.location:
        body.append(f"{location}:  {location.source.strip()}")
    body += _wrap(finding.evidence, finding.advice)
    if finding.command:
        body += _indent(finding.command.splitlines())
    return [finding.title, *_indent(body)]


def describe_run(record: Record) -> str:
    """Such as "Finished in 20 s, 200 steps (Tesla P100, 8 CPU cores)", with a full stop."""
    return f"{summary.describe_status(record)} ({summary.describe_hardware(record)})."


def _format_overview(report: Report) -> list[str]:
    record = report.record
    figures = "   ".join(map(str, build_figures(record)))
    return _wrap(describe_run(record), summary.describe_early_end(report), figures, describe_rates(record))


def _format_breakdown(record: Record) -> list[str]:
    breakdown = build_breakdown(record)
    rows = []
    for part in breakdown.parts:
        share = percent(part.share).rjust(SHARE_WIDTH)
        time = part.time.rjust(TIME_WIDTH)
        bar = "█" * round(part.share * BAR_WIDTH)
        rows.append((part.phase, share, time, bar))
    return _under_title(breakdown.title, align(rows) + _wrap(breakdown.remainder))


def _format_comparison(change: RunChange, history: Sequence[PastRun]) -> list[str]:
    lines = _wrap(*comparisons.explain(change))
    for table in comparisons.list_tables(change, history):
        lines += ["", *align([table.head, *table.rows])]
    return _under_title(comparisons.describe(change), lines)


def _format_experiments(experiments: Iterable[Experiment]) -> list[str]:
    lines = []
    for experiment in experiments:
        changes = what_ifs.describe_changes(experiment)
        outcome = what_ifs.describe_outcome(experiment)
        throughput = what_ifs.compare_throughput(experiment)
        lines.append(f"{changes}:  {outcome}   {throughput}")
        lines += _indent(_explain_experiment(experiment))
    return _under_title("What if", lines)


def _explain_experiment(experiment: Experiment) -> list[str]:
    lines = _wrap(experiment.reason)
    if experiment.verdict not in what_ifs.VERDICTS_WITH_CODE:
        return lines
    if experiment.after and experiment.after.bottleneck:
        lines += _wrap(f"With the change: {experiment.after.bottleneck}")
    for block in what_ifs.list_code(experiment):
        lines += _wrap(block.heading)
        if block.code is not None:
            lines += map(_Code, block.code.split("\n"))
    lines += _wrap(what_ifs.describe_check(experiment))
    if experiment.accumulation:
        lines += _wrap(what_ifs.ACCUMULATION_HEADING)
        lines += map(_Code, experiment.accumulation.split("\n"))
    return lines


def _format_other_findings(findings: Iterable[Finding]) -> list[str]:
    lines = []
    for finding in findings:
        lines += _format_finding(finding)
    return _under_title("Other findings", lines)


def _format_busiest_lines(record: Record) -> list[str]:
    in_main = [sample for sample in record.samples if not sample.worker]
    rows = []
    for line in find_busiest(in_main, MAX_BUSIEST_LINES):
        time = duration(line.seconds).rjust(TIME_WIDTH)
        code = line.location.source.strip()
        rows.append((time, line.location, code[:CODE_WIDTH]))
    return _under_title("Lines", align(rows))


def _format_section(section: Section) -> list[str]:
    lines = []
    for table in section.tables:
        lines += _format_table(table)
    return _under_title(section.title, lines)


def _format_table(table: Table) -> list[str]:
    rows = list(table.rows)
    if rows and table.head:
        rows.insert(0, table.head)
    return _wrap(table.title, *table.lead) + _indent(align(rows)) + _wrap(table.note)


def _format_notes(record: Record) -> list[str]:
    notes = [f"Note: {note}" for note in record.notes]
    return _wrap(summary.describe_idle_gpus(record), *notes, summary.describe_overhead(record))


def _wrap(*sentences: str | None) -> list[str]:
    """Wrap each sentence that is present. Long words stay whole, as they are paths that someone will copy."""
    lines = []
    for sentence in sentences:
        if sentence:
            lines += textwrap.wrap(clip(sentence), LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
    return lines


def _indent(lines: Iterable[str]) -> list[str]:
    return [line if isinstance(line, _Code) else "  " + line for line in lines]


def _under_title(title: str, lines: list[str]) -> list[str]:
    """Indent the lines under a title; with no lines, leave out the title too."""
    if not lines:
        return []
    return [title, *_indent(lines)]


def align(rows: Iterable[Iterable[object]]) -> list[str]:
    """Pad the cells so that they stand in columns."""
    texts = []
    for row in rows:
        texts.append([str(cell)[:LINE_WIDTH] for cell in row])
    widths = [max(map(len, column)) for column in zip(*texts)]
    lines = []
    for cells in texts:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths)]
        lines.append("  ".join(padded))
    return lines
