"""Holds the prediction for a larger batch against Zeus's table of epoch times on a V100.

The table has seconds and watts, but no profile. So each step is split as a record would have split it:

- the GPU's share of the time is the power's place between the lowest and the highest of any model;
- launching takes what a whole step takes at the smallest batch, or a typical time if the GPU is busy even then;
- what neither explains is loading.
"""

import csv
import statistics
from collections import defaultdict
from pathlib import Path

from nbgpudiag.record.model import Record
from nbgpudiag.whatif.step_changes import with_batch
from nbgpudiag.whatif.step_fit import TYPICAL_LAUNCHING_S
from nbgpudiag.whatif.step_model import StepModel

FULL_POWER_W = "250"  # rows with a lower limit are of a throttled card
BUSY_W = 200  # the three models that keep the card busy draw from 207 W to 228 W
GROWTHS = (2, 4)  # what the button offers
# The table gives only epochs. These rough sizes of the training sets scale all of a model's times alike, and so matter
# only against the prediction's few fixed latencies.
SAMPLES = {
    "cifar100": 50_000,
    "imagenet": 1_281_167,
    "librispeech": 281_241,
    "movielens-1m": 5_000_000,
    "squad": 88_000,
    "sentiment140": 1_600_000,
}


def read(path):
    """Return (seconds a step, watts) by batch size, for each data set, network and optimizer."""
    models = defaultdict(dict)
    with Path(path).open(newline="") as file:
        for row in csv.DictReader(file):
            if row["power_limit"] == FULL_POWER_W:
                size = int(row["batch_size"])
                step_s = float(row["time_per_epoch"]) * size / SAMPLES[row["dataset"]]
                models[row["dataset"], row["network"], row["optimizer"]][size] = step_s, float(row["average_power"])
    return models


def split(sizes, size, idle_w):
    step_s, power_w = sizes[size]
    smallest_s, smallest_w = sizes[min(sizes)]
    launching_s = min(step_s, TYPICAL_LAUNCHING_S if smallest_w >= BUSY_W else smallest_s)
    kernels_s = step_s * min(1.0, (power_w - idle_w) / (BUSY_W - idle_w))
    making_s = step_s - max(launching_s, kernels_s)
    return StepModel(launching_s, 0.0, kernels_s, 0.0, making_s, samples=size, overlap=0.0)


def gains(sizes, idle_w):
    """Yield the predicted and the measured gain of each growth of the batch that the table has."""
    for size in sizes:
        step = split(sizes, size, idle_w)
        for times in GROWTHS:
            if size * times in sizes:
                larger = with_batch(step, Record(wall_s=0.0), times)
                yield times * step.seconds() / larger.seconds(), times * sizes[size][0] / sizes[size * times][0]


def errors(path):
    """Return a row for each model, and one for all."""
    models = read(path)
    idle_w = min(power_w for sizes in models.values() for _, power_w in sizes.values())
    pairs = {", ".join(model): list(gains(sizes, idle_w)) for model, sizes in models.items()}
    pairs["All"] = [pair for some in pairs.values() for pair in some]
    return [row(name, some) for name, some in pairs.items()]


def row(name, pairs):
    signed = [predicted / measured - 1 for predicted, measured in pairs]
    return {
        "Model": name,
        "Predictions": str(len(pairs)),
        "Median error": f"{100 * statistics.median(map(abs, signed)):.0f} %",
        "Most too low": f"{100 * max(0, -min(signed)):.0f} %",
        "Most too high": f"{100 * max(0, *signed):.0f} %",
    }
