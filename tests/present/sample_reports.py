"""Reports of known content, for tests of how they are shown."""

from dataclasses import replace

from nbgpudiag.record.model import (
    Gpu,
    LineSample,
    Loader,
    Location,
    Machine,
    Model,
    Reading,
    Record,
    Span,
    Storage,
    ThreadTime,
)
from nbgpudiag.record.results import Arm, Experiment, Finding, Report

STEP = {"data": 0.07, "transfer": 0.005, "forward": 0.008, "backward": 0.015, "optimizer": 0.002}
GB = 2**30


def record(seconds=20, cards=1, word="img = Image.open(self.files[i])", **changes):
    """Ten steps of 32 samples a second, on the first of `cards` GPUs."""
    at, sampled = Location("Cell 4", 12, word), {phase: 10 * part for phase, part in STEP.items()}
    made = Record(
        wall_s=seconds,
        spans=tuple(Span("training", second, 1.0, 10, 320, sampled) for second in range(seconds)),
        samples=(
            LineSample(at, "training", "data", "read", 0.7 * seconds, loading=True),
            LineSample(Location("Cell 5", 4, "loss.backward()"), "training", "backward", "torch", 0.15 * seconds),
        ),
        loaders=(Loader("Galaxies", 32, 0, training=True, batches=200, wait_s=14.0, effort=ThreadTime(14, 2, 0, 200)),),
        storage=Storage(f"/home/{word}", "/home", "NFS", True, 32),
        cards=tuple(Gpu(index, "Tesla P100", 12 * GB, in_use=not index) for index in range(cards)),
        readings=tuple(
            Reading(second + 1, 1.0, card, 0.2 + second % 3 / 20, 3 * GB, cpu_cores=1.5)
            for second in range(seconds)
            for card in (range(cards) if cards else [None])
        ),
        gpu_utilization=0.25 if cards else None,
        machine=Machine(cores=8, versions={"torch": "2.3"}),
        model=Model("cuda:0" if cards else "cpu", 11_000_000),
        overhead_s=0.04,
    )
    return replace(made, **changes)


def report(made=None, word="img = Image.open(self.files[i])", experiments=1):
    at = Location("Cell 4", 12, word)
    finding = Finding("slow-storage", f"The GPU waits for {word}", f"It took {word}.", f"Move {word}.", 0.7, at, word)
    before = Arm(84, {phase: part / 32 for phase, part in STEP.items()}, epoch_s=600)
    after = Arm(437, before.phases | {"data": 0.0}, f"Now {word}", 115)
    tried = Experiment({"num_workers": 6}, "faster", 5.2, 4.9, 5.5, 5, word, word, "workers 0 → 6", at, before, after)
    return Report(made or record(word=word), (finding, replace(finding, id="host-code")), (tried,) * experiments)
