"""Comparing a cell's run with its last one, or with the run that `--against` names."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from nbgpudiag.comparing.history import History
from nbgpudiag.comparing.judgement import judge
from nbgpudiag.comparing.pace import LEAST_STEPS, Pace, measure_pace
from nbgpudiag.comparison import Comparison
from nbgpudiag.reading import load
from nbgpudiag.run import Run

_history = History()


class Baseline(NamedTuple):
    """The run that `--against` names."""

    name: str
    pace: Pace


def find_baseline(namespace: dict[str, Any], text: str) -> Baseline:
    """Read the run in a variable, or else in a file. Raises `UsageError` unless a run can be compared with it."""
    if not text:
        raise UsageError("--against needs the name of a variable or a file.")
    value = namespace.get(text)
    path = Path(os.path.expandvars(text))
    if isinstance(value, Run):
        run = value
    else:
        try:
            run = load(path)
        except FileNotFoundError:
            raise UsageError(f"--against {text}: {_describe_missing(namespace, text)}") from None
        except (OSError, RuntimeError, ValueError) as error:
            raise UsageError(f"--against {text}: {getattr(error, 'strerror', error)}") from None
    pace = measure_pace(run.record)
    if not pace.is_measured:
        raise UsageError(f"--against {text}: that run has fewer than {LEAST_STEPS} steps past its warm-up to compare.")
    return Baseline(path.name or text, pace)


def _describe_missing(namespace: dict[str, Any], text: str) -> str:
    advice = "Keep a run with %%gpudiag -o NAME or --save PATH."
    if text in namespace:
        return f"that variable is a {type(namespace[text]).__name__}, not a Run. {advice}"
    return f"there is no such variable or file. {advice}"


def add_comparison(run: Run, baseline: Baseline | None) -> None:
    """Add a run that has just ended to its cell's history, and give it that history and its `since_last`."""
    change, run.history = _history.add(run.record, run.report.findings[0].title)
    if baseline:
        change = judge(baseline.pace, measure_pace(run.record), baseline.name)
    run.since_last = Comparison(change) if change else None
