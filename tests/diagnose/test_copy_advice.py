"""Advice on copies leaves out what is already on."""

from dataclasses import replace

import pytest
from recorded_runs import recorded

from nbgpudiag.diagnose.engine import diagnose


@pytest.mark.parametrize("non_blocking", [True, False, None])
def test_non_blocking_is_advised_unless_it_is_known_to_be_on(non_blocking):
    record = recorded("pageable_copies")
    calls = tuple(replace(call, non_blocking=non_blocking) for call in record.calls)
    first, *_ = diagnose(replace(record, calls=calls))
    assert "pin_memory=True" in first.command
    assert ("non_blocking" in first.command) == (not non_blocking)
