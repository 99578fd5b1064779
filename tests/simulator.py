"""The truth, as the simulated GPU counts it."""

import ctypes
import os


def present():
    """Whether this process runs under tests/simgpu/simgpu."""
    return hasattr(ctypes.CDLL(None), "simgpu_kernel_ns")


def total(name):
    """This process's running total of "kernel_ns", "kernels", "syncs" or "blocked_ns"."""
    function = getattr(ctypes.CDLL(None), f"simgpu_{name}")
    function.restype = ctypes.c_int64
    return function()


def new_card():
    """A value for SIMGPU_STATE that gives a process a card of its own, for as long as this one lives."""
    descriptor = ctypes.CDLL(None).memfd_create(b"simgpu-state", 0)
    return f"/proc/{os.getpid()}/fd/{descriptor}"
