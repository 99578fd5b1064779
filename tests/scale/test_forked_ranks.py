"""Real DistributedDataParallel over gloo, forked from a cell of a real kernel.

The verdict on ranks is tested on made-up records in test_rank_records.py, and on real time in benchmarks/accuracy.py.
"""

import os
import signal

import pytest
from ddp import DELAY_S, FATAL_STEP

pytestmark = pytest.mark.slow
SETUP = """
import os
os.environ.update(CUDA_VISIBLE_DEVICES="", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
%load_ext nbgpudiag
import glob, itertools, multiprocessing, shutil, tempfile, time
import ddp, nbgpudiag, torch, torch._dynamo
torch.set_num_threads(1)
os.mkdir("temporary")
tempfile.tempdir = os.path.abspath("temporary")
stores = (os.path.abspath(f"store{count}") for count in itertools.count())

def launch(*args):
    torch.multiprocessing.start_processes(ddp.train, (2, next(stores), *args), 2, start_method="fork")

def clean_up():
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    for folder in glob.glob("temporary/nbgpudiag*"):
        shutil.rmtree(folder)

def sampled_lines(rank):
    record = run.record.ranks[rank].record or run.record
    return [(sample.phase, sample.location.source) for sample in record.samples if sample.location]
"""


@pytest.fixture(autouse=True)
def clean_kernel(notebook):
    """No test sees the ranks, folders or panels of another."""
    notebook.widgets.clear()
    yield
    if not all(reply.status for reply in notebook.replies.values()):
        notebook.manager.interrupt_kernel()
    notebook.replies.clear()
    notebook.check("clean_up()")


def profile(notebook, code, options="--no-panel"):
    reply = notebook.run(f"%%gpudiag -o run {options}\n{code}")
    assert notebook.value("glob.glob('temporary/nbgpudiag*'), multiprocessing.active_children()") == ([], [])
    return reply


def check_slow_rank(notebook, line, phase):
    """Rank 1 loses DELAY_S a step at `line`, and rank 0 spends that time waiting for it."""
    seconds = notebook.value(f"run.ranks[['communication', {phase!r}]].to_dict('list')")
    assert seconds[phase][1] >= 0.9 * DELAY_S
    assert seconds["communication"][0] >= DELAY_S / 5
    assert [source for at, source in notebook.value("sampled_lines(1)") if at == phase and line in source]


@pytest.mark.parametrize(
    ("fault", "line", "phase"),
    [("code", "slow logging", "other"), ("data", "slow reading", "data"), ("buffers", "slow logging", "other")],
)
def test_a_slow_ranks_line_and_the_others_wait_are_measured(notebook, fault, line, phase):
    reply = profile(notebook, f"launch({fault!r}, 16)")
    assert reply.status == "ok", reply.traceback
    check_slow_rank(notebook, line, phase)
    assert notebook.value("len(run.steps), float(run.phases['seconds'].sum() / run.wall_s)") == (16, pytest.approx(1))
    assert "Own work" in reply.printed


def test_even_ranks_train_as_they_would_have(notebook):
    notebook.check("launch(None, 12, 'plain.pt')")
    assert profile(notebook, "launch(None, 12, 'profiled.pt')").status == "ok"
    assert notebook.value("list(run.ranks['steps'].astype(int)), list(run.ranks['outcome'])") == (
        [10, 10],
        ["finished", "finished"],
    )
    notebook.check("(plain, before), (profiled, after) = torch.load('plain.pt'), torch.load('profiled.pt')")
    assert notebook.value("all(torch.equal(plain[name], profiled[name]) for name in plain)")
    assert notebook.value("after == before > 12")  # the count of collectives
    assert notebook.value("(tried := run.what_if(num_workers=2)).verdict, 'ranks' in tried.reason") == ("refused", True)
    assert "ranks cannot be rerun" in notebook.run("run.trace()").traceback
    assert notebook.value("torch.distributed.distributed_c10d._update_default_pg.__name__") == "_update_default_pg"


