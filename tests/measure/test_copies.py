"""What the record says of each line that copies to the GPU."""

import pytest
import torch

import nbgpudiag


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("copy", "non_blocking"),
    [
        (lambda rows: rows.cuda(), False),
        (lambda rows: rows.to("cuda", non_blocking=False), False),
        (lambda rows: rows.cuda(non_blocking=True), True),
        (lambda rows: rows.to("cuda", torch.float32, True), True),
    ],
    ids=["default", "off", "by keyword", "by position"],
)
def test_a_copy_is_known_to_block_or_not(copy, non_blocking):
    model = torch.nn.Linear(4, 2).cuda()
    with nbgpudiag.profile() as session:
        for rows in torch.ones(40, 2, 4):
            model(copy(rows)).sum().backward()
    assert {call.non_blocking for call in session.run.record.calls if call.phase == "transfer"} == {non_blocking}
