"""PyTorch-Ignite's Engine."""

from nbgpudiag.frameworks.base import Framework

IGNITE = Framework(name="Ignite", packages=("ignite",))
