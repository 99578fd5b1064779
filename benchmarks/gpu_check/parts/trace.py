"""`run.trace()` in a confined process, on a loop whose kernels and copies are known."""

import torch

import nbgpudiag
from benchmarks.gpu_check.notebook import Notebook
from benchmarks.gpu_check.steps import Step
from tests.measure.kernel_loops import cycles_per_s

STEPS = 8
KERNEL_S = 0.02  # of the kernel of known length. A pause as long follows it, so the card is busy half of the time
KERNEL_TOLERANCE = 0.15  # relative; the card's clock varies
UTILIZATION_TOLERANCE = 0.1
BATCH_BYTES = 2**20
SETUP = f"""
    loader = DataLoader(torch.randn(40 * 256, {BATCH_BYTES // (4 * 256)}), batch_size=256, pin_memory=True)
    model = nn.Linear(loader.dataset.shape[1], 512).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
"""
LOOP = f"""
    for x in loader:
        optimizer.zero_grad()
        loss = model(x.cuda(non_blocking=True)).square().mean()
        torch.cuda._sleep(CYCLES)
        loss.backward()
        optimizer.step()
        loss.item()
        time.sleep({KERNEL_S})
"""


def judge(kernels, results):
    """Hold a trace's summary against what the loop is known to do. A step at either end may be cut."""
    results.check("Steps", kernels.steps == STEPS, f"{kernels.steps}; truly {STEPS}")
    known = kernels.by_name[0]
    is_right = abs(known.count - STEPS) <= 1 and abs(known.median_s / KERNEL_S - 1) <= KERNEL_TOLERANCE
    figures = (
        f"{known.count} of `{known.name}`, {1000 * known.median_s:.1f} ms; truly {STEPS}, {1000 * KERNEL_S:.0f} ms"
    )
    results.check("The kernel of known length comes first", is_right, figures)
    true_share = STEPS * known.median_s / kernels.window_s
    is_right = abs(kernels.utilization - true_share) <= UTILIZATION_TOLERANCE
    results.check("Utilization", is_right, f"{kernels.utilization:.0%}; that kernel alone makes {true_share:.0%}")
    products = [kernel.name for kernel in kernels.by_name if kernel.operator == "aten::linear"]
    results.check("Kernels are tied to their operators", bool(products), "; ".join(products))
    is_right = kernels.single_s > 0 and kernels.half_s == 0
    figures = f"{1000 * kernels.single_s:.2f} ms single, {1000 * kernels.half_s:.2f} ms half"
    results.check("Matrix products are known as single precision", is_right, figures)
    copied_bytes = sum(copies.bytes for copies in kernels.copies if copies.to_card and copies.pinned)
    batches = copied_bytes / BATCH_BYTES
    results.check("Pinned copies", abs(batches - STEPS) <= 1, f"{batches:g} batches; truly {STEPS}")


def profiler_sees_kernels():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        torch.ones(8, device="cuda").sum().item()
    return any(event.device_type == torch.autograd.DeviceType.CUDA for event in profiler.events())


def trace_known_loop(results):
    run = Notebook(SETUP, CYCLES=int(KERNEL_S * cycles_per_s())).profile(LOOP)
    run.trace(steps=STEPS)
    loaded = nbgpudiag.load(run.save_trace(results.folder / "known-loop.trace.json.gz"))
    results.check(
        "A trace is saved, and opens", len(loaded.steps) == STEPS, f"{len(loaded.steps)} steps; truly {STEPS}"
    )
    kernels = run.record.kernels
    if not kernels.missing:
        judge(kernels, results)
    elif profiler_sees_kernels():
        results.fail("Kernels, by CUPTI", f"torch.profiler sees them here, but not in the rerun: {kernels.missing}")
    else:
        results.skip("Kernels, by CUPTI", "torch.profiler sees none here, even without nbgpudiag")


def steps():
    return [Step("A trace", trace_known_loop)]
