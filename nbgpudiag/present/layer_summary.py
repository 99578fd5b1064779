"""The sentences above and below the picture of the layers: where the time goes, and how much of the device is used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from nbgpudiag.present.layer_tree import Row
from nbgpudiag.record.layers import LayerProfile
from nbgpudiag.record.units import UNKNOWN, arithmetic, counted, percent

WRAPPER_SHARE = 0.9  # a layer with this much of its time in one child says less than that child does
MENTIONED_SHARE = 0.1  # of the step; halving a smaller part would gain too little to measure
MAX_UNCOUNTED = 5  # names in a sentence
MAX_CLASSES = 3  # in a sentence
MENTIONED_CLASS_SHARE = 0.02  # of the step; a smaller share is within the noise of timing


def describe_costliest(models: Sequence[Row], outside: Sequence[Row], whole_s: float) -> str:
    """Name the largest part of a step, and the largest part of that."""
    model = max(models, key=lambda row: row.seconds, default=None)
    if not model or not model.seconds:
        return "No layer took any time in these steps."
    layer = model
    if len(models) == 1:
        layer = model.costliest_child or model
    layer = _skip_wrappers(layer)
    share = percent(layer.seconds / whole_s)

    other = max(outside, key=lambda row: row.seconds)
    if other.seconds > layer.seconds:
        return (
            f"The largest part of a step is outside the layers: {other.label} ({other.kind}) takes "
            f"{percent(other.seconds / whole_s)}. Among the layers, {_name(layer, layer.path)} leads with {share}."
        )
    sentence = f"The largest part of a step is {_name(layer, layer.path)}, with {share} of its time."
    if inner := layer.costliest_child:
        inner = _skip_wrappers(inner)
        inner_share = inner.seconds / whole_s
        if inner_share >= MENTIONED_SHARE:
            sentence += f" Within that, {_name(inner, inner.label)} takes {percent(inner_share)} of the step."
    return sentence


def _skip_wrappers(row: Row) -> Row:
    while (child := row.costliest_child) and child.members and child.seconds >= WRAPPER_SHARE * row.seconds:
        row = child
    return row


def _name(row: Row, name: str) -> str:
    """The row in a sentence, with names in backticks. A group is named by its members, as in the picture."""
    if not row.members:
        return f"{row.label} ({row.kind})"
    if " " in row.label:
        return f"{row.kind} ({_quote_group(row.label)})"
    return f"`{name}` ({row.kind})"


def _quote_group(label: str) -> str:
    words = []
    for word in label.split(" "):
        name = word.rstrip(",")
        words.append(word if word in ("to", "…") else word.replace(name, f"`{name}`"))
    return " ".join(words)


def describe_classes(profile: LayerProfile, whole_s: float) -> str:
    """The costliest classes, whose layers are spread over the picture; empty unless there are two to compare.

    A layer's time counts for its class without the time of the layers that it holds.
    """
    kinds: dict[str | None, str] = {layer.name: layer.kind for layer in profile.layers}
    seconds: dict[str, float] = defaultdict(float)
    for layer in profile.layers:
        seconds[layer.kind] += layer.seconds
        if layer.parent in kinds:
            seconds[kinds[layer.parent]] -= layer.seconds
    costliest = sorted(seconds, key=lambda kind: seconds[kind], reverse=True)[:MAX_CLASSES]
    mentioned = [kind for kind in costliest if seconds[kind] > MENTIONED_CLASS_SHARE * whole_s]
    if len(mentioned) < 2:
        return ""
    shares = ", ".join(f"{kind} {percent(seconds[kind] / whole_s)}" for kind in mentioned)
    return f"By kind of layer: {shares}."


def describe_use(profile: LayerProfile) -> str:
    """How much of the device's arithmetic speed the step uses, or why that is unknown."""
    device = "CPU" if profile.device == "cpu" else "GPU"
    unknown = f"Use of this {device}'s arithmetic speed: {UNKNOWN}."
    if profile.flops_per_s is None:
        sentence = f"{unknown} The step's arithmetic could not be counted."
    elif not profile.flops:
        sentence = f"{unknown} No matrix product, convolution or attention was counted in the step."
    elif profile.share_of_matmul_rate is None:
        reason = profile.no_rate_reason or "Its best speed was not measured."
        sentence = f"{unknown} {reason} The step does {arithmetic(profile.flops_per_s)}/s."
    elif profile.share_of_matmul_rate > 1:
        sentence = (
            f"The step uses all of this {device}'s arithmetic speed: {arithmetic(profile.flops_per_s)}/s, which is "
            f"more than the {arithmetic(profile.matmul_flops_per_s)}/s that a large matrix product reached on it."
        )
    else:
        bound = "at least " if profile.uncounted else ""
        precision = f" in {profile.dtype}" if profile.dtype else ""
        sentence = (
            f"The step uses {bound}{percent(profile.share_of_matmul_rate)} of this {device}'s arithmetic speed: "
            f"{arithmetic(profile.flops_per_s)}/s, against the {arithmetic(profile.matmul_flops_per_s)}/s that a "
            f"large matrix product{precision} reached on it."
        )
        if profile.matrix_share is not None:
            sentence += f" Such arithmetic takes {percent(profile.matrix_share)} of the step's time."
    if profile.uncounted:
        names = ", ".join(f"`{name}`" for name in profile.uncounted[:MAX_UNCOUNTED])
        if len(profile.uncounted) > MAX_UNCOUNTED:
            names += f" and {len(profile.uncounted) - MAX_UNCOUNTED} more"
        sentence += f" The arithmetic of {names} could not be counted."
    return sentence


def describe_method(profile: LayerProfile) -> str:
    """What the figures mean, and what limits them."""
    sentences = [
        f"A typical step, from {counted(profile.steps, 'step')} of a rerun.",
        "A row includes all that is inside it, and repeated blocks are added together.",
        "Arithmetic counts the additions and multiplications (FLOP) in matrix products, convolutions and attention.",
        "Activations are results kept for the backward pass, counted at the first layer that keeps them.",
    ]
    if any(layer.recompute_s for layer in profile.layers):
        sentences.append("Recomputed is the forward pass that checkpointing repeats; its arithmetic is not counted.")
    return " ".join([*sentences, *profile.notes, "run.layers has every layer."])
