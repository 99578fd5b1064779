"""The copy is the same program as the original. Each cell checks that itself, so a wrong copy fails the rerun."""

import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
from fingerprints import traceless

from nbgpudiag.sandbox.copying.copy import Copy

pytestmark = [pytest.mark.usefixtures("quick"), pytest.mark.places("process", "kernel")]

# Set-up, and what the cell then does before its loop.
OBJECTS = {
    "functions see the cell's variables": ("def rate(): return RATE", "RATE = time.time(); assert rate() == RATE"),
    "shared closures": (
        """
        def make():
            count = 0
            def bump():
                nonlocal count
                count += 1
            return bump, lambda: count
        bump, look = make()
        """,
        "bump(); assert look() == 1",
    ),
    "shared memory": (
        "array = np.zeros((9, 9), 'f4'); column = array[::-1, 2]; over = torch.from_numpy(array); part = over[8]",
        "column += 1; assert over.sum() == 9 and part[2] == 1",
    ),
    "views that are conjugated or negated lazily": (
        "_conjugate = torch.tensor([1 + 2j]).conj(); _negated = _conjugate.imag",  # `state` cannot read their bytes
        "assert _conjugate.item() == 1 - 2j and _negated.item() == -2",
    ),
    "tied weights and hooks": (
        """
        tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)); tied[1].weight = tied[0].weight
        calls = []
        handle = tied.register_forward_hook(lambda *_: calls.append("module"))
        tied[0].bias.register_hook(lambda grad: calls.append("tensor"))
        class Own(torch.optim.SGD):
            def __init__(self, weights): super().__init__(weights, 0.1); self.extra = 7
        own = Own(tied.parameters()); own.register_step_post_hook(lambda *_: calls.append("step"))
        """,
        """
        assert tied[1].weight is tied[0].weight is own.param_groups[0]["params"][0] and own.extra == 7
        tied.register_forward_hook(lambda *_: calls.append("new"))
        tied(torch.ones(2)).sum().backward(); own.step(); handle.remove(); tied(torch.ones(2))
        assert calls == ["module", "new", "tensor", "step", "new"], calls
        """,
    ),
    "classes": (
        """
        import abc, dataclasses, enum, typing
        class Colour(enum.Enum): RED = 1
        class Point(typing.NamedTuple): x: int
        @dataclasses.dataclass(frozen=True, slots=True)
        class Frozen:
            colour: Colour
            sizes: list = dataclasses.field(default_factory=list)
        class Forwarding(list):
            def __init__(self): super().__init__([1]); self.inner = Point(3)
            def __getattr__(self, name): return getattr(self.inner, name)
        class Unpicklable(abc.ABC):
            def __reduce__(self): raise TypeError("no")
        class Careless:
            def __getstate__(self): self.value = None
        frozen, forwarding, unpicklable, careless = Frozen(Colour.RED), Forwarding(), Unpicklable(), Careless()
        careless.value = 1
        """,
        """
        assert frozen == Frozen(Colour.RED) and dataclasses.replace(frozen).colour is Colour.RED
        assert (forwarding.x, forwarding, careless.value) == (3, [1], 1) and isinstance(unpicklable, Unpicklable)
        torch.save(frozen.colour, "colour.pt")
        """,
    ),
    "hooks of classes, and keys in a cycle": (
        """
        registered = []
        class Registry:
            def __init_subclass__(cls, name): registered.append(name)
        class Member(Registry, name="first"):
            def __hash__(self): return self.key
        one, other = Member(), Member()
        one.key, other.key = 1, 2
        one.peers, other.peers = {other}, {one}
        class Square(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * x)
            backward = staticmethod(lambda context, grad: grad)
        smallest = torch.finfo(torch.half)
        class Options(dict):
            def __init__(self): self.__dict__ = self
        options = Options()
        """,
        """
        class Later(Registry, name="second"): pass
        assert registered == ["first", "second"] and other in one.peers and smallest.bits == 16
        options["rate"] = time.time(); assert options.rate == options["rate"]
        Square.apply(torch.ones((), requires_grad=True)).backward()
        """,
    ),
    "locks and weak references": (
        """
        import weakref
        lock, ready = threading.RLock(), threading.Event()
        ready.set()
        weak, proxy, table = weakref.ref(model), weakref.proxy(model), weakref.WeakKeyDictionary({model: 1})
        """,
        "with lock: assert ready.is_set() and weak() is model and proxy.training and table[model] == 1",
    ),
    "files that are read": (
        """
        import h5py
        with h5py.File("a.h5", "w") as file: file["rows"] = [4, 5]
        np.save("a.npy", np.arange(9))
        rows, mapped = h5py.File("a.h5", rdcc_nbytes=4096)["rows"], np.load("a.npy", mmap_mode="r")
        import mmap
        with open("a.npy", "r+b") as file: raw = mmap.mmap(file.fileno(), 0)
        window = memoryview(mapped)[2:]
        """,
        """
        assert rows[1] == 5 == mapped[5] == window[3] and not mapped.flags.writeable; raw[-1] += 1
        assert rows.file.id.get_access_plist().get_cache()[2] == 4096
        """,
    ),
    "progress bars and widgets": (
        "import ipywidgets, tqdm.notebook\n"
        "bar, drawn, slider = tqdm.tqdm(total=9), tqdm.notebook.tqdm(total=9), ipywidgets.IntSlider(7)",
        "bar.update(); drawn.refresh(); assert slider.value == 7",
    ),
    "data that the cell replaces": (
        "import types; text, split = 'Ab' * 9999, types.SimpleNamespace(inputs=np.ones((99, 2)))",
        """
        assert text[0] == "A" and split.inputs.ndim == 2
        text = text.lower(); split.inputs = split.inputs.ravel()
        """,
    ),
    "data that the cell deletes": ("unwanted = np.ones(99)", "assert unwanted.sum() == 99; del unwanted"),
    "a layer that the cell replaces": (
        "tuned = nn.Sequential(nn.Linear(4, 9))",
        "tuned.float(); tuned[0] = nn.Linear(tuned[0].in_features, 2)",
    ),
}


