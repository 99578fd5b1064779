"""From an out-of-memory error to a finished training in JupyterLab, by the buttons and with no restart."""

import nbformat
import pytest
from front_end import UNHURRIED
from playwright.sync_api import expect
from servers import ROOT
from tabs import Tab

pytestmark = pytest.mark.gpu
SETUP, LOADER, TRAINING = 1, 2, 4  # the case study's cells


def test_the_buttons_lead_from_the_error_to_a_finished_training(browser, lab):
    with Tab(browser, lab) as tab:
        notebook = nbformat.read(ROOT / "notebooks" / "6-out-of-memory.ipynb", 4)
        del notebook.cells[TRAINING + 1 :]
        tab.open(notebook)
        tab.run(SETUP)
        tab.run(LOADER)
        process = tab.ask(f"{UNHURRIED}\nimport os; print(os.getpid())")
        tab.run(TRAINING)
        expect(tab.panel.locator(".nbg-title").first).to_contain_text("a batch of 4,096 is too large")
        expect(tab.panel.locator(".nbg-offers button").first).to_contain_text("What fits")
        expect(tab.panel.locator(".nbg-offers button").nth(1)).to_contain_text("Free memory")
        expect(tab.button("Larger batch")).to_have_count(0)
        tab.shoot("out-of-memory")

        result = tab.what_if("What fits")
        expect(result).to_contain_text("Checked by running the edited source")
        expect(result).to_contain_text("accumulate gradients")
        tab.button("Free memory").click()
        expect(tab.panel.locator(".nbg-progress")).to_contain_text("ree")
        expect(tab.button("Free memory")).to_be_enabled()
        tab.shoot("what-fits")

        tab.run(LOADER, source=result.locator("pre").first.inner_text())
        tab.run(TRAINING)
        expect(tab.panel).to_contain_text("Finished in")
        assert tab.ask("print(os.getpid(), run.record.outcome, sum(run.record.steps.samples))") == (
            f"{process} finished 16384"
        )
