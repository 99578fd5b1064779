"""A program that was written against the first release's reference still runs."""

import os
import subprocess
import sys
from pathlib import Path

import front_end
import pytest

PROGRAM = Path(__file__).with_name("reference_program.py")
PATIENCE_S = 900  # only a failing test waits this long


@pytest.mark.slow
def test_the_program_runs_unchanged(tmp_path):
    """Its one what-if is given all the time that it needs, so that a busy machine cannot fail it."""
    launcher = f"{front_end.UNHURRIED}\nimport runpy\nrunpy.run_path({str(PROGRAM)!r}, run_name='__main__')"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "IPYTHONDIR": str(tmp_path / "ipython")}
    result = subprocess.run(
        [sys.executable, "-c", launcher],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert result.returncode == 0, result.stderr
    assert "The whole reference works." in result.stdout
