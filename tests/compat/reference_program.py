"""A user's program, written against docs/reference.md of release 0.1.0 (commit 298fb74).

It uses every magic, option, function, attribute, column and command on that page, and nothing else of nbgpudiag.
Do not edit it to suit a change: if it fails, the change breaks users' programs. Run it in an empty folder.
"""

import json
import math
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

import nbgpudiag

STEPS = 20
BATCH = 4
PHASES = ["data", "transfer", "forward", "backward", "optimizer", "sync", "other"]
COLUMNS = {
    "phases": "seconds share",
    "steps": "training timed samples seconds " + " ".join(PHASES),
    "gpu": "time_s seconds card utilization memory_bytes power_w temperature_c clock_mhz throttled cpu_cores",
    "lines": "file line source seconds cpu_s worker_s phase share",
    "kernels": "name operator count seconds median_s share",
    "ranks": "host outcome error steps step_s throughput gpu_utilization own_s communication " + " ".join(PHASES),
}
CHANGES = {
    "num_workers": 2,
    "pin_memory": True,
    "batch_size": 8,
    "persistent_workers": True,
    "prefetch_factor": 4,
    "local_data": True,
    "cached_batch": True,
    "amp": True,
    "tf32": True,
    "cudnn_benchmark": True,
    "device": "cpu",
    "variables": {"PAUSE_S": 0.001},
}

SETUP = f"""
import asyncio, itertools, time
import torch

PAUSE_S = 0.03
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.rand({STEPS * BATCH}, 4), batch_size={BATCH})

def step(batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""
LOOP = """\
for batch in loader:
    step(batch)
    time.sleep(PAUSE_S)
"""
ENDLESS_LOOP = """\
for batch in itertools.cycle(loader):
    step(batch)
"""
JOIN_RANKS = """
torch.distributed.init_process_group("gloo")
"""
LEAVE_RANKS = """
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@contextmanager
def raises(error_type):
    try:
        yield
    except error_type:
        return
    raise AssertionError(f"{error_type.__name__} was not raised")


def is_share(value):
    return 0 <= value <= 1.0001


def check_location(location):
    assert isinstance(location.file, str)
    assert location.line >= 1
    assert isinstance(location.source, str)


def check_run(run):
    """The attributes and DataFrames that every run has."""
    assert run.wall_s > 0
    assert run.throughput is None or run.throughput > 0
    assert run.gpu_utilization is None or is_share(run.gpu_utilization)
    assert isinstance(run.experiments, list)
    assert all(isinstance(note, str) for note in run.record.notes)

    for name, columns in COLUMNS.items():
        missing = set(columns.split()) - set(getattr(run, name).columns)
        assert not missing, (name, missing)
    assert set(PHASES) <= set(run.phases.index)
    assert math.isclose(run.phases["seconds"].sum(), run.wall_s, rel_tol=0.01)
    assert run.steps.loc[~run.steps["timed"], PHASES].isna().all(axis=None)

    assert isinstance(run.findings, list)
    assert run.findings
    for finding in run.findings:
        assert all(isinstance(text, str) for text in (finding.id, finding.title, finding.evidence, finding.advice))
        assert finding.command is None or isinstance(finding.command, str)
        assert finding.share is None or is_share(finding.share)
        if finding.location is not None:
            check_location(finding.location)


def check_whole_loop(run):
    check_run(run)
    assert len(run.steps) == STEPS
    assert run.steps["training"].all()
    assert run.steps["samples"].sum() == STEPS * BATCH
    assert run.throughput > 0


def check_refused(experiment):
    assert experiment.verdict == "refused", experiment
    assert experiment.reason
    assert experiment.speedup is None


def run_cell(shell, cell):
    """Returns IPython's result and what the cell printed."""
    with capture_output() as output:
        result = shell.run_cell(cell, store_history=True)
    return result, output.stdout + output.stderr


def run_good_cell(shell, cell):
    result, printed = run_cell(shell, cell)
    assert result.success, printed
    return printed


