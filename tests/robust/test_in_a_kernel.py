"""Faults and neighbours that only a notebook has."""

import os
import uuid
from pathlib import Path

import front_end
import pytest
from trainee import STEPS

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
SETUP = """%load_ext nbgpudiag
import errno, os, unittest.mock
from trainee import Job
from under_load import repeat_until_sampled, wait_until
"""
STEPS_COUNTED = "int(run.steps['training'].sum())"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("robust")


@pytest.fixture(scope="module")
def kernel(folder):
    with front_end.started(folder, HERE, HERE.parent) as started:
        started.check(SETUP)
        yield started
        started.client.stop_channels()  # a test may have replaced the client


def check_same_as_plain(kernel):
    assert kernel.value("job.weights == Job().train().weights")
    assert kernel.value(STEPS_COUNTED) == STEPS, kernel.value("run.record.notes")


def test_the_disk_is_full_on_save(kernel, folder):
    kernel.check("%%gpudiag --save run.json\nJob().train();")
    earlier, files = (folder / "run.json").read_bytes(), set(folder.iterdir())
    kernel.check("full = unittest.mock.patch('os.fsync', side_effect=OSError(errno.ENOSPC, 'No space left on device'))")
    reply = kernel.check("%%gpudiag -o run --save run.json\njob = Job().train(full.start)")
    kernel.check("full.stop()")
    check_same_as_plain(kernel)
    assert "No space left" in reply.twin["text/plain"] + reply.printed
    assert ((folder / "run.json").read_bytes(), set(folder.iterdir())) == (earlier, files)


PROJECT = """import time

class Other:
    def wait(self):
        return len([])

class Waiter:
    def wait(self):
        # A comment, which IPython 9 leaves out when it replaces a function.

        {}

def rest(result):

    {}
"""


IN_METHOD = "[time.sleep(0.05) for _ in 'a']"
IN_FUNCTION = "return time.sleep(0.05) or result"
SAMPLE_BOTH = f"""%%gpudiag -o run
job = Job().train(lambda: repeat_until_sampled(project.Waiter().wait, {IN_METHOD!r}))
repeat_until_sampled(lambda: project.rest(None), {IN_FUNCTION!r})
"""


def test_autoreload_changes_a_module_between_runs(kernel, folder):
    module = folder / "project.py"
    module.write_text(PROJECT.format("pass", "return time.sleep(0.04)"))
    kernel.check("%load_ext autoreload\n%autoreload 2\nimport project")
    kernel.check("%%gpudiag\nrepeat_until_sampled(lambda: project.rest(None), 'return time.sleep(0.04)')")
    later = module.stat().st_mtime + 5
    module.write_text(PROJECT.format(IN_METHOD, f"Other().wait()\n    {IN_FUNCTION}"))
    os.utime(module, (later, later))
    kernel.check(SAMPLE_BOTH)
    kernel.check("%autoreload 0")
    check_same_as_plain(kernel)
    assert {IN_METHOD, IN_FUNCTION} <= set(kernel.value("list(run.lines['source'])"))


@pytest.mark.parametrize("magic", ["reload_ext", "unload_ext"])
def test_the_extension_is_unloaded_in_the_middle_of_a_run(kernel, magic):
    unload = f"get_ipython().run_line_magic('{magic}', 'nbgpudiag')"
    kernel.check(f"%%gpudiag -o run\njob = Job().train(lambda: {unload})")
    kernel.check("%reload_ext nbgpudiag")
    check_same_as_plain(kernel)


def test_the_browser_goes_away(kernel, folder):
    wait = "lambda: print('waiting', flush=True) or wait_until(lambda: os.path.exists('gone'))"
    reply = kernel.send(f"%%gpudiag -o run\njob = Job().train({wait})")
    kernel.until(lambda: "waiting" in reply.printed)
    kernel.client.stop_channels()
    (folder / "gone").touch()

    kernel.client = kernel.manager.client()  # the tests after this one use it too
    kernel.client.session.session = uuid.uuid4().hex  # or its messages would reuse the ids of earlier ones
    kernel.client.start_channels()
    kernel.client.wait_for_ready(front_end.PATIENCE_S)
    check_same_as_plain(kernel)
    report = kernel.check("%gpudiag run").twin["text/plain"]
    assert kernel.value("run.findings[0].title") in " ".join(report.split())
