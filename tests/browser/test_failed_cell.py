"""A cell that fails leads with its error in JupyterLab, and no button is highlighted."""

from playwright.sync_api import expect
from tabs import SETUP, Tab

LATE_ERROR = "%%gpudiag\nfor x in loader:\n    step(x)\nraise ValueError('no <b>label</b> in `row`')"
BAD_ROWS = """class BadRows(Rows):
    def __getitem__(self, index):
        return {"x": torch.rand(4)}["x" if index < 16 else "label"]"""
WORKER_ERROR = "%%gpudiag\nfor x in torch.utils.data.DataLoader(BadRows(), batch_size=8, num_workers=1):\n    step(x)"


def test_a_failed_cell_leads_with_its_error(browser, lab):
    with Tab(browser, lab) as tab:
        tab.open([f"{SETUP}\n\n{BAD_ROWS}", LATE_ERROR, WORKER_ERROR])
        tab.run(0)
        tab.run(1)
        expect(tab.panel.locator(".nbg-title")).to_have_text("ValueError: no <b>label</b> in `row`")
        expect(tab.panel.locator(".nbg-finding").first).to_be_visible()
        expect(tab.button("Tune")).to_be_enabled()
        expect(tab.panel.locator(".nbg-recommended")).to_have_count(0)
        tab.shoot("failed-late")

        tab.run(2)
        expect(tab.panel.locator(".nbg-title")).to_have_text("KeyError in DataLoader worker process 0: 'label'")
        expect(tab.panel.locator(".nbg-where").first).to_contain_text('"x" if index < 16 else "label"')
        expect(tab.panel).not_to_contain_text("Let it run")
        tab.shoot("failed-in-worker")
