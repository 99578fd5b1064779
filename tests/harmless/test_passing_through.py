"""Calls, warnings and errors that pass through our code come out as they would have without it."""

import _thread
import sys
import threading
import types
import warnings
import weakref
from collections import deque
from contextlib import contextmanager

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from nbgpudiag.measure.collectors import job_limits
from nbgpudiag.measure.data.unused_batches import UnusedBatchTracker
from nbgpudiag.measure.failure import describe_failure
from nbgpudiag.measure.memory.cell_variables import CellVariables
from nbgpudiag.measure.model import growth
from nbgpudiag.measure.model.operations import OperationCounter
from nbgpudiag.measure.recorder import Recorder

PATIENCE_S = 120  # only a failure takes this long


def fail(error):
    raise error


@contextmanager
def counting():
    counter = OperationCounter(lambda: False, fail)
    counter.start()
    try:
        yield
    finally:
        counter.finish()


@contextmanager
def following():
    tracker = UnusedBatchTracker(lambda: False, fail)
    tracker.follow(torch.ones(1))
    try:
        yield
    finally:
        tracker.finish()


def forgetful(x, scale=1, *, shift=0):
    if has_torch_function_unary(x):
        return handle_torch_function(forgetful, (x,), x)
    return x * scale + shift


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("mode", [counting, following])
@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_a_mode_passes_on_the_arguments_that_a_function_forgets(mode, kind):
    x = torch.ones(1).as_subclass(kind)
    plain = forgetful(x, 2, shift=3)
    with mode():
        assert forgetful(x, 2, shift=3) == plain


@pytest.mark.skipif("weight" not in functional.l1_loss.__code__.co_varnames, reason="this PyTorch has no such weights")
@pytest.mark.parametrize("mode", [counting, following])
def test_a_weighted_loss_keeps_its_weights(mode):
    with mode():
        loss = functional.l1_loss(torch.tensor([1.0, 9.0]), torch.zeros(2), weight=torch.tensor([1.0, 0.0]))
    assert loss == 1


def test_a_function_that_has_returned_holds_no_tensor_during_the_next_operation():
    references = []
    alive = []

    def summarize():
        temporary = torch.ones(3)
        references.append(weakref.ref(temporary))
        return temporary.sum()

    class Witness(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            alive.extend(reference() is not None for reference in references if func is torch.neg)
            return func(*args, **(kwargs or {}))

    with Witness(), counting():
        torch.neg(summarize())
    assert alive == [False]


def test_counting_calls_no_property_of_a_tensor():
    class Watched(torch.Tensor):
        shape = is_cuda = is_leaf = is_nested = property(fail)

    x = torch.ones(2).as_subclass(Watched)
    with counting():
        total = x + x
    assert total.tolist() == [2, 2]


def test_reading_a_cell_for_its_variables_repeats_no_warning(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("for _ in range(2):\n    warn('once')\n    look(frame())\nsuspect = lambda x: x is 1\n")
    variables = CellVariables(sys._getframe())
    namespace = {"warn": warnings.warn, "frame": sys._getframe, "look": lambda frame: variables.follow([frame])}
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        warnings.simplefilter("ignore", ResourceWarning)  # of earlier tests' garbage
        filters = list(warnings.filters)
        exec(compile(script.read_text(), str(script), "exec"), namespace)
        assert warnings.filters == filters
    assert [warning.category for warning in shown] == [SyntaxWarning, UserWarning]
    assert list(variables.filenames) == [str(script)]


def test_a_thread_without_python_code_can_warn(monkeypatch):
    ended = threading.Event()
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", lambda error: (errors.append(error.exc_value), ended.set()))
    with warnings.catch_warnings(), Recorder():
        warnings.simplefilter("always")
        warnings.showwarning = lambda *_: ended.set()
        _thread.start_new_thread(warnings.warn, ("from C",))
        assert ended.wait(PATIENCE_S)
    assert not errors


def test_an_error_from_a_frame_without_bytecode_is_described():
    outside_the_code = 10**6
    error = KeyError("label").with_traceback(types.TracebackType(None, sys._getframe(), outside_the_code, 1))
    assert describe_failure(error).type == "KeyError"


def test_a_queue_may_be_drained_by_another_thread_while_it_is_looked_at(monkeypatch):
    queue = deque([torch.ones(1)], maxlen=10)
    detector = growth.GrowthDetector()
    detector.find_growing(sys._getframe(), age_s=1.0)
    queue.append(torch.ones(1))
    monkeypatch.setattr(growth, "find_growing_line", lambda *_: queue.remove(queue[0]))
    assert [found.name for found in detector.find_growing(sys._getframe(), age_s=2.0)] == ["queue"]


def test_the_live_report_reads_no_other_thread_on_a_quiet_machine(monkeypatch):
    monkeypatch.setattr(job_limits.LimitsCollector, "_queued_s", lambda _: 0.0)
    monkeypatch.setattr(job_limits.thread_time, "other_threads_queued_s", lambda _: {"other": 0.0})
    with Recorder() as recorder:
        assert recorder.snapshot().machine.other_thread_queued_s is None
    assert recorder.record.machine.other_thread_queued_s == 0
