"""How fast the calling thread's core is just now. On a shared host that changes by half from second to second."""

from __future__ import annotations

from time import perf_counter

_WARM_UP = range(300)
_NUMBERS = range(1000)  # adding them takes about 15 µs


def cpu_speed() -> float:
    """Return the additions in a microsecond. A reading that loses its core is near zero, and moves a mean little."""
    sum(_WARM_UP)
    began = perf_counter()
    sum(_NUMBERS)
    return len(_NUMBERS) / max(1.0, 1e6 * (perf_counter() - began))
