"""Advice in the terms of the framework that runs the loop, whose user has no loop and often no DataLoader to edit."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from nbgpudiag import frameworks
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.framework_time import framework_of, is_frameworks_own, notable_parts
from nbgpudiag.diagnose.samples import total_s
from nbgpudiag.frameworks.framework import Framework
from nbgpudiag.frameworks.parts import CALLBACKS, STEPS
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import FrameworkPart, LineSample
from nbgpudiag.record.results import Finding
from nbgpudiag.record.vocabulary import FindingKind

HARMLESS_SHARE = 0.03  # of the loop's time; a part that takes less is lost in the noise between two runs
FREQUENT_SHARE = 0.5  # of the steps; a rarer wait leaves most steps free to run ahead
# The advised interval is a multiple of the present one, as other settings may have to divide it.
_MULTIPLES = (2, 5, 10, 20, 50, 100, 200, 500, 1000)

_LOADER_COMMAND = re.compile(r"^DataLoader\(\.\.\., .*\)$", re.MULTILINE)  # as the rules on loading write it
_PLAIN_ARGUMENT = re.compile(r"(\w+)=(0|[1-9]\d*|True|False)\b")


class Advice(NamedTuple):
    """What to do, and the code that does it."""

    text: str
    command: str | None = None


def advise_on_part(part: FrameworkPart, share: float) -> Advice:
    """Return the framework's own fix for a part that takes this share of the loop's time."""
    framework = frameworks.named(part.framework)
    known = framework.part(part.kind) if framework else None
    if known is None:
        return Advice(f"Have {part.framework} do this less often.")
    if not part.argument or not part.every:
        return Advice(known.advice, known.command)
    every = part.every * times_rarer(share)
    return Advice(
        f"Do this less often: raise `{part.argument}` from {part.every} to {every}.",
        f"{known.interval_call}(..., {part.argument}={every})",
    )


def times_rarer(share: float) -> int:
    """Return how many times less often a chore with this share of the loop must run to be harmless."""
    enough = (times for times in _MULTIPLES if share / times <= HARMLESS_SHARE * (1 - share))
    return next(enough, _MULTIPLES[-1])


def in_frameworks_terms(context: Context, findings: list[Finding]) -> list[Finding]:
    """Return the findings, with the advice that assumes a loop of the user's own put into the framework's terms."""
    framework = framework_of(context.record)
    if framework is None:
        return findings
    if any(finding.id == FindingKind.HOST_CODE for finding in findings):
        findings = [finding for finding in findings if not _repeats_a_part(context, finding)]
    return [_reworded(context, framework, finding) for finding in findings]


def _repeats_a_part(context: Context, finding: Finding) -> bool:
    """Return whether a `sync-stall` lies in a part of the framework that `host-code` reports already.

    A checkpoint reads every weight back, which is no second cause beside the checkpoint itself.
    """
    if finding.id != FindingKind.SYNC_STALL:
        return False
    part = _waiting_part(context, finding)
    return part is not None and any(time.part.kind == part.kind for time in notable_parts(context))


def _reworded(context: Context, framework: Framework, finding: Finding) -> Finding:
    if "torch.autocast(" in (finding.command or ""):
        half_type = "float16" if "torch.float16" in (finding.command or "") else "bfloat16"
        return replace(finding, command=_precision_command(framework, half_type) or finding.command)
    if finding.id == FindingKind.GPU_UNUSED:
        command = _settings_command(framework, {"device": "cuda"}) or framework.gpu_command
        if not command or not finding.command:  # no setting helps if PyTorch cannot use the GPU
            return finding
        return replace(finding, advice=f"Tell {framework.name} to use the GPU.", command=command)
    if framework.fit_frames is None:  # the loop and its loader are the user's
        return finding

    made_loader = framework.made(main_loader(context.record))
    if finding.id == FindingKind.HOST_CODE:
        return _with_surrounding_part(context, finding)
    if finding.id == FindingKind.SYNC_STALL:
        return _for_frameworks_waits(context, framework, finding)
    if finding.id == FindingKind.EVALUATION and framework.evaluation_advice:
        return replace(finding, advice=f"{finding.advice} {framework.evaluation_advice}")
    if finding.id == FindingKind.LOADER_OVERHEAD:
        return _for_whole_batches(context, finding, made_loader=made_loader)
    if finding.id == FindingKind.WORKER_RESTARTS and made_loader:
        return _for_restarting_workers(framework, finding)
    argument = next(iter(framework.arguments_for("batch_size", 1)), None)
    if made_loader and argument and "larger batch" in finding.advice and not finding.command:
        return replace(finding, advice=f"{finding.advice} In {framework.name}, the batch size is `{argument}`.")
    return _for_frameworks_loader(framework, finding, made_loader=made_loader)


def _precision_command(framework: Framework, half_type: str) -> str | None:
    """Return the framework's own way to turn on mixed precision, if it has one."""
    command = _settings_command(framework, {"amp": half_type}) or framework.precision_command
    if command and half_type == "float16":
        return command.replace('"bf16"', '"fp16"')  # Accelerate's names for the two types
    return command


