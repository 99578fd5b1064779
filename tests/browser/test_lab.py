"""The panel in JupyterLab, in each of its states. Pictures of them are left in screenshots/."""

import json
import re

import nbformat
import pytest
from front_end import UNHURRIED
from playwright.sync_api import expect
from servers import ROOT
from tabs import ENDLESS, SETUP, Tab

pytestmark = pytest.mark.gpu
RESULT = re.compile(r"\d× \(\d|at (?:least|most) [\d.]+×|too uncertain for a figure")

# A busy browser must not miss the run: its second half crawls until the test has seen the chart grow, and its
# last batches wait for that. Nor must it miss a rerun, which waits for ever while there is a file "hold".
BRAKE = """import itertools, os, time
count = itertools.count()
def collate(rows):
    number = next(count)
    if number > 64 and not os.path.exists("seen"):
        time.sleep(1)
    while (number > 120 and not os.path.exists("seen")) or os.path.exists("hold"):
        time.sleep(0.1)
    return torch.utils.data.default_collate(rows)
loader.collate_fn = collate"""


def test_the_quick_start(browser, lab):
    with Tab(browser, lab) as tab:
        tab.open(nbformat.read(ROOT / "notebooks" / "quick-start.ipynb", 4))
        tab.run(1)
        assert tab.ask(UNHURRIED + BRAKE) == ""
        tab.run(3, wait=False)
        tab.sees_chart_grow()
        (lab.notebooks / "seen").touch()
        expect(tab.panel).to_contain_text("Finished in")
        expect(tab.twin).to_be_hidden()
        expect(tab.panel.locator(".nbg-title")).to_have_text(tab.ask("print(run.findings[0].title)"))
        assert tab.page.evaluate("window.Bokeh") is None
        tab.shoot("done")
        for name in "More workers", "Pinned memory", "Larger batch":
            expect(tab.what_if(name)).to_contain_text(RESULT)
        tab.shoot("results")
        (lab.notebooks / "hold").touch()
        tab.offer("More workers").click()
        expect(tab.panel.locator(".nbg-progress")).to_contain_text(re.compile("Starting a process|Round 1"))
        tab.button("Stop").click()
        expect(tab.panel.locator(".nbg-result").first).to_contain_text("Stopped")
        tab.page.set_viewport_size({"width": 760, "height": 1900})
        tab.shoot("narrow")
        fits = "panel => panel.scrollWidth <= panel.clientWidth && panel.clientWidth < 700"
        tab.page.wait_for_function(fits, arg=tab.panel.element_handle())
        tab.page.set_viewport_size({"width": 1180, "height": 1500})

        expect(tab.twin.locator(".nbg-result")).to_have_count(4)
        tab.reload()  # the kernel lives on, and so does the panel
        expect(tab.panel.locator(".nbg-result")).to_have_count(4)
        assert tab.drawn() > 0 and tab.path.stat().st_size < 100_000

        tab.widget("widget.sessionContext.shutdown()")
        tab.reload()
        reopened(tab, "reopened")
        expect(
            tab.page.get_by_text(re.compile("model not found|Loading widget")).locator("visible=true")
        ).to_have_count(0)

        untrusted = nbformat.read(tab.path, 4)
        untrusted.cells[0].source += " From a colleague."
        assert (
            len(RESULT.findall(json.dumps(untrusted.cells[3].outputs[-1].data["text/plain"], ensure_ascii=False))) == 3
        )
        tab.open(untrusted)
        reopened(tab, "untrusted")
        assert not tab.page.locator(".jp-OutputArea style").count()


def reopened(tab, name):
    expect(tab.twin).to_be_visible()
    expect(tab.twin.locator(".nbg-result")).to_have_count(4)
    expect(tab.twin.locator("img")).to_have_count(2)
    for picture in tab.twin.locator("img").all():
        expect(picture).not_to_have_js_property("naturalHeight", 0)
    tab.shoot(name, tab.twin)


