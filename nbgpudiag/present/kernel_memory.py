"""What `%gpudiag --memory` and `free_memory()` say, as text and as HTML."""

from __future__ import annotations

import textwrap

from nbgpudiag.present import html
from nbgpudiag.present.memory_bar import build_bar, format_bar, suggest_freeing
from nbgpudiag.record.memory import GpuMemory
from nbgpudiag.record.units import size

NO_GPU = "This kernel holds no GPU memory, and no GPU was found."


def render_memories(memories: list[GpuMemory]) -> dict[str, str]:
    """A MIME bundle with a bar for each GPU."""
    if not memories:
        return {"text/plain": NO_GPU}
    paragraphs = ["\n".join(format_bar(build_bar(memory))) for memory in memories]
    view = html.load_macros().kernel_memory(memories)
    return {
        "text/plain": "\n\n".join([*paragraphs, *_format_suggestions(memories)]),
        "text/html": str(html.load_style("report.css") + view),
    }


def describe_freeing(freed_bytes: int, memories: list[GpuMemory]) -> str:
    """What was freed, and how to free what is left in `memories`."""
    left = [memory.allocated_bytes for memory in memories if memory.allocated_bytes is not None]
    sentence = f"Freed {size(freed_bytes)} of GPU memory"
    sentence += f"; tensors still hold {size(sum(left))}." if left else "."
    return "\n".join([f"{sentence} %debug has no error to open now.", *_format_suggestions(memories)])


def _format_suggestions(memories: list[GpuMemory]) -> list[str]:
    return [f"{sentence}\n{textwrap.indent(code, '  ')}" for sentence, code in suggest_freeing(memories)]
