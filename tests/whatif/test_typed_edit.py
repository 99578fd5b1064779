"""The text of the panel's edit box: what it starts with, and the edit that is made of what the user types."""

import pytest

from nbgpudiag.record.model import Location, Record
from nbgpudiag.record.results import Finding
from nbgpudiag.whatif import changes
from nbgpudiag.whatif.keep import code_to_keep
from nbgpudiag.whatif.source_edit import Facts, Sources
from nbgpudiag.whatif.typed_edit import blamed_statement

LOOP = "for x in loader:\n    log(x)\n    step(x)\n    log(x)\n"
FUNCTION = "def step(x):\n    log(x)\n    return x\n"


def blaming(file, line, *cells, files=None):
    findings = [Finding("healthy", "", "", ""), Finding("host-code", "", "", "", location=Location(file, line, ""))]
    by_name = {f"Cell {number}": cell for number, cell in enumerate(cells, start=1)}
    return Sources(Facts(Record(1.0), findings, by_name, cells[-1], files=files or {}))


def edit_of(sources, typed):
    return changes.check({"edit": blamed_statement(sources).edit_to(typed, sources)})


def kept(sources, typed):
    (edit,) = code_to_keep(sources.facts, edit_of(sources, typed)).edits
    return edit


@pytest.mark.parametrize(
    ("file", "line"), [("Cell 2", 2), ("Cell 2", 4), ("Cell 1", 2), ("/code/train.py", 2), ("/code/other.py", 2)]
)
def test_only_the_blamed_one_of_equal_lines_is_edited(file, line):
    files = {"/code/train.py": FUNCTION.replace("step", "train"), "/code/other.py": FUNCTION.replace("step", "other")}
    sources = blaming(file, line, FUNCTION, LOOP, files=files)
    assert blamed_statement(sources).text == "log(x)"
    edit = kept(sources, "note(x)")
    assert (edit.location.file, edit.location.line, edit.old, edit.new) == (file, line, "    log(x)", "    note(x)")
    assert changes.label(sources.record, edit_of(sources, "note(x)")) == "'log(x)' → 'note(x)'"


@pytest.mark.parametrize(
    ("typed", "new"),
    [
        ("if x:\n    log(x)\n", "    if x:\n        log(x)"),
        ("\n        if x:\n            log(x)", "    if x:\n        log(x)"),
        ('log("""a\n b""")', '    log("""a\n b""")'),
        ("log('é<b>')", "    log('é<b>')"),
        (" \n", "    pass"),
        ("# log(x)", "    # log(x)\n    pass"),
    ],
)
def test_typed_text_gets_the_indentation_of_its_block(typed, new):
    sources = blaming("Cell 1", 2, LOOP)
    assert kept(sources, typed).apply(LOOP) == LOOP.replace("    log(x)", new, 1)


def test_a_line_may_be_added_to_the_statement():
    sources = blaming("Cell 1", 4, LOOP)
    assert kept(sources, "log(x)\nflush()").apply(LOOP) == f"{LOOP}    flush()\n"


def test_the_box_holds_a_whole_statement():
    cell = 'for x in loader:\n    log(\n        """a\n    b""",\n        x,\n    )\n'
    sources = blaming("Cell 1", 5, cell)
    statement = blamed_statement(sources)
    assert (statement.place, statement.text) == ("Cell 1, lines 2 to 6", 'log(\n    """a\n    b""",\n    x,\n)')
    assert kept(sources, statement.text.replace("x,", "x[0],")).apply(cell) == cell.replace("x,", "x[0],")
    assert blamed_statement(blaming("Cell 1", 1, LOOP)).text == LOOP.rstrip()


def test_the_label_shows_where_long_texts_differ():
    sources = blaming("Cell 1", 1, "running_total_of_the_losses += loss.item()")
    edit = edit_of(sources, "running_total_of_the_losses += loss.detach()")
    assert changes.label(sources.record, edit) == "'…loss.item()' → '…loss.detach()'"


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("log(x)", "unchanged"),
        ("log( x )  # quicker?\n", "unchanged"),
        ("\nlog(x)\nlog(x", "Line 3 of your edit is not valid Python: '\\(' was never closed"),
        ("if x:", "not valid Python: expected an indented block"),
        ("return", "Line 1 of your edit is not valid Python: 'return' outside function"),
    ],
)
def test_text_that_cannot_be_measured_is_explained(typed, message):
    with pytest.raises(ValueError, match=message):
        edit_of(blaming("Cell 1", 2, LOOP), typed)


def test_a_script_that_has_changed_since_is_not_edited():
    statement = blamed_statement(blaming("/train.py", 2, "run()", files={"/train.py": LOOP}))
    with pytest.raises(ValueError, match="has changed since"):
        statement.edit_to("pass", blaming("/train.py", 2, "run()", files={"/train.py": f"\n{LOOP}"}))


@pytest.mark.parametrize(("file", "line"), [("/library.py", 1), ("Cell 1", 9), ("Cell 1", 1)])
def test_there_is_no_box_without_a_statement_as_the_user_typed_it(file, line):
    assert blamed_statement(blaming(file, line, "get_ipython().system('ls')\n")) is None
