"""What pyproject.toml declares agrees with the package."""

import ast
import pkgutil
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import nbgpudiag

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def normalized(requirement):
    """The distribution's name as PEP 503 compares it."""
    name = re.match(r"[\w.-]+", requirement)[0]
    return re.sub(r"[-_.]+", "-", name).lower()


def packages_imported_at_module_level(node):
    """Imports inside functions are left out: they are how optional libraries are reached."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.name.partition(".")[0]
    elif isinstance(node, ast.ImportFrom):
        if node.level == 0:
            yield node.module.partition(".")[0]
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from packages_imported_at_module_level(child)


def test_the_build_reads_the_version_that_the_package_exports():
    assert "version" in PYPROJECT["project"]["dynamic"]
    source = PYPROJECT["tool"]["setuptools"]["dynamic"]["version"]["attr"]
    assert pkgutil.resolve_name(source) == nbgpudiag.__version__
    assert re.match(r"\d+\.\d+\.\d+", nbgpudiag.__version__)
    assert "__version__" in nbgpudiag.__all__


def test_the_base_error_is_exported_and_catches_what_load_raises(tmp_path):
    assert "Error" in nbgpudiag.__all__
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(nbgpudiag.Error) as raised:
        nbgpudiag.load(tmp_path / "run.json")
    assert isinstance(raised.value, ValueError)


@pytest.mark.slow
def test_every_package_imported_at_module_level_is_a_declared_dependency():
    imported = set()
    for path in (ROOT / "nbgpudiag").rglob("*.py"):
        imported.update(packages_imported_at_module_level(ast.parse(path.read_bytes())))
    third_party = imported - sys.stdlib_module_names - {"nbgpudiag"}
    assert "torch" in third_party

    declared = {normalized(requirement) for requirement in PYPROJECT["project"]["dependencies"]}
    providers = packages_distributions()
    undeclared = [
        package
        for package in sorted(third_party)
        if declared.isdisjoint(normalized(name) for name in providers.get(package, [package]))
    ]
    assert undeclared == []
