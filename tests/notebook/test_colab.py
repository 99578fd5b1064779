"""A real kernel with Colab's versions, and with what Colab's source does differently. Colab itself is not run."""

import re

import pytest
from test_magics import CELLS, LOOP

pytestmark = pytest.mark.parametrize("kernel", ["colab"], indirect=True)

ENDLESS = "for x in itertools.cycle(loader):\n    step(x)\n"


def test_the_kernel_has_colabs_versions(kernel):
    kernel.check("import IPython, ipykernel, ipywidgets, jupyter_client, traitlets")
    versions = kernel.value("[m.__version__ for m in (IPython, ipykernel, ipywidgets, jupyter_client, traitlets)]")
    assert versions == ["7.34.0", "6.17.1", "7.7.1", "7.4.9", "5.7.1"]


def seen(reply):
    """All that a cell shows. IPython 7 marks each frame's line with an arrow."""
    lines = re.findall(r"^-+> *\d+ .*", reply.traceback, re.MULTILINE)
    users_lines = [line for line in lines if "_call" not in line]  # our probe stands in for a frame of `Module`
    others = [content["data"] for kind, content in reply.outputs if kind == "display_data"]
    printed = "" if reply.error == "SystemExit" else reply.printed  # IPython warns only once
    return reply.status, reply.error, reply.values, printed, others, users_lines


@pytest.mark.parametrize("body", [*CELLS.values(), "import no_such_module"], ids=[*CELLS, "import error"])
def test_a_profiled_cell_behaves_as_a_plain_one(kernel, body):
    first = "" if body.startswith(" ") else "# line 1\n"
    plain, profiled = kernel.run(first + body), kernel.run("%%gpudiag\n" + body)
    assert seen(profiled) == seen(plain)
    assert not re.search("nbgpudiag/notebook|run_cell_magic", profiled.traceback)


def test_an_error_has_the_editors_line(kernel):
    failed = kernel.run(f"%%gpudiag\n{LOOP}1 / 0")
    number = kernel.value("len(In) - 2")
    assert "----> 4 1 / 0" in failed.traceback
    assert "ZeroDivisionError" in failed.twin["text/plain"]
    kernel.check("place = nbgpudiag.last_run().record.failure.location")
    assert kernel.value("place.file, place.line") == (f"Cell {number}", 4)


@pytest.mark.parametrize("forget", ["", "%reset -f in"], ids=["whole history", "history emptied"])
@pytest.mark.parametrize("cell", ["%%gpudiag -o run\n{}()", "with nbgpudiag.profile():\n    {}()"])
def test_a_function_from_an_earlier_cell_has_that_cells_number(kernel, request, cell, forget):
    kernel.check(forget)
    name = re.sub(r"\W", "_", request.node.name)
    number = kernel.value(f"def {name}():\n    time.sleep(0.3)\nget_ipython().execution_count\n")
    kernel.check(cell.format(name))
    place = kernel.value("nbgpudiag.last_run().lines.loc[0, ['file', 'line']].astype(str).tolist()")
    assert place == [f"Cell {number}", "2"]


@pytest.mark.parametrize("prefix", ["", "await asyncio.sleep(0)\n"], ids=["plain", "awaits"])
def test_the_widgets_move_and_stop_ends_the_cell(kernel, prefix):
    reply = kernel.send(f"%%gpudiag -o run\n{prefix}{ENDLESS}")
    kernel.until(lambda: re.search(r"Running: [^<]* [1-9]\d* steps", kernel.shown))
    kernel.click("Stop")
    assert kernel.finish(reply).traceback == "Stopped. The cells that were waiting did not run."
    assert "Where a step's time goes" in reply.twin["text/plain"] and not kernel.button("Stop")
    assert kernel.value("run.record.outcome") == "stopped"


def test_a_what_if_by_a_click_and_from_code(kernel):
    kernel.check("import ipywidgets\nlabel = ipywidgets.Label()\nhandle = display('before', display_id=True)")
    reply = kernel.check(f"%%gpudiag -o run\nlabel.value = 'training'\nhandle.update('training')\n{LOOP}")
    kernel.click("No loading")
    kernel.until(lambda: "<b>no loading:</b>" in reply.twin["text/html"])
    kernel.until(lambda: kernel.button("No loading"))
    assert kernel.check("result = run.what_if(batch_size=16)").outputs == []
    assert kernel.value("[bool(each.speedup) for each in run.experiments]") == [True, True]


def test_a_rerun_in_the_kernel_leaves_no_widget(kernel):
    kernel.check("%%gpudiag -o run\npass")
    kernel.check("import ipywidgets\nwith run.start.cell.quiet():\n    label = ipywidgets.Label()")
    assert kernel.value("label.comm is None")


def test_colabs_id_identifies_the_cell(kernel):
    session = kernel.client.session
    content = {"code": "%%gpudiag\npass", "silent": False, "allow_stdin": True}
    kernel.client.shell_channel.send(session.msg("execute_request", content, metadata={"colab": {"cell_id": "Xy3"}}))
    assert kernel.value("nbgpudiag.last_run().record.cell.id") == "Xy3"


def test_a_clicks_work_waits_its_turn_and_bears_the_front_ends_session(kernel):
    kernel.check("""from nbgpudiag.notebook.ipykernel_link import run_like_cell
sessions = []
run_like_cell(lambda: sessions.append(get_ipython().kernel.get_parent()["header"]["session"]), print)
assert not sessions""")
    assert kernel.until(lambda: kernel.value("sessions")) == [kernel.client.session.session]
