"""The arithmetic of PyTorch's matrix operators, from the shapes of their arguments.

A multiplication and an addition count as two operations, and a backward pass as one forward pass for each gradient.
PyTorch's own counter is not used: it lacks attention on the CPU and recurrent layers, ignores a convolution's groups in
the weights' gradient, and counts what fused attention recomputes.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

Kind = Literal["product", "convolution", "attention", "recurrent"]
Count = Callable[[Any, Any], int]  # from an operator's arguments and its result

# In the names of operators whose arithmetic may rival that of a matrix product.
_HEAVY = re.compile(
    r"mm$|matmul|linear$|linear_backward|conv(?!ert)|attention|attn|transformer|rnn|_fft_|linalg_(?!vector_norm|cross)"
    r"|cholesky|solve|cdist|pdist|trilinear"
)
_ELEMENTWISE = re.compile(r"upsample|_thnn_fused")  # these only sound like it
# PyTorch's own operators. Those of any other namespace are an extension's, and may compute anything.
_OWN_NAMESPACES = frozenset({"aten", "prim", "prims", "profiler", "c10d", "_c10d_functional"})


class Formula(NamedTuple):
    """How to count one operator."""

    kind: Kind
    flops: Count
    operand: int = 0  # the position of an argument whose type the arithmetic has


def _product(first: int, args: Any, _result: Any) -> int:
    """Each element of the left matrix meets each column of the right one."""
    left, right = args[first : first + 2]
    columns = right.shape[-1] if right.dim() > 1 else 1
    return 2 * _stored_elements(left) * int(columns)


def _stored_elements(tensor: torch.Tensor) -> int:
    return tensor.numel() if tensor.layout == torch.strided else int(tensor._nnz())


def _convolved(inputs: torch.Tensor, weight: torch.Tensor, outputs: torch.Tensor, is_transposed: bool) -> int:
    """Each output takes one filter's weights. In a transposed convolution, each input does."""
    elements = inputs.numel() if is_transposed else outputs.numel()
    return 2 * elements * math.prod(weight.shape[1:])


def _convolution(args: Any, result: Any) -> int:
    inputs, weight, _bias, _stride, _padding, _dilation, is_transposed, *_ = args
    return _convolved(inputs, weight, result, is_transposed)


def _convolution_backward(args: Any, _result: Any) -> int:
    gradient, inputs, weight, _bias, _stride, _padding, _dilation, is_transposed, *_, wanted = args
    for_inputs, for_weight, _for_bias = wanted
    return sum((for_inputs, for_weight)) * _convolved(inputs, weight, gradient, is_transposed)


def _attention(args: Any, _result: Any) -> int:
    """The scores, and then the sum of the values. A causal mask is not deducted, as in published figures."""
    query, key, value, *_ = args
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return int(2 * scores * (query.shape[-1] + value.shape[-1]))


def _attention_backward(args: Any, result: Any) -> int:
    return 2 * _attention(args[1:], result)


def _recurrent(inputs: torch.Tensor, weights: Any) -> int:
    """Each matrix is applied once to each position of each sequence."""
    positions = math.prod(inputs.shape[:-1])
    return 2 * positions * sum(weight.numel() for weight in weights if weight.dim() > 1)


def _cudnn_rnn(passes: int, args: Any, _result: Any) -> int:
    return passes * _recurrent(args[0], args[1])


def _onednn_rnn(passes: int, args: Any, _result: Any) -> int:
    return passes * _recurrent(args[0], args[1:3])


_ATTENTION_KERNELS = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)
FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), Formula("product", partial(_product, 0))),
    **dict.fromkeys(
        ("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addbmm", "addmv", "_sparse_addmm"),
        Formula("product", partial(_product, 1), operand=2),
    ),
    **dict.fromkeys(("convolution", "_convolution"), Formula("convolution", _convolution)),
    "convolution_backward": Formula("convolution", _convolution_backward),
    **dict.fromkeys(_ATTENTION_KERNELS, Formula("attention", _attention)),
    **{f"{name}_backward": Formula("attention", _attention_backward) for name in _ATTENTION_KERNELS},
    "_cudnn_rnn": Formula("recurrent", partial(_cudnn_rnn, 1)),
    "_cudnn_rnn_backward": Formula("recurrent", partial(_cudnn_rnn, 2)),
    "mkldnn_rnn_layer": Formula("recurrent", partial(_onednn_rnn, 1)),
    "mkldnn_rnn_layer_backward": Formula("recurrent", partial(_onednn_rnn, 2)),
}


def may_be_heavy(namespace: str, name: str) -> bool:
    """Whether an operator that has no formula may do as much arithmetic as one that has."""
    if namespace not in _OWN_NAMESPACES:
        return True
    return bool(_HEAVY.search(name)) and not _ELEMENTWISE.search(name)
