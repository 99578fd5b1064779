"""The loops whose overhead is measured. This runs inside the kernels."""

import itertools
import time
from contextlib import nullcontext
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.overhead import pair

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_num_threads(1)


class Augmented(Dataset):
    def __len__(self):
        return 1 << 20

    def __getitem__(self, index):
        return torch.rand(32, 64).sort().values[16]


def mlp(width, depth):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(64, width), *layers, nn.Linear(width, 1))


def in_memory(batch_size):
    return DataLoader([torch.randn(batch_size, 64)] * 200_000, batch_size=None)


class Training:
    """An ordinary loop. `steps` runs it, and yields after each step."""

    def __init__(self, model, loader):
        self.model = model.to(DEVICE)
        self.loader = loader
        self.optimizer = torch.optim.Adam(model.parameters(), lr=0.0)  # learning would change the arithmetic's speed

    def steps(self, around_step=nullcontext):
        for batch in self.loader:
            with around_step(self.model):
                self.step(batch.to(DEVICE, non_blocking=DEVICE == "cuda"))
            yield

    def step(self, batch):
        self.optimizer.zero_grad()
        self.loss(batch).backward()
        self.optimizer.step()

    def loss(self, batch):
        return self.model(batch).mean()


class ReadingBack(Training):
    """Each step reads all its outputs back, one by one."""

    def loss(self, batch):
        outputs = self.model(batch)
        self.positives = sum(1 for output in outputs.detach() if output.item() > 0)
        return outputs.mean()


class Unrolling(Training):
    """Each step calls the model once for each of 200 tokens."""

    def loss(self, batch):
        state = None
        for _ in range(200):
            state = self.model(batch, state)
        return state.mean()


class Generating(Training):
    """Each step generates 200 tokens from a prompt, and reads each back."""

    @torch.no_grad()
    def step(self, batch):
        state = None
        for _ in range(200):
            state = self.model(batch, state)
            self.token = state.argmax().item()


LOOPS = {
    "tiny": lambda: Training(mlp(64, 1), in_memory(32)),
    "long": lambda: (
        Training(mlp(2048, 2), in_memory(2048)) if DEVICE == "cuda" else Training(mlp(512, 2), in_memory(256))
    ),
    "modules": lambda: Training(mlp(16, 499), in_memory(8)),
    "workers": lambda: Training(mlp(64, 1), DataLoader(Augmented(), batch_size=16, num_workers=1)),
    "reads": lambda: ReadingBack(mlp(64, 1), in_memory(2_000)),
    "many-reads": lambda: ReadingBack(mlp(64, 1), in_memory(50_000)),
    "unrolled": lambda: Unrolling(nn.GRUCell(64, 256), in_memory(16)),
    "tokens": lambda: Generating(nn.GRUCell(64, 256), in_memory(1)),
    "free-tokens": lambda: Generating(nn.GRUCell(64, 256), itertools.repeat(torch.randn(1, 64))),
}


def describe_device():
    return torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"


def run_steps(steps, count):
    for _ in itertools.islice(steps, count):
        pass


def wait_for_gpu():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def make_loop(name):
    """A loop that is warmed up, so that PyTorch's own set-up is in neither kernel's time."""
    loop = LOOPS[name]()
    run_steps(loop.steps(), 3)
    wait_for_gpu()
    return loop


def run_for(loop, seconds, around_step=nullcontext, together=True):
    """Returns the times at which the steps ended, from a zero for the start."""
    if together:
        pair.begin_together()
    began = time.perf_counter()
    ends = [0.0]
    for _ in loop.steps(around_step):
        ends.append(time.perf_counter() - began)
        if ends[-1] > seconds:
            return ends
    raise RuntimeError("the loop ran out of batches")


class TurnClock:
    """A clock that stands still in the other kernel's turns, so that nbgpudiag does not take them for long steps."""

    def __init__(self):
        self.waited_s = 0.0
        self.stopped_at = None

    def now(self):
        return (self.stopped_at or time.perf_counter()) - self.waited_s

    def install(self):
        """Must come before the first profiled cell."""
        from nbgpudiag.measure.timing import clock

        mock.patch.object(clock, "SYSTEM_CLOCK", clock.Clock(self.now, time.thread_time)).start()

    def await_turn(self):
        self.stopped_at = time.perf_counter()
        pair.await_turn()
        self.waited_s += time.perf_counter() - self.stopped_at
        self.stopped_at = None


def run_in_turns(loop, clock, alone_s, turns, steps_a_turn):
    """Run for `alone_s`, and then take turns with the other kernel. Returns the seconds of all turns."""
    steps = loop.steps()
    is_plain = pair.Seat.number == pair.Seat.PLAIN
    began = time.perf_counter()
    while not is_plain and time.perf_counter() - began < alone_s:
        next(steps)
    next(steps)
    wait_for_gpu()
    pair.begin_together()
    began = clock.now()
    for turn in range(turns):
        if turn or not is_plain:
            clock.await_turn()
        pair.start_on_core(turn // 2)
        run_steps(steps, steps_a_turn)
        wait_for_gpu()
        ended = clock.now()
        pair.pass_turn()
    return ended - began


def time_step(loop):
    steps = loop.steps()
    next(steps)
    wait_for_gpu()
    began = time.perf_counter()
    run_steps(steps, 10)
    wait_for_gpu()
    return (time.perf_counter() - began) / 10
