"""Other people's jobs on a shared node: processes that keep a core busy, with pauses."""

import multiprocessing
import random
import time
from contextlib import contextmanager

BUSY_S = (0.5, 3.0)  # about as long as a workload, so that some runs see the load begin or end
PAUSE_S = (0.0, 0.5)


def _keep_a_core_busy(seed):
    chance = random.Random(seed)
    while True:
        until = time.monotonic() + chance.uniform(*BUSY_S)
        while time.monotonic() < until:
            pass
        time.sleep(chance.uniform(*PAUSE_S))


@contextmanager
def busy_neighbours(count):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=_keep_a_core_busy, args=(seed,), daemon=True) for seed in range(count)]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.join()
