"""What a sampled line is found to call and work on. Stacks are caught at known instructions, without a timer."""

import dis
import importlib.util
import sys
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import jinja2
import numpy as np
import pytest
import torch
from under_load import record_so_far, wait_until

import nbgpudiag
from nbgpudiag.measure.sampling.autograd_hooks import HookGlances
from nbgpudiag.measure.sampling.call_sites import site_of
from nbgpudiag.measure.sampling.line_work import is_our_work, with_work
from nbgpudiag.measure.sampling.sampler import SampledTime, Spot
from nbgpudiag.notebook import updates
from nbgpudiag.record.vocabulary import MASK_INDEXING
from nbgpudiag.runtime import user_code

CELL = "<ipython-input-1-test>"
IMPORTS = """
import time, numpy as np, torch, torch.nn.functional as F
from time import sleep as draw
from gc import collect as save
from torch import randperm as log
from torch.nn.utils import clip_grad_norm_
"""


def last_call(statement, device="cpu", in_function=True, in_long_call=False):
    """The spot of a stack sample at the last call that `statement` makes itself."""
    variables = {
        "a": np.ones((2, 2)),
        "cpu": torch.ones(2, 2),
        "x": torch.ones(2, 2, device=device),
        "mask": torch.ones(2, dtype=torch.bool, device=device),
        "rows": torch.zeros(2, dtype=torch.long, device=device),
        "net": torch.nn.Linear(2, 2).to(device),
        "device": torch.device(device),
    }
    variables["out"] = variables["net"](variables["x"])
    variables["out"].sum().backward(retain_graph=True)
    spots = []

    def catch(frame, event, _):
        user = frame.f_back if event == "call" else frame
        if event in ("call", "c_call") and user.f_code.co_filename == CELL:
            spot = Spot(user_code.user_line(user), "forward", "", loading=False)
            spots.append(with_work(spot, user, user, uses_gpu=device == "cuda", in_long_call=in_long_call))

    namespace = {"__name__": "__main__"}
    exec(IMPORTS, namespace)
    if in_function:
        body = statement.replace("\n", "\n    ")
        exec(compile(f"def work({', '.join(variables)}):\n    {body}", CELL, "exec"), namespace)
    code = compile(statement, CELL, "exec")
    sys.setprofile(catch)
    try:
        namespace["work"](**variables) if in_function else exec(code, namespace | variables)
    finally:
        sys.setprofile(None)
    return spots[-1]


@pytest.mark.parametrize("in_function", [True, False], ids=["function", "cell"])
@pytest.mark.parametrize(
    ("statement", "callee", "operands"),
    [
        ("draw(0)", "time.sleep", "host"),
        ("time.sleep(0 if len(a) else 1)", "time.sleep", "host"),
        ("save(0)", "gc.collect", "host"),
        ("log(4, dtype=torch.long)", "torch.randperm", "host"),
        ("shuffle = np.asarray; shuffle(a)", "numpy.asarray", "host"),
        ("a.dot(a)", "numpy.dot", "host"),
        ("torch.mm(*[cpu, cpu])", "torch.mm", "host"),
        ("F.mse_loss(out, x)", "torch.nn.functional.mse_loss", "training"),
        ("net.zero_grad()", "torch.nn.modules.module.zero_grad", "training"),
        ("clip_grad_norm_(net.parameters(), 1)", "torch.nn.utils.clip_grad.clip_grad_norm_", "training"),
        ("p = net.bias; p.data.add_(p.grad)", None, "training"),
        ("out.detach().numpy().argsort()", None, "host"),
    ],
)
def test_a_line_is_known_by_its_objects_and_not_by_their_names(statement, callee, operands, in_function):
    spot = last_call(statement, in_function=in_function)
    assert (spot.callee, spot.operands) == (callee, operands)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("statement", "operands"),
    [
        ("torch.mm(x, x)", "gpu"),
        ("torch.mm(cpu, cpu)", "host"),
        ("y = x @ x; np.asarray(2.0)", "gpu"),
        ("cpu.to(device)", None),
        ("torch.zeros(2, device='cuda')", None),
        ("torch.zeros(2, device=x.device)", "gpu"),
        ("a.dot(x.cpu().numpy())", "host"),
        ("torch.mm(x.cpu(), x.cpu())", "host"),
        ("net(x)", "training"),
    ],
)
def test_work_counts_as_the_hosts_only_if_it_cannot_have_launched_anything(statement, operands):
    assert last_call(statement, "cuda").operands == operands


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("statement", "wait"),
    [
        ("x[mask].sum()", MASK_INDEXING),
        ("x[:, ~mask].sum()", MASK_INDEXING),
        ("x[x > 0].sum()", MASK_INDEXING),
        ("torch.nonzero(x)", "torch.nonzero"),
        ("torch.where(mask)", "torch.where"),
        ("(x + 1).tolist()", "torch.tolist"),
        ("x[rows].sum()", None),
        ("cpu[cpu > 0].sum()", None),
        ("torch.where(mask, x, x)", None),
        ("torch.nonzero(cpu)", None),
    ],
)
def test_a_wait_that_has_no_probe_is_found_in_a_stack_sample(statement, wait):
    spot = last_call(statement, "cuda")
    assert (spot.callee if spot.state == "sync" else None) == wait


