"""Installing nbgpudiag must replace nothing in Colab, whose kernel does not start with other versions."""

import sys
from pathlib import Path

from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TESTS = Path(__file__).parent


def test_colab_already_meets_every_requirement():
    lines = (TESTS / "colab.txt").read_text().splitlines()
    in_colab = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    requirements = [Requirement(line) for line in project["dependencies"]]
    assert [str(each) for each in requirements if in_colab[each.name] not in each.specifier] == []
