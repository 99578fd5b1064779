import dataclasses
import enum
import errno
import gzip
import json
import os
import pickle
import random
import resource
import signal
import typing
from array import array
from pathlib import Path

import numpy as np
import pytest
from made_up import rank_record

import nbgpudiag
from nbgpudiag.record import codec, storage
from nbgpudiag.record.files import BadFile
from nbgpudiag.record.model import Location, Record, Steps
from nbgpudiag.record.results import Arm, Experiment, Finding, Report

HERE = Path(__file__).parent
AWKWARD = '<b>"traceEvents": é\u2028\udcff\r\n</script>'


@pytest.fixture
def run():
    run = nbgpudiag.Run(rank_record(0, 1, {"forward": 0.01, "backward": 0.02}, 0.03, steps=40, spans=4))
    run.findings = [Finding("host-code", AWKWARD, "evidence", "advice", 0.5, Location("Cell 1", 2, AWKWARD))]
    run.experiments.append(Experiment({"num_workers": 4}, "faster", 2.0, 1.9, float("inf"), after=Arm(10.0)))
    return run


@pytest.fixture
def saved(run, tmp_path):
    return run.save(tmp_path / "run.json")


@pytest.mark.parametrize("name", ["run.json", "run.json.gz", "no suffix"])
def test_a_run_comes_back_whole(run, tmp_path, name):
    run.save(str(tmp_path / name))
    loaded = nbgpudiag.load(str(tmp_path / name))
    assert loaded.report == run.report
    assert loaded.steps.equals(run.steps)
    assert os.listdir(tmp_path) == [name]  # noqa: PTH208


