"""Reading host memory, from made-up cgroups and from real workers, and the warning where there is no panel."""

import os
import subprocess
import sys
from collections import deque
from itertools import count
from pathlib import Path

import pytest
import torch

from nbgpudiag.measure.memory.host_monitor import HostMemoryMonitor
from nbgpudiag.measure.model.growth import GrowthDetector
from nbgpudiag.record.host_memory import MemoryRoom

MB = 2**20
PROCESSES = {
    "proc/self/status": "Name:\tpython\nVmData:\t 9000 kB\nRssAnon:\t 4096 kB\nRssFile:\t 7000 kB\nRssShmem:\t 500 kB",
    "proc/self/task/1/children": "20 21",  # 21 has ended
    "proc/20/smaps_rollup": "Private_Dirty:  1024 kB\nAnonymous:  5120 kB",
    "proc/20/task/20/children": "30",
    "proc/30/smaps_rollup": "Private_Dirty:  1024 kB\nAnonymous:  1024 kB",
}
V2_WITH_A_TIGHTER_ANCESTOR = {
    "proc/self/cgroup": "0::/user/kernel",
    "sys/fs/cgroup/user/memory.max": f"{20 * MB}",
    "sys/fs/cgroup/user/memory.current": f"{20 * MB}",
    "sys/fs/cgroup/user/memory.stat": f"active_file {MB}\ninactive_file {MB}\nslab_reclaimable {MB}\nshmem {MB}",
    "sys/fs/cgroup/user/kernel/memory.max": f"{15 * MB}",
    "sys/fs/cgroup/user/kernel/memory.current": f"{7 * MB}",
}
V1 = {
    "proc/self/cgroup": "4:memory:/job/step",
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": f"{20 * MB}",
    "sys/fs/cgroup/memory/job/memory.usage_in_bytes": f"{19 * MB}",
    "sys/fs/cgroup/memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * MB}",
    "sys/fs/cgroup/memory/job/step/memory.limit_in_bytes": "9223372036854771712",
    "sys/fs/cgroup/memory/job/step/memory.usage_in_bytes": f"{19 * MB}",
}


def make_monitor(**options):
    """Its clock gains days at each poll, so that every poll reads the processes."""
    return HostMemoryMonitor(count(0, 10**6).__next__, lambda work: work(), **options)


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        (V2_WITH_A_TIGHTER_ANCESTOR, {}, MemoryRoom(20 * MB, 3 * MB, "cgroup")),
        (V1, {}, MemoryRoom(20 * MB, 3 * MB, "cgroup")),
        ({}, {"SLURM_MEM_PER_NODE": "10"}, MemoryRoom(10 * MB, 4 * MB, "Slurm")),
        ({}, {"SLURM_MEM_PER_CPU": "5", "SLURM_CPUS_ON_NODE": "2"}, MemoryRoom(10 * MB, 4 * MB, "Slurm")),
    ],
)
def test_the_tightest_limit_counts_with_workers_and_without_cached_files(
    files, variables, expected, tmp_path, monkeypatch
):
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name, text in (PROCESSES | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monitor = make_monitor(root=tmp_path)
    monitor.poll()
    (reading,) = monitor.memory.readings
    assert (reading.job_bytes, reading.worker_bytes, reading.inherited_bytes) == (6 * MB, 2 * MB, 4 * MB)
    assert monitor.memory.room == expected


def test_without_proc_nothing_is_known(tmp_path):
    monitor = make_monitor(root=tmp_path)
    monitor.poll()
    assert monitor.memory is None


# In a process of its own, since all children count, and a collection in a worker would copy the test run's heap.
READ_WORKERS = """
import gc
from itertools import count, islice
from torch.utils.data import DataLoader
from nbgpudiag.measure.memory.host_monitor import HostMemoryMonitor

gc.disable()
texts = [b"x" * (4000 + index % 2) for index in range(50_000)]  # 200 MB, with an object's header on every page
batches = iter(DataLoader(texts, 500, num_workers=2, collate_fn=len, multiprocessing_context="fork"))
monitor = HostMemoryMonitor(count(0, 10**6).__next__, lambda work: work())
for length in 2, 90:
    list(islice(batches, length))
    monitor.poll()
first, last = monitor.memory.readings
print(first.inherited_bytes, last.inherited_bytes, last.worker_bytes - first.worker_bytes)
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path(f"/proc/self/task/{os.getpid()}/children").exists(), reason="needs Linux's /proc")
def test_real_workers_count_only_the_pages_that_they_have_copied():
    printed = subprocess.run([sys.executable, "-c", READ_WORKERS], capture_output=True, text=True, check=True).stdout
    first_inherited_bytes, last_inherited_bytes, copied_bytes = map(int, printed.split())
    assert first_inherited_bytes > 300 * MB
    assert 120 * MB < copied_bytes < 300 * MB
    assert first_inherited_bytes - last_inherited_bytes > 120 * MB


def test_a_containers_bound_is_found(tmp_path):
    source = """
class Replay:
    def __init__(self):
        self.items = []

    def add(self, item):
        self.items.append(item)
        if len(self.items) > 100:
            self.items.pop(0)

replay, queue, kept = Replay(), deque(maxlen=10), []
for second in (1, 2):
    replay.add(tensor)
    queue.append(tensor)
    kept.append(tensor)
    found = detector.find_growing(sys._getframe(), second)
"""
    (tmp_path / "loop.py").write_text(source)
    names = {"deque": deque, "tensor": torch.ones(1), "detector": GrowthDetector(), "sys": sys, "__name__": "loop"}
    exec(compile(source, str(tmp_path / "loop.py"), "exec"), names)
    assert {one.name: (one.location.line, one.stops_at_s) for one in names["found"] if one.location} == {
        "replay.items": (7, 2),
        "queue": (14, 10),
        "kept": (15, None),
    }


# The process waits for its own warning, and then ends as if it had been killed.
WAIT_AND_DIE = """
import os, time
while "nearly full" not in open("errors.txt").read():
    time.sleep(0.1)
os._exit(9)
"""
IN_IPYTHON = f"""
from IPython import InteractiveShell
shell = InteractiveShell.instance()
shell.run_line_magic("load_ext", "nbgpudiag")
shell.run_cell_magic("gpudiag", "--no-panel", {WAIT_AND_DIE!r})
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")
@pytest.mark.parametrize(
    ("launcher", "script"),
    [
        ([], f"import nbgpudiag\nwith nbgpudiag.profile():\n    exec({WAIT_AND_DIE!r})"),
        (["-m", "nbgpudiag"], f"import torch\n{WAIT_AND_DIE}"),
        ([], IN_IPYTHON),
    ],
    ids=["profile", "command", "no panel"],
)
def test_the_warning_is_printed_before_the_process_dies(launcher, script, tmp_path):
    (tmp_path / "train.py").write_text(script)
    environment = os.environ | {"SLURM_MEM_PER_NODE": "50", "IPYTHONDIR": str(tmp_path)}
    with (tmp_path / "errors.txt").open("w") as errors:
        command = [sys.executable, *launcher, "train.py"]
        result = subprocess.run(command, cwd=tmp_path, env=environment, stderr=errors, timeout=120, check=False)
    assert result.returncode == 9
    assert "Host memory is nearly full: 0 bytes is left" in (tmp_path / "errors.txt").read_text()