@pytest.mark.gpu
def test_a_masks_wait_goes_to_its_own_line_and_not_to_the_next_call():
    assert last_call("kept = x[mask]\nlen(a)", "cuda", in_function=False).line == (CELL, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["a.dot(a)", "torch.mm(cpu, cpu)", "sum(range(9))"])
def test_a_long_call_is_not_taken_for_the_gpus_operator_before_it(call):
    assert last_call(f"y = x + x\n{call}", "cuda", in_long_call=True).operands == "host"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="this test's own profile function renews the snapshot")
@pytest.mark.parametrize("snapshot", ["locals()", "vars()"])
def test_a_function_may_go_through_its_locals_while_it_is_sampled(snapshot):
    assert last_call(f"for name in {snapshot}:\n    abs(1)").callee == "builtins.abs"


def test_a_loops_turn_stands_for_the_operators_of_its_body():
    code = compile("total = len(sums) * sums[0]\nwhile node:\n    node = sums[node] - step", CELL, "exec")
    turn = [each for each in dis.get_instructions(code) if "JUMP_BACKWARD" in each.opname]
    if not turn:
        pytest.skip("this Python handles a tick at any instruction")
    site = site_of(SimpleNamespace(f_code=code, f_lasti=turn[-1].offset))
    assert {operator.line for operator in site.operators} == {3}
    assert set(site.operator_reads) == {("sums",), ("node",), ("step",)}


def test_hooks_take_their_share_of_their_own_stages_backward_passes():
    backward = Spot((CELL, 9), "backward", "torch", False)
    forward = Spot((CELL, 8), "forward", "torch", False)
    hook = Spot((CELL, 2), "backward", "numpy", False, in_hook=True)
    glances = HookGlances()
    for spot in (hook, hook, hook, None):
        glances.observe(spot)
    glances.file_under("training")
    tally = {backward: SampledTime(8), forward: SampledTime(1)}
    assert glances.split(tally, "training") == {hook: SampledTime(6), backward: SampledTime(2), forward: SampledTime(1)}
    assert glances.split(tally, "warm-up") == tally


def test_a_glance_that_a_python_hook_held_up_counts_for_that_hook():
    backward = Spot((CELL, 9), "backward", "torch", False)
    hook = Spot((CELL, 2), "backward", "", False, operands="host", in_hook=True)
    glances = HookGlances()
    for spot, late_s in ((None, 0.003), (hook, 0.005), (None, 0.003), (None, 0.0)):
        glances.observe(spot, late_s)
    glances.file_under("training")
    assert glances.split({backward: SampledTime(8)}, "training") == {hook: SampledTime(4), backward: SampledTime(4)}


def test_numpy_below_another_library_is_work_on_the_host():
    spots = []

    def catch(_):
        numpys_frame = sys._getframe(1)
        spot = Spot(None, "backward", "wandb", False)
        spots.append(with_work(spot, numpys_frame, None, uses_gpu=True, in_long_call=False))
        return 0

    np.apply_along_axis(catch, 0, np.ones(1))
    assert [spot.operands for spot in spots] == ["host"]


