"""Independent descriptions of a notebook's state and of a folder, for holding "after" against "before"."""

import builtins
import io
import os
import random
import re
import signal
import threading
import types
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

MEASURED = ("faster", "slower", "no-difference", "undecided")


def describe(value, seen, identities=True):
    """Values bit for bit, with the identities of mutable objects."""
    if isinstance(value, int | float | str | bytes | None | Path | np.generic):
        return repr(value)
    if id(value) in seen:
        return "again"
    seen[id(value)] = value

    def each(values):
        return [describe(one, seen, identities) for one in values]

    found = [type(value).__name__, id(value) if identities and not isinstance(value, tuple) else None]
    if isinstance(value, torch.Tensor) and value.is_nested:
        found += [part.tolist() for part in value.unbind()]
    elif isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().contiguous()
        found += [dense.flatten().view(torch.uint8).numpy().tobytes(), value.shape, value.device, value.requires_grad]
        found += [
            value.data_ptr() if identities and not value.is_sparse else None,
            value.is_leaf and each([value.grad]),
        ]
    elif isinstance(value, np.ndarray):
        found += each(value.flat) if value.dtype == object else [value.tobytes()]
    elif isinstance(value, dict):
        found += each(value) + each(value.values())
    elif isinstance(value, list | tuple | deque | set):
        found += each(value)
    elif isinstance(value, torch.Generator):
        found.append(value.get_state().tolist())
    elif isinstance(value, np.random.Generator):
        found.append(value.bit_generator.state)
    elif isinstance(value, random.Random):
        found.append(value.getstate())
    elif isinstance(value, io.StringIO):
        found.append(value.getvalue())
    elif isinstance(value, io.IOBase):
        return [*found, value.closed, sorted(vars(value))]
    elif isinstance(value, types.FunctionType):
        found += each(cell.cell_contents for cell in value.__closure__ or ()) + each(value.__defaults__ or ())
    elif type(value).__module__.startswith("pandas"):
        return [*found, value.to_json()]
    if isinstance(value, type | types.ModuleType):
        if value.__name__ == "helpers" or getattr(value, "__module__", "") == "__main__":
            found += each(member for name, member in vars(value).items() if not name.startswith("__"))
    elif type(value).__module__.startswith(("__main__", "helpers", "torch", "types", "argparse", "lightning")):
        found += each(getattr(value, name) for name in getattr(type(value), "__slots__", ()))
        if "DataLoaderIter" not in type(value).__name__:
            found += [list(getattr(value, "__dict__", ())), each(getattr(value, "__dict__", {}).values())]
    return found


def state(variables, identities=True):
    seen = {}
    names = [name for name in variables if not re.fullmatch(r"_.*|In|Out|run|exit|quit|get_ipython", name)]
    found = {name: describe(variables[name], seen, identities) for name in names}
    found["random"] = repr((random.getstate(), np.random.get_state()[1:])), torch.get_rng_state().tolist()
    found["flags"] = torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision(), torch.is_grad_enabled()
    found["process"] = Path.cwd() if identities else None, dict(os.environ), signal.getsignal(signal.SIGINT)
    found["functions"] = builtins.open, builtins.__import__, os.stat, os.remove, threading.Thread.start, torch.Tensor.to
    return found


def files(folder="."):
    paths = (path for path in Path(folder).rglob("*") if "__pycache__" not in path.parts)
    return {path: (path.is_file() and path.read_bytes(), path.lstat().st_mtime_ns * path.is_file()) for path in paths}


def rerun_processes(parent=None):
    """The supervisors and reruns, with their forked workers, that descend from a process."""
    found = []
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            if re.search(r"nbgpudiag.sandbox.process", " ".join(process.cmdline())):
                found.append(process)
    return found


def differences(before, after):
    return [name for name in before.keys() | after.keys() if before.get(name) != after.get(name)]


def traceless(notebook, verdicts=MEASURED, **changes):
    """Make a what-if, and check that it got its verdict and changed nothing."""
    before = state(notebook.variables) | files()
    experiment = notebook["run"].what_if(**changes)
    assert differences(before, state(notebook.variables) | files()) == []
    assert rerun_processes() == []
    assert experiment.verdict in verdicts, experiment.reason
    return experiment
