"""A notebook in a browser's tab, used as a person would."""

import os
import re
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import nbformat
from front_end import PATIENCE_S, UNHURRIED
from playwright.sync_api import expect, sync_playwright
from servers import ROOT, without_simulator

PATIENCE_MS = 1000 * PATIENCE_S
SCREENSHOTS = ROOT / "screenshots"
OURS = re.compile(r"nbg|bokeh", re.IGNORECASE)
SETUP = f"""%load_ext nbgpudiag
import os, time, torch
{UNHURRIED}
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 800
    def __getitem__(self, index):
        time.sleep(float(os.environ.get("PAUSE_S", 0.002)))
        return torch.rand(4)

device = "cuda" if torch.cuda.is_available() else "cpu"
loader = torch.utils.data.DataLoader(Rows(), batch_size=8)
model = torch.nn.Linear(4, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def step(x):
    optimizer.zero_grad()
    model(x.to(device)).mean().backward()
    optimizer.step()"""
ENDLESS = "%%gpudiag -o run\nwhile True:\n    for x in loader:\n        step(x)"
expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def chromium(path):
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=quiet, env=without_simulator())
        yield browser
        browser.close()


@contextmanager
def firefox(path):
    """A stock Firefox, which Playwright drives by WebDriver BiDi."""
    with sync_playwright() as playwright:
        browser = playwright.firefox.launch(channel="moz-firefox", executable_path=path, env=without_simulator())
        yield browser
        browser.close()


