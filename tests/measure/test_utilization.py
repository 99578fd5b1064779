"""The arithmetic of GPU utilization and the monitor's averaging, on a fake clock and with a fake NVML."""

from dataclasses import fields

import pytest

from nbgpudiag.measure.gpu import monitor, nvml, utilization
from nbgpudiag.measure.gpu.meter import IDLE_POLL_INTERVAL_S, UtilizationMeter
from nbgpudiag.record.model import PHASES, Gpu, Model, Reading, Record
from nbgpudiag.record.totals import Totals

POLL_S = 1 / 16  # exact in binary, so that readings fall on the periods' edges


class FakeClock:
    def __init__(self, now=0.0):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


def metered(read, seconds):
    """A meter that was given `read(time_s)` at every poll of a run."""
    meter = UtilizationMeter()
    for poll in range(1, round(seconds / POLL_S) + 1):
        meter.add(poll * POLL_S, read(poll * POLL_S))
    return meter


def steady(value, seconds=10):
    return metered(lambda _: value, seconds)


# The meter


def test_steady_readings_give_their_value():
    assert steady(0.4).mean(10) == pytest.approx(0.4)


def test_the_first_period_is_left_out_as_it_describes_the_time_before_the_run():
    meter = metered(lambda time_s: 1.0 if time_s <= 0.125 else 0.0, seconds=2)
    assert meter.mean(2) == 0


def test_the_latest_reading_stands_for_the_last_period():
    meter = UtilizationMeter()
    meter.add(1.0, 0.0)
    meter.add(2.0, 1.0)
    busy_s = 0.5 + meter.period_s
    assert meter.mean(2) == pytest.approx(busy_s / 2)


