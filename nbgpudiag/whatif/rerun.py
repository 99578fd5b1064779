"""Running a cell again from where it started, and leaving no trace."""

from __future__ import annotations

import gc
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nbgpudiag.measure import machine
from nbgpudiag.measure.patches import Patches
from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.record.model import Record
from nbgpudiag.whatif.changes import Changes, Setup, apply
from nbgpudiag.whatif.containment import Containment
from nbgpudiag.whatif.interrupts import Interrupts
from nbgpudiag.whatif.loaders import Loaders
from nbgpudiag.whatif.overlay import View
from nbgpudiag.whatif.process import ProcessState
from nbgpudiag.whatif.progress import Refused
from nbgpudiag.whatif.scope import Breach, Scope, divert
from nbgpudiag.whatif.snapshot import Snapshot
from nbgpudiag.whatif.standins import StandIns
from nbgpudiag.whatif.start import Start
from nbgpudiag.whatif.threads import Offspring

__all__ = ["Refused", "Sandbox", "isolated_steps", "sandbox", "why_not"]

OnStep = Callable[[bool, int], None]


def why_not(start: Start | None) -> str | None:
    """Why the cell cannot be rerun at all, as far as that is known without trying."""
    if start is None:
        return "This run has no cell to rerun: it was loaded, or came from profile(). Put %%gpudiag above the cell."
    if start.outline is None:
        return f"The cell's starting state could not be kept ({start.fault}). Please report this as a bug."
    if names := start.moved()[0]:
        happened = "rebound" if names[0] in start.cell.namespace else "deleted"
        return (
            f"The cell needs {', '.join(f'`{name}`' for name in names)}, and `{names[0]}` has been {happened} since "
            "the run. Run the %%gpudiag cell again."
        )
    return None


@contextmanager
def sandbox(
    start: Start | None,
    should_stop: Callable[[], bool] = bool,
    variables: Any = None,
    to_host: bool = False,
) -> Iterator[Sandbox]:
    """Inside, the user's state is rewound to the cell's start; afterwards it is as before. May raise Refused."""
    if Recorder.active() or Scope.current:
        raise Refused("A cell is being measured or rerun right now. Call this from a cell of its own.")
    if reason := why_not(start):
        raise Refused(reason)
    assert start
    with Interrupts(should_stop) as interrupts:
        box = Sandbox(start, interrupts)
        try:
            box.open(variables or {}, to_host)
            yield box
        finally:
            box.close()


