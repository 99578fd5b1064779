"""Frozen layers that get the same inputs in every epoch: suspected from one graph, traced, and then confirmed."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.collectors.collector import Collector, add_overhead
from nbgpudiag.measure.data import batches, loader_internals
from nbgpudiag.measure.frozen.calls import Conclusion
from nbgpudiag.measure.frozen.generators import Generators
from nbgpudiag.measure.frozen.repeats import ENOUGH_REPEATS, DrawnRows, Repeats
from nbgpudiag.measure.frozen.tracer import FrozenTracer
from nbgpudiag.measure.frozen.weights import TrainedWeights
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.model import dynamo
from nbgpudiag.measure.steps.dispatch import RAISED
from nbgpudiag.record.model import Record
from nbgpudiag.runtime import cuda, function_modes, guard, module_tree, user_code

MAX_GRAPHS = 4  # that are searched for the trained weights: the losses of the first two steps
MIN_FROZEN_SHARE = 0.02  # of the weights. Less is a position table or an unused head; early convolutions have more
MAX_MODULES = 64  # that a step calls itself
MAX_DATA_SETS = 4  # whose samples are kept until it is known which one feeds the frozen layers
SETTLING_BATCHES = 4  # the check for unused batches comes first, since it needs the stack of modes to itself


class FrozenCollector(Collector):
    """Fills `Record.frozen`. It costs a loop with no frozen weights one walk through a few autograd graphs."""

    loss = "Frozen layers were not checked"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._is_done = not measurement.options.counts_operations
        self._called: dict[int, weakref.ref[Any]] = {}  # the outermost modules, since the last backward pass
        self._trained = TrainedWeights()
        self._graphs = 0
        self._is_probing = False
        self._has_given_up = False
        self._fetches = 0
        self._drawn = DrawnRows()
        self._repeats: dict[int, Repeats] = {}  # by the data set's id
        self._tracer: FrozenTracer | None = None
        self._found: Conclusion | None = None
        self._first_found: Conclusion | None = None  # with no loader, from the trace of the first epoch
        self._trace_at_step = 0  # with no loader, when the next trace is due
        self._has_loader = False
        self._cost_s = 0.0
        self._thread = get_ident()
        self._dynamo_log: dynamo.DynamoLog | None = None

    def start(self) -> None:
        if not self._is_done:
            self._dynamo_log = dynamo.DynamoLog()

    def inspect(self, subject: Any, frame: FrameType) -> None:
        if not self._is_done:
            guard.guarded(self._inspect, self._on_error)(subject, frame)

    def stop(self) -> None:
        self._is_done = True
        if self._tracer:
            self._tracer.close()

    def finish(self) -> None:
        tracer = self._tracer
        if self._has_given_up or self._found or not tracer or not _can_conclude(tracer):
            return
        found = tracer.conclude()
        if found and self._has_loader:
            self._found = found
        elif found:
            self._compare_tables(found)

    def after_fork(self) -> None:
        self.stop()

    def contribute(self, record: Record) -> Record:
        found = self._found
        tracer = self._tracer
        repeats = self._repeats.get(found.batch.source) if found else None
        if found and not self._has_loader:
            record = replace(record, frozen=found.work)
        elif found and repeats and not repeats.any_varies(found.leaves):
            record = replace(record, frozen=replace(found.work, samples_repeated=repeats.count))
        return add_overhead(record, self._cost_s + (tracer.cost_s if tracer else 0.0))

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if self._is_done:
                return None
            began = time.perf_counter()
            result = function(*args)
            self._cost_s += time.perf_counter() - began
            return result

        return guard.guarded(call, self._on_error)

    def _inspect(self, subject: Any, frame: FrameType) -> None:
        if self._graphs >= MAX_GRAPHS or self._tracer or self._first_found:
            return
        if isinstance(subject, torch.nn.Module):
            if len(self._called) < MAX_MODULES:
                model = module_tree.find_whole_model(subject, frame)
                self._called[id(model)] = weakref.ref(model)
            return
        self._graphs += 1
        modules = [module for reference in self._called.values() if (module := reference()) is not None]
        self._called.clear()
        if any(map(guard.is_compiled, modules)) or not self._trained.add_graph(subject):
            self._is_done = True
        elif not self._is_probing and self._trained.frozen_share(modules) >= MIN_FROZEN_SHARE:
            self._install_probes()

    def _install_probes(self) -> None:
        self._is_probing = True
        factory = self.measurement.probes.factory
        factory.wrap(torch.utils, "swap_tensors", self._stop_tracing)  # it refuses a tensor with a weak reference
        self._has_loader = self.measurement.loaders.any_seen()
        if not self._has_loader:
            self.measurement.between_steps.append(self._guarded(self._between_steps))
            return
        iterator = loader_internals.BASE_ITERATOR
        factory.wrap(iterator, loader_internals.NEXT_INDEX_METHOD, self._before_draw, self._guarded(self._drawn.add))
        factory.wrap(iterator, "__next__", self._before_fetch, self._guarded(self._after_fetch))

    # With a loader: one trace, and fingerprints of its samples

    def _before_draw(self, args: Any, _: Any) -> Any:
        return None if self._is_done else args[0]

    def _before_fetch(self, args: Any, _: Any) -> tuple[Any, bool] | None:
        """Returns the iterator, and whether the tracer was paused for it."""
        if get_ident() != self._thread:
            return None
        is_paused = self._tracer is not None and self._tracer.pause()
        return None if self._is_done else (args[0], is_paused)

    def _after_fetch(self, fetch: tuple[Any, bool], batch: Any) -> None:
        iterator, is_paused = fetch
        source = id(loader_internals.dataset_of(iterator))
        if batch is not RAISED:
            self._fetches += 1
            self._compare(iterator, source, batch)
        tracer = self._tracer
        if tracer is None:
            tracer = self._start_tracing() if self._is_settled() else None
        elif is_paused:
            tracer.resume()
        if tracer and not tracer.is_over:
            if batch is not RAISED:
                tracer.add_batch(batch, source)
        elif tracer and not self._found:
            if _can_conclude(tracer):
                self._found = self._conclude(tracer)
        elif self._found and batch is RAISED and self._found.versions.have_changed():  # checked after each pass
            self._give_up()

    def _compare(self, iterator: Any, source: int, batch: Any) -> None:
        rows = self._drawn.take(iterator)
        if source not in self._repeats and not self._found and len(self._repeats) < MAX_DATA_SETS:
            self._repeats[source] = Repeats()
        repeats = self._repeats.get(source)
        if repeats is None or repeats.count >= ENOUGH_REPEATS or (self._found and source != self._found.batch.source):
            return
        if rows is not None:
            repeats.add(rows, batch, loader_internals.stored_gpu_tensors(iterator))
        elif loader_internals.is_iterable(iterator):  # a stream can repeat only in the same order
            position = loader_internals.batch_just_fetched(iterator)
            repeats.add([(position, index) for index in range(batches.sample_count(batch))], batch, ())
        if self._found and repeats.count >= ENOUGH_REPEATS and self._found.versions.have_changed():
            self._give_up()

    def _is_settled(self) -> bool:
        check = self.measurement.dispatcher.unused_check
        return check.done or (self._fetches > SETTLING_BATCHES and not check.follower)

    # Without a loader: two traces, an epoch apart, that find the same unchanged tensors

    def _between_steps(self) -> None:
        steps = self.measurement.counter.steps
        tracer = self._tracer
        if self._found:
            if self._found.versions.have_changed():
                self._give_up()
        elif tracer is None:
            if steps >= self._trace_at_step and get_ident() == self._thread:
                self._start_tracing()
        elif _can_conclude(tracer) and (found := self._conclude(tracer)):
            self._compare_tables(found)
            self._trace_at_step += max(table.samples for table in found.tables) // found.batch.samples

    def _compare_tables(self, found: Conclusion) -> None:
        first = self._first_found
        if first is None:
            self._first_found = found
            return
        is_same = all(any(map(table.is_same, first.tables)) for table in found.tables)
        if is_same and found.work.parts == first.work.parts and not first.versions.have_changed():
            samples = max(table.samples for table in found.tables)
            self._found = found._replace(work=replace(found.work, table_samples=samples))
        else:
            self._give_up()

    # Tracing

    def _start_tracing(self) -> FrozenTracer | None:
        if function_modes.any_is_active():
            return None
        variables = user_code.variables_in_use(sys._getframe()).values()
        has_compiled = self._dynamo_log is not None and self._dynamo_log.new_compiles()
        if has_compiled or dynamo.may_be_inside_compiled_code() or any(map(guard.is_compiled, variables)):
            self._give_up()
            return None
        now = self.measurement.clock.now
        generators = Generators(variables)
        self._tracer = FrozenTracer(self._trained, generators, now, self._on_error, has_loader=self._has_loader)
        self._tracer.start()
        self._trace_at_step = self.measurement.counter.steps
        return self._tracer

    def _conclude(self, tracer: FrozenTracer) -> Conclusion | None:
        found = tracer.conclude()
        if not found:
            self._give_up()
        elif not self._has_loader:  # another trace follows
            tracer.close()
            self._cost_s += tracer.cost_s
            self._tracer = None
        return found

    def _stop_tracing(self, *_: Any) -> None:
        if self._tracer:
            self._tracer.close()

    def _give_up(self) -> None:
        self._has_given_up = True
        self._found = None
        self._repeats.clear()
        self.stop()

    def _on_error(self, error: Exception) -> None:
        self.note_failure(error)
        self._give_up()


def _can_conclude(tracer: FrozenTracer) -> bool:
    """Asking whether the GPU has reached an event would break a graph capture."""
    is_capturing = cuda.active_device() is not None and cuda.graph_capture_check()()
    return not is_capturing and tracer.can_conclude
