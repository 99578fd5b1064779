"""PyTorch-Ignite's Engine."""

from nbgpudiag.frameworks.framework import Framework

IGNITE = Framework(name="Ignite", packages=("ignite",))
