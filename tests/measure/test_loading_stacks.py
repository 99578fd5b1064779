"""What a loading stack is doing, told from the functions that run and never from the names that a line uses."""

import gc
import gzip
import io
import json
import logging
import sys
import time
import wave
import zlib
from itertools import count

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from nbgpudiag.measure.data.batch_tensors import count_tensors
from nbgpudiag.measure.data.read_meter import ReadMeter
from nbgpudiag.measure.sampling import activity
from nbgpudiag.measure.sampling.reading_lines import MIN_READ_BYTES, MIN_READING_WAITS, BytesMoved, ReadingLines
from nbgpudiag.runtime.user_code import user_frame

pause = time.sleep
sleep = len
ROWS = [[1.0, 2.0]]
VALUES = np.ones(2)
PACKED = zlib.compress(b"1")


def at_each_compiled_call(work, judge):
    """What `judge(leaf, user)` says during each call into C that `work` makes. A tick is handled at such a call."""
    answers = set()

    def on_event(frame, event, function):
        if event == "c_return" and function is not sys.setprofile:
            answers.add(judge(frame, user_frame(frame)))

    gc.disable()  # the finalizers of an earlier test's garbage make calls too
    sys.setprofile(on_event)
    try:
        work()
    finally:
        sys.setprofile(None)
        gc.enable()
    return answers


def activities(work):
    return at_each_compiled_call(work, activity.loading)


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda: time.sleep(0), "sleep"),
        (lambda: pause(0), "sleep"),
        (lambda wait=time.sleep: wait(0 * 2), "sleep"),
        (lambda: sleep(ROWS), ""),
        (lambda: zlib.decompress(PACKED), "decompress"),
        (lambda: torch.tensor(ROWS[0], dtype=torch.float16), "convert"),
        (lambda: VALUES[:1].astype(np.float32), "convert"),
        (lambda: torch.tensor(VALUES @ VALUES), ""),  # the product may have taken the time
        (lambda tensor=sorted: tensor(ROWS), ""),
        (lambda: json.loads("[1]"), "parse"),
    ],
)
def test_a_call_is_known_by_its_function(work, expected):
    assert activities(work) == {expected}


@pytest.mark.parametrize(("save", "is_compressed"), [(np.savez_compressed, True), (np.savez, False)])
def test_only_a_compressed_archive_is_decompressed(save, is_compressed, tmp_path):
    save(tmp_path / "scan.npz", scan=VALUES)
    with np.load(tmp_path / "scan.npz") as archive:
        found = activities(lambda: archive["scan"])
    assert "read" in found
    assert ("decompress" in found) == is_compressed


def test_a_library_with_no_pattern_of_its_own_is_seen_to_read(tmp_path):
    path = str(tmp_path / "clip.wav")
    with wave.open(path, "wb") as clip:
        clip.setparams((1, 2, 8000, 0, "NONE", ""))
        clip.writeframes(bytes(16))
    with wave.open(path) as clip:
        assert "read" in activities(lambda: clip.readframes(8))


@pytest.mark.parametrize("parse", [np.loadtxt, pd.read_csv])
def test_a_parser_that_opens_its_file_is_reading(parse, tmp_path):
    def on_event(frame, event, function):
        if event == "c_return" and function is open:
            found.add(activity.loading(frame, user_frame(frame)))

    path = tmp_path / "rows.txt"
    path.write_text("1\n2\n")
    found = set()
    sys.setprofile(on_event)
    try:
        parse(path)
    finally:
        sys.setprofile(None)
    assert found == {"read"}


def test_a_gzip_file_is_decompressed():
    file = gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"1")))
    assert "decompress" in activities(lambda: file.read())


@pytest.mark.parametrize("compression", ["gzip", "lzf", None])
def test_hdf5_is_decompressed_if_its_data_set_is_compressed(compression, tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        rows = file.create_dataset("rows", data=np.ones((4, 4)), compression=compression)
        assert ("decompress" in activities(lambda: rows[1])) == bool(compression)


def test_a_collate_function_is_known_by_its_caller():
    found = {}

    class Rows:
        def __len__(self):
            return 1

        def __getitem__(self, _):
            return collate_like_helper()

    def collate_like_helper():
        found["row"] = activity.loading(sys._getframe(), sys._getframe())

    def join(_):
        found["batch"] = activity.loading(sys._getframe(), sys._getframe())

    list(DataLoader(Rows(), collate_fn=join))
    assert found == {"row": "", "batch": "collate function"}


@pytest.mark.parametrize(
    ("work", "may_be_data"),
    [
        (lambda save=VALUES.take: save(0), True),
        (lambda logger=ROWS: logger.copy(), True),
        (lambda: pause(0), False),
        (lambda file=io.StringIO(): file.write("1"), False),  # noqa: B008
        (lambda: logging.getLogger("loop").debug("step"), False),
    ],
)
def test_a_line_that_sleeps_writes_or_logs_waits_for_no_data(work, may_be_data):
    assert at_each_compiled_call(work, activity.may_wait_for_data) == {may_be_data}


@pytest.mark.parametrize(
    ("read", "written", "waits", "reads_data"),
    [
        (MIN_READ_BYTES + 1, 100, MIN_READING_WAITS, True),
        (MIN_READ_BYTES, 0, MIN_READING_WAITS, False),
        (MIN_READ_BYTES + 1, 0, MIN_READING_WAITS - 1, False),
        (10**5, 10**6, MIN_READING_WAITS, False),
    ],
)
def test_a_line_reads_data_if_bytes_keep_coming_in_while_it_waits(read, written, waits, reads_data):
    totals = (BytesMoved(number * read, number * written) for number in count())
    lines = ReadingLines(lambda: next(totals))
    for _ in range(waits + 1):  # the first wait has no earlier count to compare with
        lines.observe(("cell", 1), waited=True)
    assert lines.observe(("cell", 1), waited=False) == reads_data


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_bytes_read_for_a_batch_are_those_of_a_typical_one(tmp_path):
    path = tmp_path / "shard"
    path.write_bytes(bytes(2**22))
    meter = ReadMeter()
    for times in (5, 1, 1):
        meter.start()
        for _ in range(times):
            path.read_bytes()
        meter.stop()
    assert 2**22 <= meter.batch_bytes < 2**23


def test_tensors_are_counted_within_any_object_without_running_its_code():
    class Graph:
        def __init__(self):
            self.store = {"x": torch.ones(1), "slices": [torch.ones(1), torch.ones(1)], "parent": self}

        def __getattr__(self, name):
            raise AssertionError(name)

    assert count_tensors((Graph(), torch.ones(1), "name")) == 4
