"""A step's matrix work, set against what the device can do in each precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch

from nbgpudiag.measure.layers.arithmetic import Arithmetic, Work
from nbgpudiag.measure.layers.rates import measure_bandwidth, measure_rate
from nbgpudiag.measure.layers.summary import mean
from nbgpudiag.measure.layers.timeline import Stopwatch
from nbgpudiag.record.layers import LayerProfile
from nbgpudiag.runtime import tf32

FLOAT32_PRODUCTS = Work("product", "float32")
MOST_SHARE_OF_RATE = 1.25  # a step can pass 1, as causal attention and some convolutions do less than is counted
_SINGLE = ("float32", "tf32")  # the types that autocast lowers
_RATED = (*_SINGLE, "bfloat16", "float16", "float64")
_NO_MEMORY = "The GPU has too little free memory to time a large matrix product."
_OUTRUN = "A large matrix product ran slower than the step itself, so other work has probably disturbed it."
_NO_WORK = "The step has no floating-point matrix products or convolutions to compare with."


def with_matrix_work(
    profile: LayerProfile, arithmetic: list[Arithmetic], stopwatch: Stopwatch, no_rate_reason: str | None
) -> LayerProfile:
    """Add the share of matrix work, and the device's rates unless there is a reason against measuring them."""
    seconds = mean(step.seconds for step in arithmetic)
    useful: Counter[str] = Counter()
    for step in arithmetic:
        for work, flops in step.useful.items():
            if work.dtype in _RATED:
                useful[work.dtype] += flops
    # The operations were timed in other steps than `step_s`, so they may seem to take longer than a step.
    whole_s = max(profile.step_s, sum(seconds.values()))
    profile = replace(
        profile,
        dtype=max(useful, key=useful.__getitem__, default=None),
        matrix_share=sum(seconds.values()) / whole_s,
        float32_matmul_share=seconds.get(FLOAT32_PRODUCTS, 0.0) / whole_s,
    )
    if no_rate_reason or not useful.total():
        return replace(profile, no_rate_reason=no_rate_reason or _NO_WORK)

    rate = cache(partial(measure_rate, stopwatch=stopwatch))
    try:
        least_s = sum(flops / rate(Work("product", dtype)) for dtype, flops in useful.items())
        if least_s / len(arithmetic) > MOST_SHARE_OF_RATE * profile.step_s:
            return replace(profile, no_rate_reason=_OUTRUN)
        profile = replace(profile, matmul_flops_per_s=useful.total() / least_s)
        if stopwatch.device.type == "cuda":
            profile = _with_speedups(profile, mean(step.flops for step in arithmetic), seconds, rate, stopwatch.device)
            profile = replace(profile, memory_bytes_per_s=measure_bandwidth(stopwatch))
    except torch.cuda.OutOfMemoryError:
        if profile.matmul_flops_per_s is None:
            return replace(profile, no_rate_reason=_NO_MEMORY)
    return profile


def _with_speedups(
    profile: LayerProfile,
    flops: dict[Work, float],
    seconds: dict[Work, float],
    rate: Callable[[Work], float],
    device: torch.device,
) -> LayerProfile:
    def speedup(works: list[Work], dtype: str) -> float | None:
        """Only the arithmetic gets quicker. What an operation takes beyond that goes to its launch and to memory."""
        before_s = sum(seconds[work] for work in works)
        after_s = before_s
        for work in works:
            if work.dtype in _SINGLE:
                reference = Work("convolution" if work.kind == "convolution" else "product", work.dtype)
                arithmetic_s = min(seconds[work], flops[work] / rate(reference))
                after_s -= arithmetic_s * (1 - rate(reference) / rate(reference._replace(dtype=dtype)))
        return before_s / after_s if before_s else None

    has_tf32 = tf32.is_supported(device)  # bfloat16 came with the same generation of GPUs
    return replace(
        profile,
        half_matmul_speedup=speedup(list(seconds), "bfloat16" if has_tf32 else "float16"),
        tf32_matmul_speedup=speedup([FLOAT32_PRODUCTS], "tf32") if has_tf32 and FLOAT32_PRODUCTS in seconds else None,
    )