def filled(hint, depth=0):
    """A value of this type with no field left at its default."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint, localns={"array": codec._Column})
        return hint(**{name: filled(inner, depth + 1) for name, inner in hints.items()})
    if origin is codec._Column:
        return array("i" if args[0] is int else "f", [1, 2])
    if isinstance(hint, enum.EnumMeta):
        return list(hint)[-1]
    if origin is typing.Literal:
        return args[-1]
    if origin is dict:
        return {"key": filled(args[1], depth)}
    if origin in (tuple, list):
        return origin(filled(arg, depth) for arg in args if arg is not ... and depth < 4)
    return filled(args[0], depth) if args else {str: "text", bool: True, int: 3, float: 0.1, typing.Any: [1]}[hint]


def test_every_field_of_the_report_can_be_saved():
    report = filled(Report)
    assert codec.decode(Report, json.loads(json.dumps(codec.encode(report), allow_nan=False))) == report


def test_values_that_json_lacks_are_saved_as_plain_ones(run, tmp_path):
    run.experiments[:] = [Experiment({"variables": {"n": np.int64(3), "kind": int}}, "refused", np.float32(0.5))]
    (experiment,) = nbgpudiag.load(run.save(tmp_path / "run.json")).experiments
    assert (experiment.changes, experiment.speedup) == ({"variables": {"n": 3, "kind": "<class 'int'>"}}, 0.5)


def test_a_million_steps_stay_exact_and_compact(run, tmp_path):
    count = 1_000_000
    seconds = array("f", np.random.default_rng(0).uniform(1e-3, 2e-3, count).astype("f").tobytes())
    steps = Steps(array("b", [1]) * count, array("i", [32]) * count, seconds)
    run.record = dataclasses.replace(run.record, steps=steps)
    path = run.save(tmp_path / "run.json")
    assert path.stat().st_size < 6e6
    assert nbgpudiag.load(path).record.steps == steps


def test_a_file_of_version_1_still_opens():
    run = nbgpudiag.load(HERE / "version-1.json")
    assert (len(run.steps), run.steps["samples"].sum(), run.findings[0].id) == (60, 480, "slow-loading")
    assert run.phases["seconds"].sum() == pytest.approx(run.wall_s, rel=0.01)
    assert run.experiments[0].changes == {"num_workers": 2}
    assert run.findings[0].title in run.to_markdown()
    assert run.what_if(num_workers=2).verdict == "refused"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_that_an_editor_saved_again_opens(run, saved, encoding):
    text = json.dumps(json.loads(saved.read_text()), indent=2, sort_keys=True)
    saved.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert nbgpudiag.load(saved).report == run.report


def test_fields_of_a_later_release_are_skipped_and_absent_ones_take_defaults(saved):
    saved.write_text('{"format": "nbgpudiag", "version": 1, "findings": [], "record": {"wall_s": 2, "novelty": 1}}')
    assert nbgpudiag.load(saved).record == Record(2.0)


def edited(path, value):
    def edit(content):
        document = parent = json.loads(content)
        *parents, last = path.split(".")
        for key in parents:
            parent = parent[int(key) if key.isdigit() else key]
        parent[last] = value
        return json.dumps(document).encode()

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: content[:8], "cut short"),
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: gzip.compress(content)[:-30], "cut short"),
        (lambda content: gzip.compress(content)[:40] + bytes(500), "damaged|cut short"),
        (lambda content: b'{"cells": [], "nbformat": 4}', "not a run saved by nbgpudiag"),
        (lambda content: pickle.dumps(Record(1.0)), "not a run saved by nbgpudiag"),
        (lambda content: b"[" + content + b"]", "not a saved run"),
        (lambda content: content[:-2] + b',"x":' + b"[" * 100_000, "nested too deeply"),
        (edited("version", 2), "newer nbgpudiag, in format version 2.*Upgrade"),
        (edited("version", "1"), "no valid format version"),
        (edited("record", None), "record should be an object, but is missing"),
        (edited("record.wall_s", "soon"), "record.wall_s should be a number, but is 'soon'"),
        (edited("record.wall_s", float("nan")), "negative or not a number"),
        (edited("record.spans.1.stage", "lunch"), "record.spans.1.stage should be one of outside"),
        (edited("record.spans.0.steps", 1.5), "should be a whole number"),
        (edited("record.steps.seconds.rows", 10**12), "at most 20,000,000 rows"),
        (edited("record.steps.seconds.rows", 3), "a packed column of 3 rows"),
        (edited("record.steps.seconds.zlib", "!"), "a packed column"),
        (edited("record.steps.training", codec.encode(array("b"))), "differ in length"),
        (edited("record.steps.timed", codec.encode(array("i", [40]))), "a step that it does not have"),
    ],
)
def test_a_bad_file_gets_an_error_that_names_it_and_the_cause(saved, damage, cause):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(BadFile, match=cause) as raised:
        nbgpudiag.load(saved)
    assert str(saved) in str(raised.value)


@pytest.mark.slow
def test_no_damage_gives_any_other_error(saved):
    content, chance = saved.read_bytes(), random.Random(0)
    refused = 0
    for _ in range(300):
        at = chance.randrange(len(content))
        saved.write_bytes(content[:at] + chance.choice([b"", b"-", b"9", b'"', b"e9", b"\xff"]) + content[at + 1 :])
        try:
            assert len(nbgpudiag.load(saved).phases)
        except BadFile:
            refused += 1
    assert refused > 100


def test_an_oversized_file_is_refused_unread(saved, monkeypatch):
    padded = gzip.compress(saved.read_bytes() + b" " * 2**21)
    os.truncate(saved, storage.MAX_BYTES + 1)
    with pytest.raises(BadFile, match=r"too large.*limit of 256 MB"):
        nbgpudiag.load(saved)
    monkeypatch.setattr(storage, "MAX_BYTES", 2**20)
    saved.write_bytes(padded)
    with pytest.raises(BadFile, match="unpacks to more than the limit of 1 MB"):
        nbgpudiag.load(saved)


def test_what_is_no_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError):
        nbgpudiag.load(tmp_path / "absent.json")
    with pytest.raises(BadFile, match="holds no rank's run"):
        nbgpudiag.load(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(BadFile, match="not an ordinary file"):
        nbgpudiag.load(tmp_path / "pipe")


def test_a_write_that_fails_half_way_leaves_the_old_file(run, saved):
    before, limits = saved.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    run.experiments *= 2
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(OSError, match="Nothing was saved") as raised:
            run.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert raised.value.errno == errno.EFBIG
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_saving_again_keeps_the_link_and_the_permissions(run, saved, tmp_path):
    saved.chmod(0o640)
    (link := tmp_path / "latest.json").symlink_to(saved)
    run.experiments.clear()
    run.save(link)
    assert (link.is_symlink(), saved.stat().st_mode & 0o777, nbgpudiag.load(saved).experiments) == (True, 0o640, [])


@pytest.mark.parametrize("name", ["train.py", "model.pt", "notes.ipynb"])
def test_a_report_never_replaces_code_or_weights(run, tmp_path, name):
    (tmp_path / name).write_text("precious")
    with pytest.raises(FileExistsError, match="will not replace"):
        run.save(tmp_path / name)
    assert (tmp_path / name).read_text() == "precious"


def test_a_hopeless_path_is_named(run, tmp_path):
    with pytest.raises(IsADirectoryError, match="is a folder"):
        run.save(tmp_path)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        run.save(tmp_path / "absent" / "run.json")
