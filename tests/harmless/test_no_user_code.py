"""Profiling calls none of the user's methods, and holds on to none of their data."""

import collections
import dataclasses
import gc
import sys
import time
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data

import nbgpudiag

calls = collections.Counter()


def counted(base, *names):
    """A subclass that counts the calls of these methods."""

    def counting(name):
        def method(self, *args, **kwargs):
            calls[base.__name__, name] += 1
            return getattr(base, name)(self, *args, **kwargs)

        return method

    return type(f"Counted{base.__name__}", (base,), {name: counting(name) for name in names})


class Watchful:
    """Counts every way of looking at it."""

    __slots__ = ()

    def __getattribute__(self, name):
        calls[type(self).__name__, name] += 1
        return object.__getattribute__(self, name)

    def __repr__(self):
        calls["repr"] += 1
        return "watchful"

    @property
    def shape(self):
        return (4,)


@dataclasses.dataclass
class WatchfulBatch(Watchful):
    x: object


class WatchfulTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls["torch function"] += 1
        return super().__torch_function__(function, types, args, kwargs)


class Rows(Watchful, data.Dataset):
    def __init__(self, count=40, wait_s=0.0):
        self.count = count
        self.wait_s = wait_s

    def __len__(self):
        calls["len of rows"] += 1
        return self.count

    def __getitem__(self, index):
        time.sleep(self.wait_s)
        return torch.ones(4)


class Buckets(Watchful):
    def __iter__(self):
        return iter([part.tolist() for part in torch.randperm(40).split(4)])

    def __len__(self):
        calls["len of buckets"] += 1
        return 10

    @property
    def batch_size(self):
        return 4


WRAPPERS = {
    "plain": lambda x: x,
    "object": lambda x: Watchful(),
    "dataclass": WatchfulBatch,
    "tensor subclass": lambda x: x.as_subclass(WatchfulTensor),
    "dict": lambda x: counted(dict, "values", "__getitem__", "__iter__", "__len__")(x=x),
    "UserDict": lambda x: counted(collections.UserDict, "values", "__getitem__", "__iter__", "__len__")(x=x),
    "list": lambda x: counted(list, "__getitem__", "__iter__", "__len__")([x]),
}


def train(loader, epochs=2, model=None):
    model = model or torch.nn.Linear(4, 1)
    for _ in range(epochs):
        for _batch in loader:
            model(torch.ones(4, 4)).sum().backward()


def calls_in(job):
    calls.clear()
    job()
    return calls.copy()


def assert_same_calls(job):
    plain = calls_in(job)
    with nbgpudiag.profile() as session:
        profiled = calls_in(job)
    assert calls == profiled == plain
    assert not [note for note in session.run.record.notes if "failed" in note]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_batches_and_samplers_are_not_called(wrapper):
    def collate(rows):
        return WRAPPERS[wrapper](torch.stack(rows))

    assert_same_calls(lambda: train(data.DataLoader(Rows(), batch_sampler=Buckets(), collate_fn=collate)))


def test_a_data_set_that_waits_is_not_called():
    """Its variables are searched for paths."""
    assert_same_calls(lambda: train(data.DataLoader(data.Subset(Rows(wait_s=0.002), range(40)), 4, shuffle=True)))


def test_a_models_methods_are_not_called():
    kind = counted(torch.nn.Linear, "parameters", "named_parameters", "modules", "named_modules", "__hash__")
    assert_same_calls(lambda: train(data.DataLoader(Rows(), 4), model=kind(4, 1)))


def lengths_after(job):
    with nbgpudiag.profile() as session:
        job()
    return [loader.length for loader in session.run.record.loaders]


@pytest.mark.parametrize(
    "make",
    [
        lambda: data.DataLoader(Rows(), 3),
        lambda: data.DataLoader(Rows(), 3, shuffle=True, drop_last=True),
        lambda: data.DataLoader(Rows(), 3, shuffle=True, num_workers=1),
        lambda: data.DataLoader(Rows(), None),
        lambda: data.DataLoader(data.Subset(Rows(), range(10)), 3),
        lambda: data.DataLoader(Rows() + Rows(), 3),
        lambda: data.DataLoader(np.ones((10, 4)), 3),
        lambda: data.DataLoader(Rows(), 3, sampler=data.WeightedRandomSampler([1.0] * 40, 20)),
        lambda: data.DataLoader(Rows(), 3, sampler=data.SubsetRandomSampler([1, 2, 3, 4])),
        lambda: data.DataLoader(Rows(), 3, sampler=data.DistributedSampler(Rows(), 2, 0)),
    ],
)
def test_a_stock_samplers_length_is_known_from_the_first_batch(make):
    loader = make()
    assert lengths_after(lambda: next(iter(loader))) == [len(loader)]


def test_another_samplers_length_is_known_once_asked_for_or_counted():
    loader = data.DataLoader(Rows(), batch_sampler=Buckets())
    assert lengths_after(lambda: next(iter(loader))) == [None]
    assert lengths_after(lambda: (len(loader), next(iter(loader)))) == [10]
    assert lengths_after(lambda: train(loader)) == [10]


def test_loaders_on_one_line_are_told_apart_by_length_only():
    def job():
        datasets = [Rows(count) for count in (40, 8, 40, 8)]
        for dataset in datasets:
            train(data.DataLoader(dataset, 4), epochs=1)

    with nbgpudiag.profile() as session:
        job()
    found = [(loader.length, loader.passes, loader.batches) for loader in session.run.record.loaders]
    assert found == [(10, 2, 20), (2, 2, 4)]


def test_tensors_can_be_swapped_in_any_step():
    model = torch.nn.Linear(4, 1)
    total = torch.zeros(())
    with nbgpudiag.profile():
        for x in data.DataLoader(torch.ones(40, 4), 4):
            torch.utils.swap_tensors(x, x * 2)
            model(x).sum().backward()
            total += x[0, 0]
    assert total == 20


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="NumPy refuses to resize there without a profiler too")
def test_nothing_is_held_during_or_after_the_run():
    model = torch.nn.Linear(4, 1)
    rows = torch.ones(80, 4)
    losses = np.zeros(0)
    text = "ab" * len(rows)

    def step(x):  # so that the variables are a closure's
        model(x).sum().backward()
        return len(losses) + len(text)

    references = sys.getrefcount(text)
    with nbgpudiag.profile():
        for number, x in enumerate(data.DataLoader(rows, 4)):
            step(x)
            time.sleep(0.002)
            losses.resize(number + 1)  # refuses if anyone else holds the array
    gc.collect()
    assert sys.getrefcount(text) == references
    assert [weakref.getweakrefcount(held) for held in (rows, x, losses, model.weight)] == [0] * 4
