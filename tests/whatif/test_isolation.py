"""A rerun leaves variables, models and random state as they were, however it ends."""

import gc
import textwrap
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fingerprints import differences, state, traceless

from nbgpudiag.measure import machine
from nbgpudiag.sandbox.deadline import Unwatched

pytestmark = pytest.mark.usefixtures("quick")

STATE = {
    "containers": (
        """
        from collections import Counter, OrderedDict, defaultdict, deque
        history, table, seen, recent = [], defaultdict(list), set(), deque(maxlen=5)
        counts, order, raw, pair = Counter(), OrderedDict(a=1, b=2), bytearray(2), ([], {})
        """,
        """
        history.append(loss.item()); table["loss"].append(i); seen.add(random.random()); recent.append(i)
        counts[i % 3] += 1; order.move_to_end("ab"[i % 2]); raw[0] = i; pair[0].append(i); pair[1][i] = loss.item()
        """,
    ),
    "arrays and tensors": (
        """
        sums, grid, total = np.zeros(100), np.zeros((30, 30)), torch.zeros(())
        row, shared, boxes, attached = grid[3], torch.from_numpy(sums), np.array([[], None], object), torch.zeros(1)
        """,
        """
        sums[i] += 1; row += 1; shared *= 2; boxes[0].append(i); total += loss.detach(); attached += loss
        data.tensors[0].mul_(0.99)
        """,
    ),
    "objects": (
        """
        import argparse, dataclasses, io
        @dataclasses.dataclass(slots=True)
        class Meter:
            total: float = 0.0
            values: list = dataclasses.field(default_factory=list)
        class Tracker:
            calls, log = 0, []
            def note(self, value, cache=[]):
                Tracker.calls += 1; self.log.append(value); self.last = value; cache.append(value)
        def counter():
            count = 0
            def bump():
                nonlocal count
                count += 1
            return bump
        def tick():
            global ticks
            ticks += 1
        meter, keep, bump, ticks = Meter(), Tracker().note, counter(), 0
        args, text = argparse.Namespace(n=0), io.StringIO()
        """,
        "meter.total += 1; meter.values.append(i); keep(i); bump(); tick(); args.n += 1; print(i, file=text)",
    ),
    "generators of random numbers": (
        """
        ours, numpys, pythons = torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1)
        loader, steps = DataLoader(data, batch_size=4, shuffle=True, generator=ours), itertools.count()
        """,
        "numpys.random(), pythons.random(), np.random.rand(), random.random(), next(steps)",
    ),
    "an EMA copy, a scheduler and a scaler": (
        """
        ema, swa = copy.deepcopy(model).requires_grad_(False), torch.optim.swa_utils.AveragedModel(model)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=len(loader))
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        """,
        """
        for kept, now in zip(ema.parameters(), model.parameters()):
            kept.data = 0.9 * kept.data + 0.1 * now.data
        scaler.scale(model(x).sum()).backward(); scaler.step(optimizer); scaler.update()
        swa.update_parameters(model); schedule.step(); model.train(i % 2 == 0); model[0].bias.requires_grad_(i < 5)
        model.register_forward_hook(lambda *_: None); model[3].weight.register_hook(lambda grad: grad)
        """,
    ),
    "a module of the user's": (
        """
        helpers = "steps, log = 0, []\\ndef note():\\n    global steps\\n    steps += 1\\n    log.append(steps)"
        Path("helpers.py").write_text(helpers)
        import sys; sys.modules.pop("helpers", None)
        from helpers import note
        import helpers
        """,
        "note()",
    ),
    "switches": (
        "history = []",
        """
        torch.backends.cudnn.benchmark = i < 20; torch.set_float32_matmul_precision("high" if i < 20 else "highest")
        os.environ.update(STEP=str(i)) if i < 23 else os.environ.pop("STEP")
        globals()["history"].append(i)
        """,
    ),
    "a DataFrame": (
        "import pandas as pd; frame = pd.DataFrame({'loss': [0.0]})",
        "frame.loc[len(frame)] = [loss.item()]; frame.loc[0, 'loss'] += 1",
    ),
    "a long list of rows": (
        "rows = [(torch.zeros(2), np.zeros(2), {'seen': 0}) for _ in range(2500)]",
        "rows[i][0].add_(1); rows[i][1][0] += 1; rows[i][2]['seen'] += 1; rows.append(rows[0])",
    ),
    "a nested tensor": (
        "import warnings; warnings.simplefilter('ignore')\n"
        "ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])",
        "ragged.mul_(1.01)",
    ),
    "sparse gradients": (
        "words = nn.Embedding(9, 2, sparse=True); sparse = torch.optim.SparseAdam(words.parameters())",
        "words(torch.tensor([i % 9])).sum().backward(); sparse.step()",
    ),
    "persistent workers": (
        "loader = DataLoader(data, batch_size=4, shuffle=True, num_workers=1, persistent_workers=True)",
        "pass",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", STATE)
def test_state_is_untouched(notebook, kind):
    notebook.loop(*STATE[kind])
    traceless(notebook)


@pytest.mark.places("process", extra=[])
def test_all_kinds_of_state_reach_a_process(notebook):
    notebook.loop(*("\n".join(map(textwrap.dedent, part)) for part in zip(*STATE.values())))
    assert "less protected" not in (traceless(notebook).reason or "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["torch.jit.script(model)", "torch.compile(model, backend='eager')", "nn.LazyLinear(1)"]
)
def test_other_kinds_of_model(notebook, model):
    notebook.loop(f"model = {model}; optimizer = torch.optim.SGD(model.parameters(), 0.01)")
    before = [parameter.clone() for parameter in notebook["model"].state_dict().values()]
    assert notebook["run"].what_if().speedup
    assert all(map(torch.equal, before, notebook["model"].state_dict().values()))


def test_values_that_threads_and_processes_share_are_untouched(notebook):
    notebook.loop(
        """
        import contextvars, multiprocessing
        own, context, unset = threading.local(), contextvars.ContextVar("a", default=0), contextvars.ContextVar("b")
        own.log, count, sums = [], multiprocessing.Value("i", 0), multiprocessing.Array("d", 2)
        """,
        "own.log.append(i); context.set(context.get() + 1); unset.get(0); count.value += 1; sums[1] += 0.5",
    )
    traceless(notebook)
    found = len(notebook["own"].log), notebook["context"].get(), notebook["count"].value, notebook["sums"][:]
    assert found == (24, 24, 24, [0, 12])


@pytest.mark.slow
def test_persistent_workers_live_on(notebook):
    notebook.loop(*STATE["persistent workers"])
    workers = notebook["loader"]._iterator._workers
    traceless(notebook, num_workers=2)
    assert len(list(notebook["loader"])) == 24
    assert notebook["loader"]._iterator._workers is workers


def test_a_pending_backward_still_works(notebook):
    notebook.loop(after="pending = model(x).sum()")
    traceless(notebook)
    notebook.run("pending.backward()")
    assert notebook["model"][0].weight.grad is not None


def test_nothing_is_printed_again(notebook, capfd):
    notebook.loop("from tqdm import tqdm", "print(i); display(i)", before="list(tqdm(range(3)))")
    capfd.readouterr()
    assert notebook["run"].what_if().speedup
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "each", "words"),
    [
        ("extra = iter(DataLoader(range(99)))", "next(extra)", "`extra` holds an iterator"),
        ("feeds = {'a': (n for n in range(99))}", "next(feeds['a'])", "`feeds` holds an iterator"),
        ("pair = (itertools.cycle('ab'),)", "next(pair[0])", "`pair` holds an iterator"),
        ("it = iter(range(99))", "try: next(it)\nexcept Exception: pass", "`it` holds an iterator"),
        ("import queue; jobs = queue.Queue()", "jobs.put(i)", "through `jobs`"),
        ("import subprocess", "i or subprocess.run(['touch', str(time.time())])", "subprocess (touch)"),
        ("", "i or os.system(f'touch {time.time()}')", "subprocess"),
        ("import sqlite3; db = sqlite3.connect('a.db')", "db.execute(f'create table t{i} (a)')", "SQLite"),
        ("import h5py; h5 = h5py.File('a.h5', 'w')", "h5[str(i)] = i", "`h5` holds an HDF5 file"),
        ("", "i or get_ipython().system(f'touch {time.time()}')", "line 5 starts a subprocess (touch)"),
        ("import io", "io.FileIO('a', 'w').write(b'%d' % i)", "cannot be redirected"),
    ],
)
def test_what_cannot_be_contained_is_refused(notebook, setup, each, words):
    notebook.loop(setup, each)
    assert words in traceless(notebook, ["refused"]).reason


