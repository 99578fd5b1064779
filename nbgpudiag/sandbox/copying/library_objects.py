"""Reducers for other libraries' objects whose own pickling fails, or loses what a rerun needs."""

from __future__ import annotations

import importlib
import io
import ssl
import types
from collections.abc import Callable
from typing import Any

import torch

from nbgpudiag import frameworks
from nbgpudiag.sandbox.copying import load_context
from nbgpudiag.sandbox.copying.reduction import Reduced, Reducer, make_then_fill
from nbgpudiag.sandbox.effects import loggers
from nbgpudiag.sandbox.exceptions import NeedsKernel
from nbgpudiag.sandbox.placeholder import Placeholder, class_name
from nbgpudiag.sandbox.state import contents


def compiled_function(function: types.FunctionType) -> Reduced | None:
    """For what `torch.compile` or `torch.compiler.disable` made of a function. It is compiled anew."""
    if "_dynamo" not in function.__code__.co_filename or "_torchdynamo_orig_callable" not in vars(function):
        return None
    names = function.__code__.co_freevars
    closure = {names[position]: value for position, value in contents.closure_of(function).items()}
    if "self" not in closure:
        return None
    return _compile, (closure["self"], vars(function)["_torchdynamo_orig_callable"])


def _compile(context: Callable[[Any], Any], function: Any) -> Any:
    return context(function)


def _compiler_context(context: Any) -> Reduced:
    backend = context.callback
    for link in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"):  # the second in older versions
        while hasattr(backend, link):
            backend = getattr(backend, link)
    dynamic = getattr(context, "_dynamic", getattr(backend, "dynamic", None))
    return _make_compiler_context, (backend, bool(getattr(context, "fullgraph", False)), dynamic)


def _make_compiler_context(backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    return importlib.import_module("torch._dynamo").optimize(backend, nopython=fullgraph, dynamic=dynamic)


def _script_module(module: Any) -> Reduced:
    saved = io.BytesIO()
    torch.jit.save(module, saved)
    tensors = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers())
    return _make_script_module, (saved.getvalue(), tensors)


def _make_script_module(saved: bytes, tensors: dict[str, torch.Tensor]) -> Any:
    """With the copied tensors in place of the saved ones, since an optimizer holds those."""
    module = torch.jit.load(io.BytesIO(saved), map_location="cpu")
    for path, tensor in tensors.items():
        *parents, name = path.split(".")
        owner = module
        for parent in parents:
            owner = getattr(owner, parent)
        setattr(owner, name, tensor)
    return module


def _script_function(function: Any) -> Reduced:
    return _make_script_module, (function.save_to_buffer(), {})


def _generator(generator: torch.Generator) -> Reduced:
    return _make_generator, (generator.device, generator.get_state())


def _make_generator(device: torch.device, state: torch.Tensor) -> torch.Generator:
    return torch.Generator(device).set_state(state)


def _operator(operator: Any) -> Reduced:
    return _find_operator, (str(operator),)


def _find_operator(dotted_name: str) -> Any:
    found: Any = torch.ops
    for name in dotted_name.split("."):
        found = getattr(found, name, None)
    return found or Placeholder(NeedsKernel(f"The operator {dotted_name} was registered in the kernel"))


def _number_type(info: torch.finfo | torch.iinfo) -> Reduced:
    return _make_number_type, (isinstance(info, torch.finfo), getattr(torch, info.dtype))


def _make_number_type(is_floating: bool, dtype: torch.dtype) -> Any:
    return torch.finfo(dtype) if is_floating else torch.iinfo(dtype)


def _hook_handle(handle: Any) -> Reduced:
    """Its own pickling copies the table of hooks, so that removing the hook would do nothing."""
    return make_then_fill(contents.blank, (type(handle),), contents.fill, tuple(contents.read(handle)))


def _triton_kernel(kernel: Any) -> Reduced:
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    options = {name: getattr(kernel, name) for name in names if hasattr(kernel, name)}
    return _make_triton_kernel, (type(kernel), kernel.fn, options)


def _make_triton_kernel(cls: type, function: types.FunctionType, options: dict[str, Any]) -> Any:
    return cls(function, **options)


def _hdf5_object(value: Any) -> Reduced | None:
    """One that is open for writing has no copy: its file may be incomplete on disk."""
    if not value or value.file.mode != "r":
        return None
    name = None if type(value).__name__ == "File" else value.name
    _, slots, cache_bytes, preemption = value.file.id.get_access_plist().get_cache()
    chunk_cache = {"rdcc_nslots": slots, "rdcc_nbytes": cache_bytes, "rdcc_w0": preemption}  # it decides the speed
    return _open_hdf5, (value.file.filename, name, chunk_cache)


def _open_hdf5(path: str, name: str | None, chunk_cache: dict[str, float]) -> Any:
    file = importlib.import_module("h5py").File(path, "r", **chunk_cache)
    load_context.current.get().files.append(file)
    return file if name is None else file[name]