def use_profile(shell):
    with raises(LookupError):
        nbgpudiag.last_run()

    with nbgpudiag.profile() as session:
        exec(LOOP, shell.user_ns)
    run = session.run
    assert nbgpudiag.last_run() is run
    check_whole_loop(run)
    assert run.kernels.empty
    assert run.ranks.empty
    with raises(AttributeError):
        run.record.wall_s = 0

    for key, value in CHANGES.items():
        check_refused(run.what_if(**{key: value}))
    assert [experiment.changes for experiment in run.experiments] == [{key: CHANGES[key]} for key in CHANGES]
    check_refused(run.tune())
    check_refused(run.tune(seconds=5, allow=("batch_size", "precision")))
    with raises(ValueError):
        run.what_if(workers=2)
    with raises(ValueError):
        run.what_if(num_workers=-1)

    with nbgpudiag.profile(steps=3, sampler="thread") as session:
        exec(ENDLESS_LOOP, shell.user_ns)
    assert len(session.run.steps) == 3
    with nbgpudiag.profile(seconds=0.1, sampler="timer") as session:
        exec(ENDLESS_LOOP, shell.user_ns)
    check_run(session.run)


def use_magic_like_a_plain_cell(shell):
    cell = "%%gpudiag -o plain\n!echo from the shell\nawait asyncio.sleep(0)\nanswer = 6 * 7\nanswer"
    printed = run_good_cell(shell, cell)
    assert "from the shell" in printed
    assert shell.user_ns["answer"] == 42
    assert shell.user_ns["_"] == 42
    assert shell.user_ns["plain"] is nbgpudiag.last_run()
    run_good_cell(shell, "%%gpudiag\nanswer + 1;")
    assert shell.user_ns["_"] == 42

    result, printed = run_cell(shell, "%%gpudiag -o failed --what-if num_workers=1 --tune\n1 / 0")
    assert isinstance(result.error_in_exec, ZeroDivisionError), printed
    check_run(shell.user_ns["failed"])
    assert shell.user_ns["failed"].experiments == []


def use_magic_options(shell):
    run_good_cell(shell, f"%%gpudiag -o short --steps 3 --sampler thread\n{ENDLESS_LOOP}reached = True")
    assert len(shell.user_ns["short"].steps) == 3
    run_good_cell(shell, f"%%gpudiag --seconds 0.1 --sampler timer --no-panel\n{ENDLESS_LOOP}reached = True")
    assert "reached" not in shell.user_ns

    # A cell with no steps has nothing to compare, so these reruns are refused at once.
    os.environ["RUN_NAME"] = "idle"
    what_ifs = "--what-if num_workers=2,pin_memory=True --what-if variables.PAUSE_S=0"
    run_good_cell(shell, f"%%gpudiag {what_ifs} --tune --save $RUN_NAME.json\ntime.sleep(PAUSE_S)")
    combined, variable, tuned = nbgpudiag.load("idle.json").experiments
    assert combined.changes == {"num_workers": 2, "pin_memory": True}
    assert variable.changes == {"variables": {"PAUSE_S": 0}}
    check_refused(tuned)

    for bad_option in ("--unknown", "--steps many", "--save absent/run.json"):
        result, printed = run_cell(shell, f"%%gpudiag {bad_option}\nreached = True")
        assert isinstance(result.error_in_exec, UsageError), printed
    result, printed = run_cell(shell, "%%gpudiag\n%%gpudiag\nreached = True")
    assert isinstance(result.error_in_exec, UsageError), printed
    assert "reached" not in shell.user_ns


def use_run_of_a_cell(shell):
    printed = run_good_cell(shell, f"%%gpudiag -o run --no-panel\n{LOOP}")
    run = shell.user_ns["run"]
    check_whole_loop(run)
    assert "time.sleep(PAUSE_S)" in list(run.lines["source"])

    first_word = run.findings[0].title.split()[0]
    assert first_word in printed
    assert first_word in run_good_cell(shell, "%gpudiag")
    assert first_word in run_good_cell(shell, "%gpudiag run")
    assert first_word in run.to_markdown()
    assert "</html>" in run.to_html()
    assert "<script" not in run.to_html()

    offers = run.offers()
    assert offers
    for offer in offers:
        assert isinstance(offer.name, str)
        assert set(offer.changes) <= set(CHANGES)
        assert offer.predicted is None or offer.predicted > 0
        assert offer.caution is None or isinstance(offer.caution, str)
        assert offer.refusal is None or isinstance(offer.refusal, str)
    return run


