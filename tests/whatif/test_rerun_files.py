"""Ordinary loops that write files can be rerun, and their files and loggers stay untouched."""

import itertools
import logging
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from fingerprints import files, traceless

pytestmark = pytest.mark.usefixtures("quick")

# Set-up, each step, and what comes before and after the loop.
WRITERS = {
    "open logs": (
        """
        import functools, gzip
        log, table, packed = open("log.txt", "w"), open("log.csv", "w", newline=""), gzip.open("log.gz", "wt")
        rows, named = csv.writer(table), csv.DictWriter(table, ["i"])
        write, say = log.write, functools.partial(print, file=log)
        both, descriptor = (open("a.txt", "a"), open("b.bin", "w+b")), os.open("raw", os.O_WRONLY | os.O_CREAT)
        """,
        """
        log.write("a")
        write("b")
        say(i, flush=True)
        os.fsync(log.fileno())
        packed.write("c")
        os.write(descriptor, b"d")
        rows.writerow([i])
        named.writerow({"i": i})
        table.flush()
        print(i, file=both[0], flush=True)
        np.save(both[1], i)
        """,
    ),
    "a log that the cell closes": (
        "log = open('log.csv', 'w'); rows = csv.writer(log)",
        "rows.writerow([i]); log.flush()",
        "",
        "log.close()",
    ),
    "files opened in the cell": (
        "from os import remove",
        """
        with open("log.txt", "a") as log: log.write(str(time.time()))
        Path("last.json").write_text(json.dumps(time.time()))
        Path(f"mark{i}").touch()
        assert os.path.exists(f"mark{i}")
        i and remove(f"mark{i - 1}")
        with open("log.txt", "r+") as log: log.truncate(5)
        """,
    ),
    "checkpoints": (
        "from torch import save; from safetensors.torch import load_file, save_file",
        """
        if i % 4 == 0:
            state = {"w": torch.rand(2)}
            save(state, "a.pt")
            torch.save(model, Path("b.pt"))
            save_file(state, "c.safetensors")
            np.save("d", state["w"])
            np.savez_compressed("e", state["w"]); state["w"].numpy().tofile("f.bin"); np.savetxt("g.txt", [time.time()])
            assert torch.equal(torch.load("a.pt", mmap=True)["w"], state["w"])
            assert torch.equal(load_file("c.safetensors")["w"], state["w"])
        """,
    ),
    "TorchScript": ("scripted = torch.jit.script(nn.Linear(1, 1))", "scripted.save('a.pt'); torch.jit.load('a.pt')"),
    "tensors mapped to a file": (
        "np.zeros(30, 'f4').tofile('a.bin'); from torch import from_file",
        """
        from_file("a.bin", shared=True, size=30)[i] += 1; torch.UntypedStorage.from_file("b.bin", True, 1).fill_(i + 1)
        assert torch.from_file("a.bin", size=30)[i] > 0
        """,
    ),
    "tables": (
        "import h5py, pandas as pd, pyarrow as pa, pyarrow.parquet as pq",
        """
        if i % 8 == 0:
            frame = pd.DataFrame({"t": [time.time()]})
            frame.to_parquet("a.parquet")
            frame.to_csv("a.csv")
            frame.to_feather("a.feather")
            pq.write_table(pa.table(frame), "b.parquet")
            with h5py.File("a.h5", "a") as h5: h5[str(time.time())] = 1
            assert pd.read_parquet("a.parquet").equals(frame)
        """,
    ),
    "rotation": (
        "",
        """
        torch.save(i, f"out/step{i:02}.pt"); assert f"step{i:02}.pt" in os.listdir("out")
        for old in sorted(Path("out").glob("*.pt"), key=os.path.getmtime)[:-2]: old.unlink()
        assert len(glob.glob("out/*.pt")) <= 2
        """,
        "os.mkdir('out')",
    ),
    "rotation by a list": (
        "torch.save(0, 'first.pt'); kept = ['first.pt']",
        "kept.append(f'{i}.pt'); torch.save(i, kept[-1]); os.remove(kept.pop(0))",
    ),
    "write, then rename": (
        "import tempfile",
        """
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as partial: torch.save(i, partial)
        if os.path.exists("best.pt"): shutil.move("best.pt", "best.bak")
        os.replace(partial.name, "best.pt"); shutil.copy2("best.pt", "copy.pt"); assert torch.load("copy.pt") == i
        Path("latest").unlink(missing_ok=True)
        os.symlink(os.path.abspath("best.pt"), "latest")
        torch.save(-i, "latest")
        """,
    ),
    "folders": (
        "import tempfile; os.makedirs('runs/old')",
        """
        with tempfile.TemporaryDirectory(dir="runs") as folder:
            Path(folder, "a").write_text(str(i)); shutil.copytree(folder, "runs/new")
        shutil.rmtree("runs/old"); assert not os.path.exists("runs/old"); os.rename("runs/new", "runs/old")
        assert Path("runs/old/a").read_text() == str(i) and [len(names) for _, _, names in os.walk("runs")] == [0, 1]
        """,
        "assert not os.path.exists('done')",
        "open('done', 'x').close()",
    ),
    "pictures": (
        "import matplotlib; matplotlib.use('agg'); import matplotlib.pyplot as plt; from PIL import Image",
        "if i == 1: plt.plot([random.random()]); plt.savefig('a.png', dpi=10); plt.close(); "
        "Image.open('a.png').save('b.png')",
    ),
    "a figure that is drawn on": (
        "from matplotlib.figure import Figure; axes = (figure := Figure()).subplots(); axes.set_title('$a$')",
        "if i == 1: axes.plot([random.random()]); figure.savefig('a.png', dpi=10); assert len(axes.lines) <= 2",
    ),
    "workers": (
        """
        class Caching(TensorDataset):
            def __getitem__(self, index):
                torch.save(time.time(), f"{index % 3}.pt"); log.write("row"); log.flush()
                return super().__getitem__(index)
        log, loader = open("rows.log", "w"), DataLoader(Caching(*data.tensors), batch_size=4, num_workers=1)
        """,
    ),
    "a pool of threads": (
        "from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor(1)",
        "saving = pool.submit(torch.save, time.time(), 'a.pt')",
        "",
        "saving.result()",
    ),
    "finalizers": (
        "class Saver:\n    def __del__(self): 'Path' in globals() and Path('a').write_text(str(time.time()))",
        "pass",
        "saver = Saver(); saver.cycle = saver",
    ),
    "a database and a memory map": (
        "import sqlite3; out = np.memmap('a.bin', 'f', 'w+', shape=24)[1:]",
        """
        out += 1
        with sqlite3.connect("a.db") as db: db.execute(f"create table t{time.time_ns()} (a)")
        db.close()
        """,
    ),
    "a file that is read": ("Path('a').write_text('x' * 99); source = open('a')", "assert source.read(1) == 'x'"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_files_are_untouched(notebook, kind):
    notebook.loop(*WRITERS[kind])
    traceless(notebook)


@pytest.mark.places("process", extra=["no-landlock"])
def test_files_are_untouched_by_a_process(notebook):
    kinds = [
        "open logs",
        "checkpoints",
        "TorchScript",
        "tables",
        "rotation",
        "a pool of threads",
        "a file that is read",
    ]
    parts = itertools.zip_longest(*(WRITERS[kind] for kind in kinds), fillvalue="")
    notebook.loop(*("\n".join(map(textwrap.dedent, part)) for part in parts))
    traceless(notebook, num_workers=1)


def test_an_open_log_goes_on_where_it_was(notebook):
    notebook.loop("log = open('log.txt', 'w')", "log.write(f'{i},')")
    traceless(notebook)
    notebook.run("log.write('end'); log.close()")
    assert Path("log.txt").read_text() == "".join(f"{i}," for i in range(24)) + "end"


def test_logging_records_nothing(notebook):
    setup = """
        from logging.handlers import RotatingFileHandler
        logger = logging.getLogger("training"); logger.addHandler(RotatingFileHandler("a.log", "a", 50, 2))
    """
    notebook.loop(setup, "logger.error(time.time())", "logger.addHandler(logging.FileHandler('b.log', 'w'))")
    handlers = logging.getLogger("training").handlers
    traceless(notebook)
    notebook.run("logger.error('later')")
    assert len(handlers) == 2 and Path("b.log").read_text().endswith("later\n")
    while handlers:
        handlers.pop().close()


@pytest.mark.slow
@pytest.mark.parametrize("where", ["setup", "before"])
def test_tensorboard_records_nothing(notebook, where):
    making = {where: "from torch.utils.tensorboard import SummaryWriter; board = SummaryWriter('board')"}
    notebook.loop(each="board.add_scalar('loss', loss.item(), i); board.flush()", **making)
    traceless(notebook)
    before = files()
    notebook.run("board.add_scalar('later', 1); board.close()")
    assert sum(len(now[0] or "") - len(before[path][0] or "") for path, now in files().items()) in range(20, 80)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["setup", "before"])
def test_mlflow_records_nothing(notebook, monkeypatch, where):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (Path.cwd() / "mlruns").as_uri())
    for name in ("MLFLOW_ALLOW_FILE_STORE", "MLFLOW_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "true")
    notebook.run(
        "import mlflow; from mlflow import log_metric; mlflow.set_tracking_uri(os.environ['MLFLOW_TRACKING_URI'])"
    )
    making = {where: "mlflow.set_experiment('test'); name = mlflow.start_run().info.run_id; mlflow.log_param('a', 1)"}
    notebook.loop(each="log_metric('loss', loss.item(), step=i)", **making)
    traceless(notebook)
    notebook.run(
        "count = len(mlflow.MlflowClient().get_metric_history(mlflow.active_run().info.run_id, 'loss'))\n"
        "mlflow.end_run()"
    )
    assert notebook["count"] == 24


@pytest.mark.slow
@pytest.mark.parametrize("where", ["setup", "before"])
def test_wandb_records_nothing(notebook, monkeypatch, tmp_path, where):
    settings = {"MODE": "offline", "CONSOLE": "off", "SILENT": "true", "ERROR_REPORTING": "false"}
    for name, value in (settings | dict.fromkeys(("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), tmp_path)).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    notebook.run("import wandb")
    making = {
        where: "tracked = wandb.init(config={'rate': 2}, settings={'x_disable_meta': True, 'x_disable_stats': True})"
    }
    notebook.loop(
        each="wandb.log({'i': i * wandb.config.rate}); tracked.log({'j': i}); tracked.summary['last'] = i", **making
    )
    try:
        traceless(notebook)
        notebook.run("wandb.log({})")
        assert notebook["wandb"].run is notebook["tracked"] and len(list(tmp_path.glob("wandb/offline-run*"))) == 1
        assert (notebook["tracked"].step, notebook["tracked"].summary["last"]) == (49, 23)
    finally:
        notebook.run("wandb.finish(); wandb.teardown()")


@pytest.mark.slow
def test_spawned_workers_are_contained(notebook):
    module = (
        "import time, torch\ndef collate(rows):\n"
        "    torch.save(time.time(), 'a.pt')\n    return torch.utils.data.default_collate(rows)"
    )
    Path("spawned.py").write_text(module)
    notebook.loop("import spawned; loader = DataLoader(data, 4, collate_fn=spawned.collate)")
    notebook.run("vars(loader)['_DataLoader__multiprocessing_context'] = torch.multiprocessing.get_context('spawn')")
    run = notebook.profile("for x, y in loader: step(x, y)")
    before = files()
    assert run.what_if(num_workers=1).speedup
    assert files() == before


@pytest.mark.slow
@pytest.mark.places("kernel", extra=[])
def test_a_plain_run_adds_no_audit_hook_and_a_late_import_is_contained(tmp_path):
    script = """if True:
        import os, sys, torch
        from IPython.core.interactiveshell import InteractiveShell
        hooks = []
        sys.addaudithook(lambda event, _: event == "sys.addaudithook" and hooks.append(event))
        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext nbgpudiag\\nimport torch; model, SAVE = torch.nn.Linear(1, 1), False")
        shell.run_cell('''%%gpudiag -o run --no-panel
    for _ in range(20):
        model(torch.ones(1, 1)).sum().backward()
        if SAVE:
            from safetensors.torch import save_file
            save_file(model.state_dict(), "late.safetensors")
    ''').raise_error()
        assert not hooks and "safetensors" not in sys.modules
        from nbgpudiag.whatif import experiment
        experiment.MOST_ROUNDS = 2
        shell.user_ns["run"].start.needs.kernel = "This test asks for it"
        result = shell.user_ns["run"].what_if(seconds=900, variables={"SAVE": True})
        assert result.speedup and len(hooks) == 1, (result, hooks)
        assert not os.path.exists("late.safetensors")
        sys.modules["safetensors.torch"].save_file({}, "real.safetensors")
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "real.safetensors").exists()
