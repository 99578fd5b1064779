"""Reports are laid out by their own width: no text is cut off or overlaps, and code has room. layout.js judges that."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from diagnose.recorded_runs import NAMES, recorded
from playwright.sync_api import expect
from present import sample_reports
from scale import made_up
from tabs import ENDLESS, SETUP, Tab

import nbgpudiag
from nbgpudiag.present import html
from nbgpudiag.record.comparison import PastRun
from nbgpudiag.record.layers import Layer, LayerProfile
from nbgpudiag.record.location import Location
from nbgpudiag.record.model import TrainedModel

JUDGE = Path(__file__).with_name("layout.js")
NARROW, WIDE = 360, 1200
BETWEEN = (560, 684, 830)  # just above each width at which the layout changes
WIDEST_PANEL = 1040
RESIZE = """(panel, width) => {
    const outputs = panel.closest(".jp-OutputArea");
    outputs.style.maxWidth = "500px";
    outputs.style.maxWidth = `${500 + width - panel.offsetWidth}px`;
}"""
CODE = "features = self.encoder.attention_pooling(torch.stack(hidden_states[-4:]).mean(0), mask=attention_mask)"


def with_layers():
    figures = {"calls": 1, "flops": 10**12, "parameter_bytes": 123 * 2**20, "activation_bytes": 999 * 2**20}
    figures |= {
        "forward_s": 0.123,
        "backward_s": 0.246,
        "recompute_s": 0.123,
        "defined_at": Location("Cell 2", 5, CODE),
    }
    names = ["", "encoder", "encoder.attention_pooling", "encoder.attention_pooling.query_key_value"]
    parents = [None, *names]
    layers = [Layer(name, "TransformerEncoderLayer", parent, **figures) for name, parent in zip(names, parents)]
    profile = LayerProfile(tuple(layers), 0.6, steps=5, device="cuda:0", dtype="float32", optimizer_s=0.1)
    return sample_reports.report(sample_reports.record(layers=profile))


def with_a_last_run():
    before = nbgpudiag.Run(recorded("galaxies_on_network_drive"))
    after = nbgpudiag.Run(recorded("healthy"))
    past = PastRun(1, "finished", 12.5, before.findings[0].title, 1234.0, True, "faster", 2.5)
    return replace(after.report, since_last=nbgpudiag.compare(before, after).change, history=(past, past))


def export_each_part(folder):
    """Pages by name, which between them have every part of a report."""
    trace = folder / "trace.json"
    trace.write_text(json.dumps(made_up.trace(load=9000, item=True, name=made_up.HALF)))
    sweep = TrainedModel("BertForSequenceClassification", 109_000_000, 0, 10, 1200, 9.0, 1000, 32_000, 999 * 2**20)
    reports = {
        "what-if": sample_reports.report(word=CODE),
        "layers": with_layers(),
        "last-run": with_a_last_run(),
        "kernels": nbgpudiag.load(trace).report,
        "ranks": nbgpudiag.load(made_up.save_job(folder / "job", 24, slow=[3])).report,
        "models": sample_reports.report(sample_reports.record(models=(sweep, sweep))),
        "hours": sample_reports.report(sample_reports.record(seconds=6500, cards=4)),
        "just-begun": sample_reports.report(sample_reports.record(seconds=0, cards=0)),
        "out-of-memory": nbgpudiag.Run(recorded("oom_lightning_collects_outputs")).report,
    }
    exported = {name: html.page(report) for name, report in reports.items()}
    return {"comparison": html.comparison_page(reports["last-run"].since_last), **exported}


def find_faults(browser, pages, widths):
    """The faults by page and width, with every fold open. The window is always wide, as it is beside a side bar."""
    page = browser.new_page(viewport={"width": WIDE + 100, "height": 800})
    page.evaluate(JUDGE.read_text())
    faults = {}
    for name, source in pages.items():
        page.set_content(source)
        page.evaluate("document.querySelectorAll('details').forEach(fold => { fold.open = true })")
        for width in widths:
            page.evaluate("width => { document.body.style = `width: ${width}px` }", width)
            if found := page.evaluate("findLayoutFaults(document.querySelector('.nbg'))"):
                faults[name, width] = found
    page.close()
    return faults


def test_each_part_fits_at_each_width(browser, tmp_path):
    assert find_faults(browser, export_each_part(tmp_path), (NARROW, *BETWEEN, WIDE)) == {}


def test_every_recording_fits(browser):
    pages = {name: nbgpudiag.Run(recorded(name)).to_html() for name in NAMES}
    assert find_faults(browser, pages, (NARROW, WIDE)) == {}


def test_the_judge_sees_each_kind_of_fault(browser):
    body = """<div class="nbg" style="font: 16px/20px monospace; overflow: hidden">
        <p style="margin-left: 340px">beyond</p><p>under<span style="margin-left: -30px">over</span></p>
        <pre style="width: 50px; white-space: pre-wrap">a = b + c + d</pre></div>"""
    faults = find_faults(browser, {"on-purpose": body}, [NARROW])["on-purpose", NARROW]
    assert {fault.partition(":")[0] for fault in faults} == {"too wide", "cut off", "overlap", "no room"}


def assert_fits(tab, name, panel):
    """Narrow the cell's outputs and not the window, and wait for Bokeh to follow."""
    for width in WIDE, NARROW:
        panel.evaluate(RESIZE, width)
        assert round(panel.bounding_box()["width"]) == min(width, WIDEST_PANEL)
        tab.page.wait_for_function("panel => chartsHaveFollowed(panel)", arg=panel.element_handle())
        tab.shoot(f"{name}-{width}", panel)
        assert panel.evaluate("panel => findLayoutFaults(panel)") == []


@pytest.mark.gpu
def test_the_live_panel_and_the_static_view_fit(browser, lab):
    with Tab(browser, lab) as tab:
        tab.context.add_init_script(path=JUDGE)
        tab.page.set_viewport_size({"width": WIDE + 200, "height": 4000})
        tab.open([SETUP, ENDLESS])
        tab.command("notebook:run-all-cells")
        tab.sees_chart_grow()
        expect(tab.panel).to_contain_text("What to do")
        assert_fits(tab, "running", tab.panel)

        tab.button("Stop").click()
        tab.edit_box()
        tab.panel.get_by_text("More what-ifs").click()
        tab.panel.get_by_text("Lines", exact=True).click()
        kept = "Experiment({}, 'faster', 5.2, 4.9, 5.5, code='loader = DataLoader(Rows(), num_workers=2)')"
        shown = f"from nbgpudiag.record.results import Experiment\nrun.experiments.append({kept}); run.watcher.done()"
        assert tab.ask(shown) == ""
        expect(tab.panel.locator(".nbg-result").get_by_role("button", name="Copy")).to_be_visible()
        assert_fits(tab, "stopped", tab.panel)
        charts = tab.panel.evaluate("panel => listCanvasLabels(panel)")
        assert len(charts) == 2 and all("0 s" in labels for labels in charts)  # or else the judge has seen none

        tab.set_theme("Dark")
        assert_fits(tab, "stopped-dark", tab.panel)

        tab.ask("%unload_ext nbgpudiag")
        expect(tab.twin).to_be_visible()
        assert_fits(tab, "static-dark", tab.twin)
