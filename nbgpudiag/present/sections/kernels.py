"""The Kernels fold."""

from __future__ import annotations

import re

from nbgpudiag.diagnose.kernels import mixed_precision
from nbgpudiag.present.summary import MEANINGS
from nbgpudiag.present.tables import Bar, Code, Table
from nbgpudiag.record.kernels import Gap, Kernels
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import UNKNOWN, counted, duration, number, percent, size

MOST_KERNELS = 10
NAME_CHARS = 46
_EXPORT = ' After a trace, run.save_trace("trace.json") writes it out for Perfetto.'


def tables(report: Report) -> list[Table]:
    if not (kernels := report.record.kernels):
        return []
    traced = f"{counted(kernels.steps, 'step')} in {duration(kernels.window_s)}" if kernels.steps else "the trace"
    if kernels.missing:
        rows = [(Code(op.name), number(op.count), _bar(op.seconds, kernels.window_s)) for op in kernels.operators]
        operators = Table(f"Operators, by the host's clock ({traced})", ("Operator", "Calls", "Time"), rows)
        return [Table(note=kernels.missing)] + [operators] * bool(rows)
    per, each = kernels.steps or 1, "a step" if kernels.steps else "in all"
    facts: list[tuple[str, str | Bar]] = [
        ("A kernel ran", _bar(kernels.busy_s or 0.0, kernels.window_s)),
        (f"Kernels {each}", number((kernels.count or 0) / per)),
        ("Median kernel", duration(kernels.median_s)),
    ]
    whole_s = kernels.kernel_s
    top = [
        (Code(short_name(k.name)), Code(_operator(k.operator)), number(k.count / per), _bar(k.seconds, whole_s))
        for k in kernels.by_name[:MOST_KERNELS]
    ]
    copies = [
        (
            f"{'to' if kind.to_card else 'from'} the GPU, {'pinned' if kind.pinned else 'pageable'}",
            number(kind.count / per),
            size(kind.bytes / per),
            duration(kind.seconds / per),
            f"{size(kind.bytes / kind.seconds)}/s" if kind.seconds else UNKNOWN,
        )
        for kind in kernels.copies
    ]
    gaps = [(duration(gap.start_s), _gap_bar(gap, kernels), _host(gap)) for gap in kernels.gaps]
    precision = mixed_precision(kernels)
    note = "run.kernels has them all." + _EXPORT * (not report.record.from_trace)
    every = [
        Table(f"The GPU during {traced}", rows=facts, note=precision.reason if precision else ""),
        Table("Top kernels", ("Kernel", "Launched by", f"Calls {each}", "Time"), top, note),
        Table(f"Copies {each}", ("Kind", "Copies", "Size", "Time", "Rate"), copies),
        Table("Longest idle gaps", ("At", "Length", "What the host did"), gaps),
    ]
    return [table for table in every if table.rows]


def short_name(kernel: str) -> str:
    """A C++ signature without its types, but with the functor that tells one element-wise kernel from another."""
    plain = kernel.replace("(anonymous namespace)::", "").removeprefix("void ")
    name = re.split("[<(]", plain)[0].rpartition("::")[2] or plain
    if inner := re.search(r"<.*?\b(\w*Functor\w*|(?!gpu_)\w+_kernel\w*|cutlass_\w+)", plain):
        name = f"{name.removeprefix('vectorized_').removeprefix('unrolled_')}<{inner[1]}>"
    return name if len(name) <= NAME_CHARS else name[: NAME_CHARS - 1] + "…"


def _operator(name: str | None) -> str:
    return (name or UNKNOWN).removeprefix("aten::").removeprefix("cudnn_")


def _bar(seconds: float, whole_s: float) -> Bar:
    share = seconds / whole_s if whole_s else 0.0
    return Bar(f"{duration(seconds)} · {percent(share)}", {"kernel": min(1.0, share)})


def _gap_bar(gap: Gap, kernels: Kernels) -> Bar:
    return Bar(duration(gap.seconds), {gap.phase: gap.seconds / (kernels.gaps[0].seconds or 1.0)})


def _host(gap: Gap) -> str:
    return f"{gap.phase}: {MEANINGS.get(gap.phase, UNKNOWN)}" + (f", in {gap.operator}" if gap.operator else "")
