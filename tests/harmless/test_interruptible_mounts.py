"""On a mount that fails a call when a signal arrives, files behave as they do without profiling."""

import os
import sys
from contextlib import ExitStack

import pytest
import slowfs
import torch
from torch.utils.data import DataLoader

import nbgpudiag
from nbgpudiag.measure.sampling.mounts import any_interruptible

FILES = 8
WAIT_MS = 30  # several ticks are due within each call


@pytest.fixture
def mount(need, tmp_path):
    """Mounts a folder of files, and gives their paths."""
    need("fuse")
    source, bucket = tmp_path / "source", tmp_path / "bucket"
    source.mkdir()
    bucket.mkdir()
    for number in range(FILES):
        (source / f"{number}.bin").write_bytes(b"1234")
    with ExitStack() as stack:

        def mount():
            stack.enter_context(slowfs.mounted(source, bucket, WAIT_MS, interruptible=True))
            return [str(bucket / f"{number}.bin") for number in range(FILES)]

        yield mount


def size_of(path):
    """By a look-up, which would hide an interruption, and a reader in C++, which would not try again."""
    return len(torch.from_file(path, size=4, dtype=torch.uint8)) if os.path.exists(path) else 0  # noqa: PTH110


class Sizes(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return size_of(self.paths[index])


@pytest.mark.parametrize("workers", [0, 1])
def test_files_are_read_and_their_lines_still_sampled(mount, workers):
    loader = DataLoader(Sizes(mount()), batch_size=None, num_workers=workers)
    with nbgpudiag.profile() as session:
        sizes = list(loader)
    assert sizes == [4] * FILES
    waiting = [
        sample for sample in session.run.record.samples if sample.location and "from_file" in sample.location.source
    ]
    assert {sample.worker for sample in waiting} == {bool(workers)}


def test_a_mount_that_appears_during_the_cell(mount):
    with nbgpudiag.profile() as session:
        sizes = [size_of(path) for path in mount()]
    assert sizes == [4] * FILES
    assert any("drive is mounted" in note for note in session.run.record.notes) == (sys.version_info < (3, 13))


@pytest.mark.parametrize(
    ("folder", "kind", "expected"),
    [
        ("/data", "fuse.gcsfuse", True),
        ("/data", "cifs", True),
        ("/data", "autofs", True),
        ("/data", "yet_unheard_of", True),
        ("/system", "fuse", True),
        ("/data", "nfs4", False),
        ("/proc/meminfo", "fuse.lxcfs", False),
        ("/sys", "sysfs", False),
    ],
)
def test_which_mounts_count(folder, kind, expected):
    table = f"1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n2 1 0:40 / {folder} rw - {kind} source rw\n"
    assert any_interruptible(table) == expected