def test_objects_keep_their_meaning(notebook):
    for setup, _ in OBJECTS.values():
        notebook.run(setup)
    notebook.loop(before="\n".join(textwrap.dedent(check) for _, check in OBJECTS.values()))
    traceless(notebook)
    assert notebook["careless"].value == 1
    notebook.run("bar.close(); rows.file.close()")


@pytest.mark.places("kernel")
def test_a_chain_deeper_than_the_stack(notebook):
    chain = "import types\nchain = None\nfor _ in range(5000): chain = types.SimpleNamespace(rest=chain)"
    assert notebook.loop(chain, "assert chain.rest.rest").what_if().speedup


@pytest.mark.places("kernel")
def test_a_mapped_file_stays_when_the_runs_checkpoint_is_hidden(notebook):
    notebook.run("seen = np.memmap('seen', 'u1', 'w+', shape=9)")
    notebook.profile("""
        if not Path("checkpoint").exists():
            for x, y in loader:
                step(x, y)
            seen[0] = 1
            seen.flush()
            Path("checkpoint").touch()
    """)
    traceless(notebook)


def test_changes_to_modules_are_carried(notebook, monkeypatch):
    import torch
    from PIL import Image, ImageFile

    monkeypatch.setitem(Image.SAVE, "OWN", None)
    monkeypatch.setattr(torch.nn.functional, "mish", torch.nn.functional.mish)
    monkeypatch.setattr(torch.nn.Tanh, "forward", torch.nn.Tanh.forward)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.delitem(sys.modules, "settings", raising=False)
    Path("settings.py").write_text("RATE = 1\nopen('imports.txt', 'a').write('x')\ndef rate(): return RATE")
    notebook.run("""
        import settings, torch.nn.functional as F
        from PIL import Image, ImageFile
        settings.RATE = 2
        mish = F.mish
        F.mish = lambda x: mish(x) * 0 + 3
        setattr(nn.Tanh, "forward", lambda self, x: 4)
        ImageFile.LOAD_TRUNCATED_IMAGES = True
        torch.backends.cudnn.deterministic = True
        Image.SAVE["OWN"] = lambda *_: 5
    """)
    checks = """
        import settings as again
        assert (again.rate(), F.mish(torch.ones(1)), nn.Tanh()(0)) == (2, 3, 4) and again is settings
        assert ImageFile.LOAD_TRUNCATED_IMAGES and torch.backends.cudnn.deterministic and Image.SAVE["OWN"]() == 5
        assert Path("imports.txt").read_text() == "x"
    """
    notebook.loop(before=checks)
    Path("settings.py").write_text("raise SystemExit('edited since its import')")
    traceless(notebook)
    assert sys.modules.pop("settings") is notebook["settings"]


