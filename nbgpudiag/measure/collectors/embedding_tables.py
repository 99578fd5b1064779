"""Large embedding tables: how few of their rows a step uses, and what their gradients cost. In the first steps only."""

from __future__ import annotations

import statistics
from collections import Counter
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from nbgpudiag.measure import autograd_graph
from nbgpudiag.measure.collectors.collector import Collector
from nbgpudiag.measure.data import batches
from nbgpudiag.measure.gradients import graph, tables
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.timing.timed_parts import TimedParts
from nbgpudiag.record.embeddings import EmbeddingTable, TableOptimizer
from nbgpudiag.record.model import DenseEmbeddings, Record
from nbgpudiag.runtime import checkpoints, module_tree, passive, user_code
from nbgpudiag.runtime.guard import guarded

MIN_ELEMENTS = 2_000_000  # in all tables together; a CPU updates fewer in about the time of a small model's step
MAX_USED_SHARE = 0.1  # of a table's rows; a sparse update costs several times as much for each row
STEPS = 4  # are looked at: the warm-up and the first steady ones, which are inspected in any case
MAX_PASSES = 16  # backward passes in those steps; an optimizer with a closure may make many
MAX_UPDATES = 16  # that are searched for the tables; a loop has few optimizers


class EmbeddingCollector(Collector):
    """Fills `Record.dense_embeddings`. Tables are known by the id of their weights."""

    loss = "Embedding tables were not examined"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._tables: dict[int, tables.Table] = {}
        self._searched: set[int] = set()  # the ids of modules
        self._used_whole: set[int] = set()
        self._lookups: dict[int, Counter[int]] = {}  # by step, and then by table
        self._timers: dict[int, TimedParts] = {}  # by step
        self._trained: dict[int, int] = {}  # the elements of all weights with a gradient
        self._optimizers: dict[int, TableOptimizer] = {}
        self._filenames: list[str] = []  # of the user's code that runs the loop
        self._passes = 0
        self._updates = 0
        self._largest = 0  # the id of the largest table in the result
        self._node_hooks: list[RemovableHandle] = []
        self._is_looking = True
        self._found: DenseEmbeddings | None = None
        self._guarded_inspect = guarded(self._inspect, self._on_error)

    def prepare(self) -> None:
        self.measurement.between_steps.append(guarded(self._between_steps, self._on_error))
        self.measurement.before_update.append(guarded(self._before_update, self._on_error))

    def inspect(self, subject: Any, frame: FrameType) -> None:
        if self._is_looking:
            self._guarded_inspect(subject, frame)

    def stop(self) -> None:
        self._is_looking = False
        self._remove_node_hooks()

    def finish(self) -> None:
        self._summarize()

    def after_fork(self) -> None:
        self.stop()

    def contribute(self, record: Record) -> Record:
        found = self._found and replace(self._found, optimizer=self._optimizers.get(self._largest))
        return replace(record, dense_embeddings=found)

    def _inspect(self, subject: Any, frame: FrameType) -> None:
        if not passive.is_a(subject, torch.nn.Module):
            self._filenames = _files_of_loop(frame)
            self._before_backward(subject)
        elif torch.is_grad_enabled() and self._passes < STEPS:
            self._search(user_code.local_variables(frame).get("self"), frame)  # as in Lightning's `training_step`
            self._search(subject, frame)

    def _search(self, model: Any, frame: FrameType) -> None:
        if passive.is_a(model, torch.nn.Module) and id(model) not in self._searched:
            self._searched.add(id(model))
            for key, table in tables.find_tables(model):
                if key not in self._tables:
                    self._tables[key] = table._replace(name=table.name or _variable_of(model, frame))

    def _before_backward(self, losses: Any) -> None:
        self._remove_node_hooks()
        self._passes += 1
        step = self.measurement.counter.steps
        if self._passes > MAX_PASSES or (len(self._lookups) == STEPS and step not in self._lookups):
            self._is_looking = False
            return
        candidates = [table for key, table in self._tables.items() if key not in self._used_whole]
        if sum(table.rows * table.width for table in candidates) < MIN_ELEMENTS:
            return
        users = graph.find_users(batches.tensors(losses))
        # A reentrant checkpoint hides its part of the graph, in which a table may be used whole.
        if users is None or any(type(node).__name__ == checkpoints.REENTRANT_NODE for node in users):
            self._used_whole.update(self._tables)
            return
        self._lookups.setdefault(step, Counter())
        for node, its_users in users.items():
            if autograd_graph.is_weight(node):
                self._see_weights(node, its_users, step)

    def _see_weights(self, node: Any, users: list[Any], step: int) -> None:
        key = id(node.variable)
        self._trained[key] = module_tree.count_elements([node.variable])
        table = self._tables.get(key)
        if table is None or key in self._used_whole:
            return
        self._add_lookups(key, step, tables.count_lookups(users, table))
        if key in self._used_whole:
            return
        for lookup in filter(tables.tells_rows_late, users):
            count_rows = guarded(partial(self._count_rows, key, step), self._on_error)
            self._node_hooks.append(lookup.register_prehook(count_rows))
        timer = self._timers.setdefault(step, TimedParts(table.gpu, self.measurement.clock.now))
        if timer.gpu == table.gpu:
            self._time_gradient(timer, users, node)

    def _add_lookups(self, key: int, step: int, lookups: int | None) -> None:
        if lookups is None or self._lookups[step][key] + lookups > MAX_USED_SHARE * self._tables[key].rows:
            self._used_whole.add(key)
        else:
            self._lookups[step][key] += lookups

    def _count_rows(self, key: int, step: int, gradients: tuple[torch.Tensor | None, ...]) -> None:
        elements = module_tree.count_elements([gradient for gradient in gradients if gradient is not None])
        self._add_lookups(key, step, elements // self._tables[key].width)

    def _time_gradient(self, timer: TimedParts, lookups: list[Any], accumulation: Any) -> None:
        """Autograd adds a gradient to the weights' own right after the last lookup has given its part."""

        def before_lookup(*_: Any) -> None:
            timer.start()

        def after_lookup(*_: Any) -> None:
            timer.stop()
            timer.start()

        def after_accumulation(*_: Any) -> None:
            timer.stop()

        for lookup in lookups:
            self._node_hooks.append(lookup.register_prehook(guarded(before_lookup, self._on_error)))
            self._node_hooks.append(lookup.register_hook(guarded(after_lookup, self._on_error)))
        self._node_hooks.append(accumulation.register_hook(guarded(after_accumulation, self._on_error)))

    def _remove_node_hooks(self) -> None:
        while self._node_hooks:
            self._node_hooks.pop().remove()

    def _before_update(self, frame: FrameType) -> None:
        """With accumulated gradients, the first update may come long after the steps that were looked at."""
        if not self._lookups or self._updates >= MAX_UPDATES:
            return
        self._updates += 1
        optimizer = user_code.local_variables(frame).get("self")
        if not passive.is_a(optimizer, torch.optim.Optimizer):
            return
        for key in self._tables.keys() - self._optimizers.keys() - self._used_whole:
            if described := tables.describe_optimizer(optimizer, key):
                self._optimizers[key] = described

    def _between_steps(self) -> None:
        self._remove_node_hooks()
        if len(self._lookups) == STEPS:
            self._is_looking = False
        if not self._is_looking:
            self._summarize()

    def _summarize(self) -> None:
        """Fill in the result, if the GPU has finished the steps that were timed. The first was a warm-up."""
        times = [timer.read() for timer in list(self._timers.values())[1:]]
        if not times or None in times:
            return
        self._timers.clear()
        lookups = {key: max(counts[key] for counts in self._lookups.values()) for key in self._tables}
        keys = [key for key in self._tables if lookups[key] and key not in self._used_whole]
        keys.sort(key=self._trained.__getitem__, reverse=True)
        if sum(self._trained[key] for key in keys) < MIN_ELEMENTS:
            return
        found = [(self._tables[key], lookups[key]) for key in keys]
        places = dict.fromkeys(tables.locate(table, self._filenames) for table, _ in found)
        self._largest = keys[0]
        self._found = DenseEmbeddings(
            tables=tuple(EmbeddingTable(table.name, table.rows, table.width, count) for table, count in found),
            trained_elements=sum(self._trained.values()),
            gradient_s=statistics.median(seconds or 0.0 for seconds in times),
            defined_at=tuple(place for place in places if place),
        )

    def _on_error(self, error: Exception) -> None:
        self._is_looking = False
        self._used_whole.update(self._tables)
        self.note_failure(error)


def _files_of_loop(frame: FrameType) -> list[str]:
    """Return the user's files on this stack, up to the cell or script, and without whatever runs that."""
    filenames = []
    for caller in user_code.user_frames(frame):
        filenames.append(caller.f_code.co_filename)
        if caller.f_code.co_name == "<module>":
            break
    return filenames


def _variable_of(module: torch.nn.Module, frame: FrameType) -> str:
    return next((name for name, value in user_code.variables_in_use(frame).items() if value is module), "")