def test_what_the_cell_does_not_use_is_no_obstacle(notebook):
    setup = (
        "import sqlite3; db, it = sqlite3.connect(':memory:'), iter(loader); out = np.memmap('a', 'f', 'w+', shape=1)"
    )
    notebook.loop(setup, "next(it)", before="it = iter(loader)")
    traceless(notebook)


@pytest.mark.slow
def test_threads_end_with_the_rerun(notebook):
    setup = """
        def save():
            for _ in range(10):
                time.sleep(0.05)
                Path("late.txt").write_text(str(time.time()))
    """
    notebook.loop(
        setup, before="saver = threading.Thread(target=save, daemon=True); saver.start()", after="saver.join()"
    )
    threads, written = set(threading.enumerate()), Path("late.txt").read_text()
    assert notebook["run"].what_if().speedup
    for thread in set(threading.enumerate()) - threads:
        thread.join(2)
    assert Path("late.txt").read_text() == written


@pytest.mark.places("process", "kernel")
def test_the_users_threads_go_on_as_usual(notebook):
    run = notebook.loop("log = open('theirs.log', 'w')", "log.flush()")
    notebook.run("""
        asked, done = threading.Event(), threading.Event()
        def other():
            global fetched
            asked.wait()
            fetched = loss.item()
            Path("theirs.txt").write_text("real"); log.write("real"); log.close()
            done.set()
        threading.Thread(target=other, daemon=True).start()
    """)

    class Asking(Unwatched):
        def progress(self, text, share):
            if text.startswith("Round 1: as it is"):
                notebook["asked"].set()
                assert notebook["done"].wait(300)

    run.watcher = Asking()
    assert run.what_if().speedup
    assert Path("theirs.txt").read_text() == Path("theirs.log").read_text() == "real"
    assert notebook["fetched"] == notebook["loss"].item()


