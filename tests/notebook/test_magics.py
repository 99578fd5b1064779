"""The magics in real kernels, beside the same cells without them."""

import itertools
import re
import subprocess
import sys

import pytest

LOOP = "for x in loader:\n    step(x)\n"
CELLS = {
    "value": "a = 6\na * 7",
    "semicolon": "a = 6\na * 7;  # quiet",
    "assignment": "a = 6",
    "only a comment": "# nothing",
    "prints": "print('one')\ndisplay(2)\nprint('three', file=sys.stderr)",
    "shell and magics": "a = 5\nb = !echo {a} $a\nc = %pwd\nb, c",
    "braces": "a = 1\nf'{a} {{b}} $a'",
    "await": "async def f():\n    await asyncio.sleep(0)\n    return asyncio.get_running_loop()\na = await f()\n"
    "await f() is get_ipython().kernel.io_loop.asyncio_loop",
    "await in a function only": "async def f():\n    await f()\nf.__name__",
    "globals": "def f():\n    global a\n    a = 9\nf()\n[a for _ in range(2)], __name__",
    "source": "import inspect\ndef f(x):\n    return x + 1\ninspect.getsource(f), f.__code__.co_firstlineno",
    "indented": "    a = 3\n    a",
    "error": "def f():\n    return 1 / 0\n\nf()",
    "error in a model": "model(torch.ones(3))",
    "error after await": "await asyncio.sleep(0)\n{}['key']",
    "chained error": "try:\n    1 / 0\nexcept Exception as error:\n    raise KeyError from error",
    "stop iteration": "next(iter([]))",
    "syntax error": "a = 1\nb = = 2",
    "exit": "sys.exit(3)",
}


def seen(reply):
    places = re.findall(r"^\s*(?:Cell In\[\d+\], line \d+|File \S+)", reply.traceback, re.MULTILINE)
    places = [place for place in places if "module.py" not in place]  # our probe stands in for one of these frames
    others = [content["data"] for kind, content in reply.outputs if kind == "display_data"]
    places = [re.sub(r"\[\d+\]|/\d+\.py", "", place) for place in places]  # a cell's number, or its file in IPython 7
    return reply.status, reply.error, reply.values, reply.printed, others, places


@pytest.mark.parametrize("body", CELLS.values(), ids=CELLS)
def test_a_profiled_cell_behaves_as_a_plain_one(kernel, body):
    first = "" if body.startswith(" ") else "# line 1\n"
    plain, profiled = kernel.run(first + body), kernel.run("%%gpudiag\n" + body)
    if plain.error == "SystemExit":  # IPython warns only once
        plain.outputs = [output for output in plain.outputs if output[0] != "stream"]
    assert seen(profiled) == seen(plain)
    assert plain.error == "SyntaxError" or re.search("Finished|Failed|Interrupted", profiled.twin["text/plain"])


def test_lines_and_cells_are_numbered_as_in_the_editor(kernel):
    failed = kernel.run("\n%%gpudiag -o run\n\n\ntime.sleep(0.3)\n1 / 0")
    number = kernel.value("len(In) - 2")
    assert "----> 6 1 / 0" in failed.traceback
    assert f"Cell In[{number}], line 6" in failed.traceback or kernel.value("sys.modules['IPython'].__version__") < "8"
    assert kernel.value("run.lines.loc[0, ['file', 'line']].astype(str).tolist()") == [f"Cell {number}", "5"]
    assert kernel.value(f"run.start.cell.sources()['Cell {number}'].splitlines()[4]") == "time.sleep(0.3)"


