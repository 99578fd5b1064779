"""What one click costs in time and host memory as the notebook's data grows, and how punctually it ends."""

import threading
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.tables import print_table
from tests.workloads import check

GB = 2**30
SIZES_GB = (0.3, 3.0)
SETUP = """# %% expect
{{}}
# %% setup
import time, numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset
floats, device = int({gigabytes} * 2**28), DEVICE
rows = torch.ones(4096, 256)
model = torch.nn.Linear(256, 1)
{more}
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
loader = DataLoader(TensorDataset(rows), 32, shuffle=True)
HANG = False
# %% train
while HANG:
    try:
        time.sleep(1)
    except:
        pass
for _, (x,) in zip(range(100), loader):
    optimizer.zero_grad()
    model(x.to(device)).sum().backward()
    optimizer.step()
    time.sleep(0.01)
"""
HOLDINGS = {
    "A data set in host memory": "rows = torch.from_numpy(np.ones((floats // 256, 256), 'f4'))",
    "Weights on the GPU": "model.table = torch.nn.Parameter(torch.empty(floats, device=device), False)",
}


def unreclaimable_bytes():
    """Of the whole machine, so that the rerun's process, its workers and the copy's file all count."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("AnonPages", "Shmem", "PageTables")) * 1024


@contextmanager
def watching_memory():
    readings, done = [unreclaimable_bytes()], threading.Event()

    def watch():
        while not done.wait(0.05):
            readings.append(unreclaimable_bytes())

    thread = threading.Thread(target=watch)
    thread.start()
    yield readings
    done.set()
    thread.join()


def click(run):
    began = time.perf_counter()
    with watching_memory() as readings:
        experiment = run.what_if(batch_size=64)
    seconds = time.perf_counter() - began
    return {"click_s": seconds, "added": max(readings) - readings[0], "experiment": experiment}


def memory(_):
    rows, shares = [], []
    for holding, more in HOLDINGS.items():
        for gigabytes in SIZES_GB:
            got = check.in_new_process(SETUP.format(gigabytes=gigabytes, more=more), profiled=True, then=click)
            allowed = (1 + 1.3 * gigabytes) * GB
            shares.append(got["added"] / allowed)
            rows.append(
                {
                    "The cell reaches": f"{holding}, {gigabytes:g} GB",
                    "Verdict": got["experiment"].verdict,
                    "Click": f"{got['click_s']:.0f} s",
                    "Its limit": f"{got['experiment'].seconds:.0f} s",
                    "Host memory added": f"{got['added'] / GB:.2f} GB",
                    "Allowed": f"{allowed / GB:.2f} GB",
                }
            )
    print_table(rows)
    yield "Host memory added against 1 GB plus 1.3 times the data, worst case", max(shares), "at most", 1.0


def end_a_hang(run):
    from nbgpudiag.sandbox.deadline import Unwatched

    limit_s, stop_after_s = 15, 12
    began = time.perf_counter()
    run.what_if(seconds=limit_s, variables={"HANG": True})
    used = (time.perf_counter() - began) / limit_s
    stop_at = time.perf_counter() + stop_after_s
    run.watcher = Unwatched()
    run.watcher.should_stop = lambda: time.perf_counter() > stop_at
    run.what_if(variables={"HANG": True})
    return {"used": used, "stopping_s": time.perf_counter() - stop_at}


def punctuality(_):
    text = SETUP.format(gigabytes=SIZES_GB[-1], more=HOLDINGS["A data set in host memory"])
    got = check.in_new_process(text, profiled=True, then=end_a_hang)
    yield "A cell that hangs in a bare `except:`, time taken against its limit", got["used"], "at most", 1.0
    yield "The same, time from Stop to the end against 2 s", got["stopping_s"] / 2, "at most", 1.0
