"""Training on after a rerun that was cut short gives the same bits as if there had been none."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import front_end
import psutil
import pytest
from fingerprints import differences, files, rerun_processes, state

from nbgpudiag.sandbox.deadline import Unwatched
from nbgpudiag.sandbox.scratch import Scratch

# Each ingredient of a cell: its set-up, and its line in the loop.
INGREDIENTS = [
    ("optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)", "pass"),
    ("loader = DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(3))", "pass"),
    ("schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=99)", "schedule.step()"),
    ("ema = copy.deepcopy(model).requires_grad_(False)", "ema[0].weight.lerp_(model[0].weight.detach(), 0.1)"),
    ("history = {'loss': []}", "history['loss'].append(loss.item())"),
    ("noise = np.random.default_rng(1)", "data.tensors[0][i] += noise.normal() + np.random.rand() + random.random()"),
    (
        "best = 9e9",
        "if loss < best: best = loss.item(); Path('best').write_bytes(model[0].bias.data.numpy().tobytes())",
    ),
    ("log = open('log', 'w')", "print(loss.item(), file=log, flush=True)"),
    ("class Meter: total = np.zeros(2)", "Meter.total += loss.item()"),
    (
        "kept = []",
        "kept.append(f'{len(kept)}.npy'); np.save(kept[-1], loss.item()); len(kept) > 1 and os.remove(kept[-2])",
    ),
    ("pass", "model(x).sum().backward(); model.train(i % 3 > 0)"),
]
ERRORS = ["raise ValueError", "raise KeyboardInterrupt", "raise SystemExit(1)"]
CHANGES = [{}, {"batch_size": 8}, {"num_workers": 1}, {"cached_batch": True}]


class AtSomeMoment(Unwatched):
    """Acts once, at a given look at Stop: counted from the click, or from the first rerun.

    It acts no sooner than there are this many `processes` of the rerun.
    """

    def __init__(self, chance, action, processes):
        self.processes = processes
        self.is_counting = chance.random() < 0.3
        self.looks_left = chance.randrange(1, 60 if self.is_counting else 8)
        self.action = action
        self.acted = False

    def progress(self, text, share):
        self.is_counting |= text.startswith("Round")

    def should_stop(self):
        self.looks_left -= self.is_counting
        if self.looks_left > 0 or self.acted or len(rerun_processes()) < self.processes:
            return False
        self.acted = True
        return self.action()


def kill(which):
    """0 is the supervisor, and 1 the rerun's own process."""
    with suppress(psutil.NoSuchProcess):
        rerun_processes()[which].kill()


def interrupt():
    signal.raise_signal(signal.SIGINT)


def break_rerun(run, chance, fault, changes):
    """The cell raises at step BREAK_AT. With any other fault it waits there, until that fault ends the rerun."""
    endings = {
        "interrupt": interrupt,
        "stop": lambda: True,
        "kill": lambda: kill(1),
        "kill its parent": lambda: kill(0),
    }
    if fault in endings:
        run.watcher = AtSomeMoment(chance, endings[fault], processes=2 if "kill" in fault else 0)
    with pytest.raises(KeyboardInterrupt) if fault == "interrupt" else nullcontext():
        experiment = run.what_if(variables={"BREAK_AT": chance.randrange(3)}, **changes)
        assert experiment.verdict == ("stopped" if fault == "stop" else "failed")


def check_no_bit_changes(notebook, temporary_folder, seed, fault):
    chance = random.Random(seed)
    chosen = [ingredient for ingredient in INGREDIENTS if chance.random() < 0.6]
    lines = [line for _, line in chosen]
    ending = chance.choice(ERRORS) if fault == "error" else "time.sleep(3600)"
    lines.insert(chance.randrange(len(lines) + 1), f"if i == BREAK_AT: {ending}")

    def train(with_rerun):
        for path in Path().iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        setup = "\n".join([notebook.prelude, "BREAK_AT = -1", *(setup for setup, _ in chosen)])
        run = notebook.loop(setup, "\n".join(lines))
        if with_rerun:
            break_rerun(run, chance, fault, chance.choice(CHANGES))
            assert (rerun_processes(), scratch_folders(temporary_folder)) == ([], [])
        notebook.run("for i, (x, y) in enumerate(loader):\n    " + "\n    ".join(["loss = step(x, y)", *lines]))
        return state(notebook.variables, identities=False) | {path: found[0] for path, found in files().items()}

    assert differences(train(with_rerun=False), train(with_rerun=True)) == []


