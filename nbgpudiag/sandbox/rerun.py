"""One rerun: a fresh copy of the cell's state, contained, in whichever process this is."""

from __future__ import annotations

import gc
import linecache
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import IO, Any, Generic, TypeVar

from nbgpudiag.distributed.distributed_recorder import DistributedRecorder
from nbgpudiag.record.model import Failure, Record
from nbgpudiag.runtime import halt, user_code
from nbgpudiag.runtime.patches import Patches
from nbgpudiag.sandbox import shell
from nbgpudiag.sandbox.copying.file_format import Manifest
from nbgpudiag.sandbox.copying.load import LoadedCopy, load
from nbgpudiag.sandbox.effects.children import Children, set_reusable_pool_aside
from nbgpudiag.sandbox.effects.containment import Containment
from nbgpudiag.sandbox.effects.file_overlay import FileView
from nbgpudiag.sandbox.effects.scope import RerunAborted, call_outside, divert
from nbgpudiag.sandbox.exceptions import NeedsKernel, Refused
from nbgpudiag.sandbox.placeholder import Placeholder, needs_kernel
from nbgpudiag.sandbox.state import process_state

T = TypeVar("T")
OnStep = Callable[[bool, int], None]
# How Python, C++, Rust and HDF5 report what the system's confinement has denied.
_DENIED = re.compile(r"Permission denied|PermissionError|os error 13|errno = 13|Couldn't connect", re.IGNORECASE)
# Characters of the error that are quoted around those words, enough for the path on either side.
_QUOTED_BEFORE = 300
_QUOTED_AFTER = 200


@dataclass(frozen=True)
class Answer(Generic[T]):
    """What a task returned. `blocked` describes what a background thread was prevented from doing."""

    value: T
    blocked: str | None


class Rerun:
    """What a task works with. Nothing in it is the user's own, apart from objects that have no copy."""

    def __init__(self, loaded: LoadedCopy, patches: Patches, runner: TaskRunner, afterwards: ExitStack) -> None:
        self.namespace = vars(loaded.context.main)
        self.values = loaded.values  # the copies of those that the sandbox was given
        self.tensors = loaded.context.tensors
        self.loaders = loaded.context.loaders  # the DataLoaders, each with its variable
        self.functions = loaded.context.functions
        self.patches = patches  # undone when the rerun ends
        self.failure: Failure | None = None  # the cell's error, once `run` has returned
        self.program = loaded.program  # the cell
        self.afterwards = afterwards  # closed once the copy has been freed
        self.in_kernel = runner.in_kernel
        self._runner = runner

    def replace(self, owner: Any, name: str, instead: Callable[..., Any]) -> None:
        """Until the rerun ends, its threads call `instead`."""
        self.patches.set(owner, name, divert(getattr(owner, name), instead))

    def run(self, on_step: OnStep, pinned: dict[str, Any] | None = None) -> Record:
        """Run the cell until it ends or `on_step` raises Halt. An error of the cell's is in the record."""
        runner = self._runner

        def after_step(training: bool, samples: int) -> None:
            runner.between_steps()
            on_step(training, samples)

        recorder = DistributedRecorder(on_step=after_step, counts_operations=False)
        try:
            with recorder:
                runner.manifest.settings.apply_random_state()
                try:
                    runner.containment.scope.is_running = True
                    runner.between_steps()
                    self.program.run(self.namespace, self.namespace, pinned or {})
                finally:
                    runner.containment.scope.is_running = False
        except RerunAborted:
            raise
        except BaseException as error:
            cause = error.error if isinstance(error, shell.ScriptFailed) else error
            if isinstance(cause, SystemExit) and not cause.code:
                return replace(recorder.record, outcome="finished", error=None, failure=None)
            self.failure = _whole_failure(cause)
            return replace(recorder.record, outcome="failed", error=text_of(self.failure), failure=self.failure)
        return recorder.record


def _whole_failure(error: BaseException) -> Failure:
    """Describe an error without cutting its message, since a worker's own error comes at the end of that."""
    message = ""
    with suppress(Exception):
        message = str(error)
    return Failure(type(error).__name__, message, location=user_code.raised_at(error))


def text_of(failure: Failure) -> str:
    """Return a failure as Python prints it, such as "ValueError: …"."""
    return f"{failure.type}: {failure.message}".removesuffix(": ")