def use_what_if(shell, run):
    weights = shell.user_ns["model"].weight.tolist()
    experiment = run.what_if(variables={"PAUSE_S": 0.001})
    assert shell.user_ns["model"].weight.tolist() == weights
    assert shell.user_ns["PAUSE_S"] == 0.03

    assert run.experiments == [experiment]
    assert experiment.changes == {"variables": {"PAUSE_S": 0.001}}
    assert "PAUSE_S" in experiment.label
    assert experiment.verdict not in ("failed", "refused"), experiment
    assert experiment.low <= experiment.speedup <= experiment.high
    assert experiment.predicted is None or experiment.predicted > 0
    assert experiment.reason is None or isinstance(experiment.reason, str)
    assert experiment.code is None or "PAUSE_S" in experiment.code
    if experiment.code_at is not None:
        check_location(experiment.code_at)
    for side in (experiment.before, experiment.after):
        assert side.throughput > 0
        assert set(PHASES) <= set(side.phases)
        assert isinstance(side.bottleneck, str)
        assert side.epoch_s > 0


def use_trace(run):
    kernels = run.trace(steps=3)
    assert kernels.equals(run.kernels)
    run.save_trace("trace.json")
    traced = nbgpudiag.load("trace.json")
    check_run(traced)
    assert len(traced.steps) == 3


def use_saving(run):
    run.save("run.json")
    assert json.loads(Path("run.json").read_text())["version"] >= 1
    loaded = nbgpudiag.load("run.json")
    check_whole_loop(loaded)
    assert loaded.wall_s == run.wall_s
    assert loaded.findings == run.findings
    assert loaded.experiments == run.experiments
    check_refused(loaded.what_if(num_workers=2))

    with raises(OSError):
        nbgpudiag.load("absent.json")
    Path("other.json").write_text("{}")
    with raises(ValueError):
        nbgpudiag.load("other.json")


def use_notebook_interface():
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    run_good_cell(shell, "%load_ext nbgpudiag")
    run_good_cell(shell, SETUP)

    use_profile(shell)
    use_magic_like_a_plain_cell(shell)
    use_magic_options(shell)
    run = use_run_of_a_cell(shell)
    use_what_if(shell, run)
    use_trace(run)
    use_saving(run)

    run_good_cell(shell, "%reload_ext nbgpudiag")
    run_good_cell(shell, "%gpudiag run")
    run_good_cell(shell, "%unload_ext nbgpudiag")
    assert shell.find_cell_magic("gpudiag") is None


@contextmanager
def python(*arguments):
    """Starts a Python process, and ends it if the block is left before it has finished."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def script_command():
    Path("train.py").write_text(SETUP + LOOP + "import sys\nprint(sys.argv[1:])\nsys.exit(3)\n")
    return python("-m", "nbgpudiag", "--save", "script.json", "train.py", "--epochs", "1")


def check_script(process):
    printed, _ = process.communicate()
    assert process.returncode == 3
    assert printed.startswith("['--epochs', '1']")
    run = nbgpudiag.load("script.json")
    check_whole_loop(run)
    assert run.findings[0].title.split()[0] in printed


def torchrun_command():
    Path("train_ranks.py").write_text(SETUP + JOIN_RANKS + LOOP + LEAVE_RANKS)
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={free_port}"
    return python(*torchrun.split(), "-m", "nbgpudiag", "--save", "ranks", "train_ranks.py")


def check_torchrun(process):
    process.communicate()
    assert process.returncode == 0
    assert len(list(Path("ranks").iterdir())) == 2
    run = nbgpudiag.load("ranks")
    check_whole_loop(run)
    assert list(run.ranks.index) == [0, 1]


def check_self_test(process):
    printed, _ = process.communicate()
    assert process.returncode in (0, 1)  # 1 is for a figure out of tolerance, as on a busy machine
    assert "| Loop" in printed
    assert "tolerance" in printed


def main():
    with ExitStack() as processes:  # the commands run beside the rest, to save time
        self_test = processes.enter_context(python("-m", "nbgpudiag", "--self-test"))
        torchrun = processes.enter_context(torchrun_command())
        script = processes.enter_context(script_command())
        use_notebook_interface()
        check_script(script)
        check_torchrun(torchrun)
        check_self_test(self_test)
    print("The whole reference works.")


if __name__ == "__main__":
    main()
