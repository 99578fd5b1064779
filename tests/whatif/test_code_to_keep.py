"""The code to keep replaces whole lines exactly, and edits nothing that it has no evidence for. Nothing is rerun."""

import ast

import pytest
from torch.utils.data import DataLoader

from nbgpudiag.record.model import Call, Gpu, Loader, Location, Model, Record, Span
from nbgpudiag.record.results import Edit
from nbgpudiag.whatif.editing.document import Document
from nbgpudiag.whatif.editing.history import History, Lines
from nbgpudiag.whatif.keep import code_to_keep
from nbgpudiag.whatif.source_edit import Facts

AUTOCAST = 'with torch.autocast("cuda", torch.bfloat16):'
LOOP = "for x in loader: step(x)"


def kept(cells, changes, line=1, capability=8.0, **facts):
    """The model is called, and the batch is copied, on that line of the last cell."""
    by_name = {f"Cell {number}": cell for number, cell in enumerate(cells, 1)}
    place = Location(f"Cell {len(cells)}", line, "")
    record = Record(
        1.0,
        loaders=(Loader("list", batch_size=16, num_workers=0, training=True),),
        cards=(Gpu(0, "GPU", capability=capability),),
        model=Model("cuda:0", called_at=place),
        calls=(Call(place, "transfer", "to", 1, 1.0, 0.0),),
    )
    return code_to_keep(Facts(record, (), by_name, cells[-1], **{"loader_names": ["loader"], **facts}), changes)


def pasted(source, result):
    assert result.sketch is None
    for edit in reversed(result.edits):
        assert f"\n{edit.old}\n" in f"\n{source}\n"
        source = edit.apply(source)
    ast.parse(source)
    return source


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("loader = DataLoader(rows, 16)", "loader = DataLoader(rows, 64, num_workers=2)"),
        (
            "loader = DataLoader(rows, batch_size=B, num_workers=W)",
            "loader = DataLoader(rows, batch_size=64, num_workers=2)",
        ),
        (
            "é = 'ü'; loader = DataLoader(é)  # 行",
            "é = 'ü'; loader = DataLoader(é, num_workers=2, batch_size=64)  # 行",
        ),
        ("loader = DataLoader((rows), (16))", "loader = DataLoader((rows), (64), num_workers=2)"),
        ("loader = DataLoader(r for r in s)", "loader = DataLoader((r for r in s), num_workers=2, batch_size=64)"),
        ("loader = DataLoader(*two, 1)", "loader = DataLoader(*two, 1, num_workers=2, batch_size=64)"),
        (
            "if big:\n\tloader = data.DataLoader(rows, 16,  # (a)\n\t\tshuffle=True)",
            "if big:\n\tloader = data.DataLoader(rows, 64,  # (a)\n\t\tshuffle=True, num_workers=2)",
        ),
        (
            "loader = DataLoader(\n    rows,\n    batch_size=16,  # (fits)\n)",
            "loader = DataLoader(\n    rows,\n    batch_size=64,  # (fits)\n    num_workers=2,\n)",
        ),
        (
            "def make():\n    return DataLoader(rows, 16)\nloader = make()",
            "def make():\n    return DataLoader(rows, 64, num_workers=2)\nloader = make()",
        ),
        (
            "loader = DataLoader(rows, 16)\nheld = DataLoader(others, 16, shuffle=True)",
            "loader = DataLoader(rows, 64, num_workers=2)\nheld = DataLoader(others, 16, shuffle=True)",
        ),
        (
            "loader = {'a': DataLoader(rows, 16, True), 'b': DataLoader(others, 16)}",
            "loader = {'a': DataLoader(rows, 64, True, num_workers=2), 'b': DataLoader(others, 16)}",
        ),
    ],
)
def test_a_loaders_call_gets_its_arguments(old, new):
    assert pasted(old, kept([old, LOOP], {"batch_size": 64, "num_workers": 2})) == new


@pytest.mark.parametrize(
    "unpacked", ["options", "config['loader']", "options if True else {}", "{}, **(options or {})"]
)
@pytest.mark.parametrize("options", [{"batch_size": 16}, {"batch_size": 16, "num_workers": 0}])
def test_a_keyword_is_not_repeated_beside_an_unpacked_mapping(unpacked, options):
    cell = f"loader = DataLoader([0], shuffle=True, **{unpacked})"

    variables = {"DataLoader": DataLoader, "options": options, "config": {"loader": options}}
    exec(pasted(cell, kept([cell, LOOP], {"num_workers": 1})), variables)
    assert (variables["loader"].num_workers, variables["loader"].batch_size) == (1, 16)


