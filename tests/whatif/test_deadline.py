"""A click ends at its time limit or on Stop, whatever the cell does, and the limit suits the cell."""

from dataclasses import replace

import pytest
from fingerprints import traceless

from nbgpudiag.notebook.choices import build_choices
from nbgpudiag.record.model import Storage
from nbgpudiag.record.results import Experiment
from nbgpudiag.sandbox.deadline import Deadline, Unwatched
from nbgpudiag.sandbox.exceptions import OutOfTime, StoppedByUser
from nbgpudiag.whatif import experiment, time_limit

ENDLESS = {
    "kernel": "while HANG:\n    try: time.sleep(9)\n    except: pass",
    "process": "HANG and ctypes.CDLL(None).pthread_mutex_lock(LOCKED)",  # native code that takes no signal
}


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_a_deadline_keeps_time_for_cleaning_up():
    clock = Clock()
    deadline = Deadline(10, Unwatched(), clock)
    deadline.reserve(1)
    clock.now = 8.9
    deadline.check()
    clock.now = 9.0
    with pytest.raises(OutOfTime):
        deadline.check()


def test_stop_is_remembered():
    watcher = Unwatched()
    watcher.should_stop = iter([True, False]).__next__
    deadline = Deadline(10, watcher, Clock())
    for _ in range(2):
        with pytest.raises(StoppedByUser):
            deadline.check()


class TimeRunsOut(Unwatched):
    """Puts a fake clock past any limit, a few looks into the first rerun."""

    def __init__(self, clock):
        self.clock, self.looks = clock, 0

    def progress(self, text, share):
        self.is_rerunning = text.startswith("Round")

    def should_stop(self):
        self.looks += self.is_rerunning
        self.clock.now += 1e6 if self.looks > 10 else 0
        return False


@pytest.mark.slow
@pytest.mark.places("process", "kernel", extra=[])
def test_a_cell_that_never_ends_is_ended(notebook, quick, place, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(experiment, "Deadline", lambda seconds, watcher: Deadline(seconds, watcher, clock))
    run = notebook.loop("import ctypes; HANG = False; LOCKED = b'\\1' + bytes(63)", before=ENDLESS[place])
    run.watcher = TimeRunsOut(clock)
    result = traceless(notebook, ["undecided"], seconds=40, variables={"HANG": True})
    assert (result.speedup, result.seconds) == (None, 40)
    assert "The 40 s were up" in result.reason


def test_a_loop_that_swallows_every_error_is_measured(notebook, quick):
    cell = "for _ in range(EPOCHS):\n    for x, y in loader:\n        try: step(x, y)\n        except: continue"
    notebook.run("EPOCHS = 1")
    notebook.profile(cell)
    traceless(notebook, variables={"EPOCHS": 10**9})


def with_steps_of(record, seconds):
    spans = tuple(replace(span, start_s=0.0, seconds=seconds * span.steps) for span in record.spans)
    return replace(record, spans=spans)


def test_local_data_has_time_to_copy_a_large_file_or_is_disabled(notebook):
    run = notebook.loop()

    def local_data(file_bytes):
        run.record = replace(run.record, storage=Storage("/data", "/data", "NFS", True, largest_file_bytes=file_bytes))
        return next(offer for offer in run.offers() if offer.name == "Local data")

    assert local_data(10**9).seconds == local_data(1000).seconds + 100
    assert "a file of 20 GB" in local_data(20 * 2**30).refusal


def test_the_limit_grows_with_the_steps(notebook):
    run = notebook.loop()
    run.record = with_steps_of(run.record, seconds=0.001)
    usual_s = time_limit.for_what_if(run.record, run.start, 1)
    assert usual_s >= time_limit.CLICK_S
    assert all(offer.seconds % 5 == 0 for offer in run.offers() if not offer.refusal)
    run.record = with_steps_of(run.record, seconds=5.0)
    assert time_limit.for_what_if(run.record, run.start, 1) > usual_s
    assert time_limit.for_what_if(run.record, run.start, 1) >= 5 * 5 * 5  # two rounds, and the code to keep
    larger = next(offer for offer in run.offers() if offer.name == "Larger batch")
    assert larger.seconds > time_limit.for_what_if(run.record, run.start, 1)
    assert "Takes up to" in larger.caution


@pytest.mark.parametrize("seconds", [0, -1, "9", True, float("inf")])
def test_a_bad_limit_is_an_error(notebook, seconds):
    with pytest.raises(ValueError, match="seconds must be a number above 0"):
        notebook.loop().what_if(seconds=seconds)


def test_an_undecided_result_gets_a_button_that_measures_longer(notebook):
    run = notebook.loop()
    assert "Measure longer" not in [choice.name for choice in build_choices(run)]
    run.experiments.append(Experiment({"batch_size": 8}, "undecided", 1.59, 0.87, 2.9, label="batch", seconds=25))
    button = build_choices(run)[-1]
    assert (button.name, button.action.keywords) == ("Measure longer", {"seconds": 75, "batch_size": 8})
    assert "undecided, 1.6× (0.9–2.9)" in run.to_markdown()
