"""Loading `torch.profiler` traces: made-up ones whose truth is known, one that PyTorch wrote, and damaged ones."""

import gzip
import json
import os
import time

import made_up
import pytest
import torch
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils.data import DataLoader, Dataset

import nbgpudiag
from nbgpudiag.diagnose.precision_advice import mixed_precision
from nbgpudiag.present import text
from nbgpudiag.present.sections import traced_kernels as view
from nbgpudiag.record.files import BadFile
from nbgpudiag.traces import chrome_format, json_stream


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


@pytest.fixture
def load(path):
    def load(trace):
        path.write_text(json.dumps(trace))
        return nbgpudiag.load(path)

    return load


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("item", "truth_ms"),
    [
        (False, {"data": 0, "forward": 6, "backward": 12, "sync": 0}),  # loading hides behind the kernels
        (True, {"data": 8, "forward": 6, "backward": 12, "sync": 0}),  # and .item() is not charged for them
    ],
)
def test_phases_follow_the_card_and_not_the_host(load, old, item, truth_ms):
    run = load(made_up.trace(load=8000, item=item, old=old))
    assert dict(1000 * run.steps.iloc[-1][list(truth_ms)]) == pytest.approx(truth_ms, abs=0.05)
    assert run.phases["seconds"].sum() == pytest.approx(run.wall_s)
    assert run.gpu_utilization == pytest.approx(6 * 0.018002 / run.wall_s)
    assert list(run.steps["samples"]) == [32] * 6


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        ({"load": 90_000, "item": True}, "slow-loading"),
        ({"load": 90_000, "item": True, "old": True}, "slow-loading"),
        ({"load": 8000}, "gpu-bound"),
        ({"item": True}, "gpu-bound"),
        ({"host": 60_000, "item": True}, "host-code"),
        ({"kernel": 2, "layers": 200}, "launch-bound"),
        ({"copy": 40_000, "pinned": False}, "slow-transfer"),
        ({"steps": 1}, "too-short"),
    ],
)
def test_a_trace_gets_the_ordinary_findings(load, loop, cause):
    run = load(made_up.trace(**loop))
    assert run.findings[0].id == cause
    assert "Top kernels" in text.render(run.report)
    assert run.what_if(num_workers=2).verdict == "refused"


@pytest.mark.parametrize("shape", [{"marks": 0}, {"marks": 3}, {"marks": 0, "loader": False}, {"loader": False}])
def test_steps_are_found_without_a_mark_for_each(load, shape):
    run = load(made_up.trace(**shape))
    assert list(run.steps["training"]) == [True] * 6


def test_overlapping_streams_count_once(load):
    one, two = (load(made_up.trace(load=20_000, item=True, twin=twin)) for twin in (False, True))
    assert two.gpu_utilization == pytest.approx(one.gpu_utilization)
    assert two.kernels["seconds"].sum() == pytest.approx(2 * one.kernels["seconds"].sum(), rel=1e-3)


def test_the_summary_is_exact_and_survives_saving(load, tmp_path):
    run = load(made_up.trace(load=20_000, host=5000, item=True, pinned=False))
    top = run.kernels.iloc[0]
    assert (top["name"], top["operator"], top["count"]) == (made_up.SINGLE, "aten::mm", 72)
    summary = run.record.kernels
    assert (summary.count, summary.steps, summary.median_s) == (6 * 19, 6, pytest.approx(0.001))
    assert [(c.to_card, c.pinned, c.count, c.bytes) for c in summary.copies] == [
        (True, False, 6, 6 * 2**20),
        (False, False, 6, 24),
    ]
    assert (summary.gaps[0].phase, summary.gaps[0].seconds) == ("data", pytest.approx(0.025, abs=3e-4))
    assert [(card.index, card.name) for card in run.record.cards] == [(0, "Made-up GPU")]
    assert nbgpudiag.load(run.save(tmp_path / "run.json")).report == run.report


def test_each_card_has_its_own_readings(load):
    trace = made_up.trace(twin=True)
    for event in trace["traceEvents"]:
        if event["tid"] == 8:
            event["args"]["device"], event["dur"] = 1, event["dur"] / 2
    run = load(trace)
    assert list(run.gpu.groupby("card")["utilization"].mean()) == pytest.approx([1, 0.5], abs=0.02)
    assert run.gpu_utilization == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize(
    ("loop", "worth", "reason"),
    [
        ({}, True, "worth a try"),
        ({"name": made_up.HALF}, False, "already in use"),
        ({"name": "nvjet_sm90_tst_128x256_64x4_2x1_v_bz_coopA_NTN"}, False, "already in use"),
        ({"name": "nvjet_sm90_sss_128x256_64x4_2x1_v_bz_coopA_NTN"}, True, "worth a try"),
        ({"capability": 6}, False, "no tensor cores"),
        ({"load": 90_000, "item": True}, False, "Fix that first"),
        ({"layers": 0}, False, "would gain little"),
    ],
)
def test_mixed_precision_is_advised_only_where_it_can_help(load, loop, worth, reason):
    advice = mixed_precision(load(made_up.trace(**loop)).record.kernels)
    assert (advice.worth_a_try, reason in advice.reason) == (worth, True)


def test_a_trace_without_kernels_never_shows_an_idle_gpu(load):
    trace = made_up.trace(item=True)
    trace["traceEvents"] = [e for e in trace["traceEvents"] if e["cat"] in ("cpu_op", "user_annotation")]
    run = load(trace)
    assert (run.gpu_utilization, len(run.gpu), len(run.kernels)) == (None, 0, 0)
    assert "does not mean that the GPU was idle" in run.kernels.attrs["note"]
    assert [finding.id for finding in run.findings] == ["too-short"]
    assert "n/a GPU busy" in text.render(run.report)