def _urllib3_pool(pool: Any) -> Reduced:
    """An HTTP client's copy makes connections of its own."""
    size = pool.pool.maxsize
    return make_then_fill(_make_urllib3_pool, (type(pool), size), contents.set_attributes, _without(pool, "pool"))


def _make_urllib3_pool(cls: Any, size: int) -> Any:
    pool = contents.blank(cls)
    pool.pool = cls.QueueCls(size)
    for _ in range(size):
        pool.pool.put(None)
    return pool


def _httpcore_pool(pool: Any) -> Reduced:
    attributes: dict[str, Any] = contents.copy_attributes(pool) | {"_connections": [], "_requests": []}
    return make_then_fill(contents.blank, (type(pool),), contents.set_attributes, attributes)


def _without(value: Any, name: str) -> dict[str, Any]:
    return {key: attribute for key, attribute in contents.copy_attributes(value).items() if key != name}


def _tls_context(context: ssl.SSLContext) -> Reduced:
    """A client's own certificate cannot be read back, and is lost."""
    authorities = b"".join(ssl.SSLContext.get_ca_certs(context, binary_form=True))
    return _make_tls_context, (authorities, context.check_hostname, context.verify_mode)


def _make_tls_context(authorities: bytes, check_hostname: bool, verify_mode: ssl.VerifyMode) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=authorities or None)
    context.check_hostname = check_hostname
    context.verify_mode = verify_mode
    return context


def _shared_state_instance(state: Any) -> Reduced:
    """For an object whose `__dict__` belongs to its class. `state.library_state` carries that dict."""
    return _make_shared_state_instance, (type(state),)


def _make_shared_state_instance(cls: Any) -> Any:
    state = object.__new__(cls)
    state.__dict__ = cls._shared_state
    return state


def _blank(value: Any) -> Reduced:
    """For a writer whose methods a rerun silences."""
    return contents.blank, (type(value),)


def _inert(_: Any) -> Reduced:
    return loggers.Inert, ()


def _wandb_run(run: Any) -> Reduced:
    return loggers.wandb_run, (dict(run.config),)


def _wandb_config(config: Any) -> Reduced:
    return loggers.Config, (dict(config),)


def _widget(widget: Any) -> Reduced:
    """A slider's value may be a setting of the training. All else about a widget is output."""
    values = vars(widget).get("_trait_values", {})
    return loggers.inert_with, ({name: values[name] for name in ("value", "min", "max", "children") if name in values},)


# By the full name of the class or of one of its bases.
_REDUCERS: dict[str, Reducer] = {
    "torch.finfo": _number_type,
    "torch.iinfo": _number_type,
    "torch._C.Generator": _generator,
    "torch._dynamo.eval_frame.OptimizeContext": _compiler_context,
    "torch.jit._script.RecursiveScriptModule": _script_module,
    "torch.jit._trace.TracedModule": _script_module,
    "torch.jit.ScriptFunction": _script_function,
    "torch.jit.torch.jit.ScriptFunction": _script_function,  # as pybind11 3 names it
    "torch._ops.OpOverloadPacket": _operator,
    "torch._ops.OpOverload": _operator,
    "torch.utils.hooks.RemovableHandle": _hook_handle,
    "torch.cuda.streams.Stream": lambda stream: (torch.cuda.Stream, (stream.device,)),
    "torch.cuda.streams.Event": lambda _: (torch.cuda.Event, (True,)),
    "triton.runtime.jit.JITFunction": _triton_kernel,
    "h5py._hl.base.HLObject": _hdf5_object,
    "urllib3.connectionpool.HTTPConnectionPool": _urllib3_pool,
    "httpcore.ConnectionPool": _httpcore_pool,
    "ssl.SSLContext": _tls_context,
    **dict.fromkeys(frameworks.shared_state_classes(), _shared_state_instance),
    "tensorboard.summary.writer.event_file_writer.EventFileWriter": _blank,
    "tensorboardX.event_file_writer.EventFileWriter": _blank,
    "wandb.sdk.wandb_run.Run": _wandb_run,
    "wandb.sdk.wandb_config.Config": _wandb_config,
    "wandb.sdk.wandb_summary.Summary": _inert,
    "wandb.sdk.lib.preinit.PreInitObject": _inert,
    "ipywidgets.widgets.widget.Widget": _widget,
    "IPython.core.display_functions.DisplayHandle": _inert,
    "IPython.core.display.DisplayHandle": _inert,  # in IPython 7
}
_LOGGER_PACKAGES = ("comet_ml.", "neptune.", "clearml.", "aim.")


def reducer_for(cls: type) -> Reducer | None:
    names = [class_name(base) for base in cls.__mro__]
    if names[0].startswith(_LOGGER_PACKAGES):
        return _inert
    return next((_REDUCERS[name] for name in names if name in _REDUCERS), None)
