"""Following a cell from one run to the next."""

import gc
import weakref

from made_up_steps import cell, make_run

from nbgpudiag.comparing.history import MAX_CELLS, MAX_RUNS, History
from nbgpudiag.record.model import Model


def add(history, identity, step_s=0.1, steps=20, **fields):
    return history.add(make_run([step_s] * steps, cell=identity, **fields).record, "A verdict")


def test_the_id_follows_a_rewritten_cell_and_parts_a_copy():
    history = History()
    assert add(history, cell("abcd", "one")).since_last is None
    assert add(history, cell("abcd", "copy")).since_last is None
    change, runs = add(history, cell("xyz", "one"), step_s=0.05)
    assert (change.verdict, change.baseline) == ("faster", "the last run")
    assert [(run.number, run.edited, run.verdict) for run in runs] == [(1, False, None), (2, True, "faster")]


def test_without_ids_the_most_alike_text_is_the_same_cell():
    history = History()
    add(history, cell("abcdef"), step_s=0.2)
    assert add(history, cell("uvwxyf"), step_s=0.1).since_last is None
    assert round(add(history, cell("abcdXf"), step_s=0.05).since_last.speedup) == 4


def test_loops_that_only_look_alike_and_train_other_models_are_other_cells():
    history = History()
    add(history, cell("abcdef"))
    assert add(history, cell("XYcdef"), model=Model("cpu", 5)).since_last is None
    assert add(history, cell("XYcdeZ"), model=Model("cpu", 7)).since_last


def test_a_run_without_steps_does_not_hide_the_one_before():
    history = History()
    add(history, cell("ab", "one"))
    assert add(history, cell("ax", "one"), steps=0, outcome="failed").since_last.verdict == "refused"
    change, runs = add(history, cell("ac", "one"), step_s=0.05)
    assert (change.verdict, change.baseline) == ("faster", "run 1")
    assert [run.outcome for run in runs] == ["finished", "failed", "finished"]


def test_the_history_is_bounded_and_keeps_no_record():
    history = History()
    for _ in range(MAX_RUNS + 3):
        runs = add(history, cell("a", "first"), steps=6).runs
    assert [run.number for run in runs] == list(range(4, MAX_RUNS + 4))
    for index in range(MAX_CELLS):
        add(history, cell("a", str(index)), steps=6)
    assert add(history, cell("a", "first")).since_last is None

    record = make_run([0.1] * 20, cell=cell("a", "last")).record
    kept = weakref.ref(record)
    history.add(record, "A verdict")
    del record
    gc.collect()
    assert kept() is None