def scratch_folders(temporary_folder):
    return list(Path(temporary_folder).glob("nbgpudiag-*"))


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "fault"), list(enumerate(["error", "interrupt", "stop"] * 2)))
def test_a_broken_rerun_changes_no_bit(notebook, quick, temporary_folder, place, seed, fault):
    check_no_bit_changes(notebook, temporary_folder, f"{place} {seed}", fault)


@pytest.mark.places("process", extra=["no-landlock"])
@pytest.mark.parametrize(("seed", "fault"), list(enumerate(["interrupt", "kill", "kill its parent"])))
def test_a_killed_rerun_changes_no_bit(notebook, quick, temporary_folder, place, seed, fault):
    check_no_bit_changes(notebook, temporary_folder, f"{place} {seed}", fault)


def wait_until(condition):
    deadline = time.monotonic() + front_end.PATIENCE_S  # only a failing test waits this long
    while not (met := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return met


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def has_redirected_a_file(temporary_folder):
    return any(names for folder in scratch_folders(temporary_folder) for _, _, names in os.walk(folder / "files"))


ENDLESS_WHAT_IF = """
from unittest import mock
mock.patch("nbgpudiag.whatif.interval.Estimate.clear", False).start()
mock.patch("nbgpudiag.whatif.experiment.MOST_ROUNDS", 10**6).start()
run.what_if(seconds=3600, num_workers=1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "moment"), [("no-landlock", "starting"), ("process", "rerunning"), ("kernel", "rerunning")]
)
def test_a_killed_kernel_leaves_its_files_and_nothing_else(notebook, temporary_folder, tmp_path, where, moment):
    chance = random.Random(where)
    chosen = [ingredient for ingredient in INGREDIENTS if chance.random() < 0.6]
    lines = [line for _, line in chosen] + ["torch.save(model.state_dict(), 'last.pt')"]
    (tmp_path / "kernel").mkdir()
    with front_end.started(tmp_path / "kernel") as kernel:
        kernel.check(f"%load_ext nbgpudiag\n%cd {Path.cwd()}\nDEVICE = 'cpu'{notebook.prelude}")
        kernel.check("\n".join(setup for setup, _ in chosen))
        loop = "for i, (x, y) in enumerate(loader):\n    " + "\n    ".join(["loss = step(x, y)", *lines])
        kernel.check(f"%%gpudiag -o run --no-panel\n{loop}")
        if where == "kernel":
            kernel.check("run.start.needs.kernel = 'This test asks for it'")
        if where == "no-landlock":
            kernel.check("from nbgpudiag.sandbox.process import landlock; landlock.version = lambda: 0")
        before = files()
        pid = kernel.manager.provisioner.pid
        kernel.send(ENDLESS_WHAT_IF)
        wait_until(lambda: rerun_processes(pid))
        if moment == "rerunning":
            wait_until(lambda: has_redirected_a_file(temporary_folder))
        time.sleep(chance.random())
        processes = wait_until(lambda: rerun_processes(pid))
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, processes)))
    assert scratch_folders(temporary_folder) == []
    assert files() == before


@pytest.mark.slow
def test_the_next_rerun_removes_the_folders_of_dead_kernels_only(notebook, quick, temporary_folder):
    making = "from nbgpudiag.sandbox.scratch import Scratch; Scratch.make(None)"
    living = Scratch.make(None)
    subprocess.run([sys.executable, "-c", making], check=True)
    assert len(scratch_folders(temporary_folder)) == 2
    assert notebook.loop().what_if().speedup
    assert scratch_folders(temporary_folder) == [living.folder]
