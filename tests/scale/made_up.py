"""Traces and ranks' records of known timing, for the tests and for benchmarks/scale.py."""

import itertools
import random
from array import array

from nbgpudiag.record import storage
from nbgpudiag.record.model import Gpu, LineSample, Location, Machine, Model, RankId, Reading, Record, Span, Steps
from nbgpudiag.record.results import Report

OLD_NAMES = {
    "kernel": "Kernel",
    "gpu_memcpy": "Memcpy",
    "cuda_runtime": "Runtime",
    "cpu_op": "Operator",
    "user_annotation": "Operator",
}
SINGLE, HALF = "volta_sgemm_128x64_nn", "ampere_fp16_s16816gemm_fp16_128x128_ldg8_f2f_nn"
OP_US, COPY_US = 20, 100


class Loop:
    """A host that launches work, and a card that runs it in order. Times are microseconds."""

    def __init__(self, old=False):
        self.old, self.events, self.ids = old, [], itertools.count(1)
        self.now = self.drained = 1_700_000_000_000_000

    def emit(self, category, name, start, end, thread=1, **args):
        category, thread = (OLD_NAMES[category], str(thread)) if self.old else (category, thread)
        event = {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": thread, "ts": start, "dur": end - start}
        self.events.append(event | {"args": args})

    def launch(self, operator, name, length, thread=1, category="kernel", wait=False, twin=False, **args):
        start, correlation = self.now, next(self.ids)
        begins = max(self.drained, start + 10)
        self.drained = begins + length
        self.emit("cuda_runtime", "cudaLaunchKernel", start + 5, start + 10, thread, correlation=correlation)
        for stream in (7, 8)[: 1 + twin]:
            self.emit(category, name, begins, self.drained, stream, correlation=correlation, device=0, **args)
        self.now = start + OP_US
        if wait:
            self.now = max(self.now, self.drained)
            self.emit("cuda_runtime", "cudaStreamSynchronize", start + 11, self.now, correlation=next(self.ids))
        self.emit("cpu_op", operator, start, self.now, thread, **{"Input Dims": [[32, 8], [8, 8]]})

    def label(self, name, start):
        self.emit("user_annotation", name, start, self.now)


def trace(
    steps=6, load=0, host=0, kernel=1000, layers=6, *, old=False, marks=1, loader=True, item=False, pinned=True, **odd
):
    """Each step loads for `load`, runs `layers` kernels forward and twice that backward, then idles for `host`."""
    loop, name, twin = Loop(old), odd.get("name", SINGLE), odd.get("twin", False)
    for step in range(steps):
        if not marks or step % marks == 0:
            marked = loop.now
        if loader:
            start, loop.now = loop.now, loop.now + load + 1
            loop.label("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", start)
        copy = f"Memcpy HtoD ({'Pinned' if pinned else 'Pageable'} -> Device)"
        loop.launch("aten::to", copy, odd.get("copy", COPY_US), category="gpu_memcpy", wait=not pinned, bytes=2**20)
        for _ in range(layers):
            loop.launch("aten::linear", name, kernel, twin=twin)
        for _ in range(2 * layers):
            start = loop.now
            loop.launch("aten::mm", name, kernel, thread=2, twin=twin)
            node = "MmBackward" if old else "autograd::engine::evaluate_function: MmBackward0"
            loop.emit("cpu_op", node, start, loop.now, 2)
        start = loop.now
        loop.launch("aten::add_", "void at::native::vectorized_elementwise_kernel<4, AddFunctor<float> >(int)", 2)
        loop.label("Optimizer.step#SGD.step", start)
        if item:
            loop.launch("aten::item", "Memcpy DtoH (Device -> Pageable)", 2, category="gpu_memcpy", wait=True, bytes=4)
        loop.now += host
        if marks and (step + 1) % marks == 0:
            loop.label(f"ProfilerStep#{5 + step}", marked)
    card = {"id": 0, "name": "Made-up GPU", "totalGlobalMem": 2**34, "computeMajor": odd.get("capability", 8)}
    return {"schemaVersion": 1, "deviceProperties": [card, card | {"id": 1}], "traceEvents": loop.events}


def rank_record(rank, world_size, own, step_s, steps=400, spans=40, job="job", outcome="finished", jitter=0.02):
    """`own` is seconds a step by phase; the rest of `step_s` is spent waiting for other ranks."""
    noise, each = random.Random(rank), steps // spans
    parts = []
    for index in range(spans):
        sampled = {phase: seconds * each * (1 + noise.uniform(-jitter, jitter)) for phase, seconds in own.items()}
        busy = {phase: sampled[phase] for phase in ("forward", "backward")}
        sampled["communication"] = max(0.0, step_s * each - sum(sampled.values()))
        parts.append(Span("training", index * each * step_s, each * step_s, each, 32 * each, sampled, busy=busy))
    samples = tuple(
        LineSample(
            Location("train.py", 10 + line, f"{phase}_work()"), "training", phase, "", seconds * steps, seconds * steps
        )
        for line, (phase, seconds) in enumerate(own.items())
    )
    utilization = (own["forward"] + own["backward"]) / step_s
    return Record(
        steps * step_s,
        outcome,
        started_at=1.8e9,
        steps=Steps(array("b", [1] * steps), array("i", [32] * steps), array("f", [step_s] * steps)),
        spans=tuple(parts),
        samples=samples,
        cards=(Gpu(0, "Made-up GPU", 2**34, in_use=True),),
        readings=tuple(Reading(span.start_s + span.seconds, span.seconds, 0, utilization, 2**32) for span in parts),
        gpu_utilization=utilization,
        machine=Machine(cores=8),
        model=Model("cuda:0", 10**7),
        member=RankId(rank, world_size, f"node{rank // 8:02}", job),
    )


def save_job(folder, world_size, slow=(), extra=None, overlap_s=0.002, **options):
    """One file a rank. The `slow` ranks spend `extra` seconds a step more, by phase, and all wait for them."""
    usual = {"data": 0.001, "forward": 0.02, "backward": 0.04, "optimizer": 0.001, "other": 0.001}
    extra = (extra or {"other": 0.06}) if slow else {}
    step_s = sum(usual.values()) + sum(extra.values()) + overlap_s
    folder.mkdir(exist_ok=True)
    for rank in range(world_size):
        own = {phase: seconds + extra.get(phase, 0.0) * (rank in slow) for phase, seconds in usual.items()}
        record = rank_record(rank, world_size, own, step_s, **options)
        storage.save(Report(record, ()), folder / f"rank-{rank}.json", durable=False)
    return folder
