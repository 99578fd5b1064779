"""A panel's what-if buttons: offering them, and carrying out their clicks in turn."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from nbgpudiag.errors import describe_error
from nbgpudiag.notebook import ipykernel_link
from nbgpudiag.notebook.choices import build_choices
from nbgpudiag.notebook.edit_offer import build_edit_offer, find_statement
from nbgpudiag.notebook.panel_outputs import PanelOutputs
from nbgpudiag.notebook.rerun_watcher import RerunWatcher
from nbgpudiag.notebook.stop_button import StopButton
from nbgpudiag.present.what_if_buttons import Choice
from nbgpudiag.run import Run
from nbgpudiag.sandbox.exceptions import Refused
from nbgpudiag.sandbox.plan import kernel_reason
from nbgpudiag.whatif.offers import invitation
from nbgpudiag.whatif.typed_edit import BlamedStatement

DOUBLE_CLICK_S = 1.0  # longer than a slow double click, and too short for reading a rerun's result


class _Click(NamedTuple):
    button_name: str
    sent_at: float | None  # by the browser's clock, if the message says
    was_warned: bool  # the button said that its rerun is less protected

    def repeats(self, earlier: _Click | None) -> bool:
        """Whether this is the second half of a double click.

        That half may be delivered only after the rerun, so the browser's clock decides, and not the kernel's.
        """
        if earlier is None or earlier.button_name != self.button_name:
            return False
        if not earlier.sent_at or not self.sent_at:
            return False
        return abs(self.sent_at - earlier.sent_at) < DOUBLE_CLICK_S


class RerunControls:
    """The what-if buttons of one panel. They carry out one click at a time, and `watcher` shows its progress.

    `on_result` is called when a rerun's experiment or trace has been stored.
    """

    def __init__(
        self,
        shell: Any,
        outputs: PanelOutputs,
        stop_button: StopButton,
        on_result: Callable[[], None],
    ) -> None:
        self._kernel = ipykernel_link.find_kernel(shell)
        self._outputs = outputs
        self._stop_button = stop_button
        self._run: Run | None = None
        self._statement: BlamedStatement | None = None  # that the edit box was filled with
        self._last_click: _Click | None = None
        self._waiting: list[_Click] = []  # oldest first
        self._current: _Click | None = None  # that is being carried out
        self._cell_listener: ipykernel_link.ShellListener | None = None  # while a click waits
        self._messages: list[str] = []  # what became of the clicks since the buttons were last idle
        self._lock = threading.RLock()  # a click may come on a subshell's thread; no forked worker takes this lock
        self._has_warned_of_kernel = False  # the buttons say that their reruns are less protected
        self.watcher = RerunWatcher(
            shell,
            outputs,
            stop_button,
            allows_kernel=self._allows_kernel,
            show_buttons=self._show_buttons,
            on_result=on_result,
        )

    def attach(self, run: Run) -> None:
        """Make the buttons act on `run`, and show the progress of its reruns in this panel."""
        self._run = run
        run.watcher = self.watcher

    def detach(self) -> None:
        """Stop showing any rerun, and let go of the run."""
        self.watcher.end_rerun()
        self._forget_waiting()
        self._run = None

    def offer(self) -> None:
        """Show the buttons that suit the run and its experiments so far."""
        run = self._run
        view = self._outputs.view
        if not run or not view:
            return
        try:
            buttons = build_choices(run)
            introduction = invitation(run.record, run.start) if run.start else ""
            self._statement = self._statement or find_statement(run)
            view.buttons.offer(buttons, introduction, self._click, build_edit_offer(run, self._statement))
            self._has_warned_of_kernel = run.start is not None and bool(kernel_reason(run.record, run.start))
        except Exception as error:
            view.show_message(f"What-ifs cannot be offered ({describe_error(error)}).")
        self._show_buttons()

    def add_message(self, message: str) -> None:
        """Show `message` below the buttons, after any earlier ones, as soon as no rerun is under way."""
        with self._lock:
            self._messages.append(message)
            self._show_state()

    def _show_buttons(self) -> None:
        with self._lock:
            if view := self._outputs.view:
                is_idle = self._current is None and not self._stop_button.is_armed
                view.buttons.set_states(enabled=is_idle, waiting=[click.button_name for click in self._waiting])

    def _show_state(self) -> None:
        """Show the messages, unless a progress bar is in their place, and the buttons' states."""
        if not self._stop_button.is_armed:
            waiting = [f"{click.button_name}: waiting for the cells that are running…" for click in self._waiting]
            lines = [line for line in [*self._messages, *waiting] if line]
            self._outputs.show_message("\n".join(lines))
        self._show_buttons()

    def _allows_kernel(self) -> bool:
        """A click may rerun the cell inside the kernel only if its button warned of that. A call from code may."""
        return self._current is None or self._current.was_warned

    def _click(self, choice: Choice) -> None:
        """Queue the rerun behind the cells and the clicks that are running or waiting."""
        click = _Click(choice.name, ipykernel_link.message_sent_at(self._kernel), self._has_warned_of_kernel)
        with self._lock:
            if any(click.button_name == other.button_name for other in self._waiting):
                return
            if not self._waiting and not self._current and not click.repeats(self._last_click):
                self._messages.clear()
            self._waiting.append(click)
            self._cell_listener = self._cell_listener or self.watcher.listen_for_cell(self._forget_waiting)
            self._show_state()  # also for a click that is ignored, since the browser has marked its button
            if click.repeats(self._last_click) or not choice.action:
                self._drop(click, "")
                return
            self._last_click = click
        on_dropped = partial(self._drop, click, f"{choice.name} did not run, because a cell ahead of it failed.")
        try:
            ipykernel_link.read_arrived(self._kernel)
            ipykernel_link.run_like_cell(partial(self._take_turn, click, choice.action), on_dropped)
        except Exception as error:
            self._drop(click, f"Buttons do not work with this kernel ({error}). Use nbgpudiag.last_run().what_if(…).")

    def _leave_queue(self, click: _Click) -> None:
        self._waiting = [other for other in self._waiting if other is not click]
        if not self._waiting and self._cell_listener:
            self._cell_listener.close()
            self._cell_listener = None

    def _drop(self, click: _Click, message: str) -> None:
        """Be done with a click, whether or not it ran, and say what became of it."""
        with self._lock:
            self._leave_queue(click)
            self.add_message(message)

    def _forget_waiting(self) -> None:
        """The panel is gone, so nobody would see these clicks' reruns or could stop them."""
        with self._lock:
            for click in self._waiting:
                self._leave_queue(click)

    def _take_turn(self, click: _Click, action: Callable[[], object]) -> None:
        """Carry out a click. An error is shown in the panel, as there is no cell for it to appear in."""
        if not self._run or click not in self._waiting:
            return
        name = click.button_name
        message = ""
        try:
            self._run.watcher = self.watcher  # another panel may show the same run
            with self._lock:
                self._current = click
                self.watcher.progress(f"{name}: starting…", 0.0)
                self._leave_queue(click)
                self._show_buttons()
            result = action()
            if isinstance(result, str):  # a button that reruns nothing says what it has done
                message = result
        except KeyboardInterrupt:
            message = f"{name} was interrupted."
        except Refused as refusal:
            message = str(refusal) if self._stop_button.pressed else f"{name} was refused. {refusal}"
        except Exception as error:
            message = f"{name} could not be run ({describe_error(error)})."
        finally:
            self.watcher.end_rerun()
            self._current = None
            self._drop(click, message)
            self.offer()
