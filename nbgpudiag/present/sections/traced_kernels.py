"""The Kernels section: the GPU's kernels, copies and idle gaps in a `torch.profiler` trace."""

from __future__ import annotations

import re
from collections.abc import Mapping

from nbgpudiag.diagnose.precision_advice import mixed_precision
from nbgpudiag.present.phases import MEANINGS
from nbgpudiag.present.strings import clip_to
from nbgpudiag.present.table import Bar, Code, NamedValues, Row, Table
from nbgpudiag.record.kernels import Copies, Gap, Kernels
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import UNKNOWN, counted, duration, number, size

MAX_KERNELS = 10  # `run.kernels` has them all
MAX_NAME_CHARS = 46  # leaves room for the other columns in a line of the text report

# The template argument that says what a generic kernel computes, such as `MulFunctor`.
_FUNCTOR = re.compile(r"<.*?\b(\w*Functor\w*|(?!gpu_)\w+_kernel\w*|cutlass_\w+)")


def build_tables(report: Report, sources: Mapping[str, str]) -> list[Table]:
    """The trace's tables that have rows; none if no step has been traced."""
    kernels = report.record.kernels
    if not kernels:
        return []
    if kernels.missing:
        tables = [Table(note=kernels.missing)]
        if kernels.operators:
            tables.append(_operators_table(kernels))
        return tables
    tables = [
        _overview_table(kernels),
        _top_kernels_table(kernels, can_export=not report.record.from_trace),
        _copies_table(kernels),
        _gaps_table(kernels),
    ]
    return [table for table in tables if table.rows]


def short_name(kernel: str) -> str:
    """A C++ signature without its types, but with the functor that tells one element-wise kernel from another."""
    signature = kernel.replace("(anonymous namespace)::", "").removeprefix("void ")
    qualified_name = re.split("[<(]", signature)[0]
    name = qualified_name.split("::")[-1] or signature
    if functor := _FUNCTOR.search(signature):
        name = name.removeprefix("vectorized_").removeprefix("unrolled_")
        name += f"<{functor[1]}>"
    return clip_to(name, MAX_NAME_CHARS)


def _operators_table(kernels: Kernels) -> Table:
    """All that a trace without kernels can show."""
    rows = []
    for operator in kernels.operators:
        time = _time_bar(operator.seconds, kernels.window_s)
        rows.append((Code(operator.name), number(operator.count), time))
    title = f"Operators, by the host's clock ({_describe_window(kernels)})"
    return Table(title, ("Operator", "Calls", "Time"), rows)


def _overview_table(kernels: Kernels) -> Table:
    launches = _per_step(kernels.count or 0, kernels)
    facts: NamedValues = {
        "A kernel ran": _time_bar(kernels.busy_s or 0.0, kernels.window_s),
        f"Kernels {_name_period(kernels)}": number(launches),
        "Median kernel": duration(kernels.median_s),
    }
    precision = mixed_precision(kernels)
    note = precision.reason if precision else ""
    return Table.from_facts(f"The GPU during {_describe_window(kernels)}", facts, note)


def _top_kernels_table(kernels: Kernels, *, can_export: bool) -> Table:
    whole_s = kernels.kernel_s
    rows = []
    for kernel in kernels.by_name[:MAX_KERNELS]:
        operator = kernel.operator or UNKNOWN
        row = (
            Code(short_name(kernel.name)),
            Code(operator.removeprefix("aten::").removeprefix("cudnn_")),
            number(_per_step(kernel.count, kernels)),
            _time_bar(kernel.seconds, whole_s),
        )
        rows.append(row)
    note = "run.kernels has them all."
    if can_export:
        note += ' After a trace, run.save_trace("trace.json") writes it out for Perfetto.'
    head = ("Kernel", "Launched by", f"Calls {_name_period(kernels)}", "Time")
    return Table("Top kernels", head, rows, note)


def _copies_table(kernels: Kernels) -> Table:
    rows = [_copies_row(copies, kernels) for copies in kernels.copies]
    head = ("Kind", "Copies", "Size", "Time", "Rate")
    return Table(f"Copies {_name_period(kernels)}", head, rows)


def _copies_row(copies: Copies, kernels: Kernels) -> Row:
    direction = "to" if copies.to_card else "from"
    memory = "pinned" if copies.pinned else "pageable"
    rate = UNKNOWN
    if copies.seconds:
        rate = f"{size(copies.bytes / copies.seconds)}/s"
    return (
        f"{direction} the GPU, {memory}",
        number(_per_step(copies.count, kernels)),
        size(_per_step(copies.bytes, kernels)),
        duration(_per_step(copies.seconds, kernels)),
        rate,
    )


def _gaps_table(kernels: Kernels) -> Table:
    rows = []
    for gap in kernels.gaps:
        longest_s = kernels.gaps[0].seconds or 1.0
        length = Bar(duration(gap.seconds), {gap.phase: gap.seconds / longest_s})
        rows.append((duration(gap.start_s), length, _describe_host_work(gap)))
    return Table("Longest idle gaps", ("At", "Length", "What the host did"), rows)


def _describe_host_work(gap: Gap) -> str:
    work = f"{gap.phase}: {MEANINGS.get(gap.phase, UNKNOWN)}"
    if gap.operator:
        work += f", in {gap.operator}"
    return work


def _describe_window(kernels: Kernels) -> str:
    if not kernels.steps:
        return "the trace"
    return f"{counted(kernels.steps, 'step')} in {duration(kernels.window_s)}"


def _per_step(amount: float, kernels: Kernels) -> float:
    """The amount a step, or the whole amount in a trace without steps."""
    return amount / (kernels.steps or 1)


def _name_period(kernels: Kernels) -> str:
    """The words for what `_per_step` returns."""
    return "a step" if kernels.steps else "in all"


def _time_bar(seconds: float, whole_s: float) -> Bar:
    return Bar.from_seconds({"kernel": seconds}, whole_s)
