"""A panel's what-if buttons: offering them, and carrying out a click."""

from __future__ import annotations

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
        self._is_busy = False  # a click is waiting for its turn, or is being carried out
        self._is_rerunning_for_click = False
        self._has_warned_of_kernel = False  # the buttons say that their reruns are less protected
        self.watcher = RerunWatcher(
            shell,
            outputs,
            stop_button,
            allows_kernel=self._allows_kernel,
            restore_buttons=self._enable_unless_busy,
            on_result=on_result,
        )

    def attach(self, run: Run) -> None:
        """Make the buttons act on `run`, and show the progress of its reruns in this panel."""
        self._run = run
        run.watcher = self.watcher

    def detach(self) -> None:
        """Stop showing any rerun, and let go of the run."""
        self.watcher.end_rerun()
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
        self._enable_unless_busy()

    def release(self, message: str) -> None:
        """Accept clicks again, and show `message` below the buttons."""
        self._is_busy = False
        self._outputs.show_message(message)
        self._outputs.enable_buttons(True)

    def _enable_unless_busy(self) -> None:
        self._outputs.enable_buttons(not self._is_busy)

    def _allows_kernel(self) -> bool:
        """A click may rerun the cell inside the kernel only if its button warned of that. A call from code may."""
        return self._has_warned_of_kernel or not self._is_rerunning_for_click

    def _click(self, choice: Choice) -> None:
        """Queue the rerun behind the cells that are running or waiting."""
        click = _Click(choice.name, ipykernel_link.message_sent_at(self._kernel))
        if self._is_busy or click.repeats(self._last_click):
            return
        if not self._outputs.view or not choice.action:
            return
        self._is_busy = True
        self._last_click = click
        self._outputs.enable_buttons(False)
        self._outputs.show_message(f"{choice.name}: waiting for the cells that are running…")
        dropped = f"{choice.name} did not run, because a cell ahead of it failed."
        try:
            ipykernel_link.run_like_cell(partial(self._rerun, choice), on_dropped=partial(self.release, dropped))
        except Exception as error:
            self.release(f"Buttons do not work with this kernel ({error}). Use nbgpudiag.last_run().what_if(…).")

    def _rerun(self, choice: Choice) -> None:
        """Carry out a click. An error is shown in the panel, as there is no cell for it to appear in."""
        message = ""
        try:
            if self._run and choice.action:
                self._run.watcher = self.watcher  # another panel may show the same run
                self._stop_button.pressed = False
                self.watcher.progress(f"{choice.name}: starting…", 0.0)
                self._is_rerunning_for_click = True
                result = choice.action()
                if isinstance(result, str):  # a button that reruns nothing says what it has done
                    message = result
        except KeyboardInterrupt:
            message = f"{choice.name} was interrupted."
        except Refused as refusal:
            message = f"{choice.name} was refused. {refusal}"
        except Exception as error:
            message = f"{choice.name} could not be run ({describe_error(error)})."
        finally:
            self._is_rerunning_for_click = False
            self.watcher.end_rerun()
            self.release(message)
            self.offer()
