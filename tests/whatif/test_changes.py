"""Each change reaches the loop, or is refused with the reason."""

import ctypes
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
import torch
from fingerprints import traceless

from nbgpudiag.record.model import Record
from nbgpudiag.runtime.patches import Patches
from nbgpudiag.whatif import obstacles
from nbgpudiag.whatif.changes import Setup, apply, parse
from nbgpudiag.whatif.loader_overrides import Loaders

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def seen(notebook):
    """What the cell passes to `see`. That cannot be copied, so the rerun happens in the kernel and shares it."""
    values = []
    notebook.variables["see"] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(values.append)
    return values


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("num_workers=4,pin_memory=true", {"num_workers": 4, "pin_memory": True}),
        ("device=cpu, amp=bfloat16", {"device": "cpu", "amp": "bfloat16"}),
        ("variables.SHAPE=(1,2),variables.NAME=a", {"variables": {"SHAPE": (1, 2), "NAME": "a"}}),
        ("variables={'A': 1, 'B': 2},tf32=False", {"variables": {"A": 1, "B": 2}, "tf32": False}),
        ("variables={'A': 1, 'B': (2, 3)},tf32=False", {"variables": {"A": 1, "B": (2, 3)}, "tf32": False}),
        ("edit={'f(a, g(b))': 'f(a, b)'}", {"edit": {"f(a, g(b))": "f(a, b)"}}),
        ("variables.A='x,y=1',variables={'B': 2}", {"variables": {"A": "x,y=1", "B": 2}}),
    ],
)
def test_parse(text, changes):
    assert parse(text) == changes


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("workers=4", "The choices are num_workers, batch_size"),
        ("num_workers", "KEY=VALUE"),
        ("num_workers=-1", "0 or more"),
        ("batch_size=true", "whole number"),
        ("batch_size=2.5", "whole number"),
        ("pin_memory=2", "True or False"),
        ("device=tpu", "'cpu'"),
        ("variables=3", "a dict"),
        ("variables={{'A': 1}}", "a dict"),
    ],
)
def test_bad_changes_name_the_choices(text, words):
    with pytest.raises(ValueError, match=words):
        parse(text)


def test_bad_arguments_raise_before_any_rerun(notebook):
    run = notebook.loop()
    for call in (lambda: run.what_if(speed=2), lambda: run.tune(seconds=0), lambda: run.tune(allow=["magic"])):
        with pytest.raises(ValueError, match=r"choices|above 0"):
            call()
    assert run.experiments == []


