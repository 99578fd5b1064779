"""A small DistributedDataParallel job over gloo on loopback: `python ddp.py` under torchrun, or `train` in a fork."""

import gc
import json
import os
import signal
import socket
import sys
import time
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed import all_reduce
from torch.utils.data import DataLoader, Dataset

DELAY_S = 0.25  # what a slow rank loses a step: far more than a busy machine takes from the other rank
FATAL_STEP = 10


@contextmanager
def reserved_port():
    """A loopback port that no other test is given meanwhile. It is bound and not listening, so a store can take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield str(holder.getsockname()[1])


def torchrun(port):
    """The command that starts two ranks. Its rendezvous is static, so that every address is the loopback one."""
    ranks = ["--nnodes=1", "--node-rank=0", "--nproc-per-node=2"]
    return [sys.executable, "-m", "torch.distributed.run", *ranks, "--master-addr=127.0.0.1", f"--master-port={port}"]


def ddp_job(*arguments, **job):
    """What follows `python` or `torchrun` to profile this file. `job` goes to `train`."""
    return ["-m", "nbgpudiag", *arguments, __file__, json.dumps(job)]


class Rows(Dataset):
    def __init__(self, count, delay_s):
        self.rows = torch.randn(count, 8)
        self.delay_s = delay_s

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        time.sleep(self.delay_s)  # slow reading
        return self.rows[index]


class Work(torch.nn.Module):
    """Takes its time without a core, so that two ranks are even on any machine."""

    def forward(self, rows):
        time.sleep(0.03)
        return rows


def train(rank, world_size, store=None, fault=None, steps=30, result=None, device="cpu"):
    """Train as one rank. Rank 1 has the `fault`.

    It is slow in "data" or in "code"; or in code with "buffers", which every forward pass broadcasts; or at FATAL_STEP
    it is "killed" or "raises".
    """
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    gc.freeze()  # a full collection in a fork copies the parent's pages, which pauses one rank
    dist.init_process_group("gloo", f"file://{store}" if store else None, rank=rank, world_size=world_size)
    torch.manual_seed(rank)
    if device == "cuda":
        device = f"cuda:{rank % torch.cuda.device_count()}"
    layers = torch.nn.Sequential(Work(), torch.nn.Linear(8, 8))
    if fault == "buffers":
        layers.append(torch.nn.BatchNorm1d(8))
    if rank != 1:
        fault = None
    model = torch.nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, rows in enumerate(DataLoader(Rows(4 * steps, DELAY_S / 4 if fault == "data" else 0), 4)):
        optimizer.zero_grad()
        loss = model(rows.to(device)).square().mean()
        loss.backward()
        optimizer.step()
        if fault in ("code", "buffers"):
            time.sleep(DELAY_S)  # slow logging
        if step % 10 == 9:
            all_reduce(loss.detach())
        if step == FATAL_STEP and fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if step == FATAL_STEP and fault == "raises":
            raise ZeroDivisionError("planted")
    if result and rank == 0:
        collectives = dist.group.WORLD._get_sequence_number_for_group()
        torch.save((layers.state_dict(), collectives), result)
    # PyTorch 2.3 can deadlock if the model frees the group while gloo's thread is still letting go of a tensor.
    del model
    time.sleep(0.1)
    dist.destroy_process_group()


if __name__ == "__main__":
    train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), **json.loads(sys.argv[1]))