def test_from_the_verdict_to_an_edit_to_a_faster_run(browser, lab):
    slow = "    time.sleep(0.05)"
    loop = f"%%gpudiag -o run\nfor _ in range(40):\n{slow}\n    step(rows)\n    time.sleep(0.005)\nif False:\n{slow}"
    typed = 'if "<b>" == "$dd$":\n    time.sleep(0.05)'
    with Tab(browser, lab) as tab:
        rounds = "mock.patch('nbgpudiag.whatif.experiment.MOST_ROUNDS', 8).start()"  # one round decides nothing
        tab.open([f"{SETUP}\nrows = torch.rand(8, 4)\n{rounds};", loop])
        tab.run(0)
        tab.run(1)
        expect(tab.panel.locator(".nbg-verdict .nbg-where")).to_contain_text("line 3")
        expect(tab.button("Tune")).to_be_enabled()
        folds = tab.panel.locator(".nbg-more-row details")
        assert len({fold.bounding_box()["y"] for fold in folds.all()}) == 1  # the box adds no height until it is opened
        expect(tab.panel.locator("textarea")).to_be_hidden()

        box, measure = tab.edit_box(), tab.button("Measure this edit")
        message = tab.panel.locator(".nbg-progress")
        expect(box).to_have_value(slow.strip())
        measure.click()
        expect(message).to_contain_text("The code in the box is unchanged")
        box.fill("")
        box.press_sequentially("add(b, m")  # outside a text field, these keys add, delete and convert cells
        box.press("Shift+Enter")
        tab.page.wait_for_timeout(1000)  # or else the next click is half of a double click
        measure.click()
        expect(message).to_contain_text("Line 1 of your edit is not valid Python")
        tab.shoot("edit-error")
        assert tab.ask("print(len(run.experiments), run.since_last)") == "0 None"

        box.fill(typed)
        tab.ask("run.watcher.done()")  # an update while the text has not been sent
        tab.page.wait_for_timeout(1000)
        result = tab.what_if("Measure this edit")
        expect(result).to_have_class(re.compile("nbg-faster"))
        expect(result).to_contain_text("line 3")
        expect(box).to_have_value(typed)
        assert tab.widget("widget.model.toJSON().cells.slice(1).map(cell => cell.source)") == [loop]
        tab.shoot("edit")

        result.get_by_role("button", name="Copy").click()
        tab.page.locator(".jp-CodeCell").nth(1).locator(".cm-line").nth(2).click()
        tab.page.keyboard.press("End")
        for _ in slow:
            tab.page.keyboard.press("Shift+ArrowLeft")
        tab.page.keyboard.press("Control+V")
        tab.run(1)
        expect(tab.panel.locator(".nbg-status")).to_contain_text("faster than the last run")
        assert tab.ask("print(run.since_last.verdict)") == "faster"
        tab.shoot("edit-pasted", tab.page.locator(".jp-CodeCell").nth(1))


def test_a_less_protected_rerun_is_asked_for_and_can_be_measured_longer(browser, lab):
    native = "import ctypes\nsimulate = ctypes.CFUNCTYPE(None)(lambda: None)"
    with Tab(browser, lab) as tab:
        tab.open([f"{SETUP}\n{native}", "%%gpudiag -o run --steps 40\nfor x in loader:\n    step(x)\n    simulate()"])
        tab.run(0)
        tab.run(1)
        expect(tab.offer("More workers")).not_to_contain_text("Less protected")
        expect(tab.what_if("More workers")).to_contain_text("simulate holds an object that cannot be copied")
        expect(tab.button("More workers")).to_contain_text("Less protected")
        tab.shoot("less-protected")
        tab.ask("run.what_if(num_workers=2, seconds=0.01)")
        expect(tab.panel.locator(".nbg-result").first).to_contain_text("undecided")
        tab.ask("run.experiments[-1] = __import__('dataclasses').replace(run.experiments[-1], seconds=200)")
        tab.ask("run.watcher.done()")
        expect(tab.button("Measure longer")).to_contain_text("for up to 10 min")
        tab.shoot("undecided")
        tab.button("Measure longer").click()
        expect(tab.panel.locator(".nbg-result")).to_have_count(3)
        expect(tab.panel.locator(".nbg-result").first).to_contain_text("rerun inside the kernel")