def test_the_weights_are_the_same_bits_and_no_name_is_left(kernel):
    state = "[p.tolist() for p in model.parameters()], torch.rand(1).item(), [n for n in globals() if n[0] != '_']"
    results = []
    for magic in "", "%%gpudiag\n":
        kernel.check("fresh()")
        kernel.check(magic + LOOP)
        results.append(kernel.value(state))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--fast", "--fast"),
        ("--steps 0", "above zero"),
        ("--steps 1.5", "whole number"),
        ("--seconds nan", "above zero"),
        ("--sampler guess", "timer"),
        ("-o 2nd", "variable's name"),
        ("-o class", "variable's name"),
        ("-o", "expected one argument"),
        ("--what-if workers=2", "num_workers"),
        ("--what-if num_workers=many", "num_workers"),
        ("--save no/such/run.json", "no such folder"),
        ("--save .", "folder"),
        ("--save /proc/run.json", "cannot write"),
        ("--save 'open", "quotation"),
    ],
)
def test_a_bad_option_is_a_usage_error_before_the_cell_runs(kernel, line, cause):
    reply = kernel.run(f"%%gpudiag {line}\nprint('ran')")
    assert reply.error == "UsageError" and cause in reply.printed
    assert "ran\n" not in reply.printed and not reply.twin


@pytest.mark.parametrize(
    "cell",
    [
        "%%gpudiag\n%%gpudiag\nprint('ran')",
        "with nbgpudiag.profile():\n    get_ipython().run_cell_magic('gpudiag', '', 'print(\"ran\")')",
    ],
)
def test_nesting_is_a_usage_error(kernel, cell):
    reply = kernel.run(cell)
    assert reply.error == "UsageError" and "nested" in reply.printed and "ran\n" not in reply.printed


@pytest.mark.parametrize("option", ["--steps 5", "--seconds 0.1"])
def test_a_limit_ends_the_cell_quietly(kernel, option):
    reply = kernel.check(
        f"%%gpudiag -o run {option}  # a comment\nfor x in itertools.cycle(loader):\n    step(x)\n1 / 0"
    )
    assert not reply.outputs and "later statements did not run" in reply.twin["text/plain"]
    assert option != "--steps 5" or kernel.value("len(run.steps)") == 5


def test_an_error_halts_run_all_and_leaves_the_report(kernel):
    failed, waiting = kernel.send(f"%%gpudiag -o run --what-if num_workers=1\n{LOOP}1 / 0"), kernel.send("1")
    assert (kernel.finish(failed).error, kernel.finish(waiting).status) == ("ZeroDivisionError", "aborted")
    assert "ZeroDivisionError" in failed.twin["text/plain"] and "skipped" in failed.twin["text/plain"]
    assert kernel.value("len(run.steps), run.experiments") == (20, [])


def test_an_interrupt_leaves_the_report(kernel):
    reply = kernel.send(f"%%gpudiag -o run\n{LOOP}print('ready', flush=True)\nwhile True:\n    time.sleep(0.01)")
    kernel.until(lambda: reply.printed)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(reply).error == "KeyboardInterrupt" and "nbgpudiag" not in reply.traceback
    assert "Interrupted after" in reply.twin["text/plain"] and kernel.value("len(run.steps)") == 20


def test_no_panel_prints_and_a_run_can_be_shown_again(kernel):
    printed = kernel.check(f"%%gpudiag -o first --no-panel --sampler thread\n{LOOP}")
    assert "Where a step's time goes" in printed.printed and not printed.twin
    kernel.check("%%gpudiag\npass")
    assert kernel.check("%gpudiag first").twin["text/plain"] == printed.printed.rstrip("\n")
    assert "0 steps" in kernel.check("%gpudiag").twin["text/plain"]
    for line, cause in ("nothing", "no variable"), ("model", "Sequential"), ("--steps 3", "%%gpudiag"):
        reply = kernel.run(f"%gpudiag {line}")
        assert reply.error == "UsageError" and cause in reply.printed


