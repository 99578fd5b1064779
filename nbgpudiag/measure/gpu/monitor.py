"""Readings of the cards and of CPU use over time, on a thread of their own, since NVML can hang."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import fields, replace
from time import perf_counter, process_time, sleep, thread_time
from typing import Any

import psutil
import torch

from nbgpudiag.measure.gpu import nvml
from nbgpudiag.measure.gpu.utilization import NEIGHBOUR_LOAD, Meter
from nbgpudiag.measure.machine import no_cuda_reason
from nbgpudiag.measure.timing.series import BoundedSeries
from nbgpudiag.record.model import Gpu, Reading

READING_SLOTS = 256
CONDITION_EVERY_S, NEIGHBOURS_EVERY_S = 0.5, 2.0
# NVML refreshes six times a second at best. Slower polling skips periods, and can keep step with the loop.
UTILIZATION_EVERY_S = 0.16
HUNG_AFTER_S = 0.2  # how long the report waits for this thread
LINGER_S = 0.42  # two of NVML's shortest periods


def _merge(first: Reading, second: Reading) -> Reading:
    seconds = first.seconds + second.seconds
    means: dict[str, Any] = {}
    for column in fields(Reading)[3:]:
        a, b = getattr(first, column.name), getattr(second, column.name)
        means[column.name] = b if a is None else a if b is None else (a * first.seconds + b * second.seconds) / seconds
    return Reading(second.time_s, seconds, first.card, **means)


class GpuMonitor:
    def __init__(self, origin: float, worker_cpu_s: Callable[[], float], note: Callable[[str], None]) -> None:
        self.origin, self._worker_cpu_s, self._note = origin, worker_cpu_s, note
        self.readings: BoundedSeries[Reading] = BoundedSeries(_merge, READING_SLOTS, 0.1)
        self.meters: dict[int, Meter] = {}
        self.used: list[int] = []
        self.driver: str | None = None
        self.no_cuda_reason: str | None = None
        self._seen_by_torch: dict[int, tuple[Gpu, str | None]] = {}
        self._seen_by_nvml: dict[int, Gpu] = {}
        self._devices: list[nvml.Device] = []
        self._matched = self._lingering = False
        self._done = threading.Event()
        self.thread = threading.Thread(target=self._run, name="nbgpudiag-nvml", daemon=True)
        self.cost_s = 0.0

    def meet_cards(self) -> None:
        """Ask PyTorch for its cards; on the training thread, once the user's code has set CUDA up."""
        found = {}
        for index in range(torch.cuda.device_count()):
            about = torch.cuda.get_device_properties(index)
            uuid = getattr(about, "uuid", None)
            capability = about.major + about.minor / 10
            card = Gpu(index, about.name, about.total_memory, mig="MIG" in about.name, capability=capability)
            found[index] = card, uuid and str(uuid)
        self._seen_by_torch = found

    def cards(self) -> tuple[Gpu, ...]:
        cards = {index: card for index, (card, _) in self._seen_by_torch.items()}
        for index, card in self._seen_by_nvml.copy().items():
            own = cards.get(index, card)  # a MIG slice has less memory than its card
            cards[index] = replace(
                card, name=own.name, memory_bytes=own.memory_bytes, mig=card.mig or own.mig, capability=own.capability
            )
        return tuple(replace(card, in_use=index in self.used) for index, card in sorted(cards.items()))

    def stop(self) -> None:
        self._done.set()
        if self.thread.is_alive():
            self.thread.join(HUNG_AFTER_S)
        if self._lingering:
            self.thread.join(LINGER_S)
        if self.thread.is_alive():
            self._note("NVML stopped answering, so the GPU's readings are incomplete.")

    def _run(self) -> None:
        started = False
        try:
            if started := nvml.start():
                self.driver, driver_cuda = nvml.driver()
                self.no_cuda_reason = no_cuda_reason(driver_cuda) if nvml.card_count() else None
                self._use(nvml.visible())
            self._poll(started)
        except Exception as error:
            self._note(f"The GPU's readings are incomplete: NVML failed ({type(error).__name__}: {error}).")
        finally:
            if started:
                nvml.stop()

    def _use(self, devices: list[nvml.Device]) -> None:
        self._devices = devices
        self._seen_by_nvml = {device.index: device.card for device in devices}

    def _match(self) -> None:
        guessed = {device.index: device for device in self._devices}
        cards = self._seen_by_torch.items()
        devices = [(uuid and nvml.by_uuid(index, uuid)) or guessed.get(index) for index, (_, uuid) in cards]
        self._use([device for device in devices if device])
        self._matched = True

    def _poll(self, has_nvml: bool) -> None:
        last_s, last_cpu = 0.0, process_time()
        condition_at = neighbours_at = 0.0
        conditions: dict[int, dict[str, Any]] = {}
        while True:
            ending = self._done.is_set()
            now_s, cpu = perf_counter() - self.origin, process_time() + self._worker_cpu_s()
            if has_nvml and self._seen_by_torch and not self._matched:
                self._match()
            if now_s >= condition_at:
                conditions = {device.index: device.condition() for device in self._devices}
                condition_at = now_s + max(CONDITION_EVERY_S, min(2.0, now_s / 10))
            if self.used and (now_s >= neighbours_at or ending):
                self._count_neighbours()
                neighbours_at = now_s + NEIGHBOURS_EVERY_S
            seconds = max(now_s - last_s, 1e-6)
            base = Reading(now_s, seconds, cpu_cores=(cpu - last_cpu) / seconds if last_s else None)
            for device in self._devices:
                value = device.utilization()
                self.meters.setdefault(device.index, Meter()).add(now_s, value)
                reading = replace(base, card=device.index, utilization=value, **conditions.get(device.index, {}))
                self.readings.add(now_s, device.index, reading)
            if not self._devices:
                self.readings.add(now_s, None, base)
            last_s, last_cpu = now_s, cpu
            self.cost_s = thread_time()
            if ending:
                self._watch_idle_cards()
                return
            # Polling faster at first places the start of a short run.
            self._done.wait(CONDITION_EVERY_S if not self._devices else 0.05 if now_s < 1.5 else UTILIZATION_EVERY_S)

    def _watch_idle_cards(self) -> None:
        """With a neighbour whose load NVML does not give, see what remains now that our own work has ended."""
        for device in self._devices:
            card, meter = self._seen_by_nvml[device.index], self.meters[device.index]
            if card.other_processes and card.other_load is None and meter.last is not None:
                self._lingering, until = True, perf_counter() + LINGER_S
                while meter.lowest > NEIGHBOUR_LOAD and perf_counter() < until:
                    sleep(0.02)
                    meter.lowest = min(meter.lowest, device.utilization() or 0.0)
                return

    def _count_neighbours(self) -> None:
        for device in (device for device in self._devices if device.index in self.used):
            count, load = device.neighbours({os.getpid()}, on_card=True)
            if count:  # they may be our own children, or fellow ranks
                family = psutil.Process().children(recursive=True)
                count, load = device.neighbours({os.getpid(), *(child.pid for child in family)}, on_card=True)
            known = self._seen_by_nvml[device.index]
            if load is not None and known.other_load is not None:
                load = (load + 3 * known.other_load) / 4
            if count is not None:
                self._seen_by_nvml[device.index] = replace(known, other_processes=count, other_load=load)
