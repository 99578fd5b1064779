"""What a newcomer sees after Run All in JupyterLab.

Run All scrolls to the last cell, and the page then follows that cell as the panel grows above it. So the quick start
folds its set-up and keeps its opening short: its last cell begins on the first screen, and nothing scrolls.
"""

import case_studies
import pytest
from playwright.sync_api import expect
from tabs import Tab

pytestmark = pytest.mark.gpu
LAPTOP = {"width": 1366, "height": 650}  # what a browser leaves of a screen of 1366 × 768


def test_run_all_ends_with_the_verdict_in_view(browser, lab):
    with Tab(browser, lab) as tab:
        tab.page.set_viewport_size(LAPTOP)
        tab.open(case_studies.read("quick-start"))
        tab.command("filebrowser:activate")  # as `make demo` opens it
        tab.command("notebook:run-all-cells", wait=True)
        expect(tab.button("More workers")).to_be_enabled()
        expect(tab.panel).to_contain_text("Finished in")
        tab.shoot("quick-start", tab.page)
        for part in ".nbg-title", ".nbg-where":
            expect(tab.panel.locator(f".nbg-verdict {part}")).to_be_in_viewport(ratio=1)
        expect(tab.panel.locator(".nbg-title")).to_contain_text("for data to be prepared")