class TaskRunner:
    """Runs tasks one after another, each on a fresh copy. `containment` must be open meanwhile.

    A runner inside the kernel is given `shared`, the objects that have no copy, and `between_steps`, which may raise
    to end the rerun.
    """

    def __init__(
        self,
        file: IO[bytes],
        manifest: Manifest,
        containment: Containment,
        *,
        shared: list[Any] | None = None,
        between_steps: Callable[[], None] = lambda: None,
    ) -> None:
        self.manifest = manifest
        self.containment = containment
        self.shared = shared or []
        self.in_kernel = shared is not None
        self.between_steps = between_steps
        self._file = file

    def adopt_sources(self) -> None:
        """Make the cells' lines known in this process, for reports, TorchScript and Triton."""
        for filename, (name, lines) in self.manifest.cells.items():
            linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
            user_code.name_cell(filename, name)

    def perform(self, task: Callable[[Rerun], T], view: FileView) -> Answer[T]:
        """Raises Refused if the rerun did something that cannot be contained."""
        scope = self.containment.scope
        call_outside(self.containment.overlay.reset, view)
        try:
            with ExitStack() as stack:
                value, failure = self._perform(task, stack)
        except (RerunAborted, Exception):
            halt.settle()
            if refusal := scope.take_refusal():
                raise refusal from None
            raise
        blocked = scope.take_blocked()
        refusal = scope.take_refusal()
        if failure and not refusal:
            # A library may have raised the background thread's refusal again, wrapped in an error of its own.
            is_caused_by_block = blocked is not None and str(blocked) in text_of(failure)
            refusal = blocked if is_caused_by_block else self._refusal_behind(failure)
        if refusal:
            raise refusal
        return Answer(value, str(blocked) if blocked else None)

    def _perform(self, task: Callable[[Rerun], T], stack: ExitStack) -> tuple[T, Failure | None]:
        """Return the task's result and the cell's error. What is entered first is undone last."""
        stack.enter_context(process_state.restored_afterwards())
        stack.enter_context(process_state.without_users_modules())
        patches = stack.enter_context(Patches())
        children = Children(self.containment.scope, patches, self.containment.for_new_process())
        if self.in_kernel:
            children.guard_kernels_threads()
        stack.callback(children.end_processes)
        stack.callback(set_reusable_pool_aside())
        afterwards = stack.enter_context(ExitStack())
        stack.callback(gc.collect)  # the copy's objects must die while contained: their finalizers may write files
        self.manifest.settings.apply()
        with self.containment.overlay.showing_new_files():  # the run may have written to a file that a variable maps
            loaded = load(self._file, self.manifest, self.shared, self.containment.redirected)
        stack.callback(_discard, loaded)
        loaded.libraries.install(stack)
        stack.callback(children.end_threads)
        own_patches = stack.enter_context(Patches())
        shell.attach(loaded.context.main, own_patches, self.manifest.uses_shell)
        rerun = Rerun(loaded, own_patches, self, afterwards)
        try:
            value = task(rerun)
        finally:
            halt.settle()
        return value, rerun.failure

    def _refusal_behind(self, failure: Failure) -> Refused | None:
        """Return the refusal behind an error of the cell's, if there is one. Native code tells it only in words."""
        error = text_of(failure)
        if Placeholder.__name__ in error and self.manifest.unshared:  # native code was handed one
            name, variable = next(iter(self.manifest.unshared.items()))
            return needs_kernel(variable, name)
        if "_OpNamespace" in error and not self.in_kernel:
            return NeedsKernel("The cell uses an operator that was registered in the kernel")
        denied = _DENIED.search(error)
        if self.in_kernel or denied is None:
            return None
        quoted_from = max(0, denied.start() - _QUOTED_BEFORE)
        detail = error[quoted_from : denied.end() + _QUOTED_AFTER].strip()
        return Refused(
            f"{failure.location or 'The cell'} writes or connects in a way that cannot be redirected, so the system "
            f"blocked it ({detail}). Nothing was changed. Move that line to another cell."
        )


def _discard(loaded: LoadedCopy) -> None:
    """Let go of a copy. One with a finalizer is emptied first: it may hold the same handle as its original."""
    context = loaded.context
    for file in context.files:
        with suppress(Exception):
            file.close()
    for value in context.finalizing:
        with suppress(AttributeError):
            object.__getattribute__(value, "__dict__").clear()
    for held in (
        vars(context.main),
        loaded.values,
        context.tensors,
        context.loaders,
        context.functions,
        context.finalizing,
        context.referents,
    ):
        held.clear()
    context.last_steps.clear()
