"""Reading another thread's stack starts no garbage collection, and leaves the collector to the user."""

import gc
import sys
import threading
import weakref

import pytest

from nbgpudiag.measure.sampling.thread_frames import current_frames, without_collection
from nbgpudiag.runtime import user_code


@pytest.fixture(autouse=True)
def _restore_the_collector():
    interval_s = sys.getswitchinterval()
    yield
    gc.enable()
    sys.setswitchinterval(interval_s)


@pytest.mark.parametrize("switch", [gc.enable, gc.disable], ids=["on", "off"])
def test_the_collector_is_off_during_a_read_and_then_as_the_user_left_it(switch):
    switch()
    was_enabled = gc.isenabled()
    assert without_collection(gc.isenabled) is False
    assert gc.isenabled() == was_enabled
    with pytest.raises(ValueError):
        without_collection(int, "no number")
    assert gc.isenabled() == was_enabled


def test_no_other_thread_sees_the_pause_or_has_its_own_undone():
    """A thread that cannot run in the pause cannot fork in it either."""
    done = threading.Event()
    reads = []
    trainer = threading.get_ident()

    def watch():
        while not done.is_set():
            reads.append(len(list(user_code.stack(current_frames()[trainer]))))

    sys.setswitchinterval(1e-5)
    watcher = threading.Thread(target=watch)
    watcher.start()
    wrong = 0
    try:
        while len(reads) < 200 and watcher.is_alive():
            gc.disable()
            wrong += any(gc.isenabled() for _ in range(20))
            gc.enable()
            wrong += not all(gc.isenabled() for _ in range(20))
    finally:
        done.set()
        watcher.join()
    assert len(reads) >= 200
    assert wrong == 0


def test_a_stack_that_was_read_keeps_no_variable_alive():
    class Batch:
        pass

    seen = []
    trainer = threading.get_ident()

    def watch():
        frames = user_code.stack(current_frames()[trainer])
        seen.extend(name for frame in frames for name in user_code.local_variables(frame))

    def step():
        batch = Batch()
        watcher = threading.Thread(target=watch)
        watcher.start()
        watcher.join()
        return weakref.ref(batch)

    gc.disable()
    assert step()() is None
    assert "batch" in seen
