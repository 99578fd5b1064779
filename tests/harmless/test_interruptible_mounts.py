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
    """A function that mounts a folder of files through FUSE, and returns their paths."""
    need("fuse")
    source = tmp_path / "source"
    bucket = tmp_path / "bucket"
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
    """The bytes in a file, by two calls that a signal would break."""
    if not os.path.exists(path):  # noqa: PTH110  # takes an interrupted look-up for a missing file
        return 0
    return len(torch.from_file(path, size=4, dtype=torch.uint8))  # a reader in C++, which does not try again


class Sizes(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return size_of(self.paths[index])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_files_are_read_and_their_lines_still_sampled(mount, workers):
    loader = DataLoader(Sizes(mount()), batch_size=None, num_workers=workers)
    with nbgpudiag.profile() as session:
        sizes = list(loader)
    assert sizes == [4] * FILES
    located = [entry for entry in session.run.record.samples if entry.location]
    reading = [entry for entry in located if "from_file" in entry.location.source]
    assert {entry.worker for entry in reading} == {workers > 0}


@pytest.mark.slow
def test_files_are_read_from_a_mount_that_appears_during_the_cell(mount):
    with nbgpudiag.profile() as session:
        sizes = [size_of(path) for path in mount()]
    assert sizes == [4] * FILES
    is_noted = any("drive is mounted" in note for note in session.run.record.notes)
    assert is_noted == (sys.version_info < (3, 13))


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
def test_a_mount_is_interruptible_unless_its_kind_or_folder_is_known_to_be_safe(folder, kind, expected):
    table = f"1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n2 1 0:40 / {folder} rw - {kind} source rw\n"
    assert any_interruptible(table) == expected