class Tab:
    """On leaving, no request may have left loopback, and the console may hold no error of ours."""

    def __init__(self, browser, server, scale=1):
        self.server, self.faults = server, []
        self.screenshots = SCREENSHOTS / "firefox" if browser.browser_type.name == "firefox" else SCREENSHOTS
        self.context = browser.new_context(viewport={"width": 1180, "height": 1500}, device_scale_factor=scale)
        self.context.set_default_timeout(PATIENCE_MS)
        self.context.route(lambda url: urlsplit(url).hostname not in ("127.0.0.1", None), self._refuse)
        self.page = self.context.new_page()
        self.page.on("console", lambda message: message.type == "error" and self._error(message.text))
        self.page.on("pageerror", lambda error: self._error(f"{error.message} {error.stack}"))
        self.panel, self.twin = self.page.locator(".nbg-live").last, self.page.locator(".nbg-static").last

    def _refuse(self, route):
        self.faults.append(f"a request for {route.request.url}")
        route.abort()

    def _error(self, text):
        if OURS.search(text) or "<anonymous>" in text:  # our script is evaluated, so its frames have no file
            self.faults.append(text)

    def __enter__(self):
        self.page.goto(self.server.login)
        if self.server.login.endswith("/hub/login"):
            self.page.fill("[name=username]", "student")
            self.page.fill("[name=password]", "any")
            self.page.click("[type=submit]")
            self.page.wait_for_function("window.jupyterapp")
        return self

    def __exit__(self, kind, *_):
        if kind:
            self.page.screenshot(path=self.screenshots / "failure.png")
            print(*{fault[:500] for fault in self.faults}, (self.server.home / "log").read_text()[-1000:], sep="\n")
        else:
            self.widget("widget.sessionContext.shutdown()")
        self.context.close()
        assert kind or not self.faults

    def open(self, cells, kernel="python3"):
        """`cells` is a notebook, or the sources of its cells."""
        if not isinstance(cells, dict):
            cells = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in cells])
        cells.metadata.kernelspec = {"name": kernel, "display_name": kernel, "language": "python"}
        self.path = self.server.notebooks / f"{os.urandom(4).hex()}.ipynb"
        nbformat.write(cells, self.path)
        self.page.goto(f"{self.server.base}/{self.server.route}/{self.path.name}?reset")
        self.ready()

    def ready(self):
        self.page.wait_for_function(
            "name => { const widget = window.jupyterapp?.shell.currentWidget; return widget?.context?.path === name"
            " && widget.context.isReady && widget.sessionContext.session?.kernel?.connectionStatus === 'connected' }",
            arg=self.path.name,
        )
        self.page.evaluate("async () => { await jupyterapp.restored; jupyterapp.shell.collapseLeft?.() }")

    def reload(self):
        self.command("docmanager:save", wait=True)
        self.page.goto(f"{self.server.base}/{self.server.route}/{self.path.name}")
        self.ready()

    def widget(self, expression):
        return self.page.evaluate(
            f"async () => {{ const widget = jupyterapp.shell.currentWidget; return {expression} }}"
        )

    def command(self, name, wait=False, **arguments):
        call = "jupyterapp.commands.execute(name, args)"
        self.page.evaluate(f"async ([name, args]) => {{ {'await' * wait} {call} }}", [name, arguments])

    def run(self, index, source=None, wait=True):
        """Run a cell, with new source if given."""
        self.widget(f"void (widget.content.activeCellIndex = {index})")
        if source is not None:
            self.page.evaluate(
                "s => jupyterapp.shell.currentWidget.content.activeCell.model.sharedModel.setSource(s)", source
            )
        self.command("notebook:run-cell", wait)

    def ask(self, code):
        """What the kernel prints for this code, once it gets to it."""
        return self.page.evaluate(
            """async code => {
                const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
                for (;;) {  // a request right behind a cell that fails is aborted
                    const future = kernel.requestExecute({code, store_history: false, stop_on_error: false});
                    let text = "";
                    future.onIOPub = ({content}) => { text += content.text ?? content.evalue ?? "" };
                    if ((await future.done).content.status !== "aborted") return text.trim();
                }
            }""",
            code,
        )

    def button(self, name):
        return self.panel.get_by_role("button", name=re.compile(f"^{name}"))

    def offer(self, name):
        """A what-if's button, unfolded if need be. The run's timings decide which ones are up front."""
        toggle = self.panel.get_by_text("More what-ifs")
        expect(toggle).to_be_visible()
        if not self.button(name).count() and not self.panel.locator(".nbg-more[open]").count():
            toggle.click()
        return self.button(name)

    def what_if(self, name):
        """Click a button, and give the result's element."""
        results = self.panel.locator(".nbg-result")
        before = results.count()
        self.offer(name).click()
        expect(results).to_have_count(before + 1)
        expect(self.button(name)).to_be_enabled()
        return results.first

    def edit_box(self):
        """The text field of "Try an edit", unfolded."""
        self.panel.get_by_text("Try an edit").click()
        return self.panel.locator(".nbg-edit textarea")

    def set_theme(self, name):
        """`name` is "Light" or "Dark"."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def drawn(self):
        """Up to which second Bokeh has drawn the run."""
        return float(self.panel.locator("nbg-charts[drawn]").get_attribute("drawn"))

    def sees_chart_grow(self):
        running = self.panel.locator(".nbg-running")
        expect(running).to_be_visible()
        expect(self.panel.locator("nbg-charts")).not_to_have_attribute("drawn", re.compile("^0?$"))
        first = self.drawn()
        self.page.wait_for_function("s => document.querySelector('nbg-charts').getAttribute('drawn') > s", arg=first)
        expect(self.panel.locator("canvas").first).to_be_visible()
        assert running.count()

    def hover_until(self, x, y, element):
        """A chart shows a tooltip only for a movement that comes after it has been drawn."""
        deadline = time.monotonic() + PATIENCE_S
        while not element.is_visible():
            assert time.monotonic() < deadline
            self.page.mouse.move(x - 10, y)
            self.page.mouse.move(x, y, steps=3)
            self.page.wait_for_timeout(200)

    def shoot(self, name, element=None):
        self.page.wait_for_timeout(300)  # for Bokeh's next frame
        (element or self.panel).screenshot(path=self.screenshots / f"{name}.png")
