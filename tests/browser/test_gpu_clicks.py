"""The buttons that only a run on a GPU has, in JupyterLab: stopping them, and a cure for running out of memory."""

import pytest
from playwright.sync_api import expect
from tabs import SETUP, Tab
from test_clicks import HELPERS, TRAINING, VERDICTS, hold, release, stop_rerun

pytestmark = pytest.mark.gpu
LEFTOVER = """torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
old = torch.empty(700 * 2**20, dtype=torch.uint8, device="cuda")
def step(x, step=step):
    step(x)
    torch.empty(len(x) * 60 * 2**20, dtype=torch.uint8, device="cuda")"""


def test_stop_and_the_cure_for_leftovers(browser, lab):
    with Tab(browser, lab) as tab:
        tab.open([SETUP + HELPERS, TRAINING])
        tab.run(0)
        tab.run(1)
        hold(tab, "steps")
        tab.offer("Trace kernels").click()
        stop_rerun(tab)
        expect(tab.panel.locator(".nbg-progress")).to_have_text("The trace was stopped.")
        tab.offer("What fits").click()
        stop_rerun(tab)
        expect(tab.panel.locator(".nbg-result strong")).to_have_text("stopped")
        release(tab, "steps")

        assert tab.ask(LEFTOVER) == ""
        tab.run(1)
        tab.button("Without leftovers").click()
        expect(tab.panel.locator(".nbg-result")).to_contain_text("Run del old, which frees 700 MB")
        assert tab.ask(VERDICTS) == "fits"
        tab.shoot("clicks-leftovers")
