"""A new training framework is one file in `frameworks/`, and its entry in `FRAMEWORKS`."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nbgpudiag
from nbgpudiag import frameworks

PACKAGE = Path(nbgpudiag.__file__).parent

NEW_FILE = """
from nbgpudiag.frameworks.framework import Framework, keyword

TOY = Framework(
    name="Toy",
    packages=("toy",),
    support_packages=("toy_data",),
    settings_call="Fitter",
    settings={"batch_size": keyword("rows")},
    shared_state_classes=("toy.State",),
    machine_probing_modules=("toy.machine",),
)
"""

# Asks each part of the package that depends on frameworks what it makes of Toy.
QUESTIONS = """
import json

from nbgpudiag.record.model import Record
from nbgpudiag.sandbox.copying import library_objects
from nbgpudiag.sandbox.effects import subprocesses
from nbgpudiag.sandbox.exceptions import Refused
from nbgpudiag.traces.frame_names import user_location
from nbgpudiag.whatif.keep import code_to_keep
from nbgpudiag.whatif.source_edit import Facts


def may_start_a_program():
    module = {"__name__": "toy.machine", "check": subprocesses.check}
    try:
        exec("check('os.system', ('toy-probe',))", module)  # only the check: nothing is started
    except Refused:
        return False
    return True


cell = "fitter = toy.Fitter(model, rows=8)"
facts = Facts(Record(wall_s=1.0), (), {"Cell 1": cell}, cell, packages={"toy"})
code = code_to_keep(facts, {"batch_size": 64}).code
state_class = type("State", (), {"__module__": "toy"})
answers = {
    "edits its settings": code == "fitter = toy.Fitter(model, rows=64)",
    "its loop is library code": user_location("toy/loop.py(3): fit") is None,
    "its support is library code": user_location("toy_data/read.py(3): read") is None,
    "copies its shared state": library_objects.reducer_for(state_class) is not None,
    "lets it probe the machine": may_start_a_program(),
}
print(json.dumps(answers))
"""


def answers_of_the_package_in(folder):
    environment = {**os.environ, "PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", QUESTIONS]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_one_file_and_its_entry_in_the_list_add_a_framework(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "nbgpudiag", ignore=shutil.ignore_patterns("__pycache__"))
    folder = tmp_path / "nbgpudiag" / "frameworks"
    (folder / "toy.py").write_text(NEW_FILE)
    unlisted = answers_of_the_package_in(tmp_path)

    listing = folder / "__init__.py"
    start_of_list = "FRAMEWORKS: tuple[Framework, ...] = (\n"
    with_toy = f"from nbgpudiag.frameworks import toy\n{start_of_list}    toy.TOY,\n"
    listing.write_text(listing.read_text().replace(start_of_list, with_toy))
    listed = answers_of_the_package_in(tmp_path)

    assert unlisted == dict.fromkeys(listed, False)
    assert listed == dict.fromkeys(listed, True)


def test_no_other_file_names_a_frameworks_package():
    packages = set(frameworks.loop_packages())
    found = []
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if path.parent == PACKAGE / "frameworks" or not any(package in source for package in packages):
            continue
        for node in ast.walk(ast.parse(source)):
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
            if is_text and node.value.partition(".")[0] in packages:
                found.append(f"{path.relative_to(PACKAGE)}, line {node.lineno}: {node.value}")
    assert found == []
