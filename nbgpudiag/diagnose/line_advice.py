"""Advice on a slow line of the user's, chosen by what the line appears to do."""

from __future__ import annotations

import re
from typing import NamedTuple

from nbgpudiag.diagnose.samples import top_line
from nbgpudiag.diagnose.wording import STOP_FREEING_MEMORY
from nbgpudiag.record.model import LineSample
from nbgpudiag.record.vocabulary import Activity, package_name


class _Chore(NamedTuple):
    """A common sort of slow line."""

    pattern: str  # searched for in the line's text, and in the names of the packages that it calls
    advice: str
    activity: Activity | None = None  # a sign of the chore, whatever the line's text


# The first that matches gives the advice.
_CHORES = (
    _Chore(
        pattern=r"matplotlib|plt\.|plot|display|clear_output",
        advice="Draw less often, or once after the loop.",
    ),
    _Chore(
        pattern=r"checkpoint|save|dump|state_dict",
        advice="Save less often: once an epoch, or every few minutes.",
        activity=Activity.CHECKPOINT,
    ),
    _Chore(
        pattern=r"tqdm|tensorboard|wandb|mlflow|logg|print|write|flush",
        advice="Log less often, such as every 50 steps.",
    ),
    _Chore(
        pattern=r"empty_cache|gc\.collect",
        advice=STOP_FREEING_MEMORY,
    ),
    _Chore(
        pattern=r"randperm|shuffle|permutation|choice",
        advice="Shuffle once an epoch, or draw just the rows that you need (torch.randint).",
    ),
)
_GENERAL_ADVICE = "Do this less often, once before the loop, or on whole batches with torch operations."


def advise_on_top_line(samples: list[LineSample]) -> str:
    """Return advice for the line that has the most time in `samples`."""
    line = top_line(samples)
    if line is None:
        return _GENERAL_ADVICE
    activities = {sample.activity for sample in samples if sample.location == line}
    packages = filter(None, map(package_name, activities))
    text = " ".join([line.source, *packages])
    for chore in _CHORES:
        if chore.activity in activities or re.search(chore.pattern, text):
            return chore.advice
    return _GENERAL_ADVICE
