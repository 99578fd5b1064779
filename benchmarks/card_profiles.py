"""Hold the simulator's named cards, and the prediction for a larger batch, against recordings of real cards.

    tests/simgpu/simgpu python -m benchmarks.card_profiles FOLDER [--fit]

Each recorded operation is repeated on the simulated GPU, with the same shapes. tests/simgpu/README.md says where the
recordings come from. No figure depends on this machine's speed or load.
"""

import argparse
import ctypes
import itertools
import math
import os
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torchvision

from benchmarks import batch_size_table, recorded_operations
from benchmarks.tables import print_table
from tests import simulator

RECORDINGS = {
    "h100": ("bert_small_h100", "vit_h100", "qwen_h100"),
    "a100": ("pair_control_a100", "pair_test_a100", "multistream_a100"),
    "v100": ("resnet50_v100_workers0",),
}
RESNET_RECORDING = "resnet50_v100_workers4"  # no card is fitted to it
RESNET_STEPS = 6
RESNET_BATCH = (32, 3, 224, 224)
BATCH_SIZE_TABLE = "batch_sizes_v100.csv"
KINDS = (  # as in tests/simgpu/cards.h
    *("MATRIX_FLOAT", "MATRIX_TF32", "MATRIX_HALF", "CONVOLUTION_FLOAT", "CONVOLUTION_TF32", "CONVOLUTION_HALF"),
    *("ATTENTION_FLOAT", "ATTENTION_HALF", "ELEMENTWISE", "STRIDED", "REDUCTION", "NORMALIZATION", "BATCH_NORM"),
)
# The makers' peak operations in a nanosecond. Arithmetic and operands grow together, so a free fit may explain a
# product's time by its operands alone, and would then be absurd for a larger product.
PEAK_RATES = {
    ("h100", "MATRIX_HALF"): 989_000,
    ("a100", "MATRIX_TF32"): 156_000,
    ("a100", "MATRIX_FLOAT"): 19_500,
    ("v100", "CONVOLUTION_FLOAT"): 15_700,
}
LEAST_SHAPES = 3  # with one held out, two remain for a latency and a rate


@dataclass(frozen=True)
class Shape:
    """One distinct operation, and how long it took on the real card and on the simulated one."""

    terms: tuple[float, ...]  # of its kind's cost: launches, work, bytes of operands
    calls: int
    recorded_ns: float
    simulated_ns: float


def take_work():
    """Return the terms of each kind that has been launched since the last call."""
    work = {}
    for index, kind in enumerate(KINDS):
        terms = (ctypes.c_double * 3)()
        ctypes.CDLL(None).simgpu_take_work(index, terms)
        if terms[0]:
            work[kind] = tuple(terms)
    return work


def simulated_ns(call):
    before_ns = simulator.total("kernel_ns")
    call()
    return simulator.total("kernel_ns") - before_ns


def repeat_recordings(paths):
    """Return the shapes by kind, and the share of the recordings' kernel time that they cover."""
    runs = defaultdict(list)
    all_us = 0.0
    for path in paths:
        operations, kernels_us = recorded_operations.read(path)
        all_us += kernels_us
        for operation, kernels in operations:
            runs[operation, is_strided(kernels)].append(1000 * sum(kernel["dur"] for kernel in kernels))
    shapes = defaultdict(list)
    for (operation, strided), times_ns in runs.items():
        call = recorded_operations.prepare(operation)
        take_work()
        duration_ns = simulated_ns(call)
        work = take_work()
        recorded_ns = statistics.median(times_ns)
        if not work or not recorded_ns:  # a plain copy, or too short for an old trace's whole microseconds
            continue
        kind = next(iter(work))  # arithmetic comes first, and the rest serves it
        if kind == "ELEMENTWISE" and strided and operation.operands[0].strides is None:
            continue  # the strides that made it slow were not recorded
        shapes[kind].append(Shape(work[kind], len(times_ns), recorded_ns, duration_ns))
    covered_ns = sum(shape.calls * shape.recorded_ns for group in shapes.values() for shape in group)
    return shapes, covered_ns / (1000 * all_us)


def is_strided(kernels):
    return any("elementwise" in kernel["name"] and "vectorized" not in kernel["name"] for kernel in kernels)


def can_fit(shapes):
    return len({shape.terms for shape in shapes}) >= LEAST_SHAPES


