"""The states of random generators, read without drawing from them, to tell whether other code has."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


class Generators:
    """The global generators, and those among the user's `variables`."""

    def __init__(self, variables: Iterable[object]) -> None:
        self._own: list[Any] = [
            value for value in variables if type(value) in (random.Random, np.random.RandomState, np.random.Generator)
        ]

    def python_state(self) -> list[int]:
        """Of Python's and NumPy's generators, whose numbers reach a tensor operation as plain values or not at all."""
        return [_state(generator) for generator in (random, np.random, *self._own)]

    def state(self) -> list[int]:
        """Of PyTorch's generators as well. A GPU's offset is kept on the host, so reading it does not wait."""
        on_cpu = hash(torch.get_rng_state().numpy().tobytes())
        on_gpus = [generator.get_offset() for generator in torch.cuda.default_generators]
        return [*self.python_state(), on_cpu, *on_gpus]


def _state(generator: Any) -> int:
    if type(generator) is np.random.Generator:
        return hash(str(generator.bit_generator.state))
    if generator is random or type(generator) is random.Random:
        return hash(generator.getstate())
    _, keys, *position = generator.get_state()
    return hash((keys.tobytes(), *position))
