"""Polling the GPUs and the job's CPU use, on a thread of its own because a call to NVML can hang."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter, process_time, thread_time

from nbgpudiag.errors import describe_error
from nbgpudiag.measure.gpu import nvml
from nbgpudiag.measure.gpu.inventory import GpuInventory, explain_no_cuda
from nbgpudiag.measure.gpu.meter import UtilizationMeter
from nbgpudiag.measure.timing.series import BoundedSeries
from nbgpudiag.record.model import Gpu, Reading

# Readings are averaged into this many slots of time. More slots give finer charts and a larger record.
READING_SLOTS = 256
FIRST_SLOT_S = 0.1  # doubles whenever the run outgrows the slots

# NVML refreshes utilization six times a second at best. Slower polling skips periods, and can fall in step with the
# training loop.
POLL_INTERVAL_S = 0.16
# Polling faster at first shows when a short run's GPU work begins. It ends after NVML's longest period, plus a margin.
EARLY_POLL_INTERVAL_S = 0.05
EARLY_POLLING_S = 1.5
CPU_ONLY_POLL_INTERVAL_S = 0.5  # CPU time is a running total, so slow polling loses only detail

# Sensors take several NVML calls and change slowly. Their interval is a share of the run so far, within two limits,
# which trades the detail of short runs against the cost in long ones.
SENSOR_INTERVAL_SHARE = 0.1
MIN_SENSOR_INTERVAL_S = 0.5
MAX_SENSOR_INTERVAL_S = 2.0
NEIGHBOUR_INTERVAL_S = nvml.PROCESS_HISTORY_S  # so that each reading covers the time since the one before

# How long the report waits for the thread. A longer wait would spare a slow NVML, and delay the report if NVML hangs.
HUNG_AFTER_S = 1.0
MIN_READING_S = 1e-6  # a reading's length is a divisor, so it must not be zero

_AVERAGED_FIELDS = ("utilization", *nvml.Sensors._fields, "cpu_cores")


class GpuMonitor:
    """Collects a bounded series of `Reading`s, from `thread.start()` until `stop()`.

    Times are seconds since `origin` on `clock`. `cpu_clock` gives this process's CPU time, and `worker_cpu_s` that of
    its DataLoader workers. `note` receives a sentence for the report if readings are lost.
    """

    def __init__(
        self,
        origin: float,
        worker_cpu_s: Callable[[], float],
        note: Callable[[str], None],
        clock: Callable[[], float] = perf_counter,
        cpu_clock: Callable[[], float] = process_time,
    ) -> None:
        self.origin = origin
        self.used: list[int] = []  # the indexes of the GPUs that the user's code uses, set by the training thread
        self.readings: BoundedSeries[Reading] = BoundedSeries(merge_readings, READING_SLOTS, FIRST_SLOT_S)
        self.meters: dict[int, UtilizationMeter] = {}  # by GPU index
        self.driver: str | None = None  # the driver's version
        self.no_cuda_reason: str | None = None
        self.cost_s = 0.0  # the thread's CPU time
        self.thread = threading.Thread(target=self._run, name="nbgpudiag-nvml", daemon=True)

        self._worker_cpu_s = worker_cpu_s
        self._note = note
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._inventory = GpuInventory()
        self._stopping = threading.Event()
        self._has_started = False
        self._idle_watch_s = 0.0  # how long the thread may go on after its last poll
        self._sensors: dict[int, nvml.Sensors] = {}  # the latest, by GPU index
        self._first_energy: dict[nvml.NvmlDevice, tuple[float, float]] = {}  # the time, and the counter then
        self._energy_j: dict[int, float] = {}  # by GPU index
        self._sensors_due_s = 0.0
        self._neighbours_due_s = 0.0
        self._last_poll_s = 0.0
        self._last_cpu_s: float | None = None

    def ask_torch(self) -> None:
        """Read PyTorch's list of GPUs. Call it on the training thread, once the user's code has initialized CUDA."""
        self._inventory.ask_torch()

    def cards(self) -> tuple[Gpu, ...]:
        """Describe the GPUs as known so far. Any thread may call it."""
        energy_j = self._energy_j
        return tuple(replace(card, energy_j=energy_j.get(card.index)) for card in self._inventory.describe(self.used))

    def stop(self) -> None:
        """Have the thread take a last reading and end. If it hangs in NVML, note that and leave it behind."""
        self._stopping.set()
        if self.thread.is_alive():
            self.thread.join(HUNG_AFTER_S)
        if self._idle_watch_s:
            self.thread.join(self._idle_watch_s)
        if not self.thread.is_alive():
            return
        if self._has_started:
            self._note("NVML stopped answering, so the GPU's readings are incomplete.")
        else:
            self._note("NVML was still starting when the run ended, so there are no readings of the GPU.")

    def find_devices(self) -> None:
        """Read the driver's version and NVML's list of GPUs. NVML must have been started."""
        driver = nvml.read_driver()
        self.driver = driver.version
        self._inventory.ask_nvml()
        if nvml.gpu_count():
            self.no_cuda_reason = explain_no_cuda(driver, visible_count=len(self._inventory.devices))

    def poll(self, last: bool = False) -> float:
        """Take a reading of each GPU, or of the CPU alone if there is none. Returns the seconds to the next poll."""
        cpu_reading = self._read_cpu()
        now_s = cpu_reading.time_s
        self._inventory.match_by_uuid()
        if last or now_s >= self._sensors_due_s:
            self._read_energy(now_s)
        if now_s >= self._sensors_due_s:
            self._read_sensors(now_s)
        if self.used and (last or now_s >= self._neighbours_due_s):
            self._inventory.update_neighbours(self.used)
            self._neighbours_due_s = now_s + NEIGHBOUR_INTERVAL_S

        if not self._inventory.devices:
            self.readings.add(now_s, None, cpu_reading)
            return CPU_ONLY_POLL_INTERVAL_S
        for device in self._inventory.devices:
            self._read_gpu(device, cpu_reading)
        return EARLY_POLL_INTERVAL_S if now_s < EARLY_POLLING_S else POLL_INTERVAL_S

    def _run(self) -> None:
        nvml_started = False
        try:
            nvml_started = nvml.start()
            if nvml_started:
                self.find_devices()
            self._has_started = True
            self._poll_until_stopped()
            self._watch_idle_gpu()
        except Exception as error:
            self._note(f"The GPU's readings are incomplete: NVML failed ({describe_error(error)}).")
        finally:
            if nvml_started:
                nvml.stop()

    def _poll_until_stopped(self) -> None:
        while True:
            last = self._stopping.is_set()
            wait_s = self.poll(last)
            self.cost_s = thread_time()
            if last:
                return
            self._stopping.wait(wait_s)

    def _read_cpu(self) -> Reading:
        """Make a reading, without any GPU's fields, of the time since the previous poll."""
        now_s = self._clock() - self.origin
        cpu_s = self._cpu_clock() + self._worker_cpu_s()
        seconds = max(now_s - self._last_poll_s, MIN_READING_S)
        cpu_cores = None
        if self._last_cpu_s is not None:
            cpu_cores = (cpu_s - self._last_cpu_s) / seconds
        self._last_poll_s = now_s
        self._last_cpu_s = cpu_s
        return Reading(time_s=now_s, seconds=seconds, cpu_cores=cpu_cores)

    def _read_sensors(self, now_s: float) -> None:
        self._sensors = {device.index: device.read_sensors() for device in self._inventory.devices}
        interval_s = min(MAX_SENSOR_INTERVAL_S, SENSOR_INTERVAL_SHARE * now_s)
        self._sensors_due_s = now_s + max(MIN_SENSOR_INTERVAL_S, interval_s)

    def _read_energy(self, now_s: float) -> None:
        """The time before a device's first reading counts with the mean power since."""
        energy_j = {}
        for device in self._inventory.devices:
            counter_j = device.read_energy_j()
            if counter_j is None:
                continue
            first_s, first_j = self._first_energy.setdefault(device, (now_s, counter_j))
            if counter_j > first_j:
                energy_j[device.index] = (counter_j - first_j) * now_s / (now_s - first_s)
        self._energy_j = energy_j

    def _read_gpu(self, device: nvml.NvmlDevice, cpu_reading: Reading) -> None:
        index = device.index
        utilization = device.read_utilization()
        if index not in self.meters:
            self.meters[index] = UtilizationMeter(self._clock)
        self.meters[index].add(cpu_reading.time_s, utilization)
        sensors = self._sensors.get(index, nvml.Sensors())
        reading = replace(cpu_reading, card=index, utilization=utilization, **sensors._asdict())
        self.readings.add(reading.time_s, index, reading)

    def _watch_idle_gpu(self) -> None:
        """If NVML does not give a neighbour's load, see how much utilization remains after this job's work has ended.

        The report waits for this, so at most one GPU is watched.
        """
        for device in self._inventory.devices:
            meter = self.meters[device.index]
            if self._inventory.has_unknown_load(device.index) and meter.latest is not None:
                self._idle_watch_s = meter.idle_watch_s
                meter.watch_idle(device.read_utilization)
                return


def merge_readings(first: Reading, second: Reading) -> Reading:
    """Average two consecutive readings of one GPU, weighted by their lengths. An unknown value has no weight."""
    seconds = first.seconds + second.seconds
    means = {}
    for name in _AVERAGED_FIELDS:
        first_value = getattr(first, name)
        second_value = getattr(second, name)
        if first_value is None:
            means[name] = second_value
        elif second_value is None:
            means[name] = first_value
        else:
            means[name] = (first_value * first.seconds + second_value * second.seconds) / seconds
    return Reading(time_s=second.time_s, seconds=seconds, card=first.card, **means)
