"""Reading the data files from a copy on local disk."""

from __future__ import annotations

from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import size
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.sandbox.effects.file_overlay import LARGEST_COPY_BYTES
from nbgpudiag.whatif.changes.base import Button, Changes, SearchState, Switch, has_finding
from nbgpudiag.whatif.source_edit import Snippet, Sources
from nbgpudiag.whatif.step_changes import with_local_data
from nbgpudiag.whatif.step_model import StepModel

BY_HAND = "The rerun read a copy that it made itself. Only you know where your data set takes its path from."


class LocalData(Switch):
    key = "local_data"
    noun = "local data"
    tuned_first = True  # it removes the waiting that would make many workers look best

    def obstacle(self, value: bool, record: Record, changes: Changes) -> str | None:
        file_bytes = record.storage and record.storage.largest_file_bytes
        if not value or not file_bytes or file_bytes <= LARGEST_COPY_BYTES:
            return None
        return (
            f"The loop reads a file of {size(file_bytes)}, and a rerun copies none over {size(LARGEST_COPY_BYTES)}. "
            "Copy it by hand and change its path."
        )

    def predict(self, value: bool, step: StepModel, record: Record) -> StepModel:
        return with_local_data(step, record) if value else step

    def offer(self, report: Report) -> Button | None:
        storage = report.record.storage
        is_slow = has_finding(report, FindingKind.SLOW_STORAGE)
        if storage and (storage.remote or is_slow):
            return Button("Local data", True, position=40, answers=(FindingKind.SLOW_STORAGE, FindingKind.SLOW_LOADING))
        return None

    def candidates(self, search: SearchState) -> list[bool]:
        return [True] if search.waits_for_files else []

    def reads_local_copy(self, value: bool) -> bool:
        return value

    def code(self, value: bool, sources: Sources) -> list[Snippet]:
        if not value:
            return []
        commands = [
            finding.command or "" for finding in sources.facts.findings if finding.id == FindingKind.SLOW_STORAGE
        ]
        copies = [f"!{command}" for command in commands if command.startswith("cp ")]
        first_line = copies[0] if copies else "# copy the data to local disk"
        return [Snippet(f"{first_line}\n# and point your data set at the copy", reason=BY_HAND)]