def test_nothing_leaks_from_one_round_to_the_next(notebook):
    cell = """
        assert not torch.backends.cudnn.benchmark and "STAGE" not in os.environ and not hasattr(nn.Identity, "mark")
        torch.backends.cudnn.benchmark = True; os.environ["STAGE"] = "1"; nn.Identity.mark = 1
    """
    notebook.loop(
        before=cell, after="torch.backends.cudnn.benchmark = False; del os.environ['STAGE'], nn.Identity.mark"
    )
    traceless(notebook)


@pytest.mark.places("kernel", extra=[])
def test_memory_that_is_shared_or_mapped_is_stored_once_or_not_at_all(notebook):
    setup = """
        array = np.ones(2**22, "f4"); tensor = torch.from_numpy(array); half = array[::2]
        mapped = np.memmap("big", "u1", "w+", shape=2**30); over_mapped = torch.from_numpy(mapped)
    """
    copy = Copy(notebook.loop(setup, "array, tensor, half, mapped, over_mapped").start)
    stored_bytes = copy.write({}, True, False, lambda: None).layout.end
    copy.close()
    Path("big").unlink()
    assert 2**24 < stored_bytes < 2**24 + 2**20


@pytest.mark.places("kernel", extra=[])
def test_copying_plain_rows_can_be_stopped_throughout(notebook):
    copy = Copy(notebook.loop("rows = [{'ids': [n] * 8} for n in range(100_000)]", "rows[i]").start)
    written = []
    copy.write({}, True, False, lambda: written.append(copy.file.tell()))
    copy.close()
    assert len(written) > 30 and max(b - a for a, b in zip(written, written[1:])) < 2**17  # noqa: RUF007


SIMULATOR = """
    import ctypes
    class Simulator:
        def __init__(self):
            self.steps, self.native = 0, ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 7)
        def step(self):
            self.steps += 1
            return self.native()
    simulator = Simulator()
"""


@pytest.mark.places("process", extra=[])
def test_an_object_that_cannot_be_copied_is_shared_inside_the_kernel(notebook):
    run = notebook.loop(SIMULATOR, "assert simulator.step() == 7")
    assert not any("Less protected" in (offer.caution or "") for offer in run.offers())
    reason = traceless(notebook).reason
    assert "`simulator` holds an object that cannot be copied" in reason and "less protected" in reason
    assert all("Less protected" in offer.caution for offer in run.offers() if not offer.refusal)


@pytest.mark.places("process", extra=[])
def test_one_that_the_cell_does_not_use_is_no_obstacle(notebook):
    notebook.loop(SIMULATOR, "simulator.steps += 1")
    assert "less protected" not in (traceless(notebook).reason or "")


@pytest.mark.places("kernel")
def test_one_that_leads_to_the_weights_is_refused(notebook):
    notebook.loop("import ctypes; update = ctypes.CFUNCTYPE(None)(lambda: optimizer.step())", "update()")
    assert "could train your own weights" in traceless(notebook, ["refused"]).reason


@pytest.mark.places("kernel")
def test_a_copy_that_differs_from_the_run_is_pointed_out(notebook):
    run = notebook.loop()
    assert "differs" not in run.what_if().reason
    run.record = replace(run.record, model=replace(run.record.model, parameters=5, autocast=True))
    assert "its model has 65 parameters, not 5; it ran without mixed precision" in run.what_if().reason
