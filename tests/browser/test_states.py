"""The panel when it loses its kernel, its page, its place below the cell or its script."""

import json
import re
import time

import nbformat
import pytest
from front_end import PATIENCE_S
from playwright.sync_api import expect
from tabs import ENDLESS, SETUP, Tab

pytestmark = pytest.mark.gpu
SHORT = "%%gpudiag -o run --steps 30\nfor x in loader:\n    step(x)"
LIVE_PLOT = """%%gpudiag -o run
import matplotlib.pyplot as plt
from IPython.display import clear_output
from tqdm import tqdm
from tqdm.notebook import tqdm as notebook_tqdm
for epoch in range(10**9):
    clear_output(wait=True)
    print("epoch", epoch)
    for _ in (tqdm, notebook_tqdm)[epoch % 2](range(3)):
        step(torch.rand(8, 4))
    plt.figure(figsize=(4, 1.2))
    plt.plot(range(epoch + 1))
    plt.show()
    time.sleep(0.05)"""


def cell(tab, index):
    return tab.page.locator(".jp-CodeCell").nth(index)


def saved_outputs(tab, index):
    tab.command("docmanager:save", wait=True)
    return nbformat.read(tab.path, 4).cells[index].outputs


def shows_only_the_saved_report(tab, words):
    expect(tab.twin).to_be_visible()
    expect(tab.twin.get_by_text(words)).to_be_visible()
    expect(tab.page.locator(".jp-OutputArea .jupyter-widgets:visible")).to_have_count(0)
    expect(tab.page.get_by_text(re.compile("model not found|Loading widget")).locator("visible=true")).to_have_count(0)


