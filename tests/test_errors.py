"""`except nbgpudiag.Error` catches every error that the package defines."""

import importlib
import inspect
import pkgutil

import pytest

import nbgpudiag

# These are not errors. They unwind the user's code, so like KeyboardInterrupt they must pass its `except Exception`.
CONTROL_FLOW = {"Halt", "RerunAborted", "ScriptFailed"}


def our_exception_classes():
    for found in pkgutil.walk_packages(nbgpudiag.__path__, "nbgpudiag."):
        module = importlib.import_module(found.name)
        for _, kind in inspect.getmembers(module, inspect.isclass):
            if issubclass(kind, BaseException) and kind.__module__ == module.__name__:
                yield kind


@pytest.mark.slow
def test_every_exception_derives_from_error_unless_it_is_control_flow():
    others = [kind for kind in our_exception_classes() if not issubclass(kind, nbgpudiag.Error)]
    assert {kind.__name__ for kind in others} == CONTROL_FLOW
    assert not any(issubclass(kind, Exception) for kind in others)


def test_a_file_that_is_not_understood_raises_our_error_and_the_documented_one(tmp_path):
    path = tmp_path / "run.json"
    path.write_text("not JSON")
    with pytest.raises(nbgpudiag.Error) as raised:
        nbgpudiag.load(path)
    assert isinstance(raised.value, ValueError)
