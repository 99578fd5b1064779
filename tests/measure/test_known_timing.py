"""What loops with kernels of a set length guarantee on any host. benchmarks/accuracy.py judges their shares.

A busy host adds time to a step and never takes any away. So each phase has a lower bound, and as the phases add up
to the step, the time of a kernel that is found in one phase is charged to no other.
"""

import os
from unittest import mock

import own_cards
import pytest
import torch
from kernel_loops import BACKWARD_S, FORWARD_S, KERNELS_S, LOADING_S, ODD_CARDS, launch_kernel, pause_at, train
from under_load import join_profiler_threads, record_so_far, wait_until

import nbgpudiag
from nbgpudiag.record.model import Model, Record, Span

STEPS = 20
SLACK = 0.9  # a real card's clock varies
on_gpu = pytest.mark.gpu


def check_phases(run, steps=STEPS, **least_s):
    """The median timed step has its kernels, and `least_s` by phase, and nothing is counted twice."""
    assert len(run.steps) == steps
    timed = run.steps.query("timed")
    for phase, seconds in {"forward": FORWARD_S, "backward": BACKWARD_S, **least_s}.items():
        assert timed[phase].median() >= SLACK * seconds, phase
    sums = timed[list(run.phases.index)].sum(axis="columns")
    assert list(sums) == pytest.approx(list(timed["seconds"]), rel=0.001)
    assert run.phases["seconds"].sum() == pytest.approx(run.wall_s, rel=0.02)


@on_gpu
def test_kernels_are_charged_to_their_own_phases_while_the_host_runs_ahead():
    run = train(item=False, steps=STEPS, loading_s=LOADING_S).run
    check_phases(run)
    assert not [call for call in run.record.calls if call.phase == "sync"]
    assert 0 < SLACK * run.throughput <= 1 / KERNELS_S
    assert 0 < run.gpu_utilization <= 1


@on_gpu
def test_item_exposes_loading_and_is_not_charged_for_kernels():
    run = train(item=True, steps=STEPS, loading_s=LOADING_S).run
    check_phases(run, data=LOADING_S)
    (call,) = (call for call in run.record.calls if call.phase == "sync")
    assert (call.name, call.location.source) == ("item", "loss.item()")
    assert 0 < call.blocked_s <= call.host_s


@on_gpu
def test_a_wait_inside_empty_cache_is_tied_to_its_line():
    def free_memory(_):
        torch.empty(1 << 22, device="cuda")  # leaves a block in the cache
        torch.cuda.empty_cache()

    run = train(item=False, steps=STEPS, loading_s=LOADING_S, after=free_memory).run
    (call,) = (call for call in run.record.calls if call.phase == "sync")
    assert (call.name, call.location.source) == ("empty_cache", "torch.cuda.empty_cache()")
    assert call.blocked_s > 0


@on_gpu
@pytest.mark.slow
def test_a_rare_pause_keeps_its_step_and_its_line():
    run = train(item=True, steps=40, after=pause_at(33)).run
    check_phases(run, steps=40)
    assert run.steps["seconds"].max() >= 0.8 / 2
    assert "time.sleep(0.8)" in list(run.lines["source"])


@on_gpu
def test_kernels_outside_the_model_are_not_charged_to_it():
    run = train(item=True, steps=STEPS, after=lambda _: launch_kernel(0.02)).run
    check_phases(run, other=0.02)


def test_the_model_is_not_blamed_for_kernels_outside_it():
    phases = {"forward": 1.0, "backward": 2.0, "other": 7.0}
    span = Span("training", 0.0, 10.0, steps=100, samples=100, sampled=phases, busy=phases)
    (finding,) = nbgpudiag.Run(Record(10.0, spans=(span,), model=Model("cuda:0"))).findings
    assert (finding.id, finding.location, finding.command) == ("gpu-bound", None, None)
    assert "outside the model" in finding.advice


@pytest.mark.simulator
@pytest.mark.parametrize("fault", ["mig", "missing", "lost"])
def test_without_nvml_the_events_give_an_estimate(fault, monkeypatch):
    join_profiler_threads()
    monkeypatch.setenv("SIMGPU_NVML", fault)
    run = train(item=True, steps=STEPS, loading_s=LOADING_S).run
    check_phases(run, data=LOADING_S)
    assert run.record.utilization_estimated
    assert 0 < run.gpu_utilization < 1
    assert run.gpu.utilization.isna().all()
    assert any("estimated" in note for note in run.record.notes)


@pytest.mark.simulator
def test_nothing_waits_for_the_gpu_inside_the_loop(simgpu_total):
    counts = []
    train(item=False, steps=40, after=lambda _: counts.append(simgpu_total("syncs")))
    assert len(set(counts)) == 1


def train_on_odd_cards():
    def has_readings():
        record = record_so_far()
        counted = record.cards and record.cards[0].other_processes is not None
        return counted and record.readings and record.wall_s > 0.5  # NVML's figure needs two of its periods

    def wait_for_readings(number):
        if number == STEPS - 1:
            wait_until(has_readings)

    records = {}
    for name, variables in ODD_CARDS.items():
        with mock.patch.dict(os.environ, variables):
            records[name] = train(item=False, steps=STEPS, after=wait_for_readings).run.record
            join_profiler_threads()
    return records


@pytest.mark.simulator
@pytest.mark.slow
def test_odd_cards_are_read_as_they_are():
    records = own_cards.call(train_on_odd_cards)
    cards = {name: record.cards[0] for name, record in records.items()}
    for name, record in records.items():
        assert cards[name].other_processes == int("neighbour" in name), name
        throttled = name in ("hot", "lowered power limit")
        assert {reading.throttled for reading in record.readings} == {float(throttled)}, name
    assert cards["hot"].max_clock_mhz == 1400
    assert records["hot"].readings[0].clock_mhz == pytest.approx(600)
    assert cards["busy neighbour"].other_load == pytest.approx(0.5)
    assert records["busy neighbour"].utilization_estimated
    assert not cards["container"].other_load
    # In a container the load is inferred from the card's utilization, if the readings cover enough of the run.
    inferred_load = cards["busy neighbour in a container"].other_load
    assert inferred_load is None or inferred_load >= 0.5