@pytest.mark.parametrize(("changes_every_s", "period_s"), [(0.0625, 0.2), (0.5, 0.5), (3.0, 1.0), (100.0, 0.2)])
def test_the_period_follows_the_quickest_change_within_nvmls_limits(changes_every_s, period_s):
    meter = metered(lambda time_s: time_s // changes_every_s % 2, seconds=10)
    assert meter.period_s == period_s


def test_a_run_shorter_than_two_periods_has_no_mean():
    assert steady(0.4, seconds=0.375).mean(0.375) is None
    assert steady(0.4, seconds=0.4375).mean(0.4375) == pytest.approx(0.4)


@pytest.mark.parametrize(("failed_s", "mean"), [(2, pytest.approx(0.4)), (3, None)])
def test_failed_readings_are_not_zeros_and_too_many_leave_no_mean(failed_s, mean):
    meter = metered(lambda time_s: None if 4 < time_s <= 4 + failed_s else 0.4, seconds=10)
    assert meter.mean(10) == mean


def busy_meter(clock):
    meter = UtilizationMeter(clock, sleep=clock.advance)
    meter.add(1.0, 0.9)
    return meter


def test_watching_an_idle_gpu_ends_once_its_load_is_gone():
    clock = FakeClock()
    meter = busy_meter(clock)
    meter.watch_idle(iter([0.9, 0.5, 0.01]).__next__)
    assert meter.lowest == 0.01
    assert clock.now == pytest.approx(3 * IDLE_POLL_INTERVAL_S)


def test_watching_a_shared_gpu_ends_in_time_with_the_neighbours_load():
    clock = FakeClock()
    meter = busy_meter(clock)
    meter.watch_idle(lambda: 0.3)
    assert meter.lowest == 0.3
    assert 2.0 <= clock.now <= 2.0 + 3 * IDLE_POLL_INTERVAL_S


def test_the_jobs_own_load_is_waited_out_on_a_gpu_with_a_long_period():
    clock = FakeClock()
    meter = busy_meter(clock)
    meter.watch_idle(lambda: 0.92 if clock.now < 1.9 else 0.0)
    assert meter.lowest == 0


def test_readings_that_change_quickly_shorten_the_watch():
    meter = metered(lambda time_s: time_s // 0.25 % 2, seconds=10)
    assert meter.idle_watch_s == pytest.approx(0.5 + IDLE_POLL_INTERVAL_S)


# NVML's figure against the events'


def reconciled(meter, *, busy_s, missed_s=0.0, ended=True, device="cuda:0", **gpu_fields):
    """The record of a 10 s run, in which events saw work queued for `busy_s` and none for `missed_s` of computing."""
    nothing = dict.fromkeys(PHASES, 0.0)
    compute_s = busy_s + missed_s
    phases = nothing | {"forward": compute_s, "data": 10 - compute_s}
    totals = Totals(seconds=10, steps=100, samples=100, phases=phases, busy=nothing | {"forward": busy_s})
    record = Record(10, cards=(Gpu(0, "A100", in_use=True, **gpu_fields),), model=Model(device=device))
    return utilization.add_to(record, {0: meter}, totals, ended)


@pytest.mark.parametrize(("busy_s", "expected"), [(3.0, 0.588), (6.05, 0.605), (9.0, 0.612)])
def test_events_correct_nvml_only_by_what_its_last_period_can_be_wrong(busy_s, expected):
    record = reconciled(steady(0.6), busy_s=busy_s)
    assert record.gpu_utilization == pytest.approx(expected)
    assert not record.utilization_estimated


def test_nvml_stands_when_the_events_may_have_missed_short_kernels():
    assert reconciled(steady(0.6), busy_s=3, missed_s=4).gpu_utilization == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("meter", "gpu_fields", "reason"),
    [
        (steady(None), {}, "NVML gave no readings"),
        (steady(None), {"mig": True}, "NVML has none for a MIG slice"),
        (metered(lambda time_s: 0.6 if time_s < 9 else None, seconds=10), {}, "NVML stopped answering"),
        (steady(0.6, seconds=1), {}, "the run is too short for NVML's readings"),
        (steady(0.9), {"other_processes": 1, "other_load": 0.6}, "NVML's figure includes another process"),
    ],
)
def test_the_events_estimate_stands_in_and_a_note_says_why(meter, gpu_fields, reason):
    record = reconciled(meter, busy_s=3, **gpu_fields)
    assert record.gpu_utilization == pytest.approx(0.3)
    assert record.utilization_estimated
    assert record.notes == (f"GPU utilization is estimated from CUDA events, as {reason}.",)


def test_a_neighbours_unknown_load_is_what_this_job_cannot_explain():
    record = reconciled(steady(0.9), busy_s=3, missed_s=1, ended=False, other_processes=1)
    assert record.cards[0].other_load == pytest.approx(0.9 - 0.3 - 0.1 - 0.1)
    assert record.utilization_estimated


@pytest.mark.parametrize(("ended", "load"), [(True, 0.4), (False, 0.0)])
def test_load_that_remains_after_the_run_is_the_neighbours(ended, load):
    meter = steady(1.0)
    meter.lowest = 0.4
    assert reconciled(meter, busy_s=10, ended=ended, other_processes=1).cards[0].other_load == load


def test_a_model_on_the_cpu_gets_nvmls_figure_and_no_estimate():
    assert reconciled(steady(0.6), busy_s=0, device="cpu").gpu_utilization == pytest.approx(0.6)
    assert reconciled(steady(None), busy_s=0, device="cpu").gpu_utilization is None


# The monitor


class FakeDevice:
    def __init__(self, index):
        self.index = index
        self.gpu = Gpu(index, "A100")
        self.utilization = 0.5
        self.sensors = nvml.Sensors(power_w=100.0)
        self.neighbours = nvml.Neighbours(processes=0, load=0.0)

    def read_utilization(self):
        return self.utilization

    def read_energy_j(self):
        return None

    def read_sensors(self):
        return self.sensors

    def read_neighbours(self, own_pids):
        return self.neighbours


class Polled:
    """A monitor of fake GPUs, which the test polls in place of the monitor's thread."""

    def __init__(self, monkeypatch, gpus):
        self.devices = [FakeDevice(index) for index in range(gpus)]
        monkeypatch.setattr(nvml, "visible_devices", lambda: self.devices)
        monkeypatch.setattr(nvml, "read_driver", lambda: nvml.Driver("550", 12))
        monkeypatch.setattr(nvml, "gpu_count", lambda: 0)
        self.clock = FakeClock(1000.0)
        self.own_cpu = FakeClock(50.0)
        self.worker_cpu = FakeClock()
        self.monitor = monitor.GpuMonitor(
            self.clock.now, self.worker_cpu, pytest.fail, clock=self.clock, cpu_clock=self.own_cpu
        )
        self.monitor.find_devices()

    def poll_after(self, seconds, last=False):
        self.clock.advance(seconds)
        return self.monitor.poll(last)

    def column(self, name):
        return [getattr(reading, name) for reading in self.monitor.readings.items()]


def test_merged_readings_are_weighted_by_time_and_skip_unknown_values():
    first = Reading(1.0, seconds=1.0, card=2, utilization=1.0, power_w=None, clock_mhz=900)
    second = Reading(4.0, seconds=3.0, card=2, utilization=0.0, power_w=80, clock_mhz=None)
    merged = monitor.merge_readings(first, second)
    assert merged == Reading(4.0, seconds=4.0, card=2, utilization=0.25, power_w=80, clock_mhz=900)


def test_merging_averages_every_measured_field():
    names = {field.name for field in fields(Reading)} - {"time_s", "seconds", "card"}
    first = Reading(1.0, 1.0, **dict.fromkeys(names, 0.0))
    second = Reading(2.0, 1.0, **dict.fromkeys(names, 1.0))
    assert monitor.merge_readings(first, second) == Reading(2.0, 2.0, **dict.fromkeys(names, 0.5))


def test_without_a_gpu_readings_give_the_cores_that_the_process_and_its_workers_use(monkeypatch):
    polled = Polled(monkeypatch, gpus=0)
    polled.poll_after(0.5)
    polled.own_cpu.advance(0.5)
    polled.worker_cpu.advance(1.0)
    assert polled.poll_after(0.5) == monitor.CPU_ONLY_POLL_INTERVAL_S
    assert polled.column("cpu_cores") == [None, 3.0]
    assert polled.column("time_s") == [0.5, 1.0]
    assert polled.column("card") == [None, None]


def test_a_long_run_keeps_a_bounded_series_with_each_gpus_mean(monkeypatch):
    polled = Polled(monkeypatch, gpus=2)
    for poll in range(2000):
        polled.devices[1].utilization = float(poll % 4 == 1)
        polled.poll_after(0.125)
    for index, mean in enumerate([0.5, 0.25]):
        readings = [reading for reading in polled.monitor.readings.items() if reading.card == index]
        assert len(readings) <= monitor.READING_SLOTS
        assert sum(reading.seconds for reading in readings) == pytest.approx(250)
        assert sum(reading.utilization * reading.seconds for reading in readings) == pytest.approx(250 * mean)
        assert polled.monitor.meters[index].mean(250) == pytest.approx(mean, abs=0.001)


def test_polling_slows_down_after_the_start(monkeypatch):
    polled = Polled(monkeypatch, gpus=1)
    assert polled.poll_after(1) == monitor.EARLY_POLL_INTERVAL_S
    assert polled.poll_after(1) == monitor.POLL_INTERVAL_S


def test_sensors_are_read_less_often_than_utilization(monkeypatch):
    polled = Polled(monkeypatch, gpus=1)
    polled.poll_after(0.25)
    polled.devices[0].sensors = nvml.Sensors(power_w=300.0)
    polled.devices[0].utilization = 1.0
    polled.poll_after(0.25)
    polled.poll_after(0.25)
    assert polled.column("utilization") == [0.5, 1.0, 1.0]
    assert polled.column("power_w") == [100.0, 100.0, 300.0]


def test_a_neighbours_load_is_a_moving_average_on_the_gpus_in_use(monkeypatch):
    polled = Polled(monkeypatch, gpus=2)
    polled.monitor.used = [1]
    polled.poll_after(0.5)
    for device in polled.devices:
        device.neighbours = nvml.Neighbours(processes=1, load=0.8)
    polled.poll_after(0.5)
    assert [gpu.other_load for gpu in polled.monitor.cards()] == [None, 0.0]
    polled.poll_after(0.5, last=True)
    assert [gpu.other_load for gpu in polled.monitor.cards()] == [None, pytest.approx(0.2)]
