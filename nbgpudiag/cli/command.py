"""Parsing the arguments of `python -m nbgpudiag`, and starting the script or the self-test."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from nbgpudiag.cli.batch import BatchJob
from nbgpudiag.cli.script import run_script


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status. A bad one exits with status 2 before any user code runs."""
    parser = _make_parser()
    options = parser.parse_args(arguments)
    if options.self_test:
        if options.command or options.save:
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
        job = BatchJob(options.save)
    except OSError as error:
        parser.error(f"{error.strerror}: {error.filename}")
    run_script(script, source, command, job)
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m nbgpudiag",
        usage="%(prog)s [--save PATH] script.py [ARG...]\n       %(prog)s --self-test",
        description="Run a training script unchanged, and report where its time goes.",
        allow_abbrev=False,
    )
    parser.add_argument("--save", metavar="PATH", help="for nbgpudiag.load; under torchrun or srun, a folder")
    parser.add_argument("--self-test", action="store_true", help="check the measurements on this machine")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its own arguments")
    return parser
