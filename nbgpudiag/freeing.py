"""`free_memory()`: getting back the GPU memory that a failed cell still holds."""

from __future__ import annotations


def free_memory() -> int:
    """Let go of what old tracebacks and IPython's output history hold on the GPU, and return the bytes freed.

    This ends `%debug`. It never deletes a variable, but prints the `del` line for each large one.
    """
    freed_bytes, description = free_and_describe()
    print(description)
    return freed_bytes


def free_and_describe() -> tuple[int, str]:
    """`free_memory`, with its message in place of printing it."""
    # Imported here, so that `import nbgpudiag` does not import PyTorch.
    from nbgpudiag.measure.memory import kernel
    from nbgpudiag.present.kernel_memory import describe_freeing

    freed_bytes = kernel.release()
    return freed_bytes, describe_freeing(freed_bytes, kernel.measure_now())
