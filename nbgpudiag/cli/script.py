"""Running the user's script as `python script.py` would: with its own `__main__`, arguments and traceback."""

from __future__ import annotations

import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

import wrapt

from nbgpudiag.cli.batch import BatchJob


def run_script(script: Path, source: bytes, argv: list[str], job: BatchJob) -> None:
    """Run the script, measured by `job` from its import of PyTorch to its end. Its own exception propagates."""
    sys.argv[:] = argv
    if not getattr(sys.flags, "safe_path", False):  # `python -P`, from Python 3.11
        sys.path[0] = str(script.resolve().parent)
    module = _replace_main_module(script)
    # Scripts set OMP_NUM_THREADS and the like before `import torch`. Importing it for them would undo that.
    wrapt.register_post_import_hook(lambda _torch: job.start(), "torch")
    try:
        code = compile(source, script, "exec", dont_inherit=True)
        exec(code, vars(module))
    except BaseException as error:
        if not job.finish(error):
            job.rerun()  # `sys.exit()` is a normal end too
            _hide_our_frames()
            raise
    else:
        job.finish(None)
    job.rerun()


def _replace_main_module(script: Path) -> ModuleType:
    """Install and return an empty `__main__` for the script.

    `runpy` would take the module away at the script's end, while its threads and exit handlers may still need it.
    """
    module = ModuleType("__main__")
    vars(module).update(
        __file__=str(script),
        __cached__=None,
        __loader__=SourceFileLoader("__main__", str(script)),
        __annotations__={},
    )
    sys.modules["__main__"] = module
    return module


def _hide_our_frames() -> None:
    """Make the printed traceback start in the script. Python itself still prints it and sets the exit status."""
    print_exception = sys.excepthook

    def print_from_script(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        traceback = _below_run_script(traceback)
        print_exception(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = print_from_script


def _below_run_script(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None:
        if traceback.tb_frame.f_code is run_script.__code__:
            return traceback.tb_next
        traceback = traceback.tb_next
    return None
