"""Reading another thread's stack starts no garbage collection, and leaves the collector to the user."""

import gc
import sys
import threading
import weakref

import pytest

from nbgpudiag.measure.sampling.thread_frames import current_frames, without_collection
from nbgpudiag.runtime import user_code


@pytest.fixture(autouse=True)
def _the_thresholds_are_put_back():
    thresholds = gc.get_threshold()
    interval_s = sys.getswitchinterval()
    yield
    gc.enable()
    sys.setswitchinterval(interval_s)
    assert gc.get_threshold() == thresholds


def count_collections_while_allocating():
    before = sum(generation["collections"] for generation in gc.get_stats())
    lists = [[] for _ in range(20_000)]
    del lists
    return sum(generation["collections"] for generation in gc.get_stats()) - before


def test_no_collection_starts_during_a_read():
    assert without_collection(count_collections_while_allocating) == 0
    assert count_collections_while_allocating() > 0
    with pytest.raises(ValueError):
        without_collection(int, "no number")


@pytest.mark.parametrize(("switch", "is_enabled"), [(gc.enable, True), (gc.disable, False)], ids=["on", "off"])
def test_the_users_switch_within_the_pause_stands(switch, is_enabled):
    """An audit hook in Python can let the user's thread run there."""
    assert without_collection(gc.isenabled)
    without_collection(switch)
    assert gc.isenabled() == is_enabled


def test_a_pause_within_a_pause_does_not_end_it():
    def read_twice():
        without_collection(int)
        return count_collections_while_allocating()

    assert without_collection(read_twice) == 0


def test_a_stack_can_be_read_while_its_thread_switches_the_collector():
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
