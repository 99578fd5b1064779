"""What a device reaches in a large matrix product, convolution or elementwise operation, measured on the spot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nbgpudiag.measure.layers.arithmetic import Work
from nbgpudiag.measure.layers.timeline import Stopwatch
from nbgpudiag.runtime import tf32

# The sides of the square matrices that are tried in turn. The last fills any GPU, and takes 800 MB in float32.
SIDES = (256, 512, 1024, 2048, 4096, 8192)
LONG_ENOUGH_S = 0.008  # against this, the launch and the filling of caches no longer count
REPEATS = 3  # the best counts, since whatever disturbs a product only slows it
# A convolution from the middle of an image model, whose batch grows with the side.
CHANNELS = 256
IMAGE_SIDE = 32
FILTER_SIDE = 3
IMAGES_PER_SIDE = 1 / 64
BANDWIDTH_BYTES = 2**28  # several times any GPU's cache


class _Trial(NamedTuple):
    run: Callable[[], Any]
    flops: int


def measure_rate(work: Work, stopwatch: Stopwatch) -> float:
    """Return the best FLOP/s found. It changes the TF32 setting, and may raise `torch.cuda.OutOfMemoryError`."""
    if stopwatch.device.type == "cuda":
        tf32.switch(work.dtype == "tf32")
    dtype = torch.float32 if work.dtype == "tf32" else getattr(torch, work.dtype)
    prepare = _convolution if work.kind == "convolution" else _product
    best = 0.0
    for side in SIDES:
        trial = prepare(side, dtype, stopwatch.device)
        seconds = _best_s(trial.run, stopwatch)
        best = max(best, trial.flops / seconds)
        if seconds >= LONG_ENOUGH_S:
            break
    return best


def measure_bandwidth(stopwatch: Stopwatch) -> float:
    """Return the bytes a second that an elementwise operation reads and writes."""
    values = torch.empty(BANDWIDTH_BYTES // torch.float32.itemsize, dtype=torch.float32, device=stopwatch.device)
    return 2 * BANDWIDTH_BYTES / _best_s(values.neg_, stopwatch)


def _best_s(run: Callable[[], Any], stopwatch: Stopwatch) -> float:
    """The first run chooses a kernel, and keeps a GPU busy while the others are launched."""
    stamps = []
    for _ in range(REPEATS + 1):
        run()
        stamps.append(stopwatch.stamp())
    return min(map(stopwatch.between_s, stamps, stamps[1:]))


def _product(side: int, dtype: torch.dtype, device: torch.device) -> _Trial:
    left = _random((side, side), dtype, device)
    right = _random((side, side), dtype, device)
    return _Trial(lambda: left @ right, flops=2 * side**3)


def _convolution(side: int, dtype: torch.dtype, device: torch.device) -> _Trial:
    images = _random((int(side * IMAGES_PER_SIDE), CHANNELS, IMAGE_SIDE, IMAGE_SIDE), dtype, device)
    weight = _random((CHANNELS, CHANNELS, FILTER_SIDE, FILTER_SIDE), dtype, device)
    flops = 2 * images.numel() * CHANNELS * FILTER_SIDE**2
    return _Trial(lambda: torch.nn.functional.conv2d(images, weight, padding=FILTER_SIDE // 2), flops)


def _random(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A GPU multiplies zeros faster than real data, since they draw less power."""
    return torch.randn(shape, device=device).to(dtype)
