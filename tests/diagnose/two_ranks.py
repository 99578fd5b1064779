"""The two-rank jobs whose recordings are in `recordings/jobs/`. To record one again, in this folder:

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 -m nbgpudiag --save recordings/jobs/NAME two_ranks.py NAME
"""

import os
import sys
import time

import torch
import torch.distributed as dist

STEPS = 40
# Which rank is late in a step.
JOBS = {
    "one_rank_logs_slowly": lambda step: 1,
    "ranks_take_turns_being_late": lambda step: step % 2,
}


def train(late_rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        if dist.get_rank() == late_rank(step):
            time.sleep(0.1)  # slow logging
    dist.destroy_process_group()


if __name__ == "__main__":
    train(JOBS[sys.argv[1]])