def reload_while_busy(tab):
    """A page waits only 4 s for its widgets, and on a crowded machine can miss that by its own slowness."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        tab.reload()
        try:
            return expect(tab.panel).to_be_visible(timeout=20_000)
        except AssertionError:
            assert time.monotonic() < deadline


def await_new_kernel(tab):
    kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
    tab.page.wait_for_function(f"{kernel}.connectionStatus === 'connected' && {kernel}.status === 'idle'")


def test_a_kernel_that_is_killed_restarted_or_shut_down(browser, lab):
    with Tab(browser, lab) as tab:
        tab.open([SETUP, f"{ENDLESS}\n        if os.path.exists('kill'):\n            os.kill(os.getpid(), 9)"])
        tab.command("notebook:run-all-cells")
        expect(tab.twin).to_contain_text("What to do")
        (lab.notebooks / "kill").touch()
        tab.page.locator(".jp-Dialog .jp-mod-accept").click()  # JupyterLab's dialog
        shows_only_the_saved_report(tab, "This is a snapshot")
        tab.shoot("killed", cell(tab, 1))

        for name, ending in ("restarted", "restartKernel"), ("shut-down", "shutdown"):
            await_new_kernel(tab)
            tab.run(0)
            tab.run(1, SHORT)
            expect(tab.button("Tune")).to_be_enabled()
            expect(tab.twin).to_be_hidden()
            tab.widget(f"void await widget.sessionContext.{ending}()")
            shows_only_the_saved_report(tab, "To get them back, run the cell again")
            tab.shoot(name, cell(tab, 1))


def test_reloads_and_copies(browser, lab):
    with Tab(browser, lab) as tab:
        tab.open([SETUP, ENDLESS, "%gpudiag"])
        tab.run(0)
        tab.run(1, wait=False)
        expect(tab.twin).to_contain_text("What to do")
        unsaved = tab.panel.get_by_text("Not saved.")
        expect(unsaved).to_be_hidden()

        reload_while_busy(tab)  # during the run
        tab.sees_chart_grow()
        tab.button("Stop").click()
        expect(tab.panel).to_contain_text("You pressed Stop")
        expect(unsaved).to_be_visible()
        tab.shoot("reloaded-in-run")
        for form in saved_outputs(tab, 1)[-1].data.values():
            assert "Snapshot after" in form and "Running" not in form
        tab.ask("")
        tab.run(2)  # as the panel advises
        expect(tab.page.locator(".nbg-live")).to_have_count(2)
        expect(tab.panel.locator(".nbg-unsaved")).to_have_css("display", "none")
        assert "You pressed Stop" in saved_outputs(tab, 2)[-1].data["text/plain"]

        tab.reload()  # while the kernel is idle
        expect(tab.page.locator(".nbg-live")).to_have_count(2)
        expect(tab.panel.locator(".nbg-unsaved")).to_have_css("display", "none")
        tab.what_if("No loading")
        expect(unsaved).to_be_visible()
        assert "nbg-result nbg-" not in json.dumps(saved_outputs(tab, 2))
        tab.shoot("reloaded-idle")

        tab.ask("os.environ['PAUSE_S'] = '3600'")
        tab.button("Tune").click()
        expect(tab.button("Stop")).to_be_visible()
        reload_while_busy(tab)  # during a rerun
        expect(tab.page.locator(".nbg-live")).to_have_count(2)
        expect(tab.panel.locator(".nbg-progress .nbg-bar")).to_be_visible()
        tab.shoot("reloaded-in-tune")
        tab.button("Stop").click()
        expect(tab.panel.locator(".nbg-result")).to_have_count(2)

        copy = tab.path.with_name("copy.ipynb")
        copy.write_bytes(tab.path.read_bytes())
        tab.command("docmanager:open", wait=True, path=copy.name)
        expect(tab.page.locator(".nbg-static:visible")).to_have_count(2)
        expect(tab.page.locator(".nbg-live")).to_have_count(2)  # the original's
        tab.shoot("copy", tab.twin)
        tab.widget("widget.sessionContext.ready.then(() => widget.sessionContext.shutdown())")
        tab.command("docmanager:open", wait=True, path=tab.path.name)
        expect(tab.panel).to_be_visible()
        expect(tab.page.locator(".nbg-static:visible")).to_have_count(0)


def test_a_live_plot_below_a_panel_that_stays(browser, lab):
    with Tab(browser, lab) as tab:
        tab.open([SETUP, LIVE_PLOT])
        tab.command("notebook:run-all-cells")
        outputs = cell(tab, 1).locator(".jp-Cell-outputArea")
        expect(outputs).to_contain_text(re.compile(r"epoch [1-9]"))
        tab.sees_chart_grow()
        panel = tab.panel.element_handle()
        epoch = int(outputs.evaluate(r"area => area.textContent.match(/epoch (\d+)/)?.[1] ?? 0"))
        later = r"([area, epoch]) => area.textContent.match(/epoch (\d+)/)?.[1] > epoch + 5"
        tab.page.wait_for_function(later, arg=[outputs.element_handle(), epoch])
        has_plot = "area => area.querySelector('.jp-RenderedImage img')?.naturalHeight"
        tab.page.wait_for_function(has_plot, arg=outputs.element_handle())
        assert panel.evaluate("panel => panel.isConnected")
        assert outputs.locator(".jp-RenderedImage").count() <= 1 >= outputs.locator(".progress").count()
        tab.shoot("live-plot", cell(tab, 1))
        tab.button("Stop").click(delay=300)  # held down across several clears
        expect(tab.panel).to_contain_text("You pressed Stop")
        expect(outputs).to_contain_text("The cells that were waiting did not run")
        expect(tab.button("Tune")).to_be_enabled()
        expect(tab.twin).to_be_hidden()
        expect(tab.panel.locator(".nbg-unsaved")).to_have_css("display", "none")
        tab.shoot("live-plot-stopped", cell(tab, 1))
        assert "You pressed Stop" in saved_outputs(tab, 1)[1].data["text/plain"]


def test_pictures_move_where_the_script_does_not_run(browser, lab):
    with Tab(browser, lab) as tab:
        tab.open([SETUP, ENDLESS])
        tab.command("notebook:run-all-cells")
        tab.sees_chart_grow()
        pictures = tab.panel.locator(".nbg-pictures img")
        expect(pictures).to_have_count(0)  # the kernel has learnt that Bokeh draws

        # Our script does nothing in a page that seems to have run it already.
        tab.page.add_init_script("customElements.define('nbg-charts', class extends HTMLElement {})")
        reload_while_busy(tab)
        for _ in range(3):
            expect(pictures.last).to_be_visible()
            expect(pictures.last).not_to_have_js_property("naturalHeight", 0)
            expect(pictures.last).not_to_have_attribute("src", pictures.last.get_attribute("src"))
        assert tab.panel.locator(".nbg-running").count() and not tab.panel.locator("canvas").count()
        tab.shoot("no-script")

        silence = tab.panel.locator(".nbg-silence")
        expect(silence).to_be_hidden()
        visibility_at = """(panel, seconds) => {
            const notice = panel.querySelector(".nbg-silence");
            notice.getAnimations()[0].currentTime = 1000 * seconds;
            return getComputedStyle(notice).visibility;
        }"""
        assert [tab.panel.evaluate(visibility_at, seconds) for seconds in (59, 61)] == ["hidden", "visible"]
        tab.button("Stop").click()
        expect(tab.button("Tune")).to_be_enabled()
        expect(silence).to_have_count(0)
        expect(pictures.last).to_be_visible()
