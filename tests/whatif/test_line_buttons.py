"""The buttons for findings on the user's own lines: safe edits, ceilings, and the reasons for neither."""

import builtins
import textwrap
from dataclasses import replace

import pytest
import torch

from nbgpudiag.record.model import LineSample, Location
from nbgpudiag.record.results import Finding
from nbgpudiag.record.totals import main_stage
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif import line_offers, offers, reuse
from nbgpudiag.whatif.line_offers import LineButtons
from nbgpudiag.whatif.proposals.buttons import NO_BUTTON

HOST, SYNC, LOOP = FindingKind.HOST_CODE, FindingKind.SYNC_STALL, FindingKind.PYTHON_LOOP


def blaming(run, kind, text, share=0.2):
    """The run's report, with one finding on the last line of its cell that holds the text."""
    name, source = list(run.start.cell.sources().items())[-1]
    number, line = [(number, line) for number, line in enumerate(source.split("\n"), 1) if text in line][-1]
    finding = Finding(kind, "", "", "", share, Location(name, number, line.strip()))
    return replace(run.report, findings=(finding,))


def button_for(run, kind, text):
    report = blaming(run, kind, text)
    return LineButtons(report, run.start).for_finding(report.findings[0]).button


def evaluating(notebook, body):
    cell = f"""
x, y = data[:4]
for i in range(24):
    step(x, y)
    if i % 4 == 0:
        model.eval()
        {body}
        model.train()
"""
    return notebook.profile(cell)


def edited(run, button):
    ((old, new),) = button.value.items()
    source = run.start.cell.source
    assert source.count(old) == 1
    return source.replace(old, new)


@pytest.mark.parametrize(
    ("kind", "each", "text", "new"),
    [
        (HOST, "torch.save(model.state_dict(), 'a.pt')", "save", "if (i + 1) % 10 == 0:\n        torch.save("),
        (HOST, "if i % 2 == 1:\n    print(loss)", "print", "if i % 12 == 1:\n        print(loss)"),
        (HOST, "if i % 2 == 1:\n    total = 0\n    print(loss)", "print", "if i % 12 == 1:\n            print(loss)"),
        (
            HOST,
            "table = torch.arange(size).sin()\nz = x.sum() * table",
            "arange",
            "table = torch.arange(size).sin()\nfor",
        ),
        (SYNC, "total += loss.item() * len(x)", "item", "total += loss.detach().double() * len(x)"),
        (SYNC, "torch.cuda.empty_cache()\nz = 1\ntorch.cuda.empty_cache()", "empty", "pass\n    z = 1\n    pass"),
    ],
)
def test_a_safe_edit_is_proposed_and_runs(notebook, kind, each, text, new):
    run = notebook.loop("size = 5", each, before="total = 0.0")
    source = edited(run, button_for(run, kind, text))
    assert new in source
    notebook.run(source)


def test_a_loop_without_a_counter_gets_one_with_a_new_name(notebook):
    run = notebook.profile("for x, y in loader:\n    print(step(x, y).shape)\n    print(len(x))")
    assert button_for(run, HOST, "print(step").useless
    source = edited(run, button_for(run, HOST, "print(len"))
    assert "for step_index, (x, y) in enumerate(loader):" in source
    notebook.run(source)


@pytest.mark.parametrize(
    ("kind", "each", "text", "statement"),
    [
        (HOST, "if loss < 9:\n    torch.save(loss, 'best.pt')", "save", "torch.save("),
        (HOST, "with open('a', 'w') as file:\n    print(1, file=file)", "print", "print(1"),
        (HOST, "rows = torch.randperm(size)", "randperm", "rows ="),
        (HOST, "table = torch.arange(i)", "arange", "table ="),
        (HOST, "table = torch.ones(size)\ntable[0] = i", "ones", "table ="),
        (HOST, "table = torch.ones(size)\ntable.view(-1).add_(1)", "ones", "table ="),
        (HOST, "norm = weight.norm()", "norm", "norm ="),
        (SYNC, "total += loss.item()\nshown = f'{total}'", "item", "total +="),
        (LOOP, "for row in x:\n    for one in row:\n        z = one * 2", "z =", "for row in x"),
    ],
)
def test_an_unsafe_edit_becomes_a_ceiling(notebook, kind, each, text, statement):
    run = notebook.loop("size, weight = 5, model[0].weight", each, before="total = 0.0")
    button = button_for(run, kind, text)
    assert button.name == "Ceiling"
    assert button.value.startswith(statement)


def test_a_line_in_a_while_loop_gets_the_ceiling_of_its_only_caller(notebook):
    run = notebook.profile("""
def descend(node):
    while node < 9:
        node += 1
for x, y in loader:
    step(x, y)
    rows = [descend(row) for row in range(4)]
""")
    assert button_for(run, SYNC, "node += 1").value.startswith("rows = ")


