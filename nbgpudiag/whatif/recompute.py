"""Choosing the parts of a model whose activations are recomputed, and doing that or writing the code for it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from nbgpudiag.runtime import passive

LEAST_LAYERS = 4  # in a flat Sequential: two segments of two, since the last segment is never recomputed
_OPTIONS = {"use_reentrant": False}  # the other kind gives no gradients after frozen embeddings


class _Part(NamedTuple):
    """`own`: a model with its own switch. `blocks`: a container of blocks. `layers`: a flat Sequential."""

    kind: Literal["own", "blocks", "layers"]
    module: Any
    path: str  # from the model, such as ".encoder.layers"


def turn_on(model: torch.nn.Module) -> None:
    """Do to the model what the code from `as_code` does."""
    for kind, module, _ in list(_find_parts(model, "")):
        if kind == "own":
            module.gradient_checkpointing_enable(gradient_checkpointing_kwargs=dict(_OPTIONS))
        elif kind == "layers":
            module.forward = partial(checkpoint_sequential, list(module), _count_segments(module), **_OPTIONS)
        else:
            for block in module:
                if list(block.children()):
                    block.forward = partial(checkpoint, type(block).forward, block, **_OPTIONS)


def as_code(model: torch.nn.Module, name: str) -> str | None:
    """Return statements that turn checkpointing on for the variable `name`, also if they are run twice."""
    lines = []
    needs_imports = False
    for kind, module, path in _find_parts(model, name):
        if kind == "own":
            lines.append(f"{path}.gradient_checkpointing_enable(gradient_checkpointing_kwargs={_OPTIONS})")
        elif kind == "layers":
            needs_imports = True
            arguments = f"list({path}), {_count_segments(module)}, use_reentrant=False"
            lines.append(
                f"{path}.forward = functools.partial(torch.utils.checkpoint.checkpoint_sequential, {arguments})"
            )
        else:
            needs_imports = True
            arguments = "type(_block).forward, _block, use_reentrant=False"
            lines.append(f"for _block in {path}:")
            lines.append("    if list(_block.children()):")
            lines.append(f"        _block.forward = functools.partial(torch.utils.checkpoint.checkpoint, {arguments})")
    if needs_imports:
        lines.insert(0, "import functools, torch.utils.checkpoint")
    return "\n".join(lines) or None


def _find_parts(module: Any, path: str) -> Iterator[_Part]:
    """Yield the outermost parts. This runs in the kernel too, so it reads only what modules have stored."""
    children = _children(module)
    if passive.attribute(module, "supports_gradient_checkpointing") is True:
        yield _Part("own", module, path)
        return
    is_container = passive.is_a(module, torch.nn.Sequential | torch.nn.ModuleList)
    blocks = [child for child in children.values() if _children(child)]
    is_callable = not any(passive.is_a(block, torch.nn.ModuleList | torch.nn.ModuleDict) for block in blocks)
    if is_container and len(blocks) > 1 and is_callable:
        yield _Part("blocks", module, path)
    elif type(module) is torch.nn.Sequential and not blocks and _count_segments(module):
        yield _Part("layers", module, path)
    else:
        for name, child in children.items():
            yield from _find_parts(child, path + accessor(module, name))


def accessor(parent: Any, name: str) -> str:
    """Return the code that leads from a module to its child, such as ".encoder" or "[0]"."""
    if name.isidentifier():
        return f".{name}"
    is_position = name.isdigit() and passive.is_a(parent, torch.nn.Sequential | torch.nn.ModuleList)
    return f"[{name}]" if is_position else f".get_submodule({name!r})"


def _children(module: Any) -> dict[str, Any]:
    return {name: child for name, child in passive.attributes(module).get("_modules", {}).items() if child is not None}


def _count_segments(sequence: Any) -> int | None:
    """About the square root of the layers keeps the least. No segment may begin by overwriting its input."""
    layers = list(_children(sequence).values())
    if len(layers) < LEAST_LAYERS:
        return None
    for segments in sorted(range(2, len(layers) // 2 + 1), key=lambda count: abs(count - math.sqrt(len(layers)))):
        length = len(layers) // segments
        if not any(passive.attribute(layer, "inplace") for layer in layers[: length * (segments - 1) : length]):
            return segments
    return None
