"""The job's limits, from files laid out as the kernel lays them out, and GPUs as CUDA renumbers them."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from nbgpudiag.measure.file_systems import storage_of
from nbgpudiag.measure.machine import Cgroup, describe
from nbgpudiag.record.model import Storage

V2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/cpu.max": "50000 100000",
    "sys/fs/cgroup/job/cpu.stat": "nr_throttled 3\nthrottled_usec 2500000",
    "sys/fs/cgroup/job/memory.max": "1000",
    "sys/fs/cgroup/job/memory.current": "900",
    "sys/fs/cgroup/job/memory.stat": "anon 600\ninactive_file 300",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000",
    "sys/fs/cgroup/job/step/memory.max": "max",
}
V1_IN_A_CONTAINER = {  # the host's path is named, and the container's own group is mounted at the top
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.stat": "throttled_time 2500000000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 300",
}


@pytest.mark.parametrize("files", [V2, V1_IN_A_CONTAINER])
def test_cgroup_limits(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    machine = describe(Cgroup(tmp_path))
    assert machine.cores == 0.5
    assert machine.cores_limited_by == "quota"
    assert machine.memory_free_bytes == 400
    assert Cgroup(tmp_path).throttled_s() == 2.5


def test_slurm_and_no_cgroups(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(2**31))
    machine = describe(Cgroup(tmp_path))
    assert machine.cores == 1
    assert machine.local_variable == "SLURM_TMPDIR"
    assert machine.job_ends_at == 2**31
    assert Cgroup(tmp_path).throttled_s() is None


def test_storage_prefers_a_remote_mount_and_then_the_one_with_most_files(tmp_path, monkeypatch):
    partitions = []
    for name, file_system in {"local": "ext4", "home": "nfs4", "data": "fuse.sshfs"}.items():
        (tmp_path / name).mkdir()
        partitions.append(SimpleNamespace(mountpoint=str(tmp_path / name), fstype=file_system))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    names = ["local/1", "local/2", "local/3", "home/1", "data/1", "data/2"]
    storage = storage_of([str(tmp_path / name) for name in names])
    assert storage == Storage(str(tmp_path / "data"), str(tmp_path / "data"), "FUSE (sshfs)", remote=True)


def test_storage_has_the_size_of_its_largest_file(tmp_path):
    (tmp_path / "small").write_bytes(bytes(3))
    (tmp_path / "large").write_bytes(bytes(70))
    paths = [str(tmp_path / name) for name in ("small", "large", "deleted", ".")]
    assert storage_of(paths).largest_file_bytes == 70


@pytest.mark.parametrize(("file_system", "remote"), [("fuse.fuse-overlayfs", False), ("fuse", True), ("dvs", True)])
def test_a_containers_own_root_is_not_a_network_drive(file_system, remote, tmp_path, monkeypatch):
    partition = SimpleNamespace(mountpoint=str(tmp_path), fstype=file_system)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [partition])
    assert storage_of([str(tmp_path)]).remote == remote


@pytest.mark.simulator
def test_renumbered_gpus_are_matched():
    code = """
import json, torch, nbgpudiag
model = torch.nn.Linear(4096, 4096).to("cuda:1")
with nbgpudiag.profile(seconds=1.5) as session:
    while True:
        model(torch.zeros(4096, 4096, device="cuda:1")).sum().backward()
        model.bias.sum().item()
run = session.run
used = [gpu.in_use for gpu in run.record.cards]
print(json.dumps([used, run.gpu.groupby("card").utilization.max().tolist(), run.record.utilization_estimated]))
"""
    env = os.environ | {"SIMGPU_COUNT": "4", "CUDA_VISIBLE_DEVICES": "3,2"}
    used, peaks, estimated = json.loads(subprocess.check_output([sys.executable, "-c", code], env=env))
    assert used == [False, True]
    assert peaks[0] == 0
    assert peaks[1] > 0  # how far above depends on the machine's load
    assert not estimated
