"""Prints the card, the driver and the versions as JSON. Its status is 1 if PyTorch finds no GPU."""

import json
import platform
import sys
from importlib import metadata

import torch

from nbgpudiag import __version__
from nbgpudiag.measure import machine
from nbgpudiag.measure.gpu import nvml
from nbgpudiag.record.units import size
from nbgpudiag.sandbox.process import landlock
from tests import simulator

PACKAGES = ("triton", "nvidia-ml-py", "ipython", "ipykernel", "pytest")


def version_of(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def describe():
    card = torch.cuda.get_device_properties(0)
    driver = nvml.read_driver().version if nvml.start() else None
    cores = machine.describe().cores
    return {
        "Card": f"{card.name}, {size(card.total_memory)}, compute capability {card.major}.{card.minor}",
        "Driver": driver or "unknown",
        "System": f"{platform.platform()}, {cores} cores, Landlock {landlock.version() or 'missing'}",
        "Python": platform.python_version(),
        "PyTorch": f"{torch.__version__}, CUDA {torch.version.cuda}",
        "nbgpudiag": __version__,
        "Packages": ", ".join(f"{package} {version_of(package)}" for package in PACKAGES),
    }


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    print(json.dumps({"simulated": simulator.present(), "machine": describe()}))
