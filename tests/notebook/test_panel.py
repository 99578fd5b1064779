"""The panel's life in real kernels: following, stopping, rerunning and letting go."""

import json
import re
import time

import front_end
import nbformat
import pytest
from nbconvert import HTMLExporter

LOOP = "for x in loader:\n    step(x)\n"
ENDLESS = f"while True:\n    {LOOP.replace('step', '    step')}"


@pytest.mark.parametrize("prefix", ["", "await asyncio.sleep(0)\n"])
def test_the_panel_moves_and_stop_halts_run_all_without_a_traceback(kernel, prefix):
    reply, waiting = kernel.send(f"%%gpudiag -o run\n{prefix}{ENDLESS}"), kernel.send("1")
    kernel.until(lambda: re.search(r"Running: [^<]* [1-9]\d* steps", kernel.shown))
    kernel.until(lambda: "Snapshot after" in reply.twin.get("text/plain", ""))
    kernel.click("Stop")
    assert (kernel.finish(reply).status, kernel.finish(waiting).status) == ("error", "aborted")
    assert reply.traceback == "Stopped. The cells that were waiting did not run."
    assert "You pressed Stop" in reply.twin["text/plain"] and not kernel.button("Stop")
    assert kernel.value("run.record.outcome") == "stopped"


def test_a_double_click_reruns_once_on_the_main_thread(kernel):
    body = f"assert threading.current_thread() is threading.main_thread()\n{LOOP}"
    reply = kernel.check(f"%%gpudiag -o run\n{body}")
    again = kernel.check("%gpudiag")
    kernel.click("No loading", times=2)
    [label] = kernel.until(lambda: kernel.value("[experiment.label for experiment in run.experiments]"))
    result = rf"(?is){label}.*(\d×|too uncertain)"  # the change since the last run is written in the same way
    kernel.until(lambda: all(re.search(result, each.twin["text/plain"]) for each in (reply, again)))
    kernel.until(lambda: kernel.button("No loading"))
    assert kernel.value("[bool(e.speedup) for e in run.experiments]") == [True]


@pytest.mark.parametrize("how", ["Stop", "interrupt"])
def test_a_rerun_can_be_ended(kernel, how):
    kernel.check("os.environ.pop('HOLD', None)")
    kernel.check("%%gpudiag -o run\nfor x in loader:\n    step(x)\n    time.sleep(3600 * ('HOLD' in os.environ))")
    before = kernel.value("os.environ.update(HOLD='1') or model[0].weight.tolist()")
    kernel.click("Tune")
    kernel.until(lambda: kernel.button("Stop") and "nbg-progress" in kernel.shown and "starting…" not in kernel.shown)
    kernel.click("Stop") if how == "Stop" else kernel.manager.interrupt_kernel()
    kernel.until(lambda: kernel.button("Tune"))
    assert re.search("[Ss]topped" if how == "Stop" else "Tune was interrupted", kernel.shown)
    assert not kernel.button("Stop") and kernel.value("model[0].weight.tolist()") == before


def test_a_prompt_for_a_password_ends_a_rerun(kernel):
    kernel.check("from getpass import getpass\nASK = False")
    kernel.check(f"%%gpudiag -o run\nASK and getpass()\n{LOOP}")
    assert "line 2 asks for input" in kernel.value("run.what_if(variables={'ASK': True}).reason")


def test_a_click_waits_for_the_running_cell(kernel, tmp_path):
    kernel.check(f"%%gpudiag -o run\n{LOOP}")
    waiting = f"while not os.path.exists({str(tmp_path / 'clicked')!r}):\n    time.sleep(0.01)"
    busy = kernel.send(f"print('busy', flush=True)\n{waiting}\ntime.sleep(0.5)\nlen(run.experiments)")
    kernel.until(lambda: busy.printed)
    kernel.click("No loading")
    (tmp_path / "clicked").touch()
    assert kernel.finish(busy).values == ["0"]
    kernel.until(lambda: kernel.value("len(run.experiments)") == 1)


def test_a_request_that_the_kernel_drops_is_reported(kernel):
    deadline = time.monotonic() + front_end.PATIENCE_S
    failing = "from nbgpudiag.notebook.ipykernel_link import run_like_cell\nfate = []\n"
    failing += "run_like_cell(lambda: fate.append('ran'), lambda: fate.append('dropped'))\ntime.sleep(0.5)\n1 / 0"

    def fate():
        """A request that is still on its way when the cell fails is run, and says nothing about dropped ones."""
        assert kernel.run(failing).error == "ZeroDivisionError"
        return kernel.until(lambda: kernel.value("fate"))

    while (found := fate()) == ["ran"]:
        assert time.monotonic() < deadline
    assert found == ["dropped"]


