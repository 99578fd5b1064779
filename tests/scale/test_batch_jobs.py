"""`python -m nbgpudiag`, alone and under torchrun.

The verdict on ranks is tested on made-up records in test_rank_records.py, and on real time in benchmarks/accuracy.py.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from ddp import DELAY_S, ddp_job, reserved_port, torchrun

import nbgpudiag

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
PATIENCE_S = 600  # only a hang takes this long
OURS = [sys.executable, "-m", "nbgpudiag"]
LOOP = """
import itertools, pathlib, sys, time
import torch
from torch.utils.data import DataLoader

weights = torch.ones(4, requires_grad=True)

def train(steps, workers=0):
    context = "fork" if workers else None
    for step in DataLoader(range(steps), None, num_workers=workers, multiprocessing_context=context):
        weights.sum().backward()
        time.sleep(0.02)
        if step == 20:
            pathlib.Path("training").touch()
"""


def run(command, folder, **options):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE_S, **options)


def unwrapped(text):
    return " ".join(text.split())


@contextmanager
def running(command, folder, ready=lambda: True, **options):
    options |= {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=folder, **options) as process:
        try:
            deadline = time.monotonic() + PATIENCE_S
            while not ready():
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(40)
            process.kill()


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "sys.exit(3)",
        "sys.exit('a message')",
        "def fail(): 1 / 0\nfail()",
        "raise KeyboardInterrupt",
        "not Python !",
    ],
)
def test_a_script_runs_as_under_plain_python(tmp_path, ending):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/beside.py").touch()
    (tmp_path / "code/train.py").write_text(
        "import atexit, beside, pickle, sys\n"
        "class Own: pass\n"
        "atexit.register(lambda: print(len(pickle.dumps(Own())), file=sys.stderr))\n"
        f"print(__name__, __file__, __spec__, sys.argv, sys.path[0], 'torch' in sys.modules, input())\n{ending}\n"
    )
    arguments = ["code/train.py", "--save", "theirs", "-h", "--", "é"]
    plain, ours = (run([*python, *arguments], tmp_path, input="typed\n") for python in ([sys.executable], OURS))
    assert (ours.returncode, ours.stderr) == (plain.returncode, plain.stderr)
    assert ours.stdout.startswith(plain.stdout)
    assert "did not import PyTorch" in ours.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name the script"),
        (["absent.py"], "No such file"),
        (["--save", "absent/run.json", "train.py"], "no such folder"),
        (["--save", "train.py", "train.py"], "will not replace"),
        (["--self-test", "train.py"], "takes no script"),
    ],
)
def test_a_bad_command_is_refused_before_the_script_runs(tmp_path, arguments, cause):
    (tmp_path / "train.py").write_text("print('ran')")
    result = run([*OURS, *arguments], tmp_path)
    assert (result.returncode, result.stdout, cause in result.stderr) == (2, "", True)


def test_the_report_is_printed_and_saved_and_the_exit_status_kept(tmp_path):
    before = "import os\nos.environ['OMP_NUM_THREADS'] = '1'"
    after = "train(30)\nos.chdir('/')\nsys.stdout.close()\nsys.exit(6 + torch.get_num_threads())"
    (tmp_path / "train.py").write_text(before + LOOP + after)
    result = run([*OURS, "--save", "run.json", "train.py"], tmp_path)
    saved = nbgpudiag.load(tmp_path / "run.json")
    assert (result.returncode, len(saved.steps)) == (7, 30), result.stderr
    assert "time.sleep(0.02)" in list(saved.lines["source"])
    assert saved.findings[0].title in unwrapped(result.stdout)


# Locking a mutex twice is a hang in C that no signal ends, like a collective whose peer is gone.
# No Python code runs between making `training` and the second lock, so no handler can either.
HANG = """
import ctypes
from functools import partial
train(20)
mutex, library = ctypes.create_string_buffer(128), ctypes.CDLL(None)
library.pthread_mutex_lock(mutex)
calls = [partial(library.mkdir, b"training", 0o700), partial(library.pthread_mutex_lock, mutex)]
list(map(partial.__call__, calls))
"""
OWN_HANDLER = "import signal\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(9))\ntrain(10**6)"


@pytest.mark.parametrize(
    ("code", "status", "error"),
    [
        ("train(10**6, workers=1)", -signal.SIGTERM, "SIGTERM"),
        (HANG, -signal.SIGTERM, "SIGTERM"),
        (OWN_HANDLER, 9, "SystemExit"),
    ],
    ids=["training", "hanging", "handling it"],
)
def test_a_job_that_gets_sigterm_leaves_its_report(tmp_path, code, status, error):
    (tmp_path / "train.py").write_text(LOOP + code)
    with running([*OURS, "--save", "run.json", "train.py"], tmp_path, (tmp_path / "training").exists) as process:
        os.killpg(process.pid, signal.SIGTERM)  # as Slurm does, to the workers too
        printed = process.communicate(timeout=PATIENCE_S)[0]
    saved = nbgpudiag.load(tmp_path / "run.json")
    assert (process.returncode, error in saved.record.error) == (status, True)
    assert sum(span.steps for span in saved.record.spans) >= 10
    assert saved.findings[0].title in unwrapped(printed)


def test_spawned_processes_run_and_are_said_to_be_unseen(tmp_path):
    (tmp_path / "train.py").write_text(
        "import multiprocessing\n"
        "def work(): print('worked')\n"
        "if __name__ == '__main__':\n"
        "    import torch\n"
        "    (child := multiprocessing.get_context('spawn').Process(target=work)).start(), child.join()"
    )
    printed = run([*OURS, "train.py"], tmp_path).stdout
    assert (printed.startswith("worked"), "spawned, not forked" in printed) == (True, True)


def test_sruns_tasks_each_save_a_file(tmp_path):
    (tmp_path / "train.py").touch()
    job = os.environ | {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2"}
    results = [run([*OURS, "--save", "runs", "train.py"], tmp_path, env=job | {"SLURM_PROCID": n}) for n in "10"]
    assert [(result.returncode, bool(result.stdout)) for result in results] == [(0, False), (0, True)]
    assert list(nbgpudiag.load(tmp_path / "runs").ranks["outcome"]) == ["finished", "finished"]


def as_torchrun_sets(rank, port, ranks_per_node):
    """A rank's environment. It spares a test the launcher, which imports PyTorch too."""
    return os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "RANK": str(rank),
        "WORLD_SIZE": "2",
        "LOCAL_RANK": str(rank % ranks_per_node),
        "LOCAL_WORLD_SIZE": str(ranks_per_node),
    }


