"""How true the figures by layer are, and the predictions of amp and tf32 that rest on them. Prints Markdown.

    tests/simgpu/simgpu python -m benchmarks.layers [--parts PART...]

Each model is profiled in a new process. Use an idle machine.
"""

import argparse
import sys
import time
from dataclasses import replace
from functools import partial
from statistics import median

import torch

from benchmarks import layer_models
from benchmarks.tables import met, print_table
from tests.workloads import check

CLICK_S = 30


def profiled(name, device, then):
    return check.in_new_process(layer_models.workload(name, device), profiled=True, then=then)


def by_layer(run):
    """Only the layers that the tables show are returned, since the answer must fit a pipe's buffer."""
    began = time.perf_counter()
    run.profile_layers()
    click_s = time.perf_counter() - began
    profile = run.record.layers
    shown = tuple(layer for layer in profile.layers if layer.name in ("", *layer_models.KNOWN_MS))
    return {"profile": replace(profile, layers=shown), "modules": len(profile.layers), "click_s": click_s}


def error(measured, true):
    return abs(measured / true - 1)


def timed_alone(name):
    """A layer's two passes on the CPU in ms, which adds the time of its few real operations to the known ones."""
    variables = {"time": time, "torch": torch, "nn": torch.nn, "device": "cpu"}
    exec(layer_models.KNOWN_COSTS, variables)
    layer, x = variables["model"].get_submodule(name), variables["x"]
    forward_s, backward_s = [], []
    for _ in range(15):
        began = time.perf_counter()
        output = layer(x)
        between = time.perf_counter()
        output.backward(x.detach())
        backward_s.append(time.perf_counter() - between)
        forward_s.append(between - began)
    return 1000 * median(forward_s), 1000 * median(backward_s)


def known_costs():
    rows, errors = [], []
    for device in ("cuda", "cpu"):
        layers = {layer.name: layer for layer in profiled("Known costs", device, by_layer)["profile"].layers}
        for name, known_ms in layer_models.KNOWN_MS.items():
            true_ms = known_ms if device == "cuda" else timed_alone(name)
            measured_ms = (1000 * layers[name].forward_s, 1000 * layers[name].backward_s)
            errors += map(error, measured_ms, true_ms)
            row = {"Device": device, "Layer": f"`{name}`", "Known, ms": "{:.2f} and {:.2f}".format(*true_ms)}
            rows.append(row | {"Measured, ms": "{:.2f} and {:.2f}".format(*measured_ms)})
    print_table(rows)
    yield "A pass of known cost, worst error", max(errors), 0.10


def models():
    rows, sum_errors, count_errors, resnet_s = [], [], [], []
    for name, device in layer_models.BY_LAYER:
        got = profiled(name, device, by_layer)
        profile = got["profile"]
        layers_s = sum(model.seconds for model in profile.models)
        parts_s = layers_s + profile.loss_s + profile.optimizer_s + profile.other_s
        sum_errors.append(error(parts_s, profile.step_s))
        by_hand = layer_models.FLOPS_BY_HAND.get(name)
        if by_hand:
            count_errors.append(error(profile.flops, by_hand))
        if name.startswith("ResNet-50"):
            resnet_s.append(got["click_s"])
        rows.append(
            {
                "Model": name,
                "Device": device,
                "Modules": f"{got['modules']:,}",
                "Step": f"{1000 * profile.step_s:.1f} ms",
                "Layers": f"{1000 * layers_s:.1f} ms",
                "All parts": f"{1000 * parts_s:.1f} ms",
                "Count against by hand": f"{profile.flops / by_hand:.3f}" if by_hand else "",
                "Of the matrix rate": f"{100 * (profile.share_of_matmul_rate or 0):.0f} %",
                "Click": f"{got['click_s']:.0f} s",
            }
        )
    print_table(rows)
    yield "The parts' sum against the step, worst error", max(sum_errors), 0.10
    yield "Arithmetic against a count by hand, worst error", max(count_errors), 0.02
    yield f"A ResNet-50's click against {CLICK_S} s", max(resnet_s) / CLICK_S, 1.0


def predict_and_measure(keys, run):
    def predictions():
        return {key: offer.predicted for offer in run.offers() for key in offer.changes}

    before = predictions()
    advises = "mixed precision" in run.findings[0].advice
    run.profile_layers()
    after = predictions()
    gains = {key: (before[key], after[key], run.what_if(**{key: True}).speedup) for key in keys}
    return {"gains": gains, "advises": advises}


def precision():
    rows, errors = [], []
    for name, keys in layer_models.PRECISION.items():
        got = profiled(name, "cuda", partial(predict_and_measure, keys))
        for key, gains in got["gains"].items():
            _, predicted, measured = gains
            errors.append(error(predicted or 0, measured))
            figures = zip(("Predicted by the run", "Predicted by layer", "Measured"), gains, strict=True)
            row = {"Model": name, "Change": f"`{key}`", "Advised": "yes" if got["advises"] and key == "amp" else ""}
            rows.append(row | {title: f"{gain:.2f}×" if gain else "none" for title, gain in figures})
    print_table(rows)
    yield "A prediction by layer against the what-if, median error", median(errors), 0.15


PARTS = {"known-costs": known_costs, "models": models, "precision": precision}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="all by default")
    rows = [
        {
            "": what,
            "Measured": f"{100 * value:.1f} %",
            "Target": f"at most {100 * target:.0f} %",
            "Met": met(value <= target),
        }
        for part in parser.parse_args().parts
        for what, value, target in PARTS[part]()
    ]
    print_table(rows)
    return any(row["Met"] != "yes" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
