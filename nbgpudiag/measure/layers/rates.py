"""What a device reaches in a large matrix product or convolution, measured on the spot."""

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
        flops, seconds = _time(prepare(side, dtype, stopwatch.device), stopwatch)
        best = max(best, flops / seconds)
        if seconds >= LONG_ENOUGH_S:
            break
    return best


def _time(trial: _Trial, stopwatch: Stopwatch) -> tuple[int, float]:
    """The first run chooses a kernel, and keeps a GPU busy while the others are launched."""
    stamps = []
    for _ in range(REPEATS + 1):
        trial.run()
        stamps.append(stopwatch.stamp())
    return trial.flops, min(map(stopwatch.between_s, stamps, stamps[1:]))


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