def test_the_panel_outlives_clear_output(kernel):
    body = "from IPython.display import clear_output\nfor x in loader:\n    step(x)\n    clear_output(wait=True)"
    assert "Finished in" in kernel.check(f"%%gpudiag\n{body}").twin["text/plain"]


def test_a_failing_update_is_noted_and_training_goes_on(kernel):
    body = "with mock.patch('nbgpudiag.present.html.render_chart_data', side_effect=OSError('gone')) as feed:\n"
    body += "    while not feed.called:\n        step(torch.ones(1, 4))\n"
    body += "    [thread.join() for thread in threading.enumerate() if thread.name == 'nbgpudiag-panel']\n42"
    reply = kernel.check(f"%%gpudiag\n{body}")
    assert reply.values == ["42"] and "stopped updating (OSError: gone)" in reply.twin["text/plain"]


def test_updates_leave_the_streams_alone(kernel):
    """A flush takes the stream's lock, and a worker forked at that moment would wait for it for ever."""
    body = """from nbgpudiag.present import html
flushers = set()
with mock.patch.object(html, 'bundle', wraps=html.bundle) as drawn:
    with mock.patch.object(sys.stdout, 'flush', lambda: flushers.add(threading.current_thread().name)):
        while not drawn.called:
            step(torch.ones(1, 4))
        time.sleep(0.3)
sorted(flushers)"""
    assert kernel.value(f"%%gpudiag\n{body}") == []


@pytest.mark.parametrize(
    "place",
    ["StopWidget.show", "StopWidget.hide", "PanelWidgets.draw", "PanelWidgets.draw_details", "WhatIfButtons.offer"],
)
def test_an_interrupt_in_our_own_code_leaves_nothing_behind(kernel, place):
    kernel.check(f"""import nbgpudiag.present.widgets
def once(*args, **kwargs):
    fault.stop()
    raise KeyboardInterrupt
fault = mock.patch('nbgpudiag.present.widgets.{place}', once)
fault.start()""")
    assert kernel.run("%%gpudiag\npass").error == "KeyboardInterrupt"
    left = "[t.name for t in threading.enumerate() if 'nbgpudiag' in t.name and 'turn' not in t.name]"
    assert kernel.value(left) == [] and "Running:" not in kernel.shown and not kernel.button("Stop")
    assert kernel.check("%%gpudiag\n42").values == ["42"]


def test_running_a_cell_again_lets_go_of_its_old_run(kernel):
    kernel.check("%%gpudiag\npass", cell_id="same")
    kernel.check("old = weakref.ref(nbgpudiag.last_run())")
    kernel.check("%%gpudiag\npass", cell_id="same")
    assert kernel.value("gc.collect() >= 0 and old() is None")


def test_running_a_cell_again_leaves_the_other_cells_their_panels(kernel):
    for cell_id in "a", "b", "c", "d", "d":
        kernel.check("%%gpudiag\npass", cell_id=cell_id)
    assert kernel.value("[panel._cell_id for panel in nbgpudiag.notebook.panel._panels]") == ["a", "b", "c", "d"]


def test_many_runs_leak_no_thread_file_widget_or_patch(kernel):
    held = """gc.collect()
import psutil
ip = get_ipython()
files = min(time.sleep(0.05) or psutil.Process().num_fds() for _ in range(10))  # IPython's history opens a journal
(threading.active_count(), files, len(nbgpudiag.present.ipywidgets_link.open_widgets()),
 sum(type(each) is nbgpudiag.Run for each in gc.get_objects()), len(ip.events.callbacks['post_execute']),
 int('showtraceback' in vars(ip)), int('send' in vars(ip.kernel.session)),
 int('nbgpudiag' in str(getattr(ip.kernel.shell_stream._recv_callback, '__module__', ''))))"""
    counts = []
    for runs in 5, 40:
        kernel.check(f"for _ in range({runs}):\n    get_ipython().run_cell_magic('gpudiag', '', 'pass')")
        counts.append(kernel.value(held))
    assert all(after <= before for before, after in zip(*counts)) and counts[1][-3:] == (0, 0, 0), counts


@pytest.mark.slow
def test_nbconvert_keeps_the_report_and_little_else(tmp_path):
    cells = ["%load_ext nbgpudiag\nimport time", "%%gpudiag\ntime.sleep(1.2)"]
    cells.append("%%gpudiag\nfrom IPython import display\nfor i in range(3):\n    display.clear_output()\n    print(i)")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in cells])
    front_end.execute(notebook, tmp_path)
    (output,) = notebook.cells[1].outputs
    assert "Finished in" in output.data["text/plain"] and len(json.dumps(notebook)) < 100_000
    report, printed = notebook.cells.pop().outputs
    assert "Finished in" in report.data["text/plain"] and printed.text == "2\n"
    page, _ = HTMLExporter().from_notebook_node(notebook)
    assert page.count('src="data:image/svg+xml;base64,') == 2 and "Finished in" in page
