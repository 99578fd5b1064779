"""Reading the training thread's stack from another thread must not let a garbage collection start."""

import gc
import sys

import pytest

from nbgpudiag.measure.sampling.data_files import FileFinder
from nbgpudiag.measure.sampling.deferred_ticks import DeferredTicks
from nbgpudiag.measure.sampling.lines import LineProfiler
from nbgpudiag.measure.timing.clock import SYSTEM_CLOCK
from nbgpudiag.measure.timing.phase_tracker import PhaseTracker


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="allocating a frame starts no collection there")
@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_is_off_while_frames_are_read_and_then_as_the_user_left_it(was_enabled, monkeypatch):
    seen = []
    monkeypatch.setattr(DeferredTicks, "observe", lambda *_: seen.append(gc.isenabled()))
    profiler = LineProfiler(PhaseTracker(SYSTEM_CLOCK), FileFinder(), note=print)
    if not was_enabled:
        gc.disable()
    try:
        profiler.glance()
        assert seen == [False]
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
