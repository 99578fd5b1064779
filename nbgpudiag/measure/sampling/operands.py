"""What a sampled line calls and works on, found by resolving its bytecode's names to the objects themselves.

So neither a variable's name nor an import's alias matters. Objects are only read, through `runtime/passive.py`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from itertools import islice
from types import BuiltinFunctionType, FrameType, MethodType, ModuleType
from typing import Any

import torch

from nbgpudiag.measure.sampling.call_sites import BytecodeOperator, NamePath, site_of
from nbgpudiag.record.vocabulary import CPU_ONLY_PACKAGES, Operands
from nbgpudiag.runtime import module_tree, passive, user_code

# How far a container or an object is searched for tensors. Those that hold any hold them near the top.
MAX_ITEMS = 4
MAX_DEPTH = 2

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # where `nn.Module` keeps what looks like its attributes
_TRAINING_TYPES = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_PLAIN_TYPES = (bool, int, float, str, bytes, torch.dtype, torch.Size)
_TO_GPU = ("to", "cuda", "type_as", "pin_memory")  # with one of these methods, work may use the GPU whatever it reads
_TO_HOST = ("cpu", "numpy", "tolist")
# PyTorch's functions and methods that wait for the GPU, as their result's size or value is needed on the host.
_WAITING_FUNCTIONS = (
    *("item", "cpu", "tolist", "equal", "allclose"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
)
_native: Any = torch._C
_TENSOR_FIELDS = vars(_native.TensorBase)

_LAUNCHING = frozenset({Operands.GPU, Operands.TRAINING})
_UNKNOWN = "unknown"  # beside `Operands`: something that may or may not use the GPU


class SampledWork:
    """The work at one frame's instruction. It holds the frame's variables, so it must not be kept."""

    def __init__(self, frame: FrameType, uses_gpu: bool) -> None:
        """`uses_gpu` says whether the loop does. If so, a model's parts that are on the CPU count as the host's."""
        self._site = site_of(frame)
        self._uses_gpu = uses_gpu
        # Reading them would change the dict from `locals()`, while the function may be going through it.
        variables = {} if user_code.uses_own_snapshot(frame.f_code) else user_code.local_variables(frame)
        self._scopes = (variables, frame.f_globals, frame.f_builtins)
        callee = self._site.callee
        self._method = callee.attribute if callee else None
        # The dotted name of the library's function that is being called, if any.
        self.callee = function_name(self._resolve(callee.path)[-1]) if callee and callee.path else None

    def operands(self, in_long_call: bool) -> Operands | None:
        """What the work is on, or None if that is unknown.

        The tick of `a @ b / np.sqrt(n)` is handled in NumPy's call, so the operators before a call count too. They do
        not if the stack sample is known to have fallen `in_long_call`, which launching an operator is not.
        """
        site = self._site
        is_call_alone = site.callee is not None and (in_long_call or self.callee == "time.sleep")
        kinds = set() if is_call_alone else self._kinds(site.operator_reads)
        operators_launch = bool(kinds & _LAUNCHING)
        if not operators_launch and is_cpu_only_function(self.callee):
            return Operands.HOST
        kinds |= self._kinds(site.call_reads)
        may_move = _UNKNOWN in kinds or any(word.partition(":")[0] in _TO_GPU for word in site.words)
        has_left_gpu = self._method not in (*_TO_HOST, "item") and any(word in _TO_HOST for word in site.words)
        if has_left_gpu and not may_move and not operators_launch:
            return Operands.HOST
        if Operands.TRAINING in kinds:
            return Operands.TRAINING
        if Operands.GPU in kinds:
            return Operands.GPU
        return None if may_move or not (site.callee or site.operator_reads) else Operands.HOST

    def waiting_function(self) -> str | None:
        """The name of the callee, if it is one of PyTorch's that wait when their operands are on the GPU."""
        site = self._site
        if self.callee and self.callee.startswith("torch."):
            name = self.callee.rpartition(".")[2]
        elif self.callee is None:  # the method of a computed value, or one that has a probe
            name = self._method or ""
        else:
            return None
        finds_indices = self.callee == "torch.where" and site.arguments == 1
        return name if finds_indices or name in _WAITING_FUNCTIONS else None

    def masking_line(self) -> int | None:
        """The line that has just indexed with a mask on the GPU, which waits to learn the result's size."""
        return next((operator.line for operator in self._site.operators if self._is_masking(operator)), None)

    def launching_line(self) -> int | None:
        """At a loop's turn, which launches nothing itself, the first line before it with an operator that does."""
        operators = () if self._site.callee else self._site.operators
        return next((operator.line for operator in operators if self._kinds(operator.reads) & _LAUNCHING), None)

    def _is_masking(self, subscript: BytecodeOperator) -> bool:
        key = subscript.key
        if key is None:
            return False
        if key.is_comparison:
            values = [value for path in subscript.reads for value in self._resolve(path)]
            tensors = [value for value in values if passive.is_a(value, torch.Tensor)]
            return bool(tensors) and all(map(_is_on_gpu, tensors))
        masks = [self._resolve(path)[-1] for path in (key.path, *key.mask_sources) if path]
        return any(_is_on_gpu(mask) and _tensor_field(mask, "dtype") is torch.bool for mask in masks)

    def _resolve(self, path: NamePath) -> list[Any]:
        """The variable's value and that of each attribute in turn. The list ends at the first None."""
        variable, *names = path
        scope = next((scope for scope in self._scopes if dict.__contains__(scope, variable)), {})
        values = [dict.get(scope, variable)]
        for name in names:
            if values[-1] is not None:
                values.append(_attribute(values[-1], name))
        return values

    def _kinds(self, paths: Iterable[NamePath]) -> set[str]:
        """The `Operands` that these names stand for, and perhaps `_UNKNOWN`. Plain data on the host adds none."""
        kinds: set[str] = set()
        for path in paths:
            if not any(dict.__contains__(scope, path[0]) for scope in self._scopes):
                kinds.add(_UNKNOWN)
            *owners, value = self._resolve(path)
            kinds |= self._kinds_of(value, MAX_DEPTH)
            is_plain_attribute = value is not None and (not callable(value) or passive.is_a(value, torch.nn.Module))
            if not owners or is_plain_attribute:
                continue
            owner = owners[-1]  # a method or a property works on it
            if not passive.is_a(owner, ModuleType):
                kinds |= self._kinds_of(owner, MAX_DEPTH)
            if value is None and user_code.is_users_class(type(owner)):
                kinds.add(_UNKNOWN)
        return kinds

    def _kinds_of(self, value: Any, depth: int) -> set[str]:
        if type(value) is str and value.startswith("cuda"):
            return {_UNKNOWN}
        if value is None or type(value) in _PLAIN_TYPES:
            return set()
        if type(value) is torch.device:
            return set() if value.type == "cpu" else {_UNKNOWN}
        if passive.is_a(value, torch.Tensor):
            return self._kinds_of_tensor(value)
        if passive.is_a(value, torch.nn.Module):
            return set() if self._uses_gpu and _is_left_on_cpu(value) else {Operands.TRAINING}
        if passive.is_a(value, _TRAINING_TYPES):
            return {Operands.TRAINING}

        if passive.is_a(value, (list, tuple, dict)):
            contents = passive.items(value, MAX_ITEMS)
        elif callable(value):
            return set() if _follows_its_operands(function_name(value)) else {_UNKNOWN}
        elif user_code.is_users_class(type(value)):
            contents = passive.items(passive.attributes(value), MAX_ITEMS)
        else:
            return set() if _cannot_launch(type(value).__module__) else {_UNKNOWN}
        return {kind for item in contents if depth for kind in self._kinds_of(item, depth - 1)}

    def _kinds_of_tensor(self, tensor: Any) -> set[str]:
        on_gpu = _is_on_gpu(tensor)
        if _tensor_field(tensor, "requires_grad") and (on_gpu or not self._uses_gpu):
            return {Operands.TRAINING}
        if on_gpu:
            return {Operands.GPU}
        return set() if _tensor_field(tensor, "is_cpu") else {_UNKNOWN}


