"""Holding a profiled loop against the same loop without nbgpudiag, for the parts on Inductor and CUDA graphs."""

import torch

from benchmarks.gpu_check.notebook import measuring_errors, training_steps
from tests import simulator

TOLERANCE = 1e-4  # relative to the largest value; compiled kernels that are tuned anew may add in another order
# `start()` makes all that training changes, so that it can begin twice from the same state.
SETUP = """
    def start():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64)).to(DEVICE)
        loader = DataLoader(torch.randn(STEPS * 32, 64), batch_size=32)
        return model, torch.optim.SGD(model.parameters(), lr=0.05), loader
"""


def check_steps(name, run, true_steps, results):
    errors = measuring_errors(run)
    counted = training_steps(run)
    figures = f"{counted}; expected {true_steps}. `{run.findings[0].id}`: {run.findings[0].title}. {' '.join(errors)}"
    results.check(f"{name}: steps are counted", counted == true_steps and not errors, figures)


def weights_of(notebook):
    return torch.nn.utils.parameters_to_vector(notebook["model"].parameters()).detach().clone()


def check_weights(name, profiled, plain, results):
    name = f"{name}: the weights are those of a plain run"
    if plain.is_cuda and simulator.present():
        results.skip(name, "the simulated GPU computes no values")
        return
    difference = ((profiled - plain).abs().max() / plain.abs().max()).item()
    results.check(name, difference <= TOLERANCE, f"they differ by {difference:.1e}")
