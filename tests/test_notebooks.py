"""The notebooks run from top to bottom and show what their text says, with a GPU and without one.

benchmarks/case_studies.py also holds them to their gains in speed, each in a new kernel.
"""

import case_studies
import front_end
import pytest
import torch
from case_studies import FOLDER, WITH_GPU, WITHOUT_GPU

# A process takes seconds to start. The tests without a GPU show that the notebooks' what-ifs work in one.
RERUN_IN_KERNEL = "mock.patch('nbgpudiag.sandbox.plan.kernel_reason', lambda *_: 'This test asks for it').start()"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """The notebooks share it, since importing PyTorch takes as long as running one of them."""
    with front_end.started(tmp_path_factory.mktemp("notebooks"), FOLDER) as started:
        started.check(front_end.UNHURRIED)
        if torch.cuda.is_available():
            started.check(RERUN_IN_KERNEL)
        yield started


def run_all(kernel, name):
    """Run a notebook's cells with none of an earlier one's variables, and return its outcome."""
    kernel.check("%reset -f")
    for cell in case_studies.with_question(name).cells:
        if cell.cell_type != "code":
            continue
        reply = kernel.run(cell.source, cell_id=f"{name}-{cell.id}")
        runs_out = "raises-exception" in cell.metadata.get("tags", ()) and torch.cuda.is_available()
        assert reply.error == ("OutOfMemoryError" if runs_out else None), reply.traceback
        assert [content["text"] for _, content in reply.outputs if content.get("name") == "stderr"] == []
    return case_studies.parse_outcome(reply.printed)


def test_every_notebook_is_tested_and_stored_without_outputs():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(WITH_GPU)
    for name in WITH_GPU:
        assert not any(cell.get("outputs") for cell in case_studies.read(name).cells)


def test_the_quick_start_links_to_every_case():
    text = case_studies.read("quick-start").cells[-1].source
    assert [name for name in WITH_GPU if f"({name}.ipynb)" not in text] == ["quick-start"]


@pytest.mark.skipif("torch.cuda.is_available()", reason="this machine has a GPU")
@pytest.mark.parametrize(("name", "claim"), WITHOUT_GPU.items(), ids=WITHOUT_GPU)
def test_promises_without_a_gpu(kernel, name, claim):
    outcome = run_all(kernel, name)
    assert case_studies.broken_promises(claim, outcome) == [], outcome


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "claim"), WITH_GPU.items(), ids=WITH_GPU)
def test_promises_with_a_gpu(kernel, name, claim):
    try:
        outcome = run_all(kernel, name)
    finally:
        kernel.check("import torch; torch.cuda.set_per_process_memory_fraction(1.0)")
    assert outcome.utilization is not None
    assert case_studies.broken_promises(claim, outcome) == [], outcome
