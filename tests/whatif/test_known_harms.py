"""Ordinary cells to which a rerun on the user's own objects would do harm. Each gets a verdict, and leaves no trace."""

import gc
import signal
import sys
import weakref
from unittest import mock

import psutil
import pytest
import torch
from fingerprints import MEASURED, traceless

pytestmark = [pytest.mark.usefixtures("quick"), pytest.mark.places("process")]

NATIVE_WRITERS = {
    "setup": "import cv2, pandas as pd, polars as pl, pyarrow as pa, pyarrow.csv, tables",
    "before": """
        video = cv2.VideoWriter("a.avi", cv2.VideoWriter_fourcc(*"MJPG"), 10, (32, 32))
        table = pa.csv.CSVWriter("a.csv", pa.schema([("time", pa.float64())]))
    """,
    "each": """
        row = {"time": [time.time()]}
        video.write(np.random.randint(255, size=(32, 32, 3), dtype="u1"))
        table.write_table(pa.table(row))
        pd.DataFrame(row).to_hdf("a.h5", key="log", append=True)
        pl.DataFrame(row).write_ndjson("a.jsonl")
        pl.LazyFrame(row).sink_parquet("a.parquet")
    """,
    "after": "video.release(); table.close()",
}
IN_BOTH = pytest.mark.places("process", "kernel")


@pytest.mark.slow
@IN_BOTH
def test_native_writers(notebook):
    notebook.loop(**NATIVE_WRITERS)
    traceless(notebook, batch_size=8)


@IN_BOTH
def test_a_store_that_writes_on_its_own_event_loop(notebook, place):
    pytest.importorskip("zarr", minversion="3")  # an older one has no event loop
    opening = "store = zarr.open_array('out.zarr', mode='w', shape=(24,), chunks=(1,), dtype='f4')"
    notebook.loop("import zarr", "store[i] = loss.item()", before=opening)
    experiment = traceless(notebook, ["refused"] if place == "kernel" else MEASURED, batch_size=8)
    assert place != "kernel" or "line 2 passes work to a thread of the kernel's through zarr" in experiment.reason


@pytest.mark.slow
@pytest.mark.places("no-landlock", "kernel")
def test_joblibs_reused_workers(notebook):
    saving = "joblib.Parallel(2)([joblib.delayed(np.save)(os.path.abspath('a.npy'), time.time())])"
    notebook.loop("import joblib", f"i == 1 and {saving}")
    try:
        traceless(notebook, batch_size=8)
        notebook.run(saving)
    finally:
        notebook.run("joblib.externals.loky.get_reusable_executor().shutdown()")


@IN_BOTH
def test_checkpoints_under_a_compilers_cache(notebook, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "work"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "work" / "save"))
    before = "shutil.rmtree('saved', ignore_errors=True); os.makedirs('saved')"
    notebook.loop(each="torch.save(model.state_dict(), f'saved/{i}.pt')", before=before)
    traceless(notebook, batch_size=8)


@pytest.mark.places("kernel")
def test_an_alarm_is_not_left_armed(notebook):
    notebook.loop("import signal", before="signal.alarm(3600)", after="signal.alarm(0)")
    traceless(notebook, batch_size=8)
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


@pytest.mark.places("kernel")
def test_a_bounded_cache_keeps_its_rows(notebook):
    notebook.loop("""
        import functools
        @functools.lru_cache(maxsize=32)
        def read(index): return torch.full((4,), float(index)), torch.zeros(1)
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 96
            def __getitem__(self, index): return read(index)
        loader = DataLoader(Rows(), batch_size=4, shuffle=True)
    """)
    cache = notebook["read"].cache_info()
    traceless(notebook, batch_size=8)
    assert notebook["read"].cache_info() == cache
    assert [notebook["read"](index)[0][0] for index in range(96)] == list(range(96))


@pytest.mark.slow
@IN_BOTH
def test_compiled_code_is_compiled_anew_and_the_users_stays_as_it_was(notebook):
    notebook.run("""
        graphs = []
        def backend(graph, _):
            graphs.append(1)
            return graph.forward
        class Net(nn.Linear):
            def forward(self, x): return super().forward(x).relu(), torch.compiler.is_compiling()
        def double(x): return 2 * x, torch.compiler.is_compiling()
        wrapped, method = torch.compile(Net(4, 4), backend=backend), Net(4, 4)
        method.compile(backend=backend)
        double = torch.compile(double, backend=backend)
        def all_are_compiled(x): return wrapped(x)[1] and method(x)[1] and double(x)[1]
        all_are_compiled(torch.ones(4, 4))
    """)
    notebook.loop(each="assert all_are_compiled(x)")
    compiled = len(notebook["graphs"])
    assert "differs" not in traceless(notebook, batch_size=8).reason
    notebook.run("assert all_are_compiled(torch.ones(4, 4))")
    assert len(notebook["graphs"]) == compiled
    notebook.run("assert all_are_compiled(torch.ones(8, 4))")
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.places("kernel")
def test_a_compiled_step(notebook):
    notebook.loop("step = torch.compile(step, backend='eager')")
    traceless(notebook)
    notebook.run("step(*data[:4])")
    torch.compiler.reset()


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this PyTorch has only the older interface")
@pytest.mark.gpu
@pytest.mark.places("kernel")
def test_an_inherited_precision_stays_inherited(notebook, request):
    request.addfinalizer(lambda: setattr(torch.backends, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "none"
    torch.backends.fp32_precision = "tf32"
    assert notebook.loop().what_if(tf32=True).speedup
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    torch.backends.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == "none"
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.slow
@pytest.mark.places("kernel")
def test_the_start_method_stays_open(notebook):
    import multiprocessing

    multiprocessing.set_start_method(None, force=True)
    try:
        assert notebook.loop().what_if(num_workers=1).speedup
        assert multiprocessing.get_start_method(allow_none=True) is None
    finally:
        multiprocessing.set_start_method("fork", force=True)


@pytest.mark.places("kernel", extra=[])
@pytest.mark.parametrize(
    "data",
    ["'ab' * 50_000_000", "np.ones(10**8, 'u1')", "torch.ones(10**8, dtype=torch.uint8)", "[None] * 12_500_000"],
)
def test_deleting_data_after_a_run_frees_it(notebook, data):
    notebook.loop(f"corpus = {data}", "corpus[i]")
    held_bytes = psutil.Process().memory_info().rss
    notebook.run("del corpus")
    gc.collect()
    assert held_bytes - psutil.Process().memory_info().rss > 0.8 * 10**8


@pytest.mark.places("kernel")
def test_a_what_if_holds_nothing_that_needs_a_garbage_collection(notebook):
    run = notebook.loop("table = torch.ones(99)", "table.sum()")
    table = weakref.ref(notebook["table"])
    gc.collect()
    with mock.patch("gc.collect"), mock.patch("gc.enable"):
        assert run.what_if().speedup
    del notebook.variables["table"]
    is_freed = table() is None
    gc.enable()
    assert is_freed


@pytest.mark.places("kernel", extra=[])
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="NumPy refuses to resize there without a profiler too")
def test_a_profiled_cell_can_resize_arrays_and_swap_tensors(notebook):
    swapping = "torch.__future__.set_swap_module_params_on_conversion"
    try:
        notebook.loop(
            "losses = np.zeros(0)", "losses.resize(i + 1)", before=f"{swapping}(True); model.double().float()"
        )
    finally:
        notebook.run(f"{swapping}(False)")
    notebook.run("losses.resize(30)")
    traceless(notebook)
