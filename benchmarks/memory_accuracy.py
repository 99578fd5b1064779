"""Hold GPU memory by owner and the largest batch against the truth, and time the report. Prints Markdown tables.

    tests/simgpu/simgpu python -m benchmarks.memory_accuracy [--parts owners report fits]

Each case runs in a process of its own. The truth is PyTorch's own peak in a plain run, and the tensors' own sizes.
"""

import argparse
import sys
import time

from benchmarks.tables import met, print_table
from tests.workloads.check import import_ahead, in_new_process, read_cells, set_up

ACCOUNTED_SHARE = 0.95
PEAK_TOLERANCE = 0.01
REPORT_S = 2.0
OBJECTS = 1_000_000
TOO_LARGE = 64  # times the batch that fits
PREDICTION_TOLERANCE = 0.05
LEAST_SHARE_OF_LIMIT = 0.8
FIT_S = 60.0
LIMIT_PRECISION = 1.01  # the true limit is bisected until its bounds differ by this factor, or by one sample

MODELS = {
    "MLP": """
model = nn.Sequential(nn.Linear(1024, 4096), *[m for _ in range(4) for m in (nn.ReLU(), nn.Linear(4096, 4096))])
batch_size = 4096
def loss_of(size):
    return model(torch.zeros(size, 1024, device=DEVICE)).mean()
""",
    "ResNet-50": """
import torchvision
model = torchvision.models.resnet50()
batch_size = 16
def loss_of(size):
    return model(torch.zeros(size, 3, 224, 224, device=DEVICE)).mean()
""",
    "Transformer with LoRA": """
class LoRA(nn.Module):
    def __init__(self, base, rank=16):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
    def forward(self, x):
        return self.base(x) + self.up(self.down(x))

layers = [nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(8)]
model = nn.Sequential(nn.Embedding(8000, 512), *layers, nn.Linear(512, 8000)).requires_grad_(False)
for layer in layers:
    layer.linear1, layer.linear2 = LoRA(layer.linear1), LoRA(layer.linear2)
batch_size = 16
def loss_of(size):
    tokens = torch.zeros(size, 256, dtype=torch.long, device=DEVICE)
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
""",
}
WORKLOAD = """# %% expect
dict(env={{"SIMGPU_MEMORY_MB": "8192"}})
# %% setup
import torch
from torch import nn
{model}
model.to(DEVICE)
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
def train(size, steps=5):
    for _ in range(steps):
        loss_of(size).backward()
        optimizer.step()
        optimizer.zero_grad()
# %% train
train(batch_size)
"""
FIT_WORKLOAD = """# %% expect
dict(env={{"SIMGPU_MEMORY_MB": "4096", "SIMGPU_TFLOPS": "{tflops}"}})
# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader
{model}
model.to(DEVICE)
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
sample_weights = torch.ones(32 * batch_size)
# %% train
for weights in DataLoader(sample_weights, batch_size=16 * batch_size, shuffle=True):
    (loss_of(len(weights)) * weights.to(DEVICE).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
CROWDS = {
    "none": "",
    "a list of instances": f"import argparse\nrows = [argparse.Namespace(parts=[n]) for n in range({OBJECTS})]",
    "a dict of tuples": f"rows = {{n: (n, [n]) for n in range({OBJECTS})}}",
    "a list of CPU tensors": f"rows = list(torch.zeros({OBJECTS}))",
}


def profile(shell, code):
    shell.run_cell(f"%%gpudiag -o run --no-panel\n{code}", store_history=True)
    return shell.user_ns["run"]


def hold_against_truth(text, local, slow):
    """Profile a run that fits, one whose peak an earlier one hides, and one that fails."""
    import torch

    shell = set_up(text, local, slow, profiled=True)
    fits = profile(shell, read_cells(text)[2]).memory
    true_peak = torch.cuda.max_memory_allocated()
    hidden = profile(shell, "train(batch_size // 2)").memory
    torch.cuda.reset_peak_memory_stats()
    shell.run_cell("train(batch_size // 2)").raise_error()
    true_hidden_peak = torch.cuda.max_memory_allocated()
    failed = profile(shell, f"train(batch_size * {TOO_LARGE})").memory

    states = [value for state in shell.user_ns["optimizer"].state.values() for value in state.values()]
    true_sizes = {
        "weights": sum(tensor.nbytes for tensor in shell.user_ns["model"].state_dict().values()),
        "optimizer state": sum(tensor.nbytes for tensor in states if tensor.is_cuda),
    }
    return {
        "state_error": max(abs(fits["bytes"][name] / true_sizes[name] - 1) for name in true_sizes),
        "peak_error": abs(fits.attrs["peak_bytes"] / true_peak - 1),
        "hidden_peak_error": abs(hidden.attrs["peak_bytes"] / true_hidden_peak - 1),
        "at_peak": shares(fits),
        "at_failure": shares(failed),
    }


def shares(memory):
    """The shares of the allocated bytes that have an owner, and that were counted tensor by tensor."""
    allocated_bytes = memory.attrs["allocated_bytes"]
    tensors = memory[memory["kind"].isin(["weights", "gradients", "optimizer state", "activations", "variable"])]
    return tensors["bytes"].sum() / allocated_bytes, tensors["counted_bytes"].sum() / allocated_bytes


def owners():
    rows = []
    for name, model in MODELS.items():
        got = in_new_process(WORKLOAD.format(model=model), task=hold_against_truth)
        errors = [got["state_error"], got["peak_error"], got["hidden_peak_error"]]
        is_accounted = min(got["at_peak"][0], got["at_failure"][0]) >= ACCOUNTED_SHARE
        rows.append(
            {
                "Model": name,
                "With an owner at the peak (counted)": "{:.1%} ({:.0%})".format(*got["at_peak"]),
                "At a failure (counted)": "{:.1%} ({:.0%})".format(*got["at_failure"]),
                "Error in weights and optimizer state": f"{errors[0]:.1%}",
                "In the peak": f"{errors[1]:.1%}",
                "In a hidden peak": f"{errors[2]:.1%}",
                "Met": met(is_accounted and max(errors) <= PEAK_TOLERANCE),
            }
        )
    return rows


def time_report(text, local, slow, crowd):
    """The time that a failing cell takes beyond its own code, and the time of the two other commands."""
    shell = set_up(text, local, slow, profiled=True)
    profile(shell, "train(batch_size, 1)")  # imports what the report needs
    shell.run_cell(crowd).raise_error()
    began = time.perf_counter()
    run = profile(shell, f"train(batch_size * {TOO_LARGE})")
    seconds = [time.perf_counter() - began - run.wall_s]
    assert run.findings[0].id == "out-of-memory"
    for command in ("%gpudiag --memory", "import nbgpudiag; nbgpudiag.free_memory()"):
        began = time.perf_counter()
        shell.run_cell(command).raise_error()
        seconds.append(time.perf_counter() - began)
    return seconds


def report():
    rows = []
    for name, crowd in CROWDS.items():
        report_s, show_s, free_s = in_new_process(WORKLOAD.format(model=MODELS["MLP"]), task=time_report, crowd=crowd)
        rows.append(
            {
                "A million objects": name,
                "Report and traceback": f"{report_s:.2f} s",
                "`%gpudiag --memory`": f"{show_s:.2f} s",
                "`free_memory()`": f"{free_s:.2f} s",
                f"Report under {REPORT_S:g} s": met(report_s < REPORT_S),
            }
        )
    return rows


def find_and_train(text, local, slow):
    """Fail, find the batch, and train an epoch with the code to keep, all in one shell."""
    import torch

    shell = set_up(text, local, slow, profiled=True)
    cell = read_cells(text)[2]
    run = profile(shell, cell)
    began = time.perf_counter()
    found = run.fit_batch()
    seconds = time.perf_counter() - began
    assert found.verdict == "fits" and found.checked, found
    (edit,) = found.edits
    torch.cuda.reset_peak_memory_stats()
    trains = shell.run_cell(edit.apply(cell)).success
    return {
        "size": found.changes["batch_size"],
        "seconds": seconds,
        "trains": trains,
        "predicted_error": abs(found.predicted_peak_bytes / torch.cuda.max_memory_allocated() - 1),
        "measured_error": abs(found.peak_bytes / torch.cuda.max_memory_allocated() - 1),
    }


def true_limit(text, local, slow, fitting):
    """Bisect for the largest batch that makes two plain steps, each try on an emptied cache."""
    import torch

    variables = set_up(text, local, slow).user_ns
    optimizer = variables["optimizer"]

    def fits(size):
        optimizer.zero_grad()
        torch.cuda.empty_cache()
        try:
            for _ in range(2):
                variables["loss_of"](size).backward()
                optimizer.step()
                optimizer.zero_grad()
        except torch.cuda.OutOfMemoryError:
            return False
        return True

    assert fits(1)  # the optimizer's state is made on an empty card
    too_large = 2 * fitting
    while too_large > max(fitting + 1, LIMIT_PRECISION * fitting):
        middle = (fitting + too_large) // 2
        if fits(middle):
            fitting = middle
        else:
            too_large = middle
    return fitting


def fit_row(name, model):
    got = in_new_process(FIT_WORKLOAD.format(model=model, tflops=8), task=find_and_train)
    limit = in_new_process(FIT_WORKLOAD.format(model=model, tflops=1000), task=true_limit, fitting=got["size"])
    share = got["size"] / limit
    is_accurate = got["predicted_error"] <= PREDICTION_TOLERANCE and share >= LEAST_SHARE_OF_LIMIT
    return {
        "Model": name,
        "Batch found": f"{got['size']:,}",
        "True limit": f"{limit:,} ({share:.0%})",
        "Error in the predicted peak": f"{got['predicted_error']:.1%}",
        "In the measured peak": f"{got['measured_error']:.1%}",
        "Trains an epoch": "yes" if got["trains"] else "no",
        "Found in": f"{got['seconds']:.0f} s",
        "Met": met(is_accurate and got["trains"] and got["seconds"] <= FIT_S),
    }


def what_fits():
    return [fit_row(name, model) for name, model in MODELS.items()]


PARTS = {"owners": owners, "report": report, "fits": what_fits}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    import_ahead([])
    missed = False
    for part in args.parts:
        rows = PARTS[part]()
        print_table(rows)
        missed = missed or any(met(False) in row.values() for row in rows)
    return missed


if __name__ == "__main__":
    sys.exit(main())
