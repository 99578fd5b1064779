"""Keeping the results of frozen layers, as the epochs after the first would have them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from nbgpudiag.diagnose.frozen_cache import cache_size, frozen_step_s
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import COMPUTE_PHASES, Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.totals import steady
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.sandbox.effects.scope import refuse
from nbgpudiag.whatif import first_losses
from nbgpudiag.whatif.changes.base import Button, Changes, OnlyOn, Setup, has_finding
from nbgpudiag.whatif.frozen_results import FrozenResults
from nbgpudiag.whatif.source_edit import Code, Snippet, Sources
from nbgpudiag.whatif.step_model import StepModel

FILLING_S = 0.6  # spent on filling the cache before timing: about as long as the timing itself
MOST_BATCHES_AHEAD = 40  # that a loop fetches before it computes on them, as the Trainer does to accumulate gradients
HOST_CACHE_BYTES_PER_S = 3e9  # gathering rows in host memory, and copying them from there to the GPU

NO_FROZEN_WORK = (
    "No frozen layers were seen to get the same inputs again. That needs a run that reaches its second epoch, with "
    "no random augmentation and no torch.compile."
)
ONLY_BY_HAND = "Keep their results by hand, and try that with edit={...}."
NEVER_HIT = f"The rerun did not call the frozen layers on its batches as the run did. {ONLY_BY_HAND}"
NOT_AN_EDIT = "It splits your loop into two, and the names stand for your own."
_SKETCH = """frozen_part.eval()
with torch.no_grad():  # once, before the epochs
    pairs = [(frozen_part(x.to(device)){keep}, y) for x, y in loader]
features, labels = (torch.cat(column) for column in zip(*pairs))
cached = DataLoader(TensorDataset(features, labels), batch_size={batch_size}, shuffle=True)
for x, y in cached:  # in each epoch, with only the layers that train
    loss = criterion(trained_part(x.to(device)), y.to(device))"""


class CacheFrozen(OnlyOn):
    key = "cache_frozen"
    noun = "cached frozen layers"
    needs_loader = True
    training_only = True
    caution_when_on = "This is the gain in each epoch after the first, which still runs the frozen layers."

    def offer(self, report: Report) -> Button | None:
        if not has_finding(report, FindingKind.FROZEN_RECOMPUTED):
            return None
        return Button(
            "Cache frozen layers", True, position=35, answers=(FindingKind.FROZEN_RECOMPUTED,), is_the_fix=True
        )

    def obstacle(self, value: bool, record: Record, changes: Changes) -> str | None:
        work = record.frozen
        loader = main_loader(record)
        if work is None or loader is None or not (work.samples_repeated or work.table_samples):
            return NO_FROZEN_WORK
        if work.training_layers:
            return (
                f"The frozen part's {' and '.join(work.training_layers)} layers are in training mode, so keeping its "
                "results would change them. Call .eval() on it after each .train(), and run the cell again."
            )
        if work.has_hooks:
            return f"The frozen layers have forward hooks, which would no longer run. {ONLY_BY_HAND}"
        if not work.by_sample:
            return f"The frozen layers' results do not have one row for each sample. {ONLY_BY_HAND}"
        has_indices = not (work.table_samples or loader.iterable or loader.batch_size is None)
        if not has_indices or sum(one.training for one in record.loaders) > 1:
            return f"The samples cannot be told apart by the indices of one DataLoader. {ONLY_BY_HAND}"
        cache = cache_size(record, work)
        if cache and cache.place == "nowhere":
            return f"The results for a whole epoch take {cache}. Keep them on local disk, or freeze more layers."
        if changes.get("compile"):
            return "Compiled code cannot skip single layers. Try cache_frozen and compile one at a time."
        return None

    def predict(self, value: bool, step: StepModel, record: Record) -> StepModel | None:
        work = record.frozen
        loop = steady(record)
        computing_s = loop.seconds_in(*COMPUTE_PHASES) / loop.steps
        if work is None or not computing_s:
            return None
        left = max(0.0, 1 - frozen_step_s(record, work) / computing_s)
        # The frozen layers may have made most of the launches, or a few large ones.
        launching_s = step.launching_s * left if step.best_case else step.launching_s
        copying_s = step.copying_s
        if _keeps_on_host(record):
            copying_s += step.samples * work.sample_bytes / HOST_CACHE_BYTES_PER_S
        return replace(step, kernels_s=step.kernels_s * left, launching_s=launching_s, copying_s=copying_s)

    def apply(self, value: bool, setup: Setup) -> None:
        """A whole first epoch would take too long. So a few batches fill the cache, and the timed steps repeat them."""
        work = setup.record.frozen
        if work is None:
            return
        results = FrozenResults(work, on_host=_keeps_on_host(setup.record))
        results.install(setup.replace)
        setup.loaders.on_start.append(results.begin_pass)
        affordable = int(FILLING_S / (steady(setup.record).step_s or FILLING_S))
        filling_steps = max(1, min(first_losses.STEPS, affordable))
        setup.loaders.repeat_after = filling_steps
        setup.is_preparing = partial(_is_filling, results, filling_steps)

    def code(self, value: bool, sources: Sources) -> Code:
        loader = main_loader(sources.record)
        if loader is None:
            return []
        keep = ".cpu()" if _keeps_on_host(sources.record) else ""
        return [Snippet(_SKETCH.format(keep=keep, batch_size=loader.batch_size), reason=NOT_AN_EDIT)]


def _is_filling(results: FrozenResults, filling_steps: int) -> bool:
    """Whether the step that has just ended may have computed results. Refuses a rerun whose cache never answers."""
    if results.batches_served > filling_steps and results.latest_was_hit:
        return False
    if results.batches_fetched > filling_steps + MOST_BATCHES_AHEAD:
        refuse(NEVER_HIT)
    return True


def _keeps_on_host(record: Record) -> bool:
    cache = cache_size(record, record.frozen) if record.frozen else None
    return record.on_gpu and cache is not None and cache.place != "gpu"
