"""The operations in a `torch.profiler` trace, with the time of their kernels, and calls that repeat them."""

import gzip
import json
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

aten = torch.ops.aten
DTYPES = {"float": torch.float32, "c10::BFloat16": torch.bfloat16}
OPERATOR = ("cpu_op", "Operator")  # the current name of each category, and the old one
RUNTIME = ("cuda_runtime", "cuda_driver", "Runtime")
KERNEL = ("kernel", "Kernel")


@dataclass(frozen=True)
class Operand:
    """A tensor that an operation was given. Older traces have no strides."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None

    def allocate(self):
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device="cuda")
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cuda")


@dataclass(frozen=True)
class Operation:
    """Equal operations do the same work."""

    name: str
    operands: tuple[Operand, ...]
    tf32: bool = False
    causal: bool = False


def _convolve(x, weight, y):
    return functional.conv2d(x, weight, stride=x.shape[-1] // y.shape[-1], padding=(weight.shape[-1] - 1) // 2)


def _input_gradient(dy, weight):
    """The trace omits the stride. It changes the size of the result, but not the arithmetic."""
    shape = (len(dy), weight.shape[1], *dy.shape[2:])
    return torch.nn.grad.conv2d_input(shape, weight, dy, padding=weight.shape[-1] // 2)


def _weight_gradient(dy, x, weight):
    stride = x.shape[-1] // dy.shape[-1]
    return torch.nn.grad.conv2d_weight(x, weight.shape, dy, stride, padding=weight.shape[-1] // 2)


def _layer_norm_backward(dy, x, mean, deviation, weight, bias):
    return aten.native_layer_norm_backward(dy, x, weight.shape, mean, deviation, weight, bias, [True] * 3)


def _batch_norm_backward(x, dy, *statistics):
    return aten.cudnn_batch_norm_backward(x, dy, *statistics, 1e-5, x.new_empty(0, dtype=torch.uint8))


def _attend(*tensors, causal=False):
    return functional.scaled_dot_product_attention(*[x.transpose(1, 2) for x in tensors], is_causal=causal)


# Each takes the operation's tensors. Its other arguments are not always recorded, and hardly change the work.
CALLS = {
    "mm": torch.mm,
    "bmm": torch.bmm,
    "addmm": torch.addmm,
    "cudnn_convolution": _convolve,
    "cudnn_convolution_backward_input": _input_gradient,
    "cudnn_convolution_backward_weight": _weight_gradient,
    "_flash_attention_forward": _attend,
    "native_layer_norm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    "native_layer_norm_backward": _layer_norm_backward,
    "cudnn_batch_norm": lambda *tensors: aten.cudnn_batch_norm(*tensors, True, 0.1, 1e-5),
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1),
    "add": lambda x, y=2, _out=None: x + y,
    "add_": lambda x, y=2: x.add_(y),
    "mul": lambda x, y=2, _out=None: x * y,
    "mul_": lambda x, y=2: x.mul_(y),
    "copy_": torch.Tensor.copy_,
    "fill_": lambda x: x.fill_(1),
    "pow": lambda x: x**2,
    "neg": torch.neg,
    "clamp_min": lambda x, _out=None: x.clamp_min(0),
    "threshold_backward": lambda dy, x: aten.threshold_backward(dy, x, 0),
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "tanh_backward": aten.tanh_backward,
}


def prepare(operation):
    """Return a call that repeats the operation on the GPU."""
    tensors = [operand.allocate() for operand in operation.operands]
    options = {"causal": True} if operation.causal else {}
    torch.backends.cuda.matmul.allow_tf32 = operation.tf32
    torch.backends.cudnn.allow_tf32 = operation.tf32
    return lambda: CALLS[operation.name](*tensors, **options)


def read(path):
    """Return (operation, its kernels' events) for each that `CALLS` can repeat, and the microseconds of all kernels."""
    with gzip.open(path) as file:
        events = json.load(file)["traceEvents"]
    kernels = [event for event in events if event.get("cat") in KERNEL]
    found = [(_operation(event, own), own) for event, own in _launched_by(events, kernels)]
    repeatable = [(operation, own) for operation, own in _complete_convolutions(found) if _can_repeat(operation)]
    return repeatable, sum(kernel["dur"] for kernel in kernels)


def _launched_by(events, kernels):
    """Pair each operator with the kernels that it launched itself, in the order of its thread."""
    by_correlation = {kernel["args"]["correlation"]: kernel for kernel in kernels}
    on_host = [event for event in events if event.get("cat") in OPERATOR + RUNTIME]
    stacks = defaultdict(list)
    launched = {}
    for event in sorted(on_host, key=lambda event: (str(event["tid"]), event["ts"], -event["dur"])):
        stack = stacks[str(event["tid"])]
        while stack and stack[-1]["ts"] + stack[-1]["dur"] < event["ts"] + event["dur"]:
            stack.pop()
        if event["cat"] in OPERATOR:
            stack.append(event)
        elif stack and (kernel := by_correlation.get(event["args"].get("correlation"))):
            launched.setdefault(id(stack[-1]), (stack[-1], []))[1].append(kernel)
    return launched.values()


def _operation(event, kernels):
    arguments = event["args"]
    shapes = arguments.get("Input Dims", [])
    strides = arguments.get("Input Strides", [None] * len(shapes))
    operands = tuple(
        Operand(DTYPES[dtype], tuple(shape), stride and tuple(stride))
        for dtype, shape, stride in zip(arguments.get("Input type", []), shapes, strides)
        if dtype in DTYPES and shape
    )
    name = event["name"].removeprefix("aten::")
    tf32 = any("tensorop_s1688" in kernel["name"] or "tf32" in kernel["name"] for kernel in kernels)
    causal = name == "_flash_attention_forward" and arguments["Concrete Inputs"][8] == "True"
    return Operation(name, operands, tf32, causal)


def _complete_convolutions(found):
    """A convolution's missing tensor is the next operation's input, or the previous one's weight."""
    operations = [operation for operation, _ in found]
    for index, (operation, kernels) in enumerate(found):
        missing = ()
        if operation.name == "cudnn_convolution":
            later = (other.operands[0] for other in operations[index + 1 :] if other.operands)
            missing = (next(later),)
        elif operation.name == "cudnn_convolution_backward_weight":
            if operations[index - 1].name != "cudnn_convolution_backward_input":
                continue
            missing = operations[index - 1].operands[1:]
        yield replace(operation, operands=operation.operands + missing), kernels


def _can_repeat(operation):
    """Operands of other types were left out, and an operation without them would be another."""
    if operation.name == "copy_":
        return len(operation.operands) == 2
    return operation.name in CALLS and bool(operation.operands)