def check_slow_rank(saved, phase):
    """Rank 1 loses DELAY_S a step in `phase`, and rank 0 spends that time waiting for it."""
    assert saved.ranks[phase][1] >= 0.9 * DELAY_S
    assert saved.ranks["communication"][0] >= DELAY_S / 5


def test_torchrun_with_a_slow_rank(tmp_path):
    with reserved_port() as port:
        job = ddp_job("--save", "runs/first", fault="data", steps=16)
        result = run([*torchrun(port), *job], tmp_path)
    assert result.returncode == 0, result.stderr
    folder = tmp_path / "runs/first"
    assert sorted(path.name for path in folder.iterdir()) == ["rank-0.json", "rank-1.json"]
    check_slow_rank(nbgpudiag.load(folder), "data")
    assert nbgpudiag.load(folder / "rank-1.json").lines["source"].str.contains("slow reading").any()
    assert result.stdout.count("Own work") == 1


def test_ranks_with_nothing_to_save_print_one_report_and_leave_no_file(tmp_path):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    command = [sys.executable, *ddp_job(steps=12)]
    with reserved_port() as port:
        first, second = (as_torchrun_sets(rank, port, 2) | {"TMPDIR": str(temporary)} for rank in (0, 1))
        with running(command, tmp_path, env=first) as one, running(command, tmp_path, env=second) as two:
            printed = [process.communicate(timeout=PATIENCE_S)[0] for process in (one, two)]
    assert (one.returncode, two.returncode) == (0, 0)
    assert [text.count("Own work") for text in printed] == [1, 0]
    assert not list(temporary.glob("nbgpudiag*"))


def test_a_rank_that_waits_for_rank_0_is_not_interrupted_by_stack_samples(monkeypatch):
    def connect(*args, **kwargs):
        blocked.append(signal.SIGURG in signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        return make_store(*args, **kwargs)

    blocked = []
    rendezvous = sys.modules["torch.distributed.rendezvous"]
    make_store = rendezvous.TCPStore
    monkeypatch.setattr(rendezvous, "TCPStore", connect)
    with reserved_port() as port, nbgpudiag.profile():
        meeting = torch.distributed.rendezvous(f"tcp://127.0.0.1:{port}", 1, 2, timeout=timedelta(seconds=0.3))
        with pytest.raises(RuntimeError, match="timed out"):
            next(meeting)
        blocked.append(signal.SIGURG in signal.pthread_sigmask(signal.SIG_BLOCK, ()))
    assert blocked == [True, False]


def test_two_nodes_that_are_ended_by_sigterm(tmp_path):
    def has_trained():
        with suppress(OSError, ValueError):
            return (nbgpudiag.load(tmp_path / "runs").ranks["steps"].fillna(0) > 5).all()

    command = [sys.executable, *ddp_job("--save", "runs", steps=99_999)]
    with (
        reserved_port() as port,
        running(command, tmp_path, env=as_torchrun_sets(0, port, 1)) as one,
        running(command, tmp_path, has_trained, env=as_torchrun_sets(1, port, 1)) as two,
    ):
        one.terminate()
        two.terminate()
        printed = one.communicate(timeout=PATIENCE_S)[0]
        two.wait(PATIENCE_S)
    merged = nbgpudiag.load(tmp_path / "runs")
    assert set(merged.ranks["outcome"]) <= {"interrupted", "failed"}
    assert merged.ranks["steps"].min() > 5
    assert "Own work" in printed


@pytest.mark.simulator
def test_forked_ranks_on_two_cards(tmp_path):
    """The parent must not touch CUDA, and on a card autograd's callbacks run on another thread."""
    (tmp_path / "train.py").write_text(
        f"import sys, torch\nsys.path.append({str(HERE)!r})\nimport ddp\n"
        f"job = (2, {str(tmp_path / 'store')!r}, 'code', 16, None, 'cuda')\n"
        "torch.multiprocessing.start_processes(ddp.train, job, 2, start_method='fork')"
    )
    environment = os.environ | {"SIMGPU_COUNT": "2", "SIMGPU_KEEP_DATA": "1"}
    result = run([*OURS, "--save", "run.json", "train.py"], tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    saved = nbgpudiag.load(tmp_path / "run.json")
    check_slow_rank(saved, "other")
    assert [card.in_use for card in saved.record.cards] == [True, True]
