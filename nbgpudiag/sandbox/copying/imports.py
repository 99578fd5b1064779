"""Which libraries a rerun's process imports before it loads the copy."""

from __future__ import annotations

import sys
import types
from typing import Any

from nbgpudiag.runtime.user_code import is_users_module, users_modules
from nbgpudiag.sandbox.copying.definitions import top_level_package
from nbgpudiag.sandbox.state.reach import is_shell_name

# What the kernel imports for its own sake. A rerun that needs one of them imports it then.
_KERNELS_OWN = {"nbgpudiag", "IPython", "ipykernel", "ipywidgets", "bokeh", "debugpy", "zmq", "builtins", "__main__"}


def packages_in(variables: dict[str, Any]) -> set[str]:
    """The packages of the modules, classes and functions among these variables."""
    packages = set()
    for name, value in variables.copy().items():
        if is_shell_name(name):
            continue
        if issubclass(type(value), types.ModuleType):
            packages.add(top_level_package(vars(value).get("__name__")))
        elif issubclass(type(value), type | types.FunctionType):
            packages.add(top_level_package(value.__module__))
    return packages


def modules_to_import(namespace: dict[str, Any], packages: set[str] | None = None) -> list[str]:
    """What the kernel has imported of the notebook's libraries and of `packages`, in its order.

    Importing a submodule may patch classes or register a plugin, so the cell may need it without naming it.
    """
    wanted = {"torch", *packages_in(namespace), *(packages or ())}
    for name, module in users_modules().items():
        if top_level_package(name) in wanted:
            wanted |= packages_in(vars(module))
    wanted -= _KERNELS_OWN
    names = [name for name in sys.modules.copy() if top_level_package(name) in wanted and not is_users_module(name)]
    # PyTorch imports its private parts when it needs them. Every optimizer needs Dynamo, which takes seconds.
    return [name for name in names if not name.startswith("torch._") or name == "torch._dynamo"]
