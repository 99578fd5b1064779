"""`python -m nbgpudiag`: a batch job's script, run as Python would run it, with a report at its end."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from nbgpudiag.cli.batch import Job


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m nbgpudiag",
        "%(prog)s [--save PATH] script.py [ARG...]\n       %(prog)s --self-test",
        "Run a training script unchanged, and report where its time goes.",
        allow_abbrev=False,
    )
    parser.add_argument("--save", metavar="PATH", help="for nbgpudiag.load; under torchrun or srun, a folder")
    parser.add_argument("--self-test", action="store_true", help="check the measurements on this machine")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its own arguments")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.self_test:
        if options.command or options.save:
            parser.error("--self-test takes no script and no other option")
        from nbgpudiag.cli import selftest

        return selftest.main()
    if not (command := options.command[options.command[:1] == ["--"] :]):
        parser.error("name the script to run")
    script = Path(command[0]).absolute()
    try:
        source = script.read_bytes()
        job = Job(options.save)
    except OSError as error:
        parser.error(f"{error.strerror}: {error.filename}")
    sys.argv[:] = command
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(script.resolve().parent)
    return _run(script, source, job)


def _run(script: Path, source: bytes, job: Job) -> int:
    # `runpy` would take the script's module away at its end, while its threads and exit handlers may still need it.
    module = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", str(script))
    vars(module).update(__file__=str(script), __cached__=None, __loader__=loader, __annotations__={})
    _after_importing_torch(job.start)
    try:
        exec(compile(source, script, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        job.finish(error)
        _hide_our_frames()
        raise
    job.finish(None)
    return 0


def _hide_our_frames() -> None:
    """Python prints the error and sets the exit status, as it would have; the traceback starts in the script."""
    hook = sys.excepthook

    def trimmed(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        while traceback and traceback.tb_frame.f_code is not _run.__code__:
            traceback = traceback.tb_next
        traceback = traceback and traceback.tb_next
        hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = trimmed


def _after_importing_torch(start: Callable[[], object]) -> None:
    """Scripts set OMP_NUM_THREADS and the like before `import torch`. Importing it for them would undo that."""

    class Finder:
        searching = False

        def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
            if name != "torch" or self.searching:
                return None
            self.searching = True
            try:
                spec = importlib.util.find_spec(name)
            finally:
                self.searching = False
            loader: Any = spec and spec.loader

            def load(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                sys.meta_path.remove(self)
                start()

            if loader:
                loader.exec_module = load
            return spec

    if "torch" in sys.modules:
        start()
    else:
        sys.meta_path.insert(0, Finder())


if __name__ == "__main__":
    sys.exit(main())