@pytest.mark.slow
@pytest.mark.parametrize("error", ["ValueError('broken')", "SystemExit(3)", "MemoryError"])
def test_an_error_is_a_failure(notebook, error):
    notebook.loop("history, FAIL = [], False", f"history.append(i)\nif FAIL and i == 5: raise {error}")
    assert error.partition("(")[0] in traceless(notebook, ["failed"], variables={"FAIL": True}).reason


def test_a_dead_worker_is_a_failure(notebook):
    setup = """
        def collate(rows):
            if torch.utils.data.get_worker_info(): os._exit(1)
            return torch.utils.data.default_collate(rows)
        loader = DataLoader(data, batch_size=4, collate_fn=collate)
    """
    notebook.loop(setup)
    assert "worker" in traceless(notebook, ["failed"], num_workers=1).reason


@pytest.mark.slow
@pytest.mark.places("kernel", extra=[])
@pytest.mark.parametrize("handler", ["except ValueError: pass", "except KeyboardInterrupt: break", "except: pass"])
def test_an_interrupt_in_the_cell_arrives_after_the_clean_up(notebook, handler):
    each = f"history.append(i)\ntry:\n    STOP and signal.raise_signal(signal.SIGINT)\n{handler}"
    run = notebook.loop("import signal; history, STOP = [], False", each)
    before = state(notebook.variables)
    with pytest.raises(KeyboardInterrupt):
        run.what_if(variables={"STOP": True})
    assert differences(before, state(notebook.variables)) == []


def test_too_little_host_memory_is_refused_with_the_figures(notebook, monkeypatch):
    notebook.loop("big = torch.zeros(2**24)", "big[i] += 1")
    small = replace(machine.describe(), memory_free_bytes=50 * 2**20)
    monkeypatch.setattr(machine, "describe", lambda *_: small)
    reason = traceless(notebook, ["refused"]).reason
    assert "64 MB" in reason and "50 MB" in reason


@pytest.mark.gpu
def test_out_of_memory_fails_and_gives_the_memory_back(notebook):
    notebook.run("SIZE = 1; kept = []")
    notebook.loop(each="kept = [torch.empty(2**20, device='cuda'), torch.empty(SIZE, device='cuda')]")
    gc.collect()
    held = torch.cuda.memory_allocated()
    assert "out of memory" in traceless(notebook, ["failed"], variables={"SIZE": 2**40}).reason
    assert torch.cuda.memory_allocated() == held


@pytest.mark.gpu
def test_a_run_keeps_no_gpu_memory_alive(notebook):
    setup = """
        class Holder:
            table = torch.zeros(1000, device="cuda")
        def closed(tensor): return lambda: tensor
        late, late_optimizer = (late := nn.Linear(4, 4)), torch.optim.Adam(late.parameters())
        many = [torch.zeros(9, device="cuda") for _ in range(3000)]
        nested, get, ring = {"a": [(many[0],)]}, closed(many[1]), itertools.cycle(many[:3])
    """
    run = notebook.loop(setup, "Holder, late.cuda(), late_optimizer, many, nested, get, ring")
    assert run.what_if().speedup
    tensors = [*notebook["many"][:3], notebook["Holder"].table, notebook["late"].weight, notebook["model"][0].weight]
    references = [weakref.ref(tensor) for tensor in tensors]
    del tensors
    notebook.run("del Holder, late, late_optimizer, many, nested, get, ring, model, optimizer, loss")
    gc.collect()
    assert [reference() for reference in references] == [None] * 6
