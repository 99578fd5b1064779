"""The section on the time of an epoch and of the whole run, and on the energy that the GPUs draw."""

from __future__ import annotations

from collections.abc import Mapping

from nbgpudiag.diagnose.time_forecast import forecast
from nbgpudiag.present.ending import describe_total
from nbgpudiag.present.table import NamedValues, Table
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import duration, energy


def build_tables(report: Report, sources: Mapping[str, str]) -> list[Table]:
    """One table, unless there is neither an epoch's time, a forecast nor a reading of energy."""
    expected = forecast(report.record)
    is_forecast = report.record.outcome != "finished"
    facts: NamedValues = {}
    notes = []
    if expected.epoch_s:
        facts["An epoch"] = duration(expected.epoch_s)
    if is_forecast and expected.total_s:
        facts["The whole run"] = describe_total(expected)
        notes.append("The forecast assumes that the speed stays as it is.")
    if is_forecast and expected.epoch_s and not expected.has_seen_epoch_end:
        notes.append("No epoch has ended, so its evaluation and checkpoint are not measured yet.")
    if expected.energy_j:
        facts["Energy used"] = energy(expected.energy_j)
        notes.append("Energy is that of the whole GPU, with any other process on it.")
    if is_forecast and expected.total_energy_j:
        facts["Energy for the whole run"] = f"about {energy(expected.total_energy_j)}"
    return [Table.from_facts("", facts, " ".join(notes))] if facts else []