@pytest.mark.parametrize(("own_s", "name"), [(0.1, "Ceiling"), (0.01, NO_BUTTON)])
def test_many_small_lines_get_the_ceiling_of_their_caller_if_they_add_up(notebook, own_s, name):
    run = notebook.profile("def chores():\n    a = 1\n    b = 2\nfor x, y in loader:\n    step(x, y)\n    chores()")
    report = blaming(run, FindingKind.UNEXPLAINED, "a = 1")
    lines = {"a = 1": own_s, "b = 2": own_s, "step(": 1.0}
    places = {blaming(run, HOST, text).findings[0].location: seconds for text, seconds in lines.items()}
    samples = [LineSample(place, main_stage(run.record), "other", "", seconds) for place, seconds in places.items()]
    report = replace(report, record=replace(run.record, samples=tuple(samples)))
    button = LineButtons(report, run.start).for_finding(report.findings[0]).button
    assert button.name == name
    assert button.useless or button.value.strip() == "chores()"


def test_a_repeated_line_is_told_from_its_copy(notebook):
    run = notebook.loop(each="z = x.sum()\nw = 1\nz = x.sum()\nw = 2")
    assert button_for(run, HOST, "z =").value == "z = x.sum()\n    w = 2"


def test_anomaly_detection_is_turned_off(notebook):
    run = notebook.profile("with torch.autograd.detect_anomaly():\n    for x, y in loader: step(x, y)")
    assert "set_detect_anomaly(False):" in edited(run, button_for(run, FindingKind.DEBUG_MODE, "anomaly"))


@pytest.mark.parametrize(
    ("body", "new"),
    [
        ("with torch.no_grad(): scores = [model(x) for _ in range(8)]", "if i % 12 == 0:"),
        (
            "scores = [model(x) for _ in range(8)]\n        if scores[0].sum() > 1e9: break",
            "with torch.no_grad():\n        if i % 4",
        ),
    ],
)
def test_evaluation_is_made_rarer_unless_it_steers_the_training(notebook, monkeypatch, body, new):
    monkeypatch.setattr(line_offers, "evaluates_often", lambda record: True)
    monkeypatch.setattr(line_offers, "evaluation_share", lambda record: 0.5)
    run = evaluating(notebook, body)
    assert new in edited(run, button_for(run, FindingKind.EVALUATION, "scores ="))


@pytest.mark.parametrize(
    ("kind", "reason"), [(HOST, "cannot be left out"), (FindingKind.THROTTLED, "slows itself down")]
)
def test_a_finding_without_a_button_says_why(notebook, kind, reason):
    run = notebook.loop()
    first = offers.offers(blaming(run, kind, "step("), run.start)[0]
    assert first.primary
    assert reason in first.refusal


def test_a_failure_costs_only_these_buttons(notebook, monkeypatch):
    run = notebook.loop(each="z = x.sum()")
    monkeypatch.setattr(LineButtons, "for_finding", lambda *_: 1 / 0)
    assert "Larger batch" in [offer.name for offer in offers.offers(blaming(run, HOST, "z ="), run.start)]


def test_a_reused_result_follows_the_shape_and_keeps_the_backward_pass():
    results = reuse.Reuse()
    first, later = torch.ones(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    results.keep(first * 2, first)
    assert not results.has(torch.ones(2))
    reused = results.result(later)
    reused.sum().backward()
    assert reused.tolist() == [2, 2, 2]
    assert later.grad is not None


def test_the_first_round_of_a_loop_leaves_lists_their_length():
    filled = ["before"]
    for item in reuse.Reuse.first_round(iter("abc"), filled, None):
        filled.append(item)
    assert filled == ["before", "a", "a", "a"]


@pytest.mark.places("kernel")
def test_a_ceiling_is_measured_and_gives_no_code(notebook, decisive):
    setup = """
    def slowly(x):
        time.sleep(0.03)
        return x * 2
    """
    run = notebook.loop(textwrap.dedent(setup), "doubled = slowly(x)\nassert doubled.shape == x.shape")
    first = offers.offers(blaming(run, HOST, "doubled ="), run.start)[0]
    assert (first.name, first.primary) == ("Ceiling", True)
    experiment = run.what_if(**first.changes)
    assert experiment.speedup > 1
    assert "ceiling" in experiment.label
    assert (experiment.code, experiment.edits, experiment.same_results) == (None, (), None)
    assert not hasattr(builtins, reuse.NAME)


def test_a_ceiling_needs_a_statement_with_a_result(notebook):
    run = notebook.loop(each="del x")
    with pytest.raises(ValueError, match="needs an assignment"):
        run.what_if(ceiling="del x")


def test_a_rerun_of_an_edit_times_frequent_evaluation(notebook, decisive, monkeypatch):
    run = evaluating(notebook, "with torch.no_grad(): [(model(x), time.sleep(0.01)) for _ in range(8)]")
    assert FindingKind.EVALUATION in [finding.id for finding in run.findings]
    experiment = run.what_if(edit={"sleep(0.01)": "sleep(0)"})
    assert experiment.before.throughput < 4 * 4 / 0.06  # four steps of four samples for each evaluation of over 0.06 s
    assert experiment.code
