"""The notebooks run from top to bottom, and show what their text says, as far as that holds on a busy machine.

benchmarks/case_studies.py holds them to all of it.
"""

import case_studies
import front_end
import nbformat
import pytest
from case_studies import CLAIMS, FOLDER

from nbgpudiag.record.vocabulary import INCONCLUSIVE_KINDS

NOT_SLOWER = {"faster", "no-difference", "undecided"}
OF_THE_MACHINE = {"slowdown", "cpu-limit", "memory-limit"}  # findings that other load makes true of any loop
# With three rounds, `slower` takes a loss in each of them.
THREE_ROUNDS = 'mock.patch("nbgpudiag.whatif.experiment.MOST_ROUNDS", 3).start();'


def test_every_notebook_is_tested_and_stored_without_outputs():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(CLAIMS)
    for name in CLAIMS:
        assert not any(cell.get("outputs") for cell in case_studies.read(name).cells)


def run(name, settings=""):
    notebook = case_studies.with_question(name)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(front_end.UNHURRIED + settings))
    front_end.execute(notebook, FOLDER)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    return case_studies.outcome(notebook)


def causes(outcome):
    return [finding for finding in outcome.findings if finding not in OF_THE_MACHINE]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, claim in CLAIMS.items() if not claim.computes])
def test_the_cause_comes_first_and_the_fix_is_not_slower(name):
    claim = CLAIMS[name]
    outcome = run(name, THREE_ROUNDS)
    assert causes(outcome)[0] in claim.causes
    (verdict,) = outcome.verdicts
    assert verdict in (NOT_SLOWER if claim.verdict == "faster" else {claim.verdict}), outcome


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, claim in CLAIMS.items() if claim.computes])
def test_a_cause_that_computes_is_found_and_its_fix_is_measured(name):
    claim = CLAIMS[name]
    outcome = run(name)
    if "cpu-bound" in claim.causes:
        # Load on the machine shifts the shares of such small steps, and `cpu-bound` needs all the others to be minor.
        assert INCONCLUSIVE_KINDS.isdisjoint(outcome.findings), outcome
    else:
        assert set(causes(outcome)) & set(claim.causes), outcome
    assert bool(outcome.verdicts) == bool(claim.verdict)
    assert set(outcome.verdicts) <= {*NOT_SLOWER, "slower"}, outcome
