"""A what-if on a card that has no room for a second copy, so that the notebook's tensors wait on the host."""

import os
import time
import zlib

import torch

from benchmarks.gpu_check import neighbour
from benchmarks.gpu_check.notebook import MEASURED, Notebook, describe
from benchmarks.gpu_check.steps import Step
from nbgpudiag.record.units import size
from tests import simulator

# What a neighbour leaves of the card. A table of 60 % of it fits once beside a second context, but not twice.
ROOM_BYTES = 4 * 2**30
SIMULATED_ROOM_BYTES = 2**30  # its contexts are small, and its memory is the host's
TABLE_SHARE = 0.6
CLICK_S = 150
SETUP = """
    table = torch.randint(2**31, (TABLE_BYTES // 4,), dtype=torch.int32).cuda()
    view = table[5:9]
    loader = DataLoader(torch.randn(400, 64), batch_size=4)
    model = nn.Linear(64, 1024).cuda()
    optimizer = torch.optim.Adam(model.parameters())
"""
LOOP = """
    for x in loader:
        optimizer.zero_grad()
        (model(x.cuda()).mean() * table[0].sign()).backward()
        optimizer.step()
"""


def fingerprint(notebook):
    """Each tensor's identity, version, device and values, and where the view lies in its table."""
    model = notebook["model"]
    tensors = [notebook["table"], model.weight, model.weight.grad, *notebook["optimizer"].state[model.weight].values()]
    found = [(id(one), one._version, one.device, zlib.crc32(one.detach().cpu().numpy())) for one in tensors]
    return found, notebook["view"].data_ptr() - notebook["table"].data_ptr()


def park_and_bring_back(results):
    os.environ["SIMGPU_KEEP_DATA"] = "1"
    with neighbour.leaving(SIMULATED_ROOM_BYTES if simulator.present() else ROOM_BYTES):
        table_bytes = int(TABLE_SHARE * torch.cuda.mem_get_info()[0])
        notebook = Notebook(SETUP, TABLE_BYTES=table_bytes)
        run = notebook.profile(LOOP)
        before = fingerprint(notebook)
        began = time.perf_counter()
        experiment = run.what_if(batch_size=8, seconds=CLICK_S)
        figures = f"{describe(experiment)} It took {time.perf_counter() - began:.0f} s."
        has_parked = experiment.verdict in MEASURED and "waited on the host" in (experiment.reason or "")
        results.check("The tensors make way for a rerun", has_parked, figures)
        results.check(
            "They come back bit for bit, with their views", fingerprint(notebook) == before, size(table_bytes)
        )
        notebook.run(LOOP)
        torch.cuda.synchronize()
        results.check("Training goes on afterwards", True)


def steps():
    return [Step("Parking", park_and_bring_back, limit_s=2 * CLICK_S)]
