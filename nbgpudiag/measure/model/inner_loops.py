"""Telling the loops within a step from the training loop, and describing those that repeat tensor operations."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from nbgpudiag.measure.model.call_tree import CallNode, CallTree
from nbgpudiag.record.model import Location, PythonLoop
from nbgpudiag.runtime import bytecode_loops, user_code

# Runs of a loop's body in a step. Fewer are the model's own structure: a few views, scales or output heads.
MIN_REPEATS = 8
MAX_LOOPS = 8  # bounds the record; further loops make the fewest operations
MAX_BACKWARD_SITES = 256  # bounds memory where code is made without end


class _Body(NamedTuple):
    """The call sites that lie directly in one loop."""

    loop: range
    sites: list[CallNode]


class InnerLoops:
    """A loop around a backward pass is a training loop. Any other is an inner loop."""

    def __init__(self) -> None:
        self._backward_sites: frozenset[tuple[CodeType, int]] = frozenset()  # replaced whole, as any thread reads it

    def note_backward(self, frame: FrameType) -> bool:
        """Learn the training loops from the stack that has started a backward pass. Returns whether any call is new."""
        known = self._backward_sites
        if len(known) < MAX_BACKWARD_SITES:
            self._backward_sites |= {(user.f_code, user.f_lasti) for user in user_code.user_frames(frame)}
        return len(self._backward_sites) > len(known)

    def is_in_one(self, leaf: FrameType | None) -> bool:
        """Whether a stack is inside an inner loop. False until a training loop is known."""
        if not self._backward_sites:
            return False
        return any(self._loop_at(user.f_code, user.f_lasti) for user in user_code.user_frames(leaf))

    def describe(self, tree: CallTree, batch_size: int, complete: bool) -> tuple[PythonLoop, ...]:
        """The inner loops that repeat operations in a step, those with the most first."""
        step = _subtrees(tree.roots.values())
        loops = [_describe(body, step, batch_size, complete) for body in self._repeating(tree.roots.values())]
        largest = sorted(filter(None, loops), key=lambda loop: -loop.operations)
        return tuple(largest[:MAX_LOOPS])

    def _loop_at(self, code: CodeType, offset: int) -> range | None:
        loop = bytecode_loops.innermost_loop(code, offset)
        if loop and any(owner is code and backward in loop for owner, backward in self._backward_sites):
            return None
        return loop

    def _repeating(self, siblings: Iterable[CallNode]) -> Iterator[_Body]:
        """Yield the outermost such loops. What they call is theirs, loops included."""
        bodies: dict[tuple[int, range | None], list[CallNode]] = defaultdict(list)
        for site in siblings:
            bodies[id(site.code), self._loop_at(site.code, site.offset)].append(site)
        for (_, loop), sites in bodies.items():
            if loop and _repeats_work(sites):
                yield _Body(loop, sites)
                continue
            for site in sites:
                yield from self._repeating(site.children.values())


def _repeats_work(sites: list[CallNode]) -> bool:
    """A loop over layers does not: it applies other weights each time, so its iterations cannot be joined."""
    frequent = [site for site in sites if site.runs >= MIN_REPEATS]
    is_over_layers = any(site.runs < MIN_REPEATS * len(site.layers) for site in frequent)
    return bool(frequent) and not is_over_layers


def _describe(body: _Body, step: list[CallNode], batch_size: int, complete: bool) -> PythonLoop | None:
    sites = _subtrees(body.sites)
    by_line = _operations_by_line(body.sites)
    busiest = max(body.sites, key=lambda site: (by_line[site.line], site.runs))
    location = user_code.location(busiest.line)
    if location is None:
        return None
    operations = sum(site.operations for site in sites)
    step_nodes = sum(site.graph_nodes for site in step)
    over_parameters = max(len(site.parameters) for site in sites) >= MIN_REPEATS
    return PythonLoop(
        location=location,
        lines=_own_lines(body, step),
        repeats=busiest.runs,
        operations=operations,
        gpu_operations=sum(site.gpu_operations for site in sites),
        mean_elements=sum(site.elements for site in sites) / operations,
        graph_share=sum(site.graph_nodes for site in sites) / max(1, step_nodes),
        follows_batch=False if over_parameters else _follows_batch(body, batch_size, complete),
        over_parameters=over_parameters,
        complete=complete,
    )


def _own_lines(body: _Body, step: list[CallNode]) -> tuple[Location, ...]:
    """The lines that work mostly for this loop, and those on which it turns."""
    in_loop = _operations_by_line(_subtrees(body.sites))
    in_step = _operations_by_line(step)
    lines = {line for line, operations in in_loop.items() if 2 * operations >= in_step[line]}
    code = body.sites[0].code
    lines.update((code.co_filename, number) for number in bytecode_loops.control_lines(code, body.loop))
    return tuple(filter(None, map(user_code.location, sorted(lines))))


def _follows_batch(body: _Body, batch_size: int, complete: bool) -> bool | None:
    """A loop over samples or pairs runs a multiple of the batch size, on tensors that have lost that dimension."""
    if batch_size < 2:
        return None
    sites = _subtrees(body.sites)
    on_whole_batch = sum(site.lengths[batch_size] for site in sites)
    keeps_batch = 2 * on_whole_batch > sum(site.operations for site in sites)
    runs = max(site.runs for site in body.sites)
    if keeps_batch:
        return None if runs == batch_size else False  # each sample against all others looks like this too
    unordered_pairs = batch_size * (batch_size - 1) // 2
    if complete and (runs % batch_size == 0 or runs == unordered_pairs):
        return True
    return None


def _subtrees(sites: Iterable[CallNode]) -> list[CallNode]:
    return [descendant for site in sites for descendant in site.subtree()]


def _operations_by_line(sites: Iterable[CallNode]) -> Counter[user_code.Line]:
    """The operations that each line made, itself or through the functions that it called."""
    counts: Counter[user_code.Line] = Counter()
    for site in sites:
        counts[site.line] += sum(descendant.operations for descendant in site.subtree())
    return counts