class Sandbox:
    def __init__(self, start: Start, interrupts: Interrupts) -> None:
        self.start, self._interrupts = start, interrupts
        self._namespace = start.cell.namespace
        self._process, self._present = ProcessState(), Snapshot(self._namespace)
        self._ready: Snapshot | None = None
        self.folder = tempfile.mkdtemp(prefix="nbgpudiag-")
        self.moved = start.moved()[1]  # plain values that the user has changed since
        self.hide_after: float | None = None
        self.after_first_step: list[Callable[[], None]] = []  # of the rerun under way
        self._frozen, self._clear = False, set[str]()
        self._reserved = torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0

    @property
    def snapshot(self) -> Snapshot:
        assert self._ready
        return self._ready

    def open(self, variables: dict[str, Any], to_host: bool) -> None:
        assert self.start.outline
        gc.collect()  # old garbage may have files to flush, and must not do that inside
        self.start.outline.rewind(self._present.keep, to_host)
        for name in self.start.created:
            self._namespace.pop(name, None)
        ready = Snapshot(self._namespace)
        ready.walk(self.start.code, variables, machine.describe().memory_free_bytes)
        self._ready, self._stand_ins = ready, StandIns(ready)
        if not gc.get_freeze_count():  # makes the collection after each rerun take milliseconds
            gc.freeze()
            self._frozen = True

    def close(self) -> None:
        def release() -> None:
            vars(self).pop("_stand_ins", None)
            self._ready = None
            if self._frozen:
                gc.unfreeze()
            shutil.rmtree(self.folder, ignore_errors=True)
            if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > self._reserved:
                torch.cuda.empty_cache()
            if torch.cuda.is_initialized():
                getattr(torch._C, "_host_emptyCache", bool)()  # the pinned batches

        ready = [lambda: self.snapshot.restore()] if self._ready else []
        self._interrupts.complete(*ready, self._present.restore, self._process.restore, release)

    def view(self, **fields: Any) -> View:
        return View(tempfile.mkdtemp(dir=self.folder), self.hide_after, **fields)

    def rerun(
        self,
        profiled: Record,
        changes: Changes,
        view: View,
        loaders: Loaders,
        on_step: OnStep,
        then: Callable[[], object] = bool,
    ) -> Record:
        """Run the cell until `on_step` halts it. `then` runs afterwards, still contained, unless the cell failed."""
        self._interrupts.check()
        containment, snapshot = Containment(view, self._namespace, self._clear), self.snapshot
        offspring: list[Offspring] = []
        with self.start.cell.quiet():
            try:
                containment.open()
                offspring.append(Offspring(containment, snapshot.foreign))
                self._stand_ins.install(containment, view.folder)
                self.start.seeds.restore()
                record = self._record(profiled, changes, containment, loaders, on_step, then)
            except Breach:
                record = Record(0.0, "failed")
            finally:
                # The rerun's objects must die while still contained: their finalizers may write files.
                self._interrupts.complete(
                    partial(self._process.restore, card=False),
                    loaders.stop_workers,
                    *(one.end_threads for one in offspring),
                    loaders.let_go,
                    partial(snapshot.restore, briefly="device" not in changes),
                    containment.renew,
                    gc.collect,
                    *(one.end_processes for one in offspring),
                    self._stand_ins.close,
                    containment.close,
                )
        refusal = containment.scope.refusal()
        shutil.rmtree(view.folder, ignore_errors=True)
        self._interrupts.check()
        if refusal:
            raise Refused(refusal)
        return record

    def _record(
        self,
        profiled: Record,
        changes: Changes,
        containment: Containment,
        loaders: Loaders,
        on_step: OnStep,
        then: Callable[[], object],
    ) -> Record:
        recorder = Recorder(on_step=on_step)
        try:
            with ExitStack() as stack:
                patches = stack.enter_context(Patches())

                def patch(owner: Any, name: str, instead: Callable[..., Any]) -> None:
                    patches.set(owner, name, divert(getattr(owner, name), instead))

                setup = Setup(profiled, stack, patch, self.snapshot.tensors(), loaders, self._namespace)
                apply(changes, setup)
                self.after_first_step = setup.after_first_step
                existing = [loader for _, loader in self.snapshot.loaders]
                loaders.install(containment.divert, containment.patches, existing)
                with recorder, self._interrupts.allowed():
                    self.start.cell.run(setup.pinned) if setup.pinned else self.start.cell.run()
            then()
        except KeyboardInterrupt:
            self._interrupts.arrived = True
        except BaseException as error:  # the user's own error, or an exit; Lightning turns an interrupt into one
            self._interrupts.arrived |= isinstance(error.__context__, KeyboardInterrupt)
            if not isinstance(error, SystemExit) or error.code:
                with suppress(Exception):
                    return replace(recorder.record, outcome="failed", error=f"{type(error).__name__}: {error}")
                return replace(recorder.record, outcome="failed", error=type(error).__name__)
        return recorder.record


def isolated_steps(start: Start | None, on_step: OnStep) -> Record:
    """One unchanged rerun, until `on_step` raises Halt."""
    with sandbox(start) as box:
        for hide_after in (None, box.start.time):  # it may resume from the run's own last checkpoint
            box.hide_after = hide_after
            view = box.view()
            record = box.rerun(Record(0.0), {}, view, Loaders(None), on_step)
            if record.steps.training:
                break
        return record
