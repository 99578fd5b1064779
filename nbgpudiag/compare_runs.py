"""`compare()`: holding two runs, saved runs or traces against each other."""

from __future__ import annotations

import os

from nbgpudiag.comparison import Comparison
from nbgpudiag.reading import load
from nbgpudiag.record.model import Record
from nbgpudiag.run import Run


def compare(before: Run | str | os.PathLike[str], after: Run | str | os.PathLike[str]) -> Comparison:
    """Return how the speed changed from one run to another. Each is a `Run`, or a path that `load` can open.

    Raises as `load` does. Runs that cannot be compared give the verdict `refused`, with a `reason`.
    """
    from nbgpudiag.comparing.judgement import judge  # imports NumPy, which `import nbgpudiag` does not
    from nbgpudiag.comparing.pace import measure_pace

    earlier = measure_pace(_find_record("before", before))
    later = measure_pace(_find_record("after", after))
    return Comparison(judge(earlier, later))


def _find_record(name: str, source: object) -> Record:
    if isinstance(source, Run):
        return source.record
    if isinstance(source, str | os.PathLike):
        return load(source).record
    raise TypeError(f"{name} must be a Run or the path of a saved run or trace, not {type(source).__name__}.")
