"""A source of measurements is one class in one list, and the record says what made it and how it failed."""

from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

import nbgpudiag
from nbgpudiag.measure import recorder
from nbgpudiag.measure.collectors.collector import Collector

METHODS = ["prepare", "start", "stop", "finish", "contribute"]


def train(model=None, rows=None, steps=4):
    model = model or torch.nn.Linear(3, 1)
    for x in DataLoader(rows or [torch.ones(3)] * 2 * steps, 2):
        model(x).sum().backward()


@pytest.fixture
def add_collector(monkeypatch):
    return lambda collector: monkeypatch.setattr(recorder, "COLLECTORS", (*recorder.COLLECTORS, collector))


def test_a_listed_collector_is_taken_through_the_run_and_adds_to_the_record(add_collector, monkeypatch):
    monkeypatch.setattr("nbgpudiag.present.live_warnings.SHORTEST_PAUSE_S", 900)  # its snapshots call `contribute`
    calls = []

    class Witness(Collector):
        loss = "The witness saw nothing"

        def prepare(self):
            calls.append("prepare")

        def start(self):
            calls.append("start")

        def stop(self):
            calls.append("stop")

        def finish(self):
            calls.append("finish")

        def contribute(self, record):
            calls.append("contribute")
            return replace(record, notes=(*record.notes, f"Saw {self.measurement.counter.steps} steps."))

    add_collector(Witness)
    with nbgpudiag.profile() as session:
        calls.append("the user's code")
        train()

    assert calls == ["prepare", "start", "the user's code", "stop", "finish", "contribute"]
    assert "Saw 4 steps." in session.run.record.notes


@pytest.mark.parametrize("method", METHODS)
def test_a_collector_that_fails_costs_only_its_own_results(add_collector, method):
    def fail(*_):
        raise RuntimeError("planted fault")

    add_collector(type("Broken", (Collector,), {"loss": "Something is missing", method: fail}))
    with nbgpudiag.profile() as session:
        train()

    assert len(session.run.steps) == 4
    assert "Something is missing (RuntimeError: planted fault)." in session.run.record.notes


def test_a_finished_run_has_the_packages_version_and_no_failure():
    with nbgpudiag.profile() as session:
        train()

    assert session.run.record.package_version == nbgpudiag.__version__
    assert session.run.record.failure is None


class BadRows:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        raise KeyError("no such row")


class BadGradient(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y.register_hook(lambda _: 1 / 0)
        return y


@pytest.mark.parametrize(
    ("loop", "error", "phase", "source"),
    [
        (lambda: train(rows=BadRows()), KeyError, "data", 'raise KeyError("no such row")'),
        (lambda: train(torch.nn.Linear(5, 1)), RuntimeError, "forward", "model(x).sum().backward()"),
        (lambda: train(BadGradient(3, 1)), ZeroDivisionError, "backward", "1 / 0"),
        (lambda: int("seven"), ValueError, None, 'int("seven")'),
    ],
)
def test_a_failure_names_its_type_phase_and_line(loop, error, phase, source):
    with pytest.raises(error) as caught, nbgpudiag.profile() as session:
        loop()

    failure = session.run.record.failure
    assert failure.type == error.__name__
    assert failure.message == str(caught.value)
    assert failure.phase == phase
    assert source in failure.location.source
    assert failure.requested_bytes is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_running_out_of_memory_records_the_bytes_asked_for(device):
    size = 2**48
    with pytest.raises(RuntimeError), nbgpudiag.profile() as session:
        torch.empty(size, dtype=torch.uint8, device=device)

    assert session.run.record.failure.requested_bytes == size


def test_lazy_parameters_are_counted_once_they_have_a_shape():
    with nbgpudiag.profile() as session:
        train(torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.LazyLinear(2)))

    assert session.run.record.model.parameters == (3 * 5 + 5) + (5 * 2 + 2)


@pytest.mark.parametrize("evaluations", [1, 20])
def test_the_models_line_is_the_one_that_trains_even_if_the_cell_evaluates_first(evaluations):
    model = torch.nn.Linear(3, 1)
    x = torch.ones(2, 3)
    with nbgpudiag.profile() as session:
        with torch.no_grad():
            for _ in range(evaluations):
                model(x)  # evaluation
        for _ in range(4):
            model(x).sum().backward()  # training

    assert session.run.record.model.called_at.source.endswith("# training")


def test_a_dataloaders_warning_points_where_it_would_without_us():
    def place_of_warning():
        with pytest.warns(UserWarning, match="worker processes") as caught:
            DataLoader([0], num_workers=100_000)
        return caught[0].filename, caught[0].lineno

    with nbgpudiag.profile():
        profiled = place_of_warning()

    assert profiled == place_of_warning()
