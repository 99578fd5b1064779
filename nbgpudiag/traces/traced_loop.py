"""The training loop that a trace shows: its steps, its phases, and the window of time that the figures cover."""

from __future__ import annotations

from dataclasses import dataclass

from nbgpudiag.traces.event_index import EventIndex
from nbgpudiag.traces.events import GpuEvent, HostEvent, Trace
from nbgpudiag.traces.host_phases import HostPhases, find_phases
from nbgpudiag.traces.step_edges import TracedSteps, find_steps

_MIN_WINDOW_S = 1e-9  # shares are divided by the window's length


@dataclass(frozen=True)
class TracedLoop:
    """A trace with its steps and phases. Every figure is for the window from `start_s` to `end_s`."""

    trace: Trace
    index: EventIndex
    steps: TracedSteps
    phases: HostPhases
    start_s: float
    end_s: float

    def starts_in_window(self, event: HostEvent) -> bool:
        return self.start_s <= event.start_s < self.end_s


def find_loop(trace: Trace, max_steps: int | None = None) -> TracedLoop:
    """Find the steps and phases of a trace.

    The window lasts from the first step's start until both the last step and all GPU work have ended. With
    `max_steps`, later steps and the GPU work that they launch are left out. With no steps, it is the whole trace.
    """
    index = EventIndex(trace)
    steps = find_steps(index, max_steps)
    if steps.count:
        start_s = float(steps.edges_s[0])
        last_step_end_s = float(steps.edges_s[-1])
        gpu_events = trace.gpu_events
        if max_steps is not None:
            gpu_events = [event for event in gpu_events if index.launch_time_s(event) < last_step_end_s]
        gpu_end_s = max((event.end_s for event in gpu_events), default=last_step_end_s)
        end_s = max(last_step_end_s, gpu_end_s)
    else:
        events: list[HostEvent | GpuEvent] = [*trace.operators, *trace.cuda_calls, *trace.gpu_events]
        start_s = min(event.start_s for event in events)
        end_s = max(event.end_s for event in events)
    end_s = max(end_s, start_s + _MIN_WINDOW_S)
    phases = find_phases(index, steps, start_s, end_s)
    return TracedLoop(trace, index, steps, phases, start_s, end_s)
