"""Clicks that must wait, and Stop in every place, in JupyterLab."""

import json
import os
import re
import sys

import pytest
from playwright.sync_api import expect
from servers import old_packages
from tabs import SETUP, Tab

# A process takes seconds to start. A cell or a rerun stays in `hold` for as long as that file exists.
HELPERS = """
mock.patch("nbgpudiag.sandbox.plan.kernel_reason", lambda *_: "This test asks for it").start()
loader = torch.utils.data.DataLoader(Rows(), batch_size=8, sampler=range(240))
def hold(name):
    while os.path.exists(name):
        time.sleep(0.01)"""
# ipykernel 7.1 handles a click on the subshell that the browser names. Later versions route it to the widget's own.
KEEP_ON_SUBSHELL = """routing = mock.patch("ipykernel.comm.comm.BaseComm._reply_subshell_for", None, create=True)
routing.start();"""
LOOP = "for x in loader:\n    step(x)\n    hold('steps')"
TRAINING = f"%%gpudiag -o run\n{LOOP}"
OTHER = "print('on hold', flush=True)\nhold('other')"
VERDICTS = "print(*[experiment.verdict for experiment in run.experiments])"
on_every_kernel = pytest.mark.parametrize("kernel", ["ipykernel 7", "subshells", "ipykernel 6"], indirect=True)


@pytest.fixture(scope="module")
def opened(browser, lab):
    with Tab(browser, lab) as tab:
        tab.kernel = None
        yield tab


@pytest.fixture
def kernel(request):
    return getattr(request, "param", "ipykernel 7")


@pytest.fixture
def tab(opened, lab, kernel):
    """A notebook whose set-up has run. Tests that follow each other share its kernel if they can."""
    name = "old" if kernel == "ipykernel 6" else "plain"
    if name == "old":
        search_path = os.pathsep.join(filter(None, [str(old_packages()), os.environ.get("PYTHONPATH")]))
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {"argv": argv, "display_name": name, "language": "python", "env": {"PYTHONPATH": search_path}}
        (lab.home / "path/kernels/old").mkdir(exist_ok=True)
        (lab.home / "path/kernels/old/kernel.json").write_text(json.dumps(spec))
    if opened.kernel != name:
        if opened.kernel:
            opened.widget("widget.sessionContext.shutdown()")
        opened.kernel = name
        opened.open([SETUP + HELPERS, TRAINING, OTHER], kernel=name)
        opened.run(0)
        assert opened.ask("import ipykernel; print(ipykernel.version_info[0])") == ("6" if name == "old" else "7")
    mode = "perCommTarget" if kernel == "subshells" else "disabled"
    opened.widget(f"widget.sessionContext.session.kernel.commsOverSubshells = '{mode}'")
    if kernel == "subshells":
        assert opened.ask(KEEP_ON_SUBSHELL) == ""
    yield opened
    release(opened, "steps", "other")
    if kernel == "subshells":
        opened.ask("routing.stop()")


def hold(tab, name):
    (tab.server.notebooks / name).touch()


def release(tab, *names):
    for name in names:
        (tab.server.notebooks / name).unlink(missing_ok=True)


def cell(tab, index):
    return tab.page.locator(".jp-Cell").nth(index)


def start_other_cell(tab):
    hold(tab, "other")
    tab.run(2, wait=False)
    expect(cell(tab, 2).locator(".jp-OutputArea")).to_contain_text("on hold")


def added_text(button, side):
    """What the style sheet writes on a button."""
    return button.evaluate("(button, side) => getComputedStyle(button, side).content", side)


def stop_rerun(tab):
    expect(tab.panel.locator(".nbg-progress .nbg-bar")).to_be_visible()
    tab.button("Stop").click()
    expect(tab.button("Stop")).to_have_count(0)


def test_stop_is_never_a_failure(tab):
    tab.run(1, TRAINING)
    hold(tab, "steps")
    for name in "No loading", "Tune":
        tab.offer(name).click()
        stop_rerun(tab)
    tab.edit_box().fill("pass")
    tab.button("Measure this edit").click()
    stop_rerun(tab)
    tab.offer("By layer").click()
    stop_rerun(tab)
    expect(tab.panel.locator(".nbg-progress")).to_have_text("Measuring the layers was stopped.")
    expect(tab.panel.locator(".nbg-result strong")).to_have_text(["stopped"] * 3)
    assert tab.ask(VERDICTS) == "stopped stopped stopped"
    tab.shoot("clicks-stopped")


