"""The kernel's handle on one click's reruns: it makes the copy, finds them a process, and cleans up."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.record.model import Record
from nbgpudiag.record.units import size
from nbgpudiag.sandbox import parking, plan, scripts, signals
from nbgpudiag.sandbox.copying.copy import Copy
from nbgpudiag.sandbox.copying.file_format import Manifest
from nbgpudiag.sandbox.copying.imports import modules_to_import
from nbgpudiag.sandbox.deadline import Deadline
from nbgpudiag.sandbox.effects import compiler_caches, open_files
from nbgpudiag.sandbox.effects.file_overlay import FileView
from nbgpudiag.sandbox.effects.scope import Scope
from nbgpudiag.sandbox.exceptions import Crashed, NeedsKernel, NeedsNetwork, NoRoom, Refused
from nbgpudiag.sandbox.in_kernel import InKernel
from nbgpudiag.sandbox.parking import Parking
from nbgpudiag.sandbox.pinning import root_of
from nbgpudiag.sandbox.process import landlock
from nbgpudiag.sandbox.process.child import Child, CudaDidNotStart
from nbgpudiag.sandbox.process.main import LaunchOptions
from nbgpudiag.sandbox.rerun import Rerun
from nbgpudiag.sandbox.scratch import Scratch
from nbgpudiag.sandbox.state.cell_start import CellStart
from nbgpudiag.sandbox.state.process_state import has_compiled_code

T = TypeVar("T")
CLEANUP_S = 0.6  # of the time limit, for killing the process and removing its files
FREED_BYTES_PER_S = 1.5 * 2**30  # the system takes a copy's memory back at least this fast
RETURN_BYTES_PER_S = 2**30  # parked tensors come back at least this fast
WORTH_PARKING = 0.01  # of the GPU's memory; freeing less will not help a rerun that ran out
HTTPS_PORT = 443  # allowed along with any other, as redirects lead there
NO_CELL = "This run has no cell to rerun: it was loaded, or came from profile(). Put %%gpudiag above the cell."
UNCONFINED = "This system has no Landlock, so writes by native code that nbgpudiag does not know are not blocked."


def obstacle(start: CellStart | None) -> str | None:
    """Why the cell cannot be rerun at all, as far as that is known without trying."""
    return start.obstacle() if start else NO_CELL


class Sandbox:
    """A `with` block within which `run` may be called. An interrupt arrives once everything is cleaned up.

    `values` are copied along with the variables, and so are the `spare` ones if that is possible. `growth` is how many
    times larger the activations may get, and `workers` whether a rerun may start workers that the run did not have.
    """

    def __init__(
        self,
        record: Record,
        start: CellStart | None,
        deadline: Deadline,
        *,
        values: dict[str, Any] | None = None,
        spare: dict[str, Any] | None = None,
        growth: float = 1.0,
        workers: bool = False,
    ) -> None:
        if Recorder.active() or Scope.current:
            raise Refused("A cell is being measured or rerun right now. Call this from a cell of its own.")
        if reason := obstacle(start):
            raise Refused(reason)
        assert start
        self.start = start
        self.deadline = deadline
        self._record = record
        self._values = values or {}
        self._spare = spare or {}
        self._gpu = plan.gpu_of(record)
        self._has_workers = workers or any(loader.num_workers for loader in record.loaders)
        self._should_park = plan.must_park(record, start, growth) and not parking.obstacle()
        self._parked_bytes = 0
        self._unset: set[str] = set()
        self._blocked: str | None = None
        self._held_signals: list[int] = []
        self._exits = ExitStack()
        self._runner_exits = ExitStack()
        self._runner: Child | InKernel | None = None
        freeing_s = start.data_bytes / FREED_BYTES_PER_S
        deadline.reserve(min(CLEANUP_S + freeing_s, deadline.seconds / 2))

    def __enter__(self) -> Sandbox:
        with ExitStack() as stack:
            stack.enter_context(signals.held([signal.SIGINT], self._on_interrupt))
            self.scratch = Scratch.make(self._record.machine.local_folder)
            stack.callback(self.scratch.remove)
            stack.callback(self._end_runner)
            self._exits = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._exits.close()
        finally:
            for number in self._held_signals:
                signal.raise_signal(number)
        if self.deadline.interrupted and kind is not KeyboardInterrupt:
            raise KeyboardInterrupt

    def _on_interrupt(self, _: int) -> None:
        self.deadline.interrupted = True

    def _on_other_signal(self, number: int) -> None:
        """Its handler might save the model, so the reruns end, and it runs once the tensors are back."""
        self._held_signals.append(number)
        self.deadline.stopped = True

    def variables_read(self) -> set[str]:
        """The names of `values` that the cell's code can read, or that a script under its `%run` assigns."""
        self.prepare()
        sources = scripts.scripts_of(self.start.cell.source).values()
        read = {name for name in self._values if root_of(name) in self._copy.read}
        return read | {name for name in self._values if any(scripts.assignments_in(source, name) for source in sources)}

    def prepare(self) -> None:
        """Make the copy and start its process, which the first `run` would do otherwise."""
        self._with_runner(lambda: None)

    def run(self, task: Callable[[Rerun], T], view: FileView, *, adapts: bool = True) -> T:
        """Call `task`, which must be picklable, with a fresh copy.

        Unless it `adapts`, a task that needs the network or the kernel is refused, and not given them.
        Raises Refused, Crashed, StoppedByUser or OutOfTime.
        """

        def attempt() -> T:
            assert self._runner
            answer = self._runner.run(task, view)
            self._blocked = self._blocked or answer.blocked
            return answer.value

        return self._with_runner(attempt, adapts=adapts)

    def _with_runner(self, action: Callable[[], T], *, adapts: bool = True) -> T:
        """Start again, as often as the rerun turns out to need something more."""
        while True:
            self.deadline.check()
            try:
                if self._runner is None:
                    self._end_runner()  # what a start that failed has left
                    self._start_runner()
                return action()
            except NoRoom:
                if not self.make_room():
                    raise
            except (NeedsKernel, NeedsNetwork, Crashed) as error:
                self._end_runner()
                if not adapts or not self._learn_from(error):
                    raise

    def _learn_from(self, error: Exception) -> bool:
        """Note what the rerun needs. Returns whether trying again may help."""
        needs = self.start.needs
        if isinstance(error, NeedsNetwork):
            is_new = error.port not in needs.ports
            needs.ports |= {error.port, HTTPS_PORT}
            return is_new
        if isinstance(error, NeedsKernel):
            is_new = not self.in_kernel or error.uncopyable not in {None, *needs.uncopyable}
            needs.kernel = needs.kernel or str(error)
            if error.uncopyable:
                needs.uncopyable.add(error.uncopyable)
            return is_new
        if not isinstance(error, CudaDidNotStart):
            return False
        if "out of memory" in str(error) and not self._should_park:
            self._should_park = True
        elif plan.is_confined() and not needs.cuda_first:
            needs.cuda_first = True
        else:
            needs.kernel = f"A second process cannot use the GPU ({error})"
        return True

    @property
    def in_kernel(self) -> bool:
        return plan.kernel_reason(self._record, self.start) is not None

    def _start_runner(self) -> None:
        reason = plan.kernel_reason(self._record, self.start)
        if reason and not self.deadline.watcher.allows_kernel():
            raise Refused(
                f"{reason}, so the cell can be rerun only inside the kernel, where it is less protected. "
                "To do that, use a button that says so."
            )
        began_s = self.deadline.elapsed_s
        status = self.deadline.status
        self.deadline.announce("Copying your variables")
        stack = self._runner_exits
        self._copy = Copy(self.start)
        stack.callback(self._copy.close)
        self._parking = None if self._gpu is None else Parking(self._copy, self._gpu)
        self._signal_holds = stack.enter_context(ExitStack())
        if self._parking:
            stack.callback(self._parking.bring_back)  # after the runner has ended, and given its memory back
            torch.cuda.empty_cache()
        try:
            self._runner = self._start_in_kernel() if reason else self._start_child()
        finally:
            self.start.needs.startup_s = max(self.start.needs.startup_s, self.deadline.elapsed_s - began_s)
        self.deadline.announce(status)

    def _write_copy(self, in_kernel: bool) -> Manifest:
        write = partial(
            self._copy.write, to_host=not self._record.on_gpu, in_kernel=in_kernel, check=self.deadline.check
        )
        try:
            manifest = write(self._spare | self._values)
        except Refused:
            if not self._spare:
                raise
            self._spare = {}
            manifest = write(self._values)
        if self._should_park:
            self._park()
        return manifest

    def _start_in_kernel(self) -> InKernel:
        manifest = self._write_copy(in_kernel=True)
        runner = InKernel(self.start.cell, self._copy, manifest, self.scratch, self.deadline)
        self._runner_exits.callback(runner.close)
        return runner

    def _start_child(self) -> Child:
        namespace = self.start.cell.namespace
        environment = {name: value for name, value in _environment(self._record).items() if name not in self._unset}
        child = Child(self._launch(), self._copy.file, environment, self.deadline)
        self._runner_exits.callback(child.close)
        manifest = self._write_copy(in_kernel=False)
        self.deadline.announce("Starting a process for the reruns")
        compiles = has_compiled_code() or "triton" in self._copy.packages
        child.prepare(manifest, modules_to_import(namespace, self._copy.packages), compiles)
        return child

    def _launch(self) -> LaunchOptions:
        writable = self.scratch.roots
        if self._has_workers or not _has_data_in_shared_memory():
            writable.append("/dev/shm")
        return LaunchOptions(
            scratch=self.scratch,
            landlock_version=landlock.version(),
            writable=writable,
            ports=self.start.needs.ports,
            gpu=self._gpu,
            current_gpu=0 if self._gpu is None else torch.cuda.current_device(),
            cuda_first=self.start.needs.cuda_first,
            modules=modules_to_import(self.start.cell.namespace),
            open_files=open_files.readers(),
            caches=compiler_caches.folders(),
        )

    def _park(self) -> None:
        assert self._parking
        self._signal_holds.enter_context(signals.held(signals.handled_in_python(), self._on_other_signal))
        self._parking.park(self.deadline.check)
        self.deadline.reserve(max(0, self._parking.size_bytes - self._parked_bytes) / RETURN_BYTES_PER_S)
        self._parked_bytes = self._parking.size_bytes

    def make_room(self) -> bool:
        """After the GPU ran out of memory: park the kernel's tensors. Returns whether trying again may help."""
        if self._gpu is None or self._runner is None or self._should_park:
            return False
        _, total_bytes = torch.cuda.mem_get_info(self._gpu)
        if torch.cuda.memory_allocated(self._gpu) < WORTH_PARKING * total_bytes:
            return False
        self._should_park = True
        self._park()
        return True

    def restart(self) -> None:
        """Give the next rerun a new process, as after a CUDA error, which spoils the old one's context."""
        self._end_runner()

    def start_without(self, variables: set[str]) -> None:
        """Give the next rerun a process that started without these environment variables, and with all others."""
        if variables != self._unset:
            self._unset = variables
            self.restart()

    def _end_runner(self) -> None:
        self._runner = None
        self._runner_exits.close()

    def notes(self) -> list[str]:
        """What the user should know about how the reruns were made."""
        notes = []
        if reason := plan.kernel_reason(self._record, self.start):
            notes.append(f"{reason}, so the cell was rerun inside the kernel, where it is less protected.")
        elif not plan.is_confined():
            notes.append(UNCONFINED)
        elif self.start.needs.cuda_first:
            notes.append("CUDA would not start under confinement, so the rerun's process was confined after that.")
        if self._parked_bytes:
            notes.append(f"{size(self._parked_bytes)} of your tensors waited on the host meanwhile, and are back.")
        if self._blocked:
            notes.append(f"Blocked in the background: {self._blocked.partition('. ')[0].rstrip('.')}.")
        for name in self.start.rebound_values():
            notes.append(f"`{name}` has been rebound since the run; the rerun used the value that the run had.")
        return notes


def _has_data_in_shared_memory() -> bool:
    """People stage data sets in /dev/shm. Libraries leave only their locks and batches there."""
    for path in Path("/dev/shm").glob("*"):
        is_a_librarys = path.name.startswith(("sem.", "torch_", "cuda", "nccl-", "__KMP"))
        if not is_a_librarys and os.access(path, os.W_OK):
            return True
    return False


def _environment(record: Record) -> dict[str, str]:
    """CUDA_VISIBLE_DEVICES may have changed since the kernel read it, so the GPUs are named by their UUIDs."""
    environment = {**os.environ, "MPLBACKEND": "agg"}
    environment["PYTHON_COLORS"] = "0"  # a crash's traceback is quoted in the report
    if record.on_gpu and not any(card.mig for card in record.cards):
        gpus = range(torch.cuda.device_count())
        uuids = [getattr(torch.cuda.get_device_properties(index), "uuid", None) for index in gpus]
        if all(uuids) and not torch.version.hip:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(f"GPU-{uuid}" for uuid in uuids)
    return environment