def test_what_if_and_save_follow_the_cell_without_repeating_its_output(kernel):
    body = f"await asyncio.sleep(0)\nprint('once')\ndisplay('shown')\n{LOOP}'value'"
    reply = kernel.check(f"%%gpudiag --what-if cached_batch=true --save 'a run.json'\n{body}")
    kinds = [kind for kind, _ in itertools.groupby(kind for kind, _ in reply.outputs)]  # a line may come in parts
    assert kinds == ["stream", "display_data", "execute_result"] and reply.printed == "once\n"
    assert re.search(r"\d× \(|at (least|most) [\d.]+×|too uncertain", reply.twin["text/plain"])
    assert kernel.value("[bool(e.speedup) for e in nbgpudiag.load('a run.json').experiments]") == [True]


def test_a_rerun_is_silent(kernel):
    kernel.check("%%gpudiag -o run\npass")
    reply = kernel.check("""
import ipywidgets, logging, matplotlib.pyplot as plt, multiprocessing, tqdm.notebook
log = logging.Logger('mine')
log.addHandler(logging.StreamHandler())
label = ipywidgets.Label('before')
with run.start.cell.quiet():
    print('a'); log.error('b'); display('c'); plt.plot([1]); label.value = 'during'
    list(tqdm.tqdm(range(2))), list(tqdm.notebook.tqdm(range(2)))
    child = multiprocessing.get_context('fork').Process(target=print, args=['d'])
    child.start(); child.join()
log.error('after')
""")
    assert [kind for kind, _ in reply.outputs] == ["stream"] and reply.printed == "after\n"
    assert kernel.widgets[kernel.value("label.model_id")]["value"] == "before"


@pytest.mark.parametrize("ending", ["42", "1 / 0"])
@pytest.mark.parametrize(
    ("broken", "lost"),
    [
        ("run.Run.save", "not saved"),
        ("present.widgets.PanelWidgets.__init__", "panel could not be shown"),
        ("present.what_if_buttons.WhatIfButtons.set_states", "panel failed"),
        ("whatif.start.Start.__enter__", "What-ifs are off"),
        ("diagnose.engine.diagnose", "report could not be written"),
    ],
)
def test_a_fault_of_ours_hides_nothing_and_is_named(kernel, broken, lost, ending):
    kernel.check(f"fault = mock.patch('nbgpudiag.{broken}', side_effect=OSError('full'))\nfault.start()")
    reply = kernel.run(f"%%gpudiag --save run.json\n{ending}")
    kernel.check("fault.stop()")
    assert (reply.values, reply.error) == ((["42"], None) if ending == "42" else ([], "ZeroDivisionError"))
    said = " ".join((reply.printed + reply.twin.get("text/plain", "")).split())
    assert lost in said and "OSError: full" in said


def test_a_warning_about_the_cells_syntax_is_shown_once(kernel):
    reply = kernel.check(f"%%gpudiag\nsame = len('x') is 1\n{LOOP}")
    assert reply.printed.count("SyntaxWarning") == 1


def test_unloading_and_reloading(kernel):
    hooks = "len(get_ipython().input_transformers_post), get_ipython().find_magic('gpudiag', 'cell') is not None"
    count, _ = kernel.value(hooks)
    kernel.check("%%gpudiag\npass")
    kernel.check("%unload_ext nbgpudiag")
    assert kernel.value(hooks) == (count - 1, False) and "nbg-" not in kernel.shown
    for line in "%load_ext nbgpudiag", "%reload_ext nbgpudiag":
        kernel.check(line)
        assert kernel.value(hooks) == (count, True) and kernel.check("%%gpudiag\n42").values == ["42"]


@pytest.mark.slow
def test_a_terminal_gets_text_and_loading_imports_nothing_heavy(tmp_path):
    script = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(ipython_dir='.')
shell.run_cell('%load_ext nbgpudiag').raise_error()
assert not {'torch', 'pandas', 'bokeh', 'ipywidgets', 'jinja2'} & set(sys.modules)
assert shell.run_cell('%%gpudiag\\nimport asyncio\\nawait asyncio.sleep(0, 42)').result == 42
assert not {'pandas', 'bokeh', 'ipywidgets'} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Finished in" in done.stdout, done.stdout + done.stderr
