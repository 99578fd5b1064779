"""A run's record of which cell made it, in real kernels."""

import pytest

BODY = "total = 0\nfor n in range(3):\n    total += n\n"


def identify(kernel, cell, cell_id=None):
    """Run the cell, and return its record's id and line digests."""
    kernel.run(cell, cell_id=cell_id)
    return kernel.value("nbgpudiag.last_run().record.cell.id, nbgpudiag.last_run().record.cell.line_digests")


@pytest.mark.parametrize(
    "cell",
    [
        f"%%gpudiag\n{BODY}",
        f"%%gpudiag --no-panel\n{BODY}",
        "%%gpudiag\nawait asyncio.sleep(0)",
        "%%gpudiag\n1 / 0",
    ],
    ids=["panel", "no panel", "awaits", "fails"],
)
def test_the_record_has_the_front_ends_id(kernel, request, cell):
    sent = request.node.name
    cell_id, digests = identify(kernel, cell, sent)
    assert cell_id == sent
    assert len(digests) == len(cell.splitlines()) - 1


@pytest.mark.parametrize("sent", [None, "", 7], ids=["none", "empty", "not a string"])
def test_without_an_id_the_lines_still_identify_the_cell(kernel, sent):
    _, digests = identify(kernel, f"%%gpudiag\n{BODY}", "some-id")
    assert identify(kernel, f"%%gpudiag\n{BODY}", sent) == (None, digests)


def test_an_edit_changes_only_its_own_lines_digest(kernel):
    _, before = identify(kernel, f"%%gpudiag\n{BODY}")
    _, after = identify(kernel, f"%%gpudiag\n{BODY.replace('3', '4')}")
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True]


def test_options_blank_lines_and_indentation_do_not_count(kernel):
    respaced = BODY.replace("\n", "\n  \n").replace("    total", "  total")
    assert identify(kernel, f"%%gpudiag --steps 5\n\n{respaced}") == identify(kernel, f"%%gpudiag\n{BODY}")


def test_a_digest_is_the_same_in_every_process_and_release(kernel):
    _, digests = identify(kernel, "%%gpudiag\npass")
    assert digests == ("d74ff0ee",)  # SHA-256 of "pass"


def test_a_saved_run_keeps_the_identity(kernel):
    cell_id, digests = identify(kernel, f"%%gpudiag --save identity.json\n{BODY}", "saved")
    kernel.check("saved_cell = nbgpudiag.load('identity.json').record.cell")
    assert kernel.value("saved_cell.id, saved_cell.line_digests") == (cell_id, digests)
