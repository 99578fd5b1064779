"""The collapsible sections of detail below the verdict.

To add a section, write a module with a `build_tables(report, sources)` and give it a line in `SECTIONS`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nbgpudiag.present.sections import (
    busiest_lines,
    data_pipeline,
    framework_split,
    machine_facts,
    model_layers,
    rank_comparison,
    time_and_energy,
    traced_kernels,
    trained_models,
)
from nbgpudiag.present.table import Table
from nbgpudiag.record.results import Report


class SectionKind(NamedTuple):
    """How to build one section. `build_tables` returns no table if the section has nothing to show."""

    title: str
    build_tables: Callable[[Report, Mapping[str, str]], list[Table]]
    prominent: bool  # open at first, and in the text report too
    in_text: bool = False  # in the text report although it is not prominent


SECTIONS = (
    SectionKind("Lines", busiest_lines.build_tables, prominent=False),
    SectionKind("Framework", framework_split.build_tables, prominent=False),
    SectionKind("Data pipeline", data_pipeline.build_tables, prominent=False),
    SectionKind("Models", trained_models.build_tables, prominent=False, in_text=True),
    SectionKind("Layers", model_layers.build_tables, prominent=True),
    SectionKind("Kernels", traced_kernels.build_tables, prominent=True),
    SectionKind("Ranks", rank_comparison.build_tables, prominent=True),
    SectionKind("Time and energy", time_and_energy.build_tables, prominent=False, in_text=True),
    SectionKind("Machine", machine_facts.build_tables, prominent=False),
)


@dataclass(frozen=True)
class Section:
    """One section of one report."""

    title: str
    tables: list[Table]
    prominent: bool
    in_text: bool = False


def build_sections(report: Report, sources: Mapping[str, str] | None = None) -> list[Section]:
    """Build the sections that have something to show. `sources` maps a cell's name to its code."""
    sections = []
    for kind in SECTIONS:
        tables = kind.build_tables(report, sources or {})
        if tables:
            sections.append(Section(kind.title, tables, kind.prominent, kind.prominent or kind.in_text))
    return sections
