"""The code that keeps the effective batch when a step has fewer samples. It is a sketch, and is not run."""

from __future__ import annotations

import ast
import math
import textwrap
from dataclasses import replace

from nbgpudiag import frameworks
from nbgpudiag.record.results import Experiment
from nbgpudiag.whatif.source_edit import Facts, Sources

MOST_PARTS = 2  # times the fewest parts; to divide the batch evenly is not worth batches that are smaller still

_BY_HAND = """loader = DataLoader(..., batch_size={size})
for step, batch in enumerate(loader, 1):
    loss = ...  # your forward pass and loss
    (loss / {parts}).backward()
    if step % {parts} == 0 or step == len(loader):  # accumulate {parts} batches
        optimizer.step()
        optimizer.zero_grad()"""


def with_accumulation(experiment: Experiment, facts: Facts, old_size: int, most: int) -> Experiment:
    """Add the code that makes an update of `old_size` samples from batches of at most `most`."""
    if most >= old_size:
        return experiment
    size, parts = divide(old_size, most)
    sketch = _in_frameworks_terms(Sources(facts), size, parts) or _BY_HAND.format(size=size, parts=parts)
    about = "" if size * parts == old_size else "about "
    sketch = f"# {parts} batches of {size:,} make one update, of {about}your {old_size:,} samples.\n{sketch}"
    commented = textwrap.indent(sketch, "# ", lambda line: not line.startswith("#"))
    code = f"{experiment.code or ''}\n# A sketch, not checked: gradient accumulation keeps the effective batch.\n"
    return replace(experiment, accumulation=sketch, code=(code + commented).lstrip("\n"))


def divide(total: int, most: int) -> tuple[int, int]:
    """Return a batch size of at most `most`, and how many such batches make `total`, or just over it."""
    fewest = math.ceil(total / most)
    parts = next((parts for parts in range(fewest, MOST_PARTS * fewest + 1) if total % parts == 0), fewest)
    return math.ceil(total / parts), parts


def _in_frameworks_terms(sources: Sources, size: int, parts: int) -> str | None:
    for framework in frameworks.in_use(sources.facts.packages):
        if framework.accumulation is None:
            continue
        call = sources.latest_call(framework.settings_call) if framework.settings_call else None
        present = call.argument(framework.accumulation_keyword) if call and framework.accumulation_keyword else None
        if present is None:
            steps = str(parts)
        elif isinstance(present, ast.Constant) and isinstance(present.value, int):
            steps = str(parts * present.value)
        else:
            steps = f"{parts} * ({ast.unparse(present)})"
        return framework.accumulation.format(size=size, steps=steps, samples=size * parts)
    return None
