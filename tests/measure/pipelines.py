"""Data sets of known cost, for test_pipeline.py and benchmarks/accuracy.py.

Spawned workers import this module, so slow imports stay inside the data sets that need them.
"""

import time

import numpy as np
import torch
from PIL import Image
from torch import nn

import nbgpudiag

FILE_COUNT = 60
MOUNT_DELAY_MS = 8
COSTLY_LINE = "return torch.tensor(sum(number * number for number in range(60_000)) % 7)"


def train(loader, epochs=1):
    """Profile a loop that does little but read `loader`."""
    model = nn.Linear(1, 1)
    with nbgpudiag.profile() as session:
        for _ in range(epochs):
            for x in loader:
                model(x.float().mean().reshape(1, 1)).backward()
    return session.run


def spin(cpu_s):
    end = time.thread_time() + cpu_s
    while time.thread_time() < end:
        pass


def costly(_):
    return torch.tensor(sum(number * number for number in range(60_000)) % 7)


class Rows:
    def __init__(self, read, count=160):
        self.read = read
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.read(index)


def blurred_pictures():
    from torchvision import transforms

    picture = Image.new("RGB", (160, 160))
    transform = transforms.Compose([transforms.ToTensor(), transforms.GaussianBlur(21)])
    return Rows(lambda _: transform(picture), 60)


def write_files(folder):
    """Make `folder`, with what the data sets below read."""
    import h5py

    folder.mkdir()
    for number in range(FILE_COUNT):
        Image.new("L", (4, 4)).save(folder / f"{number}.png")
    with h5py.File(folder / "scans.h5", "w") as file:
        file.create_dataset("scans", data=np.zeros((FILE_COUNT, 1 << 19), np.uint8))
    with (folder / "tokens.bin").open("wb") as file:
        file.truncate(FILE_COUNT << 23)
    return folder


class Files(Rows):
    """Opens two files a row, in Python."""

    read_ms = 0  # the mount's delay to a read; only a data set that opens no file per row needs one

    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.png"))
        self.count = FILE_COUNT

    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index])) + np.array(Image.open(self.paths[index - 1]))


class Native(Files):
    """Opens one file a row, in C."""

    def __init__(self, folder):
        from torchvision.io import read_file

        super().__init__(folder)
        self.read = read_file

    def __getitem__(self, index):
        return self.read(str(self.paths[index]))[:8]


class Scans(Rows):
    read_ms = MOUNT_DELAY_MS

    def __init__(self, folder):
        import h5py

        self.scans = h5py.File(folder / "scans.h5")["scans"]
        self.count = FILE_COUNT

    def __getitem__(self, index):
        return self.scans[index * 37 % FILE_COUNT, :8]


class Mapped(Rows):
    read_ms = MOUNT_DELAY_MS

    def __init__(self, folder):
        self.tokens = np.memmap(folder / "tokens.bin", np.uint8, "r")
        self.count = FILE_COUNT

    def __getitem__(self, index):
        return np.array(self.tokens[index << 23 :][:8])


READERS = [(Files, 0), (Files, 2), (Native, 0), (Scans, 0), (Mapped, 1)]  # each with its number of workers