def test_stopping_failing_and_rerunning(browser, lab):
    with Tab(browser, lab) as tab:
        tab.open([SETUP, ENDLESS, "later = 1"])
        tab.command("notebook:run-all-cells")
        tab.sees_chart_grow()
        expect(tab.panel).to_contain_text("What to do")
        tab.panel.get_by_text("Lines", exact=True).click()
        status = tab.panel.locator(".nbg-notes").element_handle()
        tab.page.wait_for_function("old => !old.isConnected", arg=status)
        expect(tab.panel.locator("details[open]")).to_contain_text("time.sleep")  # it stays open across updates
        tab.shoot("running")
        tab.panel.get_by_text("Lines", exact=True).click()
        tab.button("Stop").click()
        expect(tab.panel).to_contain_text("You pressed Stop")
        expect(tab.page.locator(".jp-OutputArea-output").last).to_have_text(re.compile("^Stopped. The cells[^\n]*$"))
        assert tab.ask("print('later' in globals())") == "False"
        tab.shoot("stopped", tab.page.locator(".jp-Cell").nth(1))

        chart = tab.panel.locator("nbg-charts > div").last
        box, zoom = chart.bounding_box(), "panel => panel.querySelector('nbg-charts').timeRange.start"
        left, middle, right = (box["x"] + share * box["width"] for share in (0.8, 0.85, 0.9))  # well after warm-up
        tab.page.mouse.move(left, box["y"] + 90)
        tab.page.mouse.down()
        tab.page.mouse.move(right, box["y"] + 90, steps=3)
        tab.page.mouse.up()
        tab.page.wait_for_function(zoom, arg=tab.panel.element_handle())
        tooltip = tab.page.locator(".bk-tooltip-content").last
        tab.hover_until(middle, box["y"] + 80, tooltip)
        expect(tooltip).to_contain_text(re.compile(r"data:.*\d m?s", re.DOTALL))
        tab.set_theme("Dark")
        tab.page.mouse.move(box["x"] + 280, box["y"] + 80, steps=3)
        tab.shoot("dark")
        chart.dblclick()
        tab.page.wait_for_function(f"{zoom} === 0", arg=tab.panel.element_handle())
        tab.set_theme("Light")

        tab.ask("os.environ['PAUSE_S'] = '3600'")
        tab.button("Tune").focus()
        tab.page.keyboard.press("Enter")
        expect(tab.panel.locator(".nbg-progress .nbg-done")).to_be_visible()
        tab.shoot("rerunning")
        tab.button("Stop").click()
        expect(tab.panel.locator(".nbg-result")).to_contain_text(re.compile("[Ss]topped"))

        tab.ask("del os.environ['PAUSE_S']")
        body = "for x in loader:\n    step(x)\nraise ValueError('<img src=x onerror=alert(1)> costs $5 or $6')"
        tab.run(1, f"%%gpudiag\n{body}")
        expect(tab.panel).to_contain_text("ValueError: <img src=x onerror=alert(1)> costs $5 or $6")
        expect(tab.page.locator(".nbg-live")).to_have_count(1)
        tab.shoot("failed")
        tab.run(2, "%gpudiag")
        expect(tab.page.locator(".nbg-live nbg-charts[drawn]")).to_have_count(2)

        tab.run(1, ENDLESS.replace("True", "not os.path.exists('reloaded')"), wait=False)
        expect(tab.page.locator(".nbg-live .nbg-running")).to_be_visible()
        tab.reload()  # training goes on with no browser
        (lab.notebooks / "reloaded").touch()
        assert tab.ask("print(run.record.outcome)") == "finished"
        tab.run(2)
        expect(tab.panel).to_contain_text("Finished in")
        assert tab.drawn()
        tab.ask("%unload_ext nbgpudiag")
        expect(tab.twin).to_be_visible()


def test_the_layers_open_level_by_level(browser, lab):
    model = """
from torch import nn
blocks = nn.Sequential(*[nn.Sequential(nn.Linear(2048, 2048), nn.ReLU()) for _ in range(4)])
model = nn.Sequential(nn.Sequential(nn.Linear(4, 2048), nn.Tanh()).requires_grad_(False), blocks).to(device)
optimizer = torch.optim.SGD(blocks.parameters(), lr=0.01)
rows = torch.rand(2048, 4, device=device)"""
    loop = "%%gpudiag -o run\nfor _ in range(30):\n    step(rows)\n    time.sleep(3600 * os.path.exists('stall'))"
    with Tab(browser, lab) as tab:
        tab.open([SETUP + model, loop])
        tab.run(0)
        tab.run(1)
        expect(tab.button("By layer")).to_be_enabled()
        row = tab.panel.locator(".nbg-more-row")
        assert row.bounding_box()["height"] <= row.locator(".widget-html").bounding_box()["height"]  # it adds none
        tab.button("By layer").click()
        picture = tab.panel.locator(".nbg-layers")
        expect(picture.locator("details[open] > summary").last).to_contain_text("1.0 to 1.3 4 × Sequential")
        expect(picture).to_contain_text("model = nn.Sequential(")  # and not the cell's earlier `model`
        expect(tab.panel).to_contain_text(re.compile(r"uses \d+ % of this GPU's arithmetic speed"))
        expect(tab.button("By layer")).to_be_enabled()
        times = picture.locator(".nbg-layer > .nbg-share + span:visible").all()
        assert len({round(cell.bounding_box()["x"]) for cell in times}) == 1  # a column, at any depth

        inner = picture.get_by_text("Tanh", exact=True)
        expect(inner).to_be_hidden()
        picture.locator("summary", has=tab.page.get_by_text("frozen", exact=True)).focus()
        tab.page.keyboard.press("Enter")
        expect(inner).to_be_visible()
        tab.ask("run.record = __import__('dataclasses').replace(run.record, notes=('Redrawn.',)); run.watcher.done()")
        expect(tab.panel).to_contain_text("Redrawn.")
        expect(inner).to_be_visible()
        tab.shoot("layers")
        tab.page.set_viewport_size({"width": 700, "height": 1900})
        fits = "picture => picture.scrollWidth <= picture.clientWidth && picture.clientWidth < 600"
        tab.page.wait_for_function(fits, arg=picture.element_handle())

        (lab.notebooks / "stall").touch()
        tab.button("By layer").click()
        expect(tab.panel.locator(".nbg-progress .nbg-bar")).to_be_visible()
        tab.button("Stop").click()
        expect(tab.panel.locator(".nbg-progress")).to_contain_text("Measuring the layers was stopped")
        expect(inner).to_be_visible()

        tab.ask("%unload_ext nbgpudiag")  # what is left is what the notebook saves
        tab.twin.locator("summary", has=tab.page.get_by_text("frozen", exact=True)).click()
        expect(tab.twin.get_by_text("Tanh", exact=True)).to_be_visible()