@pytest.mark.gpu
@pytest.mark.slow
def test_a_hook_on_autograds_thread_is_tied_to_its_lines():
    cell = """
def watch(gradient):
    values = gradient.cpu()
    pause(0.05)

net = torch.nn.Linear(4, 4).cuda()
net.weight.register_hook(watch)
def train():
    for _ in range(5):
        net(torch.ones(2, 4, device="cuda")).sum().backward()
"""

    def in_hooks(record):
        return {(sample.location.line, sample.callee, sample.operands) for sample in record.samples if sample.in_hook}

    pausing = (4, "time.sleep", "host")
    namespace = {"__name__": "__main__", "torch": torch, "pause": time.sleep}
    torch.ones(1, device="cuda")
    with nbgpudiag.profile():
        exec(compile(cell, CELL, "exec"), namespace)
        wait_until(lambda: pausing in in_hooks(record_so_far()), meanwhile=namespace["train"])
    record = nbgpudiag.last_run().record
    assert (3, "cpu") in {(call.location.line, call.name) for call in record.calls if call.phase == "sync"}
    assert pausing in in_hooks(record)


def test_a_library_that_the_panel_calls_is_our_work_and_one_that_the_user_calls_is_not():
    def is_ours(*_):
        return is_our_work(sys._getframe(), user)

    class Recorder:
        def snapshot(self):
            raise LookupError(is_ours())

    user = sys._getframe()
    assert not is_ours()
    with pytest.raises(LookupError, match="True"):
        updates.UpdateThread(Recorder(), print, None)._update(full=False, is_eager=False)


def load_from_file(name, path, monkeypatch):
    spec = importlib.util.spec_from_file_location(name, path)
    monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))


@pytest.mark.parametrize(("name", "package"), [("numpy.Conv_call", "numpy"), ("__main___Conv_call", "python")])
def test_a_module_that_a_library_writes_to_a_temporary_file_is_not_the_users(name, package, tmp_path, monkeypatch):
    with tempfile.NamedTemporaryFile(prefix=f"{name}_", suffix=".py", dir=tmp_path) as file:
        load_from_file(name, file.name, monkeypatch)
        assert user_code.package_of(file.name) == package


@pytest.mark.parametrize("name", ["model", "train_resnet50", "numpy_examples", "tmpab12cd34"])
def test_the_users_own_module_in_a_temporary_folder_is_theirs(name, monkeypatch):
    path = str(Path(tempfile.gettempdir()) / f"{name}.py")
    load_from_file(name, path, monkeypatch)
    assert user_code.is_users_file(path)


def test_other_generated_code_is_not_the_users(tmp_path):
    (tmp_path / "page.jinja").write_text("text")
    template = jinja2.Environment(loader=jinja2.FileSystemLoader(tmp_path)).get_template("page.jinja")
    traced = torch.fx.symbolic_trace(torch.nn.Linear(1, 1))
    functions = (template.root_render_func, type(traced).forward, SampledTime.__init__)
    filenames = [function.__code__.co_filename for function in functions]
    filenames += [f"/scratch/cache/ab/c{'ab' * 25}7.py", "<attrs generated methods Point>"]
    assert not [name for name in filenames if user_code.is_users_file(name)]


@pytest.mark.frameworks
def test_pytorch_geometrics_generated_file_is_not_listed_as_the_users():
    convolution = pytest.importorskip("torch_geometric.nn").SAGEConv(16, 16)
    assert user_code.package_of(type(convolution).propagate.__code__.co_filename) == "torch_geometric"


WARNING_CELL = """
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        return 0

def collate(rows):
    for level in range(1, 7):
        warnings.warn(f"level {level}", stacklevel=level)

def train():
    for _ in torch.utils.data.DataLoader(Rows(), collate_fn=collate):
        pass
    if device == "cuda":
        net = torch.nn.Linear(1, 1).cuda()
        for _ in range(3):
            net(torch.ones(1, 1, device="cuda")).sum().backward()
            torch.ones(1, dtype=torch.cfloat, device="cuda").to(torch.float32)
            torch.ones(1, dtype=torch.cfloat, device="cuda").to(torch.float32)
train()
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_warnings_keep_their_lines_and_are_shown_as_often(device, request):
    def warnings_shown():
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter("default")
            namespace = {"__name__": "__main__", "torch": torch, "warnings": warnings, "device": device}
            exec(compile(WARNING_CELL, CELL, "exec"), namespace)
        # Collecting an earlier test's garbage can warn too, such as of a file that was left open.
        own = [each for each in shown if str(each.message).startswith(("level", "Casting complex"))]
        return [(str(each.message)[:20], each.filename, each.lineno) for each in own]

    torch.set_warn_always(True)
    request.addfinalizer(lambda: torch.set_warn_always(False))
    plain = warnings_shown()
    with nbgpudiag.profile():
        profiled = warnings_shown()
    assert len(plain) == (6 if device == "cpu" else 8)
    assert profiled == plain
