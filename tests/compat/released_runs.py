"""Makes saved/: runs that release 0.1.0 saved, each beside the figures that the release reports for it.

The files are fixed, so this is only for adding a case. With commit 298fb74 checked out in RELEASED:

    PYTHONPATH=RELEASED tests/simgpu/simgpu python tests/compat/released_runs.py NAME
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import nbgpudiag

SAVED = Path(__file__).resolve().parent / "saved"
DATAFRAMES = ("phases", "steps", "gpu", "lines", "kernels", "ranks")
SETUP = """
import os, time
import torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.rand(64)

model = torch.nn.Linear(64, 64).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(Rows(), batch_size=4)
"""
LOOP = """\
for batch in loader:
    optimizer.zero_grad()
    loss = model(batch.to(DEVICE)).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
"""
TWO_RANKS = """
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
if os.environ["RANK"] == "1":
    optimizer.register_step_post_hook(lambda *_: time.sleep(0.08))
"""


def figures(run):
    """What a run reports, as JSON's types. A DataFrame is a list for each column, and unknown is None."""
    tables = {}
    for name in DATAFRAMES:
        table = getattr(run, name).reset_index().astype(object)
        tables[name] = table.where(table.notna(), None).to_dict("list")
    return {
        "wall_s": run.wall_s,
        "throughput": run.throughput,
        "gpu_utilization": run.gpu_utilization,
        "findings": {
            "id": [finding.id for finding in run.findings],
            "share": [finding.share for finding in run.findings],
        },
        "experiments": {
            name: [getattr(experiment, name) for experiment in run.experiments]
            for name in ("label", "verdict", "speedup", "low", "high", "predicted", "code")
        },
        **tables,
    }


def save_cell_with_what_ifs():
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    for cell in ("%load_ext nbgpudiag", f"DEVICE = 'cpu'{SETUP}", f"%%gpudiag\n{LOOP}"):
        shell.run_cell(cell, store_history=True).raise_error()
    run = nbgpudiag.last_run()
    run.what_if(num_workers=2)
    run.what_if(variables={"UNREAD": 1})
    run.trace()
    run.save("cell-with-what-ifs.json")


def save_script_on_gpu():
    Path("train.py").write_text(f"DEVICE = 'cuda'{SETUP}{LOOP}")
    subprocess.run([sys.executable, "-m", "nbgpudiag", "--save", "script-on-gpu.json", "train.py"], check=True)


def save_two_ranks():
    Path("train.py").write_text(f"DEVICE = 'cpu'{SETUP}{TWO_RANKS}{LOOP}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={free_port}"
    command = [sys.executable, *torchrun.split(), "-m", "nbgpudiag", "--save", "two-ranks", "train.py"]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)


CASES = {
    "cell-with-what-ifs": save_cell_with_what_ifs,
    "script-on-gpu": save_script_on_gpu,
    "two-ranks": save_two_ranks,
}


def saved_path(name):
    """A folder for several ranks, and else a file."""
    folder = SAVED / name
    return folder if folder.is_dir() else SAVED / f"{name}.json"


def anonymized(text, folder):
    text = text.replace(str(folder), "/home/user/project")
    text = text.replace(sys.prefix, "/home/user/venv")
    text = re.sub(r'"local_folder":"[^"]*"', '"local_folder":"/scratch"', text)
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "node1", text)


def main(name):
    if hasattr(nbgpudiag, "__version__"):
        sys.exit("This is not release 0.1.0: put that first on PYTHONPATH.")
    if name != "script-on-gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        CASES[name]()
        for path in Path().rglob("*.json"):
            (SAVED / path).parent.mkdir(parents=True, exist_ok=True)
            (SAVED / path).write_text(anonymized(path.read_text(), folder))
        os.chdir(SAVED)
    reported = figures(nbgpudiag.load(saved_path(name)))
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in reported.items()]
    (SAVED / f"{name}.figures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
