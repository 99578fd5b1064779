"""Parsing the arguments of `python -m nbgpudiag`, and starting the script, the comparison or the self-test."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from nbgpudiag.cli import compare, launcher
from nbgpudiag.cli.batch import BatchJob
from nbgpudiag.cli.reruns import Reruns, check_changes
from nbgpudiag.cli.script import run_script
from nbgpudiag.cli.script_cell import ScriptCell
from nbgpudiag.runtime.shared_options import add_shared_options

_USAGE = """%(prog)s [--steps N] [--seconds S] [--what-if KEY=VALUE] [--tune] [--save PATH] script.py [ARG...]
       %(prog)s --compare BEFORE AFTER [--fail-if-slower PERCENT]
       %(prog)s --self-test"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status. A bad one exits with status 2 before any user code runs."""
    parser = _make_parser()
    options = parser.parse_args(arguments)
    if compare.is_asked_for(options):
        return compare.main(parser, options)
    if options.self_test:
        if _has_script_options(options):
            parser.error("--self-test takes no script and no other option")
        from nbgpudiag.cli import selftest  # imports PyTorch, which a script must be the first to do

        return selftest.main()

    command = options.command
    if command and command[0] == "--":
        command = command[1:]
    if not command:
        parser.error("name the script to run")
    script = Path(command[0]).absolute()
    try:
        source = script.read_bytes()
        reruns = _plan_reruns(options, script, command[1:])
        job = BatchJob(options.save, options.steps, options.seconds, reruns)
    except OSError as error:
        parser.error(f"{error.strerror}: {error.filename}")
    except ValueError as error:
        parser.error(str(error))
    run_script(script, source, command, job)
    return 0


def _has_script_options(options: argparse.Namespace) -> bool:
    return any((options.command, options.save, options.steps, options.seconds, options.what_ifs, options.tune))


def _plan_reruns(options: argparse.Namespace, script: Path, arguments: list[str]) -> Reruns | None:
    """Raises ValueError if the reruns that the options ask for cannot be made."""
    if not options.what_ifs and not options.tune:
        return None
    if launcher.launched_as():
        raise ValueError("--what-if and --tune need a single process: run the script without torchrun or several tasks")
    check_changes(options.what_ifs)
    return Reruns(ScriptCell(script, arguments), options.what_ifs, tune=options.tune)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nbgpudiag",
        usage=_USAGE,
        description="Run a training script unchanged, and report where its time goes.",
        allow_abbrev=False,
    )
    add_shared_options(parser, "script", parse_changes=str)  # `reruns` parses them, since that needs PyTorch
    parser.add_argument("--save", metavar="PATH", help="for nbgpudiag.load; under torchrun or srun, a folder")
    compare.add_options(parser)
    parser.add_argument("--self-test", action="store_true", help="check the measurements on this machine")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its own arguments")
    return parser