WORKER = """
    def collate(rows):
        info = torch.utils.data.get_worker_info()
        return *torch.utils.data.default_collate(rows), info.num_workers if info else 0
"""
LOADERS = {
    "in a dict": ("loaders = {'a': DataLoader(data, 4, collate_fn=collate)}", "loaders['a']"),
    "in the cell": ("", "DataLoader(data, 4, True, collate_fn=collate)"),
    "a sampler": (
        "sampler = torch.utils.data.WeightedRandomSampler([1] * 96, 96)\n"
        "weighted = DataLoader(data, 4, sampler=sampler, collate_fn=collate)",
        "weighted",
    ),
    "a batch sampler": (
        """
        class Buckets:
            def __init__(self, batch_size): self.batch_size = batch_size
            def __iter__(self): return (rows.tolist() for rows in torch.randperm(96).split(self.batch_size))
        loader = DataLoader(data, batch_sampler=Buckets(4), collate_fn=collate)
        """,
        "loader",
    ),
    "a subclass": (
        """
        class Scaled(DataLoader):
            def __init__(self, scale):
                super().__init__(data, 4, collate_fn=collate)
                self.scale = scale
            def __iter__(self): return ((x * self.scale, y, n) for x, y, n in super().__iter__())
        loader = Scaled(2)
        """,
        "loader",
    ),
    "Accelerate": (
        "from accelerate.data_loader import prepare_data_loader\n"
        "loader = prepare_data_loader(DataLoader(data, 4, collate_fn=collate), 'cpu', 1, 0)",
        "loader",
    ),
    "torchdata": (
        "from torchdata.stateful_dataloader import StatefulDataLoader\n"
        "loader = StatefulDataLoader(data, 4, shuffle=True, collate_fn=collate)",
        "loader",
    ),
    "a sharded stream": (
        """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                info = torch.utils.data.get_worker_info()
                return (data[n] for n in (range(info.id, 96, info.num_workers) if info else range(96)))
        loader = DataLoader(Stream(), 4, collate_fn=collate)
        """,
        "loader",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOADERS)
def test_workers_and_batch_size_combine(notebook, seen, kind):
    notebook.run(WORKER)
    notebook.run(LOADERS[kind][0])
    notebook.profile(f"for x, y, workers in {LOADERS[kind][1]}:\n    step(x, y); see((len(x), workers))")
    traceless(notebook, num_workers=2, batch_size=8, prefetch_factor=1, persistent_workers=True)
    assert set(seen) == {(4, 0), (8, 2)}


def test_evaluation_keeps_its_loader(notebook, seen):
    notebook.loop(
        "held_out = DataLoader(data, 32)", before="with torch.no_grad():\n    for x, _ in held_out: see(len(model(x)))"
    )
    traceless(notebook, batch_size=8)
    assert set(seen) == {32}


def test_a_batch_that_leaves_two_steps_an_epoch_is_still_timed(notebook):
    notebook.loop()
    assert traceless(notebook, batch_size=48).speedup


def test_cached_batch_repeats_one(notebook, seen):
    notebook.loop(each="see(x.sum().item())")
    seen.clear()
    traceless(notebook, cached_batch=True)
    assert len(set(seen[:8])) == 1 < len(set(seen))


@pytest.mark.parametrize("where", ["setup", "cell"])
def test_variables_override_the_users_own(notebook, seen, where):
    notebook.run("BATCH = 4" if where == "setup" else "")
    notebook.profile("BATCH = 4\n" * (where == "cell") + "for _ in range(20): step(*data[:BATCH]); see(BATCH)")
    assert traceless(notebook, variables={"BATCH": 16}).label == "BATCH = 16"
    assert set(seen) == {4, 16}


def test_the_magic_makes_what_ifs(notebook):
    run = notebook.profile("for x, y in loader: step(x, y)", "--what-if batch_size=8,num_workers=0 --what-if tf32=true")
    assert [(e.label, bool(e.speedup)) for e in run.experiments] == [
        ("batch 4 → 8, workers 0 → 0", True),
        ("TF32", False),
    ]


STREAM = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            {}
            return (data[n] for n in range(96))
    loader = DataLoader(Stream(), 4)
"""
FIXED = """
    class Fixed(list):
        pass
    batches = Fixed(torch.arange(96).view(24, 4).tolist()); batches.batch_size = 4
    loader = DataLoader(data, batch_sampler=batches)
"""
SPAWNING = """
    class Rows(TensorDataset): pass
    loader = DataLoader(Rows(*data.tensors), 4)
    vars(loader)["_DataLoader__multiprocessing_context"] = torch.multiprocessing.get_context("spawn")
"""


@pytest.mark.parametrize(
    ("setup", "changes", "words", "button"),
    [
        ("loader = list(loader)", {"num_workers": 2}, "read no DataLoader", "More workers"),
        ("", {"pin_memory": True}, "needs a model on a GPU", "Pinned memory"),
        ("", {"persistent_workers": True}, "needs workers", None),
        ("", {"local_data": True}, "opened no data file", None),
        ("", {"variables": {"data": 1}}, "never reads `data`", None),
        (STREAM.format("pass"), {"num_workers": 2}, "get_worker_info", None),
        (STREAM.format("torch.utils.data.get_worker_info()"), {"num_workers": 2}, "get_worker_info", None),
        ("loader = DataLoader(list(loader), None)", {"batch_size": 8}, "ready-made", "Larger batch"),
        (FIXED, {"batch_size": 8}, "stayed at 4", None),
        (SPAWNING, {"num_workers": 1}, "cannot import `Rows`", "More workers"),
        pytest.param(
            "loader = DataLoader(TensorDataset(*(t.cuda() for t in data.tensors)), 4)",
            *({"num_workers": 1}, "CUDA tensors", "Pinned memory"),
            marks=pytest.mark.gpu,
        ),
        pytest.param(
            "loader.collate_fn = lambda rows: [t.cuda() for t in torch.utils.data.default_collate(rows)]",
            *({"num_workers": 1}, "CUDA tensors", None),
            marks=pytest.mark.gpu,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_what_cannot_apply_is_refused(notebook, setup, changes, words, button):
    run = notebook.loop(setup)
    assert words in traceless(notebook, ["refused"], **changes).reason
    assert not button or words in next(offer.refusal for offer in run.offers() if offer.name == button)


def test_the_record_rules_changes_out(notebook):
    run = notebook.loop()
    record = run.record
    run.record = replace(record, machine=replace(record.machine, shm_free_bytes=100))
    assert "/dev/shm" in run.what_if(num_workers=2).reason
    run.record = replace(record, loaders=(replace(record.loaders[0], unused=True),))
    assert "does not train on its batches" in run.what_if(batch_size=8).reason
    run.record = replace(record, ranks=("two", "ranks"))
    assert "Several ranks" in run.what_if().reason and "Several ranks" in run.tune().reason


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("changes", "look", "values"),
    [
        ({"pin_memory": True}, "x.is_pinned()", {False, True}),
        ({"amp": "float16"}, "model(x.to(DEVICE)).dtype", {torch.float32, torch.float16}),
        ({"tf32": True}, "torch.backends.cuda.matmul.allow_tf32", {False, True}),
        ({"cudnn_benchmark": True}, "torch.backends.cudnn.benchmark", {False, True}),
        (
            {"device": "cpu"},
            "(loss + torch.zeros(1, device=DEVICE) + torch.ones(1).cuda()).device.type",
            {"cuda", "cpu"},
        ),
    ],
    ids=["pin_memory", "amp", "tf32", "cudnn_benchmark", "device"],
)
def test_changes_on_the_card(notebook, seen, changes, look, values):
    notebook.loop(each=f"see({look})")
    traceless(notebook, **changes)
    assert set(seen) == values


@pytest.mark.slow
def test_local_data_reads_a_copy(notebook, decisive, seen, slow_mount, tmp_path):
    (source := tmp_path / "source").mkdir()
    for n in range(96):
        (source / str(n)).write_text("1")
    notebook.variables["ROOT"] = root = slow_mount(source, 30)
    setup = """
        class Files(TensorDataset):
            def __getitem__(self, index):
                with open(ROOT / str(index)) as file:
                    see(os.fstat(file.fileno()).st_dev); assert file.read() == "1"
                return super().__getitem__(index)
        loader = DataLoader(Files(*data.tensors), 4, shuffle=True)
    """
    notebook.loop(setup)
    experiment = traceless(notebook, ["faster"], local_data=True)
    assert len(set(seen) - {root.stat().st_dev}) == 1
    assert f"cp -r {root}" in experiment.code


@contextmanager
def applied(changes, record=None):
    """The changes in force in this process, as they are in a rerun."""
    with ExitStack() as stack:
        patches = stack.enter_context(Patches())
        setup = Setup(record or Record(1.0), stack, patches.set, [], Loaders(record), {})
        apply(changes, setup)
        setup.loaders.install(patches.set, patches, [])
        yield setup


def test_a_loader_class_that_the_cell_imports_is_changed(notebook):
    with applied({"batch_size": 8}, notebook.loop().record) as setup:

        class Own(torch.utils.data.DataLoader):
            def _get_iterator(self):
                return torch.utils.data.dataloader._SingleProcessDataLoaderIter(self)

        class Derived(Own):
            def _get_iterator(self):
                return super()._get_iterator()

        loader = Derived(notebook["data"], 4)
        assert {len(x) for x, _ in loader} == {8}
        assert setup.loaders.fed_by is loader
        assert setup.loaders.passes == 1


def test_a_stateful_loader_made_in_the_cell_is_changed_and_still_saves_its_state(notebook):
    from torchdata.stateful_dataloader import StatefulDataLoader

    with applied({"batch_size": 8, "num_workers": 1}, notebook.loop().record) as setup:
        loader = StatefulDataLoader(notebook["data"], 4)
        batches = iter(loader)
        assert (len(next(batches)[0]), setup.loaders.workers) == (8, 1)
        loader.load_state_dict(loader.state_dict())
        assert len(list(loader)) == len(loader) - 1
        setup.loaders.stop_workers()


def test_looking_for_obstacles_calls_none_of_the_users_code():
    calls = []

    def spy(base, name):
        def method(self, *args):
            calls.append(name)
            return getattr(base, name)(self, *args)

        return method

    class Watched:
        __getattribute__ = spy(object, "__getattribute__")

    class Rows(Watched, list):
        __getitem__ = spy(list, "__getitem__")
        __iter__ = spy(list, "__iter__")
        __len__ = spy(list, "__len__")

    class Traced(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            calls.append("__torch_function__")
            return super().__torch_function__(*args, **kwargs)

    rows = Rows([Watched(), torch.zeros(1).as_subclass(Traced)])
    loader = torch.utils.data.DataLoader(rows, batch_sampler=Rows([[0]]))
    calls.clear()
    assert obstacles.of_loader(loader) == {obstacles.Blocked.RESIZING: obstacles.OWN_BATCHES}
    assert calls == []


@pytest.mark.gpu
def test_amp_can_be_turned_off_however_autocast_is_written():
    layer = torch.nn.Linear(4, 4).cuda()
    made_before = torch.autocast("cuda")
    with applied({"amp": False}):
        for region in (torch.autocast(device_type="cuda"), torch.autocast("cuda", torch.float16), made_before):
            with region:
                assert layer(torch.ones(2, 4).cuda()).dtype == torch.float32
    with made_before:
        assert layer(torch.ones(2, 4).cuda()).dtype == torch.float16


@pytest.mark.gpu
def test_amp_overrides_the_users_switch_but_not_protected_regions():
    layer = torch.nn.Linear(4, 4).cuda()
    x = torch.ones(2, 4).cuda()
    use_amp = False

    class Protected(torch.nn.Module):
        def forward(self, x):
            with torch.autocast("cuda", enabled=False):
                return layer(x)

    @torch.autocast("cuda", enabled=use_amp)
    def decorated():
        return layer(x)

    library = {"__name__": "torch.nn.functional", "torch": torch, "layer": layer}
    exec("def protected(x):\n    with torch.autocast('cuda', enabled=False):\n        return layer(x)", library)

    with applied({"amp": "bfloat16"}):
        assert decorated().dtype == torch.bfloat16
        assert library["protected"](x).dtype == torch.float32
        assert Protected()(x).dtype == torch.float32
        with torch.autocast(device_type="cuda", dtype=torch.float16, enabled=use_amp):
            assert layer(x).dtype == torch.bfloat16
            assert Protected().forward(x).dtype == torch.float32
            with torch.autocast("cuda", enabled=False):
                assert layer(x).dtype == torch.float32
    assert not torch.is_autocast_enabled()


def run_python(source, **environment):
    """Run in a process of its own, for state that cannot be put back, and return the words that it prints."""
    done = subprocess.run([sys.executable, "-c", source], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


TF32_AGAINST_THE_NEW_INTERFACE = """
import torch
from nbgpudiag.whatif.changes import Setup, apply

for users_own, enabled in (("tf32", False), ("ieee", True)):
    setup = Setup(None, None, None, [], None, {})
    apply({"tf32": enabled}, setup)
    torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = users_own
    for callback in setup.after_first_step:
        callback()
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    print(matmul.fp32_precision, cudnn.conv.fp32_precision, matmul.allow_tf32, cudnn.allow_tf32)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this PyTorch has only the older interface")
def test_tf32_overrides_fp32_precision():
    printed = run_python(TF32_AGAINST_THE_NEW_INTERFACE)
    assert printed == ["ieee", "ieee", "False", "False", "tf32", "tf32", "True", "True"]


TIMING_ON_THE_SECOND_CARD = """
import torch
from nbgpudiag.record.model import Model, Record
from nbgpudiag.whatif.changes import timed_card
from nbgpudiag.whatif.loader_overrides import Loaders
from nbgpudiag.whatif.timing import Pace, StepTimer

x = torch.ones(4, 4, device="cuda:1")
card = timed_card(Record(1.0, model=Model("cuda:1")), {})
watch = StepTimer(Pace(600, 600, 1.0, 0.1), Loaders(None), card, lambda steps: None)
for _ in range(6):
    x @ x
    watch(True, 4)
torch.cuda.current_stream(1).synchronize()
print(*{block.event.device for block in watch.steady()}, torch._C._cuda_hasPrimaryContext(0))
"""


@pytest.mark.slow
@pytest.mark.simulator
def test_steps_are_timed_on_the_models_card_with_no_context_on_another():
    assert run_python(TIMING_ON_THE_SECOND_CARD, SIMGPU_COUNT="2") == ["cuda:1", "False"]


@pytest.mark.gpu
def test_the_cards_capability_is_recorded(notebook):
    major, minor = torch.cuda.get_device_capability(0)
    assert notebook.loop().record.cards[0].capability == major + minor / 10
