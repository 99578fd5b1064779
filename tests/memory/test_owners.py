"""Memory by owner and the peak, on a GPU, against the tensors' own sizes and PyTorch's own statistics."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbgpudiag
from nbgpudiag.diagnose.sizing import larger_batch
from nbgpudiag.measure.memory.walk import Root, Use, Walker
from nbgpudiag.measure.timing import bursts

pytestmark = pytest.mark.gpu
MB = 2**20


@pytest.fixture(autouse=True)
def _no_other_tests_memory():
    """Garbage that is collected within a test would move its figures, and this file's cache another's."""
    gc.collect()
    torch.cuda.empty_cache()
    yield
    torch.cuda.empty_cache()


def megabytes(count):
    return torch.empty(count * MB, dtype=torch.uint8, device="cuda")


def train(rows=4096, each_step=lambda: None):
    model = nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 256)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(6):
        model(torch.zeros(rows, 256, device="cuda")).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        each_step()
    return sum(weight.nbytes for weight in model.parameters())


def holds(value, budget=10**6):
    root = Root.of("value", value)
    Walker(0, budget, {}).walk([root])
    return list(root.holds.values())


def test_a_rise_is_followed_however_long_the_usual_interval_between_bursts(monkeypatch):
    monkeypatch.setattr(bursts, "_interval_s", lambda **_: 1e6)
    monkeypatch.setattr(bursts, "MAX_WINDOW_S", math.inf)
    model = nn.Linear(4, 1).cuda()
    x = torch.zeros(8, 4, device="cuda")
    total = 0
    with nbgpudiag.profile() as session:
        for _ in range(300):
            model(x).mean().backward()
            torch.cuda.synchronize()  # a GPU that is behind shortens the intervals too
            total = total + (torch.empty(MB // 4, device="cuda") * model.bias).sum()  # its graph keeps a megabyte
    assert session.run.record.memory.grown_bytes >= 150 * MB


def test_the_owners_of_a_model_that_is_gone_add_up_to_the_peak():
    torch.cuda.reset_peak_memory_stats()
    with nbgpudiag.profile() as session:
        weight_bytes = train()
    memory = session.run.memory
    assert memory.attrs["peak_bytes"] == torch.cuda.max_memory_allocated()
    assert list(memory["bytes"][["weights", "gradients", "optimizer state"]]) == [weight_bytes] * 2 + [2 * weight_bytes]
    assert memory.attrs["fixed_bytes"] + memory.attrs["batch_bytes"] == memory.attrs["peak_bytes"]
    assert (memory.attrs["batch_size"], memory.attrs["largest_batch_shape"]) == (4096, (4096, 256))
    assert "<summary>Memory</summary>" in session.run.to_html()


def test_an_earlier_peak_is_neither_reset_nor_taken_for_the_runs():
    train()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    train()
    true_bytes = torch.cuda.max_memory_allocated()
    gc.collect()
    megabytes(torch.cuda.mem_get_info()[0] * 3 // 4 // MB)
    torch.cuda.empty_cache()
    earlier_bytes = torch.cuda.max_memory_allocated()
    with nbgpudiag.profile() as session:
        train()
    assert torch.cuda.max_memory_allocated() == earlier_bytes
    assert not torch._C._cuda_isHistoryEnabled()
    assert session.run.record.memory.peak_bytes == pytest.approx(true_bytes, rel=0.05)
    assert session.run.record.model.gpu_peak_bytes < earlier_bytes / 4
    assert larger_batch(session.run.record) == 4 * 4096


def test_a_peak_survives_the_users_own_reset():
    torch.cuda.reset_peak_memory_stats()
    with nbgpudiag.profile() as session:
        megabytes(512)
        train(each_step=torch.cuda.reset_peak_memory_stats)
    assert session.run.record.memory.peak_bytes >= 512 * MB > torch.cuda.max_memory_allocated()


def test_the_users_own_history_stays_on():
    megabytes(1024)
    try:
        with nbgpudiag.profile():
            train(each_step=lambda: torch.cuda.memory._record_memory_history(context=None))
        assert torch._C._cuda_isHistoryEnabled()
    finally:
        torch.cuda.memory._record_memory_history(None)


def test_an_allocator_without_statistics_gives_unknown(monkeypatch):
    def refuse(_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    torch.cuda.init()
    monkeypatch.setattr(torch._C, "_cuda_memoryStats", refuse)
    with pytest.raises(torch.cuda.OutOfMemoryError), nbgpudiag.profile() as session:
        train()
        megabytes(10**6)
    run = session.run
    assert len(run.steps) == 6 and not any("getDeviceStats" in note for note in run.record.notes)
    assert run.record.memory.peak_bytes is None
    assert "unknown" in run.findings[0].evidence


def test_a_run_keeps_no_tensor_of_a_failed_step():
    references = []

    def fail():
        held = megabytes(8)
        references.append(weakref.ref(held))
        megabytes(10**6)

    gc.disable()
    try:
        with nbgpudiag.profile() as session:
            fail()
    except torch.cuda.OutOfMemoryError:
        pass
    finally:
        gc.enable()
    assert session.run.memory["bytes"]["held"] == 8 * MB
    assert references[0]() is None


def test_views_of_one_storage_count_once():
    whole = megabytes(4)
    assert [hold.bytes for hold in holds([whole[:10], {"rest": whole[10:].view(2, -1)}])] == [4 * MB]


def test_a_graph_is_counted_without_recomputing_a_checkpoint():
    calls = []

    def block(x):
        calls.append(1)
        return x.sin().cos()

    x = torch.zeros(MB // 4, device="cuda", requires_grad=True)
    loss = checkpoint(block, x.exp().exp(), use_reentrant=False).sum()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert sum(hold.bytes for hold in holds(loss) if hold.use is Use.SAVED) == 2 * MB
    assert (len(calls), torch.cuda.memory_stats()["allocation.all.allocated"]) == (1, before)


def test_no_method_of_the_users_is_called():
    calls = []

    def spy(*_):
        calls.append(1)
        raise AttributeError

    names = ("__getattr__", "__len__", "__iter__", "__eq__", "__bool__", "__getitem__", "items", "values", "modules")
    methods = dict.fromkeys(names, spy) | {"__class__": property(spy)}
    box = type("Box", (), methods)()
    box.table = type("Table", (dict,), methods)(rows=type("Rows", (list,), methods)([megabytes(1)]))
    box.model = type("Model", (nn.Linear,), {"parameters": spy, "__len__": spy})(512, 512, bias=False, device="cuda")
    box.special = megabytes(1).as_subclass(type("Special", (torch.Tensor,), {"__torch_function__": classmethod(spy)}))
    calls.clear()
    assert {hold.name for hold in holds(box)} == {"value.table['rows']", "value.model", "value.special"}
    assert not calls


def test_a_crowd_of_objects_does_not_hide_its_neighbour():
    crowd = Root.of("crowd", [[[number]] for number in range(20_000)])
    neighbour = Root.of("neighbour", [[[megabytes(1)]]])
    Walker(0, 20_000, {}).walk([crowd, neighbour])
    assert not crowd.is_complete
    assert neighbour.is_complete and len(neighbour.holds) == 1