def test_arguments_that_need_workers_go_with_them():
    cell = "loader = DataLoader(prefetch_factor=4, dataset=(rows), persistent_workers=True, num_workers=2)"

    assert pasted(cell, kept([cell, LOOP], {"num_workers": 0})) == "loader = DataLoader( dataset=(rows), num_workers=0)"


@pytest.mark.parametrize("made_at", [None, Location("Cell 2", 1, "net.fit(X)")])
def test_a_loader_that_training_does_not_read_is_left_alone(made_at):
    result = kept(["preview = DataLoader(rows, 16, shuffle=True)", "net.fit(X)"], {"num_workers": 2}, made_at=made_at)

    assert result.edits == (Edit(None, "", "DataLoader(..., num_workers=2)"),)
    assert "library" in result.sketch


def test_a_loader_class_is_found_under_an_alias():
    cells = ["from torch.utils.data import DataLoader as Batches", "loader = Batches(rows, 16)", LOOP]
    assert pasted(cells[1], kept(cells, {"batch_size": 64})) == "loader = Batches(rows, 64)"


def test_of_a_cell_that_ran_twice_the_later_one_is_edited():
    cell = "loader = DataLoader(rows, 16)"

    assert kept([cell, cell, LOOP], {"num_workers": 2}).code_at.file == "Cell 2"


@pytest.mark.parametrize(
    ("old", "line", "new"),
    [
        (
            "for x in rows:\n    loss = criterion(\n        model(x),  # logits\n    )\n    loss.backward()",
            3,
            "for x in rows:\n    @\n"
            "        loss = criterion(\n            model(x),  # logits\n        )\n    loss.backward()",
        ),
        (
            "for x in rows:\n\tout = model(x)\n\n\t# é\n\tloss = f(out)\n\topt.zero_grad()\n\tloss.backward()",
            2,
            "for x in rows:\n\t@\n\t\tout = model(x)\n\n\t\t# é\n\t\tloss = f(out)\n"
            "\topt.zero_grad()\n\tloss.backward()",
        ),
        (
            "for x in rows: loss = model(x); loss.backward()",
            1,
            "for x in rows:\n    @\n        loss = model(x)\n    loss.backward()",
        ),
        (
            "with log:\n  opt.zero_grad(); out = model(x); loss = f(out); loss.backward()  # all",
            2,
            "with log:\n  opt.zero_grad()\n  @\n    out = model(x)\n    loss = f(out)\n  loss.backward()  # all",
        ),
        (
            "def loss_of(x):\n    z = encoder(x)\n    out = model(z, '''a\nb''')\n    return f(out)",
            3,
            "def loss_of(x):\n    @\n        z = encoder(x)\n        out = model(z, '''a\nb''')\n        return f(out)",
        ),
        (
            "for x in rows:\n    (loss(model(x), y) / 4).backward()  # all",
            2,
            "for x in rows:\n    @\n        step_loss = loss(model(x), y) / 4\n    (step_loss).backward()  # all",
        ),
        ("fabric.backward(model(x).sum())", 1, "@\n    step_loss = model(x).sum()\nfabric.backward(step_loss)"),
        ("from torch import nn\nloss = model(x)", 2, "from torch import nn\nimport torch\n@\n    loss = model(x)"),
    ],
)
def test_autocast_goes_around_the_forward_pass_and_the_loss(old, line, new):
    result = kept([old], {"amp": True}, line, models={"model", "encoder"})

    assert pasted(old, result) == new.replace("@", AUTOCAST)


@pytest.mark.parametrize(
    "cell",
    [
        "for x in loader: model(x).backward()",
        "if model(x) > 0:\n    pass",
        "model(x).backward(torch.ones(4))",
        "scaler.scale(model(x)).backward()",
        "model(x).backward()\nprint(step_loss)",
    ],
)
def test_autocast_is_a_sketch_where_the_forward_pass_has_no_statement_of_its_own(cell):
    result = kept([cell], {"amp": True})

    assert result.code_at is None
    assert "without the backward pass" in result.sketch