@pytest.mark.simulator
def test_odd_gpus(browser, lab):
    setup = f"import os\nos.environ['SIMGPU_COUNT'] = '4'\n{SETUP}"
    busy = "%%gpudiag --steps 150\nwhile True:\n    step(torch.ones(8, 4))\n    torch.cuda._sleep(10**7)\n"
    with Tab(browser, lab) as tab:
        tab.open([setup, busy + "    torch.ones(1, device='cuda:1')\n    torch.ones(1, device=device).item()"])
        tab.run(0)
        tab.run(1)
        expect(tab.panel).to_contain_text("GPUs 2 and 3 sit idle")
        expect(tab.panel.locator("nbg-charts .nbg-caption b")).to_have_text(["GPU 0", "GPU 1", "Time per step"])
        tab.shoot("several-gpus")

        tab.ask("os.environ['SIMGPU_NVML'] = 'mig'")
        tab.run(1, busy + "    torch.ones(1, device=device).item()")
        expect(tab.panel).to_contain_text("estimated from CUDA events")
        tab.panel.get_by_text("More what-ifs").click()
        expect(tab.button("More workers")).to_be_disabled()
        expect(tab.button("More workers")).to_contain_text("DataLoader")
        tab.shoot("mig")

        tab.button("Trace kernels").click()
        expect(tab.panel.locator(".nbg-sections details[open]")).to_contain_text("Kernels")
        tab.shoot("traced")


@pytest.mark.simulator
def test_without_a_gpu(browser, lab):
    with Tab(browser, lab) as tab:
        tab.open([f"%env CUDA_VISIBLE_DEVICES=\n{SETUP}", ENDLESS.replace("-o run", "-o run --steps 100")], "plain")
        tab.run(0)
        tab.run(1)
        expect(tab.panel.locator(".nbg-stopped")).to_be_visible()
        tab.shoot("no-gpu")
        if tab.ask("print(len(run.record.cards))") == "0":  # on a machine with a real card, NVML still finds it
            expect(tab.panel).to_contain_text("there is no GPU here")
            expect(tab.panel.locator("nbg-charts")).to_contain_text("cores busy")
        tab.ask("del loader")
        tab.offer("More workers").click()
        expect(tab.panel.locator(".nbg-result")).to_contain_text("loader has been deleted")
        expect(tab.button("More workers")).to_be_disabled()
        tab.ask("run.what_if(pin_memory=True)")
        expect(tab.panel.locator(".nbg-result").first).to_have_class(re.compile("nbg-refused"))
        tab.shoot("refused")


def test_a_view_that_is_built_before_it_joins_the_page_draws_its_charts(browser, lab):
    """After a reload, ipywidgets may attach a finished view, and gives it its classes only a moment later."""
    with Tab(browser, lab) as tab:
        tab.open([SETUP, "%%gpudiag --steps 20\nfor x in loader:\n    step(x)"])
        tab.run(0)
        tab.run(1)
        assert tab.drawn() > 0
        tab.panel.evaluate(
            """panel => {
                const view = document.createElement("div");
                view.innerHTML = `<nbg-charts></nbg-charts>${panel.querySelector("nbg-feed").outerHTML}`;
                panel.after(view);
                queueMicrotask(() => view.classList.add("nbg-live"));
            }"""
        )
        expect(tab.page.locator("nbg-charts[drawn]")).to_have_count(2)
