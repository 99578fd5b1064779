"""Advice on a slow line of the user's, chosen by what the line was found calling."""

from __future__ import annotations

from collections import defaultdict
from fnmatch import fnmatchcase
from typing import NamedTuple

from nbgpudiag.diagnose.samples import top_line
from nbgpudiag.diagnose.wording import STOP_FREEING_MEMORY
from nbgpudiag.record.model import COMPUTE_PHASES, LineSample
from nbgpudiag.record.vocabulary import Activity, Operands


class _Chore(NamedTuple):
    """A common sort of slow line."""

    advice: str
    activities: tuple[str, ...] = ()  # as a rule, the packages that do it
    callees: tuple[str, ...] = ()  # patterns for a library function's dotted name, in which * is any text

    def is_done_in(self, sample: LineSample) -> bool:
        callee = sample.callee or ""
        return sample.activity in self.activities or any(fnmatchcase(callee, pattern) for pattern in self.callees)


# The first that matches gives the advice.
_CHORES = (
    _Chore(
        "Draw less often, or once after the loop.",
        activities=("matplotlib", "seaborn", "plotly"),
        callees=("IPython.*display*", "pandas.plotting.*"),
    ),
    _Chore(
        "Write pictures less often, such as once an epoch, or in another thread.",
        callees=("*.save_image", "PIL.*.save", "*imwrite", "*.imsave", "torchvision.io.*.write_*"),
    ),
    _Chore(
        "Save less often: once an epoch, or every few minutes.",
        activities=(Activity.CHECKPOINT,),
        callees=("*pickle*.dump*", "joblib.*dump", "json.dump", "numpy.*save*", "pandas.*.to_csv", "*.state_dict"),
    ),
    _Chore(
        "Log less often, such as every 50 steps.",
        activities=("tqdm", "rich", "tensorboard", "tensorboardX", "wandb", "mlflow", "logging", "ipykernel"),
        callees=("builtins.print", "torch.utils.tensorboard.*", "*io.write", "*io.flush"),
    ),
    _Chore(STOP_FREEING_MEMORY, callees=("gc.collect", "torch.cuda.*empty_cache")),
    _Chore(
        "Shuffle once an epoch, or draw just the rows that you need (torch.randint).",
        callees=("torch.randperm", "*random*.shuffle", "numpy.random.*permutation", "numpy.random.*choice"),
    ),
    _Chore("Take the pause out of the loop, or wait in another thread.", callees=("time.sleep",)),
)
_IN_HOOK = "Compute this with torch operations on the GPU. If it only watches the gradients, do it in fewer steps."
_IN_MODEL = "Compute this with torch operations on the GPU, or ahead of the step: once, or in the DataLoader's workers."
_SMALL_OPERATIONS = "Join these small GPU operations into a few on whole tensors, or run them in fewer steps."
# The stack cannot tell an environment from a replay buffer, which may also come between an action and an update.
_IN_ACTING = (
    "This line runs between the agent's actions. If it steps the environment, step several in parallel processes "
    "(gymnasium.vector.AsyncVectorEnv) and choose their actions in one batch. Otherwise, do it on whole batches."
)
_GENERAL_ADVICE = "Do this less often, once before the loop, or on whole batches with torch operations."


def advise_on_top_line(samples: list[LineSample]) -> str:
    """Return the advice that fits most of the time of the line that has the most time in `samples`."""
    line = top_line(samples)
    seconds_by_advice: dict[str, float] = defaultdict(float)
    for sample in samples:
        if sample.location == line:
            seconds_by_advice[_advise(sample)] += sample.seconds
    return max(seconds_by_advice, key=lambda advice: seconds_by_advice[advice], default=_GENERAL_ADVICE)


def _advise(sample: LineSample) -> str:
    for chore in _CHORES:
        if chore.is_done_in(sample):
            return chore.advice
    if sample.phase in COMPUTE_PHASES:
        return _IN_HOOK if sample.in_hook else _IN_MODEL
    if sample.operands == Operands.GPU and sample.activity in (Activity.OWN_WORK, "torch"):
        return _SMALL_OPERATIONS
    return _IN_ACTING if sample.in_acting else _GENERAL_ADVICE
