"""The code to keep is valid where it is pasted, and edits nothing that it has no evidence for."""

import pytest
from torch.utils.data import DataLoader

from nbgpudiag.record.model import Gpu, Loader, Location, Model, Record
from nbgpudiag.whatif.keep import Facts, code_to_keep

AUTOCAST = 'with torch.autocast("cuda", torch.bfloat16):\n'


@pytest.fixture(autouse=True)
def without_the_tests_own_files(monkeypatch):
    monkeypatch.setattr("nbgpudiag.whatif.source_edit._user_files", dict)


def kept(cell, changes, model_line=1):
    called_at = Location("Cell 1", model_line, cell.splitlines()[model_line - 1].strip())
    record = Record(
        1.0,
        loaders=(Loader("list", batch_size=16, num_workers=0, training=True),),
        cards=(Gpu(0, "GPU", capability=8.0),),
        model=Model("cuda:0", called_at=called_at),
    )
    return code_to_keep(Facts(record, (), {"Cell 1": cell}, cell), changes)


@pytest.mark.parametrize("unpacked", ["options", "config['loader']", "options if True else {}", "(options or {})"])
@pytest.mark.parametrize("options", [{"batch_size": 16}, {"batch_size": 16, "num_workers": 0}])
def test_a_keyword_is_not_repeated_beside_an_unpacked_mapping(unpacked, options):
    code, _ = kept(f"loader = DataLoader([0], shuffle=True, **{unpacked})", {"num_workers": 1})

    variables = {"DataLoader": DataLoader, "options": options, "config": {"loader": options}}
    exec(code, variables)
    assert (variables["loader"].num_workers, variables["loader"].batch_size) == (1, 16)


def test_a_loader_with_another_batch_size_is_not_taken_for_the_training_one():
    assert kept("preview = DataLoader(rows, batch_size=4)", {"num_workers": 2}) == (
        "DataLoader(..., num_workers=2)",
        None,
    )


@pytest.mark.parametrize("model_line", [2, 3])
def test_autocast_goes_around_all_of_a_statement_on_several_lines(model_line):
    cell = "for x in rows:\n    loss = criterion(\n        model(x, mask),  # logits\n    )\n    loss.backward()"

    code, place = kept(cell, {"amp": True}, model_line)

    assert code == AUTOCAST + "    loss = criterion(\n        model(x, mask),  # logits\n    )"
    assert place.line == 2


@pytest.mark.parametrize(
    "cell",
    ["for x in loader: model(x).backward()", "loss = model(x); loss.backward()", "if model(x) > 0:\n    pass"],
)
def test_autocast_is_a_sketch_where_the_line_cannot_simply_be_replaced(cell):
    code, _ = kept(cell, {"amp": True})

    assert "a sketch" in code
    compile(code, "pasted", "exec")