def _settings_command(framework: Framework, values: dict[str, Any]) -> str | None:
    """Return a call such as "Trainer(..., precision=...)", or None unless the framework has all of these settings."""
    if not framework.settings_name or not values.keys() <= framework.settings.keys():
        return None
    written = []
    for key, value in values.items():
        written += [f"{name}={text}" for name, text in framework.arguments_for(key, value).items() if text]
    return f"{framework.settings_name}(..., {', '.join(written)})"


def _for_frameworks_loader(framework: Framework, finding: Finding, *, made_loader: bool) -> Finding:
    """Keep only the DataLoader's line of a command, since the framework itself moves each batch to the GPU."""
    match = _LOADER_COMMAND.search(finding.command or "")
    if match is None:
        return finding
    if not made_loader:
        return replace(finding, command=match[0])
    values = {key: ast.literal_eval(text) for key, text in _PLAIN_ARGUMENT.findall(match[0])}
    if values and (command := _settings_command(framework, values)):
        return replace(finding, command=command)
    remark = framework.without_workers or f"{framework.name}'s loaders have no such setting."
    return replace(finding, advice=f"{finding.advice} {remark}", command=None)


def _for_restarting_workers(framework: Framework, finding: Finding) -> Finding:
    if command := _settings_command(framework, {"persistent_workers": True}):
        return replace(finding, advice="Keep the workers between epochs.", command=command)
    advice = f"{framework.name} cannot keep workers between epochs. Use fewer of them, or none if samples are cheap."
    return replace(finding, advice=advice, command=None)


def _for_whole_batches(context: Context, finding: Finding, *, made_loader: bool) -> Finding:
    advice = "Use a data set whose items are whole batches, each taken with one index, and no workers."
    if made_loader:
        return replace(finding, advice=advice, command=None)
    rows = f"BatchSampler(RandomSampler(dataset), {context.batch_size or 1}, drop_last=False)"
    return replace(
        finding,
        advice="Keep the data in a TensorDataset, and have the loader take each batch with one index, with no workers.",
        command=f"DataLoader(dataset, batch_size=None, sampler={rows})",
    )


def _with_surrounding_part(context: Context, finding: Finding) -> Finding:
    """Say which callback or logger runs a slow line of the user's."""
    on_line = [sample for sample in context.samples if sample.location == finding.location]
    part = _main_part(on_line)
    if part is None or part.below_line or part.kind == STEPS:
        return finding
    evidence = f"{finding.evidence} {part.framework} runs the line as part of {part}."
    advice, command = advise_on_part(part, finding.share or 0.0)
    if part.kind == CALLBACKS or not part.argument:  # the advice on the line itself may be the more exact
        return replace(finding, evidence=evidence, advice=f"{finding.advice} Or {advice[0].lower()}{advice[1:]}")
    return replace(finding, evidence=evidence, advice=advice, command=command)


def _for_frameworks_waits(context: Context, framework: Framework, finding: Finding) -> Finding:
    """Give a `sync-stall` inside the framework the framework's own fix.

    The user cannot take an `.item()` out of the framework's code.
    """
    on_line = [sample for sample in context.samples if sample.location == finding.location]
    if total_s(filter(is_frameworks_own, on_line)) <= total_s(on_line) / 2:
        return finding
    part = _waiting_part(context, finding)
    if part and part.kind != STEPS:
        advice, command = advise_on_part(part, finding.share or 0.0)
        return replace(finding, evidence=f"{finding.evidence} That is for {part}.", advice=advice, command=command)
    # Each frequent wait is named, since removing one only moves the stall to the next.
    calls = sorted(context.calls("sync"), key=lambda call: -call.host_s)
    frequent = [call for call in calls if call.count >= FREQUENT_SHARE * context.judged.steps]
    names = dict.fromkeys(call.name for call in frequent if call.location == finding.location)
    fixes = [framework.reading_back_advice[name] for name in names if name in framework.reading_back_advice]
    general = f"{framework.name} itself reads results back in each step. A larger batch makes that rarer."
    return replace(finding, advice=" ".join(fixes) or general, command=None)


def _waiting_part(context: Context, finding: Finding) -> FrameworkPart | None:
    """Return the part in which the finding's line mostly waits for the GPU."""
    return _main_part(sample for sample in context.samples_in("sync") if sample.location == finding.location)


def _main_part(samples: Iterable[LineSample]) -> FrameworkPart | None:
    seconds: dict[FrameworkPart | None, float] = defaultdict(float)
    for sample in samples:
        seconds[sample.part] += sample.seconds
    return max(seconds, key=lambda part: seconds[part], default=None)