@pytest.mark.parametrize(("world_size", "verdict"), [(1, "gpu-bound"), (8, "communication")])
def test_the_host_is_not_blamed_for_launched_work_that_does_not_start(load, world_size, verdict):
    """The card waits for something that the trace lacks, while the host waits in .item()."""
    trace = made_up.trace(item=True, kernel=5000) | {"distributedInfo": {"rank": 0, "world_size": world_size}}
    for event in trace["traceEvents"]:
        if event["name"] == made_up.SINGLE:
            event["ts"], event["dur"] = event["ts"] + 4000, 1000
    assert [finding.id for finding in load(trace).findings] == [verdict]


def test_a_trace_of_kernels_alone_has_utilization_but_no_steps(load):
    trace = made_up.trace()
    trace["traceEvents"] = [e for e in trace["traceEvents"] if e["cat"] == "kernel"]
    run = load(trace)
    assert (run.gpu_utilization, len(run.steps)) == (pytest.approx(1, abs=0.01), 0)
    assert run.findings[0].id == "no-training"
    assert run.kernels["operator"].isna().all()


class Slow(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.ones(4)


@pytest.mark.slow
@pytest.mark.skipif(not torch.profiler.kineto_available(), reason="this PyTorch exports no shapes or stacks")
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_trace_that_pytorch_wrote(tmp_path, scheduled):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plan = schedule(wait=0, warmup=1, active=20) if scheduled else None
    with profile(activities=[ProfilerActivity.CPU], schedule=plan, with_stack=True, record_shapes=True) as profiler:
        for batch in DataLoader(Slow(), 6):
            model(batch).sum().backward()
            optimizer.step()
            profiler.step()
    profiler.export_chrome_trace(str(tmp_path / "trace.json.gz"))
    run = nbgpudiag.load(tmp_path / "trace.json.gz")
    assert list(run.steps["samples"]) == [6] * (8 - scheduled)
    assert (run.record.model.device, run.gpu_utilization) == ("cpu", None)
    (finding,) = (finding for finding in run.findings if finding.id == "slow-loading")
    assert finding.location.file.endswith("test_trace_files.py")
    assert finding.location.line - Slow.__getitem__.__code__.co_firstlineno in (0, 1)


@pytest.mark.parametrize(
    "write",
    [
        lambda trace: gzip.compress(json.dumps(trace).encode()),
        lambda trace: json.dumps(trace, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda trace: json.dumps(trace["traceEvents"]).encode(),
        lambda trace: json.dumps(trace).replace("}]}", "},]}").encode(),
        lambda trace: json.dumps({"traceEvents": trace["traceEvents"][::-1], "deviceProperties": None}).encode(),
    ],
)
def test_other_spellings_of_a_trace_read_the_same(load, path, write, monkeypatch):
    expected = load(made_up.trace(load=30_000)).phases
    monkeypatch.setattr(json_stream, "_CHUNK_CHARS", 97)
    path.write_bytes(write(made_up.trace(load=30_000)))
    assert list(nbgpudiag.load(path).phases["seconds"]) == pytest.approx(list(expected["seconds"]), abs=1e-8)


def test_odd_events_are_left_out_and_counted(load):
    trace = made_up.trace()
    kernel = next(event for event in trace["traceEvents"] if event["cat"] == "kernel")
    odd = [{"ts": 0}, {"dur": -1}, {"dur": None}, {"ts": float("nan")}, {"name": 3}, {"args": "text"}]
    trace["traceEvents"] += [kernel | change for change in odd] + [7]
    run = load(trace)
    assert run.wall_s == load(made_up.trace()).wall_s
    assert "7 of the trace's events" in run.record.notes[-1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: content[:-2], "cut short"),
        (lambda content: gzip.compress(content)[:-100], "cut short"),
        (lambda content: b'{"traceEvents": []}', "no PyTorch operators"),
        (lambda content: b'{"traceEvents": 3}', "damaged"),
        (lambda content: b'[{"ph": "X", "cat": "v8", "name": "Paint", "ts": 1, "dur": 2}]', "another program's"),
    ],
)
def test_a_bad_trace_gets_a_clear_error(path, damage, cause):
    path.write_bytes(damage(json.dumps(made_up.trace()).encode()))
    with pytest.raises(BadFile, match=cause):
        nbgpudiag.load(path)


def test_limits_on_size_unpacked_size_and_events(load, path, monkeypatch):
    path.write_text('{"traceEvents": [')
    os.truncate(path, chrome_format.MAX_BYTES + 1)
    with pytest.raises(BadFile, match="limit of 1 GB"):
        nbgpudiag.load(path)
    monkeypatch.setattr(chrome_format, "MAX_BYTES", 2**21)
    path.write_bytes(gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * 2**20) * 3)
    with pytest.raises(BadFile, match="unpacks to more than"):
        nbgpudiag.load(path)
    path.write_bytes(gzip.compress(b'{"traceEvents": [' + b" " * 2**22))
    with pytest.raises(BadFile, match="too large"):
        nbgpudiag.load(path)
    monkeypatch.setattr(chrome_format, "MAX_EVENTS", 100)
    with pytest.raises(BadFile, match="more than 100 events"):
        load(made_up.trace())


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (
            "void at::native::vectorized_elementwise_kernel<4, at::AddFunctor<float> >(int)",
            "elementwise_kernel<AddFunctor>",
        ),
        ("void (anonymous namespace)::softmax_warp_forward<float, 10>(float*)", "softmax_warp_forward"),
        ("x" * 100, "x" * 45 + "…"),
    ],
)
def test_kernel_names_are_shortened(name, short):
    assert view.short_name(name) == short