def fit(shapes, peak_rate):
    """Return the nanoseconds for a unit of each term that minimize the squared relative error.

    No cost is negative, and work is done no faster than `peak_rate`.
    """
    terms = np.array([np.array(shape.terms) / shape.recorded_ns for shape in shapes])
    least = np.array([0, 1 / peak_rate, 0])
    wanted = 1 - terms @ least
    scale = terms.max(axis=0).clip(min=1e-30)
    candidates = []
    for is_free in itertools.product((1, 0), repeat=3):
        used = terms / scale * is_free
        extra = np.linalg.lstsq(used, wanted, rcond=None)[0].round(12)
        if extra.min() >= 0:
            candidates.append((np.square(used @ extra - wanted).sum(), least + extra / scale))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def median_error(shapes, estimates_ns):
    return (
        f"{100 * statistics.median(abs(ns / shape.recorded_ns - 1) for shape, ns in zip(shapes, estimates_ns)):.0f} %"
    )


def errors(card, kind, shapes):
    held_out = "not fitted"
    if can_fit(shapes):
        peak_rate = PEAK_RATES.get((card, kind), math.inf)
        estimates_ns = [  # each from a fit to the shapes with other amounts of work
            fit([other for other in shapes if other.terms != shape.terms], peak_rate) @ shape.terms for shape in shapes
        ]
        held_out = median_error(shapes, estimates_ns)
    recorded_ns = sum(shape.calls * shape.recorded_ns for shape in shapes)
    total_ns = sum(shape.calls * shape.simulated_ns for shape in shapes)
    return {
        "Card": card,
        "Kind": f"`{kind}`",
        "Shapes": str(len(shapes)),
        "Median error": median_error(shapes, [shape.simulated_ns for shape in shapes]),
        "Held out": held_out,
        "Error of the sum": f"{100 * (total_ns / recorded_ns - 1):+.0f} %",
    }


def print_fit(card, shapes_by_kind):
    """Print the costs as tests/simgpu/cards.c holds them."""
    print(f"/* {card} */")
    for kind in KINDS:
        if can_fit(shapes_by_kind[kind]):
            latency_ns, work_ns, operand_ns = fit(shapes_by_kind[kind], PEAK_RATES.get((card, kind), math.inf))
            figures = [latency_ns, 1 / work_ns, *([1 / operand_ns] if operand_ns else [])]
            rounded = [np.format_float_positional(figure, 3, fractional=False, trim="-") for figure in figures]
            print(f"[{kind}] = {{{', '.join(rounded)}}},")


def check_resnet_step(folder):
    """A whole training step of torchvision's model, including the kernels that no fit covers."""
    os.environ["SIMGPU_CARD"] = "v100"
    with torch.device("cuda"):
        model = torchvision.models.resnet50()
        images = torch.empty(RESNET_BATCH)
        labels = torch.zeros(len(images), dtype=torch.long)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9, foreach=False)

    def step():
        optimizer.zero_grad(set_to_none=False)  # as the recorded version of PyTorch did
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    step()
    _, recorded_us = recorded_operations.read(folder / f"{RESNET_RECORDING}.json.gz")
    recorded_ms = recorded_us / RESNET_STEPS / 1000
    print(f"A step of ResNet-50 on v100: {simulated_ns(step) / 1e6:.1f} ms simulated, {recorded_ms:.1f} ms recorded.\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="of the recordings")
    parser.add_argument("--fit", action="store_true", help="print the costs for tests/simgpu/cards.c instead")
    args = parser.parse_args()
    traces = [f"{name}.json.gz" for name in (*itertools.chain(*RECORDINGS.values()), RESNET_RECORDING)]
    if missing := [name for name in (*traces, BATCH_SIZE_TABLE) if not (args.folder / name).is_file()]:
        parser.error(f"{args.folder} lacks {', '.join(missing)}")
    if not simulator.present():
        parser.error("run this under tests/simgpu/simgpu")

    for card, names in RECORDINGS.items():
        os.environ["SIMGPU_CARD"] = card
        shapes, covered = repeat_recordings(args.folder / f"{name}.json.gz" for name in names)
        torch.cuda.empty_cache()
        if args.fit:
            print_fit(card, shapes)
            continue
        print(f"{card}: the operations that were repeated took {100 * covered:.0f} % of the recorded kernel time.\n")
        print_table([errors(card, kind, shapes[kind]) for kind in KINDS if shapes[kind]])
    if not args.fit:
        check_resnet_step(args.folder)
        print_table(batch_size_table.errors(args.folder / BATCH_SIZE_TABLE))


if __name__ == "__main__":
    main()
