"""Reruns of edited source: the check of the code to keep, and `what_if(edit=...)`."""

import linecache
import sys
from pathlib import Path

import pytest

from nbgpudiag.present import html, text
from nbgpudiag.record.results import Edit, Experiment
from nbgpudiag.sandbox.exceptions import OutOfTime
from nbgpudiag.whatif import keep_check, trials

pytestmark = pytest.mark.slow

LOOP = "for x, y in loader: step(x, y)"
IN_A_MODULE = """
from torch.utils.data import DataLoader

def make(rows):
    return DataLoader(rows, 4)
"""
SCRIPT = """
import torch
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for x in torch.utils.data.DataLoader(torch.randn(96, 4), 4):
    net(x).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("setup", "cell", "code", "run_again"),
    [
        (
            "",
            "%env A=1\nfor x, y in DataLoader(data, 4): step(x, y)",
            "for x, y in DataLoader(data, 8): step(x, y)",
            (),
        ),
        (
            "def batches():\n\treturn DataLoader(data, 4)",
            "for x, y in batches(): step(x, y)",
            "\treturn DataLoader(data, 8)",
            ("Cell 2",),
        ),
        (
            "def make():\n    first = DataLoader(data, 4)\n    second = DataLoader(data, 4)\n    return first, second\n"
            "loader, held_out = make()",
            LOOP,
            "    first = DataLoader(data, 8)",
            ("Cell 2",),
        ),
    ],
)
def test_the_code_is_checked_wherever_its_line_is(notebook, decisive, setup, cell, code, run_again):
    notebook.run(setup)
    result = notebook.profile(cell).what_if(batch_size=8)
    assert (result.sketch, result.checked, result.code, result.run_again) == (None, True, code, run_again)


@pytest.mark.places("process")
def test_an_earlier_statement_runs_with_variables_that_the_cell_never_reads(notebook, decisive):
    setup = "options = {'batch_size': 4}\nloader = DataLoader(data, **options)"
    notebook.run(setup)
    notebook.run("loaders = {'a': loader}")
    run = notebook.profile("for x, y in loaders['a']: step(x, y)")
    result = run.what_if(batch_size=8)
    assert (result.sketch, result.run_again) == (None, ("Cell 2", "Cell 3"))
    assert notebook["loader"].batch_size == 4
    assert "run Cell 2 again, run Cell 3 again" in " ".join(text.render(run.report).split())

    [edit] = result.edits
    notebook.run(edit.apply(setup))
    assert notebook["loader"].batch_size == 8


def test_a_modules_function_is_edited_only_in_the_copy(notebook, decisive, request):
    request.addfinalizer(lambda: sys.modules.pop("making", None))
    path = Path("making.py").resolve()
    path.write_text(IN_A_MODULE)
    notebook.run("from making import make\nloader = make(data)")
    result = notebook.profile(LOOP).what_if(batch_size=8)
    assert (result.sketch, result.run_again) == (None, (str(path), "Cell 2"))
    assert path.read_text() == "".join(linecache.getlines(str(path))) == IN_A_MODULE
    assert notebook["make"]([0]).batch_size == 4


def test_a_script_is_edited_only_in_the_rerun(notebook, decisive):
    Path("train.py").write_text(SCRIPT)
    result = notebook.profile("%run train.py").what_if(batch_size=8)
    assert (result.sketch, result.code_at.line, result.run_again) == (None, 5, ())
    assert Path("train.py").read_text() == SCRIPT


def test_code_without_the_changes_effect_points_at_no_line(notebook, decisive):
    notebook.run("first = DataLoader(data, 4)\nloader = type(first)(first.dataset, 4)")
    result = notebook.profile(LOOP).what_if(batch_size=8)
    assert (result.checked, result.sketch, result.code_at) == (False, keep_check.NO_EFFECT, None)
    assert result.code.startswith("# A sketch")


def test_code_that_fails_or_is_slow_or_has_no_time_is_a_sketch(notebook, decisive, monkeypatch):
    notebook.run("arguments = (data, 4)\nloader = DataLoader(*arguments)")
    run = notebook.profile(LOOP)
    failing = run.what_if(batch_size=8)
    assert (failing.verdict, failing.checked) == ("faster", False)
    assert "multiple values" in failing.sketch

    monkeypatch.setattr(keep_check, "ABOUT_AS_FAST", 1e9)
    assert "falls short" in run.what_if(num_workers=0).sketch

    def out_of_time(*_):
        raise OutOfTime

    monkeypatch.setattr(trials.TrialRunner, "check", out_of_time)
    assert "time was up" in run.what_if(num_workers=0).sketch
    for shown in text.render(run.report), html.page(run.report):
        assert shown.count("To keep it (a sketch)") == 3


def test_long_code_is_shown_whole_and_with_its_own_indentation(notebook):
    run = notebook.profile(LOOP)
    code = "\tloader = DataLoader(" + "rows + " * 300 + "rows)"
    run.experiments.append(Experiment({}, "faster", 2.0, 1.9, 2.1, edits=(Edit(None, "", code),), checked=True))
    assert f"\n{code}\n" in text.render(run.report)
    assert f"<pre>{code}</pre>" in html.page(run.report)


@pytest.mark.frameworks
def test_a_librarys_loader_is_not_mistaken_for_one_of_the_users(notebook, decisive):
    notebook.run("""
        from skorch import NeuralNetClassifier
        X, y = np.random.rand(400, 5).astype("float32"), np.random.randint(2, size=400)
        preview = DataLoader(data, batch_size=4)
        net = NeuralNetClassifier(nn.Linear(5, 2), criterion=nn.CrossEntropyLoss, max_epochs=2, batch_size=4,
                                  verbose=0, train_split=None)
    """)
    result = notebook.profile("net.fit(X, y);").what_if(batch_size=8)
    [edit] = result.edits
    assert edit.new == edit.old.replace("batch_size=4", "batch_size=8")
    assert edit.old.startswith("net = ")
    assert result.checked, result.sketch


@pytest.mark.gpu
def test_mixed_precision_goes_on_the_line_that_trains(notebook, decisive):
    notebook.run(
        "x = torch.randn(8, 4, device=DEVICE)\n@torch.no_grad()\ndef score():\n    return model(x).mean().item()"
    )
    run = notebook.profile("""
        score()
        for i in range(30):
            loss = model(x).mean()  # training
            optimizer.zero_grad(); loss.backward(); optimizer.step()
    """)
    result = run.what_if(amp="bfloat16", tf32=False, cudnn_benchmark=True)
    assert result.checked, result.sketch
    assert result.edits[-1].old == "    loss = model(x).mean()  # training"


@pytest.mark.gpu
@pytest.mark.places("process")
def test_mixed_precision_is_checked_on_a_compiled_model_whose_graph_is_one_node(notebook, decisive):
    notebook.run("x = torch.randn(8, 4, device=DEVICE)\ncompiled = torch.compile(model, backend='aot_eager')")
    run = notebook.profile("""
        for i in range(30):
            loss = compiled(x).mean()
            optimizer.zero_grad(); loss.backward(); optimizer.step()
    """)
    result = run.what_if(amp="bfloat16")
    assert result.checked, result.sketch


@pytest.mark.gpu
def test_float16_is_checked_with_its_scaler_in_an_earlier_cells_function(notebook, decisive):
    result = notebook.profile(LOOP).what_if(amp="float16")
    assert result.checked, result.sketch
    assert "grad_scaler.update()" in result.code


@pytest.mark.gpu
def test_the_model_is_made_again_on_the_cpu(notebook, decisive):
    notebook.run("device = 'cuda'\nnet = nn.Linear(4, 1)\nnet.to(device)")
    result = notebook.profile("for x, y in loader: net(x.to(device)).sum().backward()").what_if(device="cpu")
    assert (result.sketch, result.code) == (None, 'device = torch.device("cpu")')


@pytest.mark.gpu
def test_pinned_memory_edits_the_loader_and_the_copies(notebook, decisive):
    result = notebook.profile(f"for _ in range(3):\n    {LOOP}").what_if(pin_memory=True)
    assert result.checked, result.sketch
    loader, copies = result.edits
    assert loader.new.endswith("shuffle=True, pin_memory=True)")
    assert copies.new.count("non_blocking=True") == 2


@pytest.mark.parametrize(
    ("cell", "edit"),
    [
        (LOOP, {"step(x, y)": "step(x[:HALF], y[:HALF]); 1 / (HALF - 2)"}),
        (LOOP, {"    return loss": "    return 1 / (HALF - 2)"}),
        (LOOP, {"shuffle=True": "shuffle=1 / (HALF - 2)"}),
    ],
)
def test_an_edit_runs_in_the_cell_in_a_function_and_before_the_cell(notebook, quick, cell, edit):
    notebook.run("HALF = 2")
    result = notebook.profile(cell).what_if(edit=edit)
    assert result.verdict == "failed"
    assert "The rerun with the change" in result.reason
    assert "ZeroDivisionError" in result.reason
    notebook.run(cell)


def test_a_measured_edit_is_its_own_code_to_keep(notebook, decisive):
    for _ in range(2):  # a definition that has been replaced is no second place
        notebook.run("def pause():\n    time.sleep(0.002)")
    result = notebook.profile(f"{LOOP}; pause()").what_if(edit={"time.sleep(0.002)": "pass"})
    assert result.label == "'time.sleep(0.002)' → 'pass'"
    assert (result.checked, result.code, result.run_again) == (True, "    pass", ("Cell 3",))


def test_a_bad_edit_is_an_error_and_one_that_cannot_run_is_refused(notebook, quick):
    notebook.run("def unused():\n    return 12345")
    run = notebook.profile(LOOP)
    for edit, words in [
        ("text", "must be a dict"),
        ({"step": "step"}, "must be a dict"),
        ({"no such text": "x"}, "is not in the cell"),
        ({"x, y": "y, x"}, r"in 2 places \(Cell 3, line 2; "),
        ({"step(x": "f(x", "p(x, y)": "p(y)"}, "overlap"),
        ({"step(x, y)": "step(x,"}, "Cell 3, line 2 is not valid"),
    ]:
        with pytest.raises(ValueError, match=words):
            run.what_if(edit=edit)
    result = run.what_if(edit={"return 12345": "return 0"})
    assert result.verdict == "refused"
    assert "does not run" in result.reason
