"""When memory will be full, on made-up records: what is a leak, what has a bound, and when a warning is printed."""

import random
from dataclasses import replace

import pytest

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.present.live_warnings import MemoryWarner
from nbgpudiag.record import codec
from nbgpudiag.record.host_memory import HostMemory, HostReading, MemoryRoom
from nbgpudiag.record.model import Gpu, Loader, Location, Machine, Model, Observation, Record, Span

MB = 2**20
GB = 2**30
HOUR = 3600
SPANS = 40  # of 10 s and 100 steps each
LINE = Location("Cell 1", 7, "kept.append(output)")


def run(gpu=lambda _: GB, host=lambda _: {}, free_bytes=8 * GB, **fields):
    """A run under way. Given a span's number, `gpu` gives its bytes, and `host` the fields of its reading."""
    spans = []
    readings = []
    for number in range(SPANS):
        reading = HostReading(10.0 * number + 9, **{"own_bytes": GB, "allocated_bytes": 2 * GB, **host(number)})
        readings.append(reading)
        span = Span("training", 10.0 * number, 10.0, 100, 3200, {"forward": 10.0}, busy={"forward": 10.0})
        spans.append(replace(span, gpu_bytes=gpu(number), host_bytes=reading.own_bytes))
    room = MemoryRoom(32 * GB, free_bytes, "cgroup")
    record = Record(
        10.0 * SPANS,
        "running",
        started_at=0.0,
        spans=tuple(spans),
        cards=(Gpu(0, "A100", 40 * GB, in_use=True),),
        model=Model("cuda:0"),
        host_memory=HostMemory(tuple(readings), room, room),
    )
    return replace(record, **fields)


def warnings(record):
    return [finding for finding in diagnose(record) if finding.id in ("memory-growth", "memory-limit")]


def leak(span_bytes):
    return lambda number: GB + number * span_bytes


def host_leak(number):
    return {"own_bytes": GB + number * 20 * MB, "allocated_bytes": 2 * GB + number * 20 * MB}


@pytest.mark.parametrize(
    ("span_bytes", "job_s", "expected"),
    [
        (10 * MB, None, "11 h"),
        (10 * MB, 12 * HOUR, "11 h"),
        (10 * MB, 10 * HOUR, None),
        (2 * MB, None, None),
        (2 * MB, 72 * HOUR, "55 h"),
    ],
)
def test_a_slow_leak_is_reported_if_it_fills_the_card_within_the_jobs_time(span_bytes, job_s, expected):
    found = warnings(run(leak(span_bytes), machine=Machine(job_ends_at=job_s)))
    assert [finding.title.partition("runs out in ")[2] for finding in found] == ([expected] if expected else [])


def test_the_room_that_a_step_needs_is_not_free():
    (finding,) = warnings(run(leak(10 * MB), model=Model("cuda:0", gpu_peak_bytes=30 * GB)))
    assert "10 GB is left" in finding.evidence


HEALTHY = {
    "warm-up": lambda number: int(2 * GB * (1 - 0.8 ** (number + 1))),
    "late plateau": lambda number: GB + min(number, 30) * 50 * MB,
    "one jump": lambda number: GB if number < 20 else 3 * GB,
    "emptied each epoch": lambda number: GB + number % 8 * 100 * MB,
}


@pytest.mark.parametrize("shape", HEALTHY)
def test_memory_that_levels_off_or_comes_back_is_no_leak(shape):
    assert not warnings(run(HEALTHY[shape]))


def test_noise_is_no_leak_and_hides_none():
    noise = random.Random(0)
    assert not any(warnings(run(lambda _: GB + noise.randrange(300 * MB))) for _ in range(100))
    assert all(warnings(run(lambda number: leak(20 * MB)(number) + noise.randrange(50 * MB))) for _ in range(100))


@pytest.mark.parametrize(("stops_at_s", "is_reported"), [(None, True), (HOUR, False), (20 * HOUR, True)])
def test_a_bounded_container_is_reported_only_if_its_bound_does_not_fit(stops_at_s, is_reported):
    found = warnings(run(leak(10 * MB), clues=(Observation("grows", "kept", LINE, stops_at_s),)))
    assert [finding.location for finding in found] == ([LINE] if is_reported else [])


@pytest.mark.parametrize(("allocated_bytes", "is_reported"), [(4 * GB, False), (40 * GB, True)])
def test_an_array_that_fills_up_is_reported_only_if_it_does_not_fit(allocated_bytes, is_reported):
    found = warnings(run(host=lambda number: host_leak(number) | {"allocated_bytes": allocated_bytes}))
    assert bool(found) == is_reported


@pytest.mark.parametrize(("length", "passes", "is_reported"), [(5000, 1, False), (10**6, 1, True), (1000, 4, True)])
def test_a_data_set_may_cache_its_first_epoch(length, passes, is_reported):
    loader = Loader("Rows", 32, 0, length=length, training=True, batches=4000, passes=passes)
    assert bool(warnings(run(host=host_leak, loaders=(loader,)))) == is_reported


@pytest.mark.parametrize(
    ("inherited_bytes", "length", "is_reported"),
    [(40 * GB, 10**6, True), (4 * GB, 10**6, False), (40 * GB, 5000, False)],
    ids=["too much", "all copies fit", "the workers end first"],
)
def test_workers_copies_are_bounded_by_what_they_inherit_and_by_the_epoch(inherited_bytes, length, is_reported):
    def host(number):
        return {"worker_bytes": (number + 1) * 20 * MB, "inherited_bytes": inherited_bytes - number * 20 * MB}

    loader = Loader("Rows", 32, 4, length=length, training=True, batches=4000, passes=1, reads_at=LINE)
    found = warnings(run(host=host, loaders=(loader,)))
    assert [("copying" in one.evidence, one.location) for one in found] == ([(True, LINE)] if is_reported else [])


def test_the_memory_that_fills_first_is_reported():
    (finding,) = warnings(run(leak(10 * MB), host_leak))
    assert finding.title == "Host memory keeps rising: at this rate it runs out in 68 min"
    assert "8 GB is left of the job's 32 GB" in finding.evidence


def test_a_job_near_its_limit_is_warned_before_its_first_step():
    first = diagnose(run(free_bytes=GB, spans=()))[0]
    assert first.title == "Host memory is nearly full: 1 GB is left of the job's 32 GB"
    assert "30 GB by other processes" in first.evidence


def test_a_leak_near_the_limit_is_one_finding():
    assert [finding.id for finding in warnings(run(host=host_leak, free_bytes=GB))] == ["memory-growth"]


@pytest.mark.parametrize(("outcome", "first"), [("running", "memory-growth"), ("finished", "debug-mode")])
def test_a_warning_leads_while_the_cell_runs(outcome, first):
    record = run(leak(10 * MB), outcome=outcome, clues=(Observation("debug", "CUDA_LAUNCH_BLOCKING"),))
    assert diagnose(record)[0].id == first


def test_a_warning_is_printed_once_and_again_when_it_is_much_more_urgent():
    clues = (Observation("grows", "kept", LINE),)
    records = [run(), *(run(host=host_leak, free_bytes=free * GB, clues=clues) for free in (20, 19, 10, 4))]
    printed = []
    warner = MemoryWarner(iter(records).__next__, printed.append)
    counts = []
    for _ in records:
        warner.check()
        counts.append(len(printed))
    assert counts == [0, 1, 1, 1, 2]
    assert "Cell 1, line 7:  kept.append(output)" in printed[0]


def test_the_readings_survive_saving():
    record = run(host=host_leak)
    assert codec.decode(Record, codec.encode(record)).host_memory == record.host_memory
