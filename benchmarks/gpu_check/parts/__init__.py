"""The parts of the check. Each module has a function `steps`, which returns its `Step`s.

A module must not start CUDA before a step runs, since each step is a fork.
"""

from importlib import import_module

# Each part's module, and the arguments of its `steps`. The GPU's tests come last, as they take longest.
PARTS = {
    "self-test": ("known_timing",),
    "nvml": ("nvml_readings",),
    "workloads": ("workloads",),
    "rerun": ("rerun",),
    "parking": ("parking",),
    "out-of-memory": ("out_of_memory",),
    "trace": ("trace",),
    "graphs": ("graphs",),
    "inductor": ("inductor",),
    "overhead": ("overhead",),
    "tests-1": ("gpu_tests", 0, 4),
    "tests-2": ("gpu_tests", 1, 4),
    "tests-3": ("gpu_tests", 2, 4),
    "tests-4": ("gpu_tests", 3, 4),
}


def steps_of(part):
    module, *arguments = PARTS[part]
    return import_module(f"{__name__}.{module}").steps(*arguments)