def function_name(function: object) -> str | None:
    """The dotted name of a library's function or class, such as "time.sleep". None for any other object."""
    if type(function) is MethodType:
        function = function.__func__
    if not callable(function) or passive.is_a(function, torch.nn.Module):
        return None
    name = passive.attribute(function, "__name__")
    module = _module_name(function)
    if type(name) is not str or type(module) is not str or user_code.is_users_module(module):
        return None
    return f"{module}.{name}"


def _module_name(function: object) -> object:
    if passive.is_a(function, type):
        return vars(type)["__module__"].__get__(function)
    if module := passive.attribute(function, "__module__"):
        return module
    if type(function) is BuiltinFunctionType:
        return type(function.__self__).__module__
    return (passive.attribute(function, "__objclass__") or type(function)).__module__


def _attribute(owner: Any, name: str) -> Any:
    """A stored attribute, or a method of the owner's class. None if it would have to be computed."""
    if passive.is_a(owner, type):
        return passive.class_attribute(owner, name)
    stored = passive.attributes(owner)
    tables = [stored, *map(stored.get, _MODULE_TABLES)] if passive.is_a(owner, torch.nn.Module) else [stored]
    for table in tables:
        if isinstance(table, dict) and dict.__contains__(table, name):
            return dict.get(table, name)
    in_class = passive.class_attribute(type(owner), name)
    is_computed = passive.class_attribute(type(in_class), "__get__") is not None and not callable(in_class)
    return None if is_computed else in_class  # a field in C, such as a tensor's `T`, may do work too


def is_cpu_only_function(name: str | None) -> bool:
    """Whether the function of this dotted name launches nothing, whatever it is given."""
    return name is not None and (name == "time.sleep" or name.partition(".")[0] in CPU_ONLY_PACKAGES)


def _follows_its_operands(name: str | None) -> bool:
    """Whether this function uses the GPU only if its operands do. A mode such as `set_default_device` ends that."""
    if name is None:
        return False
    if name.startswith("torch."):
        return not name.startswith("torch.cuda.") and not _native._len_torch_function_stack()
    return _cannot_launch(name)


def _cannot_launch(dotted_name: str) -> bool:
    package = dotted_name.partition(".")[0]
    return package in CPU_ONLY_PACKAGES or package in sys.stdlib_module_names


def _is_left_on_cpu(module: torch.nn.Module) -> bool:
    weights = list(islice(module_tree.parameters(module), MAX_ITEMS))
    return bool(weights) and all(_tensor_field(weight, "is_cpu") for weight in weights)


def _is_on_gpu(value: object) -> bool:
    return passive.is_a(value, torch.Tensor) and bool(_tensor_field(value, "is_cuda"))


def _tensor_field(tensor: Any, name: str) -> Any:
    """A tensor's property, read without a call to the `__torch_function__` of a subclass or a mode."""
    with _native.DisableTorchFunction():
        return _TENSOR_FIELDS[name].__get__(tensor)
