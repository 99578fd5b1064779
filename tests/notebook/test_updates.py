"""When the live panel is updated, on a clock that only the updates and their pauses move."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from nbgpudiag.notebook import updates
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Finding


@pytest.fixture
def follow(monkeypatch):
    def follow(cost_s, until_s):
        """Returns when the panel was drawn, and when a verdict was made. `cost_s` is given the update's number."""
        clock = SimpleNamespace(now=0.0, cpu=0.0)
        drawn = []
        diagnosed = []

        def draw(report, full):
            clock.cpu += cost_s(len(drawn))
            drawn.append(clock.now)

        def diagnose(record):
            diagnosed.append(clock.now)
            return [Finding("gpu-bound", "Healthy", "", "")]

        def pause(seconds):
            clock.now += seconds
            return clock.now < until_s

        monkeypatch.setattr(updates, "monotonic", lambda: clock.now)
        monkeypatch.setattr(updates, "thread_time", lambda: clock.cpu)
        monkeypatch.setattr(updates, "diagnose", diagnose)
        thread = updates.UpdateThread(SimpleNamespace(snapshot=lambda: Record(clock.now, "running")), draw, None)
        thread._pause = pause
        thread.run()
        return drawn, diagnosed

    return follow


def test_updates_keep_to_their_budget_in_a_long_run(follow):
    drawn, _ = follow(lambda _: 0.01, until_s=600)
    assert drawn[-1] - drawn[-2] == pytest.approx(0.01 / updates.BUDGET)


def test_one_costly_update_holds_up_neither_the_panel_nor_the_verdict(follow):
    drawn, diagnosed = follow(lambda number: 0.5 if number == 5 else 0.005, until_s=60)
    assert all(later <= 1.5 * earlier + 0.5 for earlier, later in pairwise(drawn))
    assert all(later <= 3 * earlier for earlier, later in pairwise(diagnosed))
    assert diagnosed[-1] > 20
