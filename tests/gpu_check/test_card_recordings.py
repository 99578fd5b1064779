"""Holds today's code against every recording of `make gpu-check` that is unpacked under recordings/."""

import json
from pathlib import Path

import pytest

import nbgpudiag
from benchmarks.gpu_check.parts import nvml_readings, trace, workloads
from benchmarks.gpu_check.results import FAILED, Results
from nbgpudiag.diagnose.memory_cause import MemoryCause, find_cause
from tests.scale import made_up

RECORDINGS = Path(__file__).parent / "recordings"


def each_recording(pattern):
    paths = sorted(RECORDINGS.rglob(pattern))
    return pytest.mark.parametrize("path", paths, ids=[path.relative_to(RECORDINGS).as_posix() for path in paths])


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path)


def failures(results):
    assert results.read()
    return [result for result in results.read() if result.status == FAILED]


def test_no_archive_is_left_packed():
    assert not list(RECORDINGS.rglob("*.zip")), "unpack it: see docs/gpu-check.md"


@each_recording("*.run.json")
def test_a_saved_run_gets_its_true_cause(path, results):
    name = path.name.removesuffix(".run.json")  # a workload, or a cause of running out of memory
    run = nbgpudiag.load(path)
    if name in list(MemoryCause):
        assert (run.findings[0].id, find_cause(run.record)) == ("out-of-memory", name)
    else:
        workloads.judge(name, run, results)
        assert failures(results) == []
    assert "<html" in run.to_html()


@each_recording("*.nvml.json")
def test_nvmls_answers_are_read_right(path, results):
    nvml_readings.judge(json.loads(path.read_text()), results)
    assert failures(results) == []


@each_recording("*.trace.json.gz")
def test_a_trace_shows_its_known_loop(path, results):
    run = nbgpudiag.load(path)
    assert len(run.steps) == trace.STEPS
    if not run.record.kernels.missing:
        trace.judge(run.record.kernels, results)
        assert failures(results) == []


def test_wrong_and_unsupported_answers_of_nvml_are_told_apart(results):
    recording = json.loads((RECORDINGS / "simulated/nvml/readings.nvml.json").read_text())
    recording["busy"][-1]["nvmlDeviceGetUtilizationRates"]["value"]["gpu"] = 40
    recording["busy"][-1]["nvmlDeviceGetPowerUsage"] = {"error": 3}
    nvml_readings.judge(recording, results)
    assert [result for result in results.read() if result.status != "passed"] == [
        ("Utilization when busy", "failed", "0.4"),
        ("Watts", "skipped", "NVML does not give it here"),
    ]


@pytest.mark.parametrize(
    ("kernel_s", "failed"), [(trace.KERNEL_S, []), (trace.KERNEL_S / 2, ["The kernel of known length comes first"])]
)
def test_a_made_up_trace_of_the_known_loop_is_judged(kernel_s, failed, results, tmp_path):
    """The simulated GPU has no CUPTI, so its own recording has no kernels."""
    loop = made_up.Loop()
    for step in range(trace.STEPS):
        start = loop.now
        loop.launch("aten::to", "Memcpy HtoD (Pinned -> Device)", 50, category="gpu_memcpy", bytes=trace.BATCH_BYTES)
        loop.launch("aten::linear", made_up.SINGLE, 30)
        loop.launch("_sleep", "spin_kernel(long)", int(1e6 * kernel_s), wait=True)
        loop.now += int(1e6 * trace.KERNEL_S)
        loop.label(f"ProfilerStep#{step}", start)
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": loop.events}))
    trace.judge(nbgpudiag.load(tmp_path / "trace.json").record.kernels, results)
    assert [result.check for result in failures(results)] == failed