def test_a_stopped_tune_keeps_its_best(tab):
    """The search is held once it has kept a setting, and every setting counts as faster."""
    tab.run(1, TRAINING)
    tab.ask("""from nbgpudiag.whatif.tuning import _Search
def beats_best(search, candidate):
    while search.best:
        search._deadline.announce("Held")
        time.sleep(0.01)
    return bool(search._throughput(candidate, 1))
patch = mock.patch.multiple(_Search, _beats_best=beats_best, _keeps_results=lambda *_: True)
patch.start()""")
    tab.offer("Tune").click()
    expect(tab.panel.locator(".nbg-progress")).to_contain_text("Held")
    stop_rerun(tab)
    tab.ask("patch.stop()")
    expect(tab.panel.locator(".nbg-result")).to_contain_text(re.compile(r"Tune: \w.*: stopped.*best so far", re.DOTALL))
    assert tab.ask("print(len(run.experiments[0].changes))") == "1"
    expect(tab.button("Measure longer")).to_be_enabled()
    tab.shoot("clicks-tune")


@pytest.mark.parametrize("place", ["before", "evaluation", "after"])
def test_stop_outside_a_training_step(tab, place):
    pause = "print('on hold', flush=True); hold('other')"
    body = {
        "before": f"{pause}\n{LOOP}",
        "evaluation": f"{LOOP}\nwith torch.no_grad():\n    for x in loader:\n        model(x)\n        {pause}",
        "after": f"{LOOP}\n{pause}",
    }
    tab.widget("void widget.content.widgets[1].model.outputs.clear()")
    hold(tab, "other")
    tab.run(1, f"%%gpudiag -o run\n{body[place]}", wait=False)
    outputs = cell(tab, 1).locator(".jp-OutputArea").first
    expect(outputs).to_contain_text("on hold")
    tab.button("Stop").click()
    expect(tab.button("Stopping…")).to_be_visible()
    assert "To stop at once, interrupt the kernel." in added_text(tab.button("Stopping…"), "::after")
    tab.shoot(f"clicks-stopping-{place}")
    release(tab, "other")
    expect(outputs).to_contain_text("cells that were waiting did not run")
    ended, other = ("Finished", "Stopped") if place == "after" else ("Stopped", "Finished")
    expect(outputs).to_contain_text(ended)
    expect(outputs).not_to_contain_text(other)
    assert tab.ask("print(run.record.outcome)") == ended.lower()
    tab.shoot(f"clicks-ended-{place}", cell(tab, 1))


def test_running_the_cell_again_ends_the_reruns_of_its_options(tab):
    body = "for x in loader:\n    step(x)\n    time.sleep(3600 * SLOW)"
    tab.ask("SLOW = False")
    tab.run(1, f"%%gpudiag -o old --what-if variables.SLOW=True --tune\n{body}", wait=False)
    expect(tab.panel.locator(".nbg-progress")).to_contain_text("Round 1")
    tab.run(1, TRAINING)
    expect(tab.panel).to_contain_text("Finished in")
    assert tab.ask("print(*[experiment.verdict for experiment in old.experiments])") == "stopped stopped"


@on_every_kernel
def test_clicks_wait_their_turn_and_end_with_their_panel(tab, kernel):
    tab.run(1, TRAINING)
    buttons = [tab.offer("No loading"), tab.offer("Tune")]
    start_other_cell(tab)
    hold(tab, "steps")
    for button in buttons:
        button.click()
        assert "Waiting" in added_text(button, "::before")
    if kernel == "subshells":  # only then does the kernel know of the clicks already
        expect(tab.panel.locator(".nbg-progress")).to_contain_text(re.compile("No loading: waiting.*\nTune: waiting"))
    tab.shoot(f"clicks-waiting-{kernel}")

    release(tab, "other")
    expect(tab.panel.locator(".nbg-progress")).to_contain_text("Round 1")
    expect(tab.panel.locator(".nbg-waiting")).to_have_text([re.compile("^Tune")])
    tab.shoot(f"clicks-queued-{kernel}")
    tab.button("Stop").click()
    expect(tab.panel.locator(".nbg-progress")).to_contain_text("Tuning")
    stop_rerun(tab)
    expect(buttons[0]).to_be_enabled()
    expect(tab.panel.locator(".nbg-waiting")).to_have_count(0)
    assert tab.ask(VERDICTS) == "stopped stopped"

    tab.ask("old = run")
    start_other_cell(tab)
    for button in buttons:
        button.click()
    release(tab, "other")
    expect(tab.panel.locator(".nbg-progress")).to_contain_text("Round 1")
    tab.run(1, "%%gpudiag -o run\npass")  # neither the rerun nor the click that waits may hold this up
    expect(tab.panel).to_contain_text("Finished in")
    assert tab.ask("print(len(old.experiments), old.experiments[-1].verdict, run is old)") == "3 stopped False"