@pytest.mark.parametrize(
    ("fault", "outcome", "error"), [("killed", "lost", "killed by SIGKILL"), ("raises", "failed", "ZeroDivisionError")]
)
def test_a_dead_rank_leaves_the_others_data(notebook, fault, outcome, error):
    reply = profile(notebook, f"launch({fault!r})")
    assert reply.error in ("ProcessExitedException", "ProcessRaisedException")
    assert notebook.value("run.record.outcome, run.ranks['outcome'][1]") == ("failed", outcome)
    assert f"Rank 1: {error}" in notebook.value("run.record.error")
    assert notebook.value("int(run.ranks['steps'][0])") >= FATAL_STEP / 2


def test_ranks_stop_together_after_the_steps_asked_for(notebook):
    reply = profile(notebook, "launch(None, 10_000)\nwent_on = True", "--no-panel --steps 7")
    assert reply.status == "ok", reply.traceback
    assert notebook.value("len(run.steps), list(run.ranks['outcome']), 'went_on' in globals()") == (
        7,
        ["stopped", "stopped"],
        False,
    )


def test_ranks_report_into_the_live_panel_and_obey_stop(notebook):
    reply = notebook.send("%%gpudiag -o run\nlaunch('code', 10_000)")
    notebook.until(lambda: "for rank 1" in notebook.shown)
    assert not reply.status
    notebook.click("Stop")
    notebook.finish(reply)
    assert notebook.value("run.record.outcome, list(run.ranks['outcome'])") == ("stopped", ["stopped", "stopped"])
    assert "Own work" in notebook.shown


@pytest.mark.parametrize("reaches_ranks", [False, True])
def test_an_interrupt_leaves_the_ranks_figures(notebook, reaches_ranks):
    kernel_pid = notebook.value("os.getpid()")
    reply = notebook.send("%%gpudiag -o run\nlaunch('data', 10_000)")
    notebook.until(lambda: "rank 1, which spends longer loading" in notebook.shown)
    if reaches_ranks:
        notebook.manager.interrupt_kernel()
    else:
        os.kill(kernel_pid, signal.SIGINT)
    assert notebook.finish(reply).error == "KeyboardInterrupt"
    assert notebook.value("run.record.outcome, bool(run.ranks['steps'].min() >= 5)") == ("interrupted", True)
    if not reaches_ranks:  # otherwise a rank's outcome depends on whether it ends before the cell does
        assert notebook.value("list(run.ranks['outcome'])") == ["interrupted", "interrupted"]


ACCELERATE = """
from accelerate import notebook_launcher

def train(store):
    ddp.train(int(os.environ["RANK"]), 2, store, "code", 16)

def launch_with_accelerate():
    with ddp.reserved_port() as port:
        notebook_launcher(train, (next(stores),), num_processes=2, use_port=port)
"""


def test_accelerates_notebook_launcher(notebook):
    notebook.check(ACCELERATE)
    reply = profile(notebook, "launch_with_accelerate()")
    assert reply.status == "ok", reply.traceback
    check_slow_rank(notebook, "slow logging", "other")


LIGHTNING = """
import lightning

class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(ddp.Work(), torch.nn.Linear(8, 1))

    def training_step(self, rows, index):
        return self.layers(rows).mean()

    def on_train_batch_end(self, *_):
        time.sleep(ddp.DELAY_S * self.global_rank)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def fit():
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_notebook", max_epochs=1, barebones=True)
    with ddp.reserved_port() as os.environ["MASTER_PORT"]:
        trainer.fit(Lit(), torch.utils.data.DataLoader(torch.ones(120, 8), 4))
"""


@pytest.mark.parametrize(("options", "steps"), [("", 15), ("--steps 12", 12)])
def test_lightnings_ddp_notebook(notebook, options, steps):
    notebook.check(LIGHTNING)
    reply = profile(notebook, "fit()", f"--no-panel {options}")
    assert reply.status == "ok", reply.traceback
    assert notebook.value("len(run.steps)") == steps
    check_slow_rank(notebook, "global_rank", "other")