def test_float16_gets_a_scaler():
    cell = "for x in rows:\n    loss = model(x)\n    (loss / 4).backward()\n"
    cell += "    clip_grad_norm_(p, 1)\n    opt.step(); lr.step()"

    assert pasted(cell, kept([cell], {"amp": True}, 2, capability=7.5, optimizers={"opt"})).splitlines() == [
        'grad_scaler = torch.amp.GradScaler("cuda")',
        "for x in rows:",
        '    with torch.autocast("cuda", torch.float16):',
        "        loss = model(x)",
        "    grad_scaler.scale(loss / 4).backward()",
        "    grad_scaler.unscale_(opt)",
        "    clip_grad_norm_(p, 1)",
        "    grad_scaler.step(opt)",
        "    grad_scaler.update(); lr.step()",
    ]


@pytest.mark.parametrize("rest", ["", "loss.backward(); a.step(); b.step()", "loss.backward(); log(w.grad); a.step()"])
def test_float16_is_a_sketch_where_the_scalers_place_is_not_plain(rest):
    result = kept([f"loss = model(x)\n{rest}"], {"amp": True}, capability=7.5, optimizers={"a", "b"})

    assert "GradScaler" in result.sketch
    assert "scaler.update()" in result.code


def test_changes_to_one_line_become_one_edit():
    cell = "for x in DataLoader(rows): loss = model(x.to(device(0)), m.cuda(), k.to('cpu'), h.to(torch.half))"

    result = kept([cell], {"pin_memory": True, "amp": True, "tf32": True}, made_at=Location("Cell 1", 1, ""))

    assert len(result.edits) == 1
    assert pasted(cell, result).splitlines() == [
        'torch.set_float32_matmul_precision("high")',
        "for x in DataLoader(rows, pin_memory=True):",
        f"    {AUTOCAST}",
        "        loss = model(x.to(device(0), non_blocking=True), m.cuda(non_blocking=True), k.to('cpu'), "
        "h.to(torch.half))",
    ]


def test_a_flag_that_the_cell_sets_is_replaced():
    cell = "import torch\ntorch.backends.cudnn.benchmark = False  # off\ntrain()"

    assert pasted(cell, kept([cell], {"cudnn_benchmark": True})) == cell.replace("False", "True")


@pytest.mark.parametrize(
    ("cell", "line", "again"),
    [
        ("a = make(1)\nb = wrap(a)\nunused = wrap(a)\nloader = {'x': b}", 1, [1, 2, 4]),
        ("a = make(1)\nfor x in a: n += 1\ntrainer.fit(a)\nloader = a", 1, [1, 4]),
        ("rows = first()\nloader = make(rows)\nrows = second()", 2, [1, 2]),
        ("def inner():\n    return 1\ndef outer(): return inner()\nloader = outer()", 2, [4]),
        ("class Data:\n    def __init__(self):\n        self.a = 1\nloader = Data()", 3, [4]),
        ("class Data:\n    def read(self):\n        return 1\nloader = Data()", 3, []),
        ("import torch\ntorch.set_num_threads(1)\nloader = torch.make()", 2, [2]),
        ("loader = {}\nfor name in names:\n    loader[name] = make(name)", 3, [2]),
    ],
)
def test_only_what_leads_from_an_edit_to_the_cell_is_run_again(cell, line, again):
    history = History([Document("Cell 1", cell)], [])

    statements = history.to_run_again([Lines("Cell 1", line, line)], {"loader", "n", "trainer"}, whole_cells=False)

    assert [statement.node.lineno for statement in statements] == again


def test_only_trainings_blocking_copies_are_edited():
    cell = "loader = DataLoader(rows)\na = x.cuda()\nb = y.cuda(None, True)\nc = z.cuda()"
    kinds = {2: ("training", False), 3: ("training", True), 4: ("evaluation", False)}
    calls = [
        Call(Location("Cell 1", line, ""), "transfer", "cuda", 1, 1.0, 0.0, stage=stage, non_blocking=is_on)
        for line, (stage, is_on) in kinds.items()
    ]
    record = Record(
        1.0,
        spans=(Span("training", 0.0, 1.0),),
        loaders=(Loader("list", 16, 0, training=True),),
        model=Model("cuda:0"),
        calls=tuple(calls),
    )
    facts = Facts(record, (), {"Cell 1": cell}, cell, made_at=Location("Cell 1", 1, ""))
    result = code_to_keep(facts, {"pin_memory": True})
    assert [edit.location.line for edit in result.edits] == [1, 2]
