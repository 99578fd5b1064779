"""The causes of `out-of-memory`: on recordings with single facts changed, and on the errors that mean it."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import nbgpudiag
from nbgpudiag.diagnose.memory_cause import find_cause
from nbgpudiag.record.memory import MemoryOwner, OwnerKind
from tests.workloads.check import HERE, read_cells

RECORDINGS = Path(__file__).parents[1] / "diagnose" / "recordings"
NAMES = sorted(path.stem for path in RECORDINGS.glob("oom_*.json"))
MESSAGE = "CUDA out of memory. Tried to allocate 2.00 GiB."


def recorded(name):
    return nbgpudiag.load(RECORDINGS / f"{name}.json").record


def test_each_cause_has_a_recording():
    causes = {"too-large", "growth", "evaluation-graph", "leftovers", "other-process", "fragmentation"}
    assert {find_cause(recorded(name)) for name in NAMES} == causes


@pytest.mark.parametrize("name", NAMES)
def test_the_cause_is_named_and_the_bar_is_in_the_verdict(name):
    expect = read_cells((HERE / f"{name}.py").read_text())[0]
    run = nbgpudiag.Run(recorded(name))
    first, *others = run.findings
    assert find_cause(run.record) == expect["cause"]
    assert expect.get("says", "") in f"{first.title} {first.evidence} {first.command}"
    assert not {"too-short", "gpu-bound", "memory-growth"} & {finding.id for finding in others}
    assert run.memory["bytes"].sum() == run.record.memory.used_bytes <= run.record.memory.total_bytes
    page = run.to_html()
    assert page.index('class="nbg-memory"') < page.index('class="nbg-figures"')


@pytest.mark.parametrize("name", NAMES)
def test_a_request_beyond_the_whole_card_is_too_large_whoever_else_is_there(name):
    record = recorded(name)
    failure = replace(record.failure, requested_bytes=2 * record.memory.total_bytes)
    assert find_cause(replace(record, failure=failure)) == "too-large"


def test_a_small_leftover_is_not_blamed():
    record = recorded("oom_batch_of_long_texts")
    leftover = MemoryOwner(OwnerKind.VARIABLE, record.memory.total_bytes // 8, "old", leftover=True)
    record = replace(record, memory=replace(record.memory, owners=(*record.memory.owners, leftover)))
    assert find_cause(record) == "too-large"
    assert "256 MB to what earlier cells left" in nbgpudiag.Run(record).findings[0].evidence


def test_a_variables_name_stays_text_in_html():
    record = recorded("oom_batch_of_long_texts")
    owner = MemoryOwner(OwnerKind.VARIABLE, 2**28, "kept['<script>']")
    page = nbgpudiag.Run(replace(record, memory=replace(record.memory, owners=(owner,)))).to_html()
    assert "&lt;script&gt;" in page and "<script>" not in page


def plain():
    raise torch.cuda.OutOfMemoryError(MESSAGE)


def from_cublas():
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


def wrapped():
    try:
        plain()
    except RuntimeError as error:
        raise ValueError("The trial failed") from error


def hidden():
    try:
        plain()
    except RuntimeError:
        raise ValueError("The trial failed") from None


def typo_in_handler():
    try:
        plain()
    except RuntimeError as error:
        return error.mesage


def not_initialized():
    raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED")


def on_the_host():
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("fail", "is_found"),
    [
        (plain, True),
        (from_cublas, True),
        (wrapped, True),
        (hidden, True),
        (typo_in_handler, False),
        (not_initialized, False),
        (on_the_host, False),
    ],
)
def test_which_errors_mean_that_gpu_memory_ran_out(fail, is_found):
    with pytest.raises((RuntimeError, ValueError, AttributeError)), nbgpudiag.profile() as session:
        fail()
    first = session.run.findings[0]
    assert (first.id == "out-of-memory") == is_found
    assert not is_found or first.location.source.startswith(("raise torch", "raise RuntimeError"))


def test_an_error_that_is_survived_is_no_failure():
    with nbgpudiag.profile() as session, pytest.raises(torch.cuda.OutOfMemoryError):
        plain()
    assert session.run.findings[0].id == "no-training"
    assert list(session.run.memory.columns[:1]) == ["bytes"]
