"""One step by layer: time, arithmetic and memory, from the rerun of `run.profile_layers()`."""

from __future__ import annotations

from dataclasses import dataclass

from nbgpudiag.record.location import Location


@dataclass(frozen=True)
class Layer:
    """One module in a typical step. Its figures cover all of its calls, and include the layers below it.

    `name` is as in `named_modules()`, so the model itself is "". Where a step uses several models, each is named after
    its variable, which then begins the names of its layers: "generator", "generator.0".
    """

    name: str
    kind: str  # the class's name
    parent: str | None = None  # the name of the layer that holds it; None for a model
    defined_at: Location | None = None  # the user's line that makes it, or else the `class` line of their own class
    calls: int = 0  # without recomputation; 0 for a container such as `ModuleList`, and for a layer that never ran
    forward_s: float = 0.0
    backward_s: float = 0.0  # without recomputation
    recompute_s: float = 0.0  # checkpointing ran its forward pass again
    flops: int | None = None  # in matrix products, convolutions and attention of both passes, without recomputation
    parameter_bytes: int = 0  # a weight that two of its layers share counts once
    activation_bytes: int | None = None  # saved for the backward pass; a storage belongs to the first layer to save it
    frozen: bool = False  # it has parameters, and none requires a gradient

    @property
    def seconds(self) -> float:
        """All of its time in a step."""
        return self.forward_s + self.backward_s + self.recompute_s


@dataclass(frozen=True)
class LayerProfile:
    """A typical step. The models' seconds, `loss_s`, `optimizer_s` and `other_s` add up to about `step_s`."""

    layers: tuple[Layer, ...]  # in the order of `named_modules()`, so a parent comes before its children
    step_s: float  # from steps that were not timed by layer
    steps: int = 0  # that were timed by layer
    loss_s: float = 0.0  # both passes, outside every model: the loss, and what else is computed from the outputs
    optimizer_s: float = 0.0
    other_s: float = 0.0  # the rest: loading, copies, logging
    device: str = "cpu"  # "cpu" or "cuda:0"
    dtype: str | None = None  # of most arithmetic: "float32", "tf32", "bfloat16", "float16" or "float64"
    flops: int | None = None  # of the whole step, counted as in a `Layer`
    matmul_flops_per_s: float | None = None  # of large matrix products on this device, in the step's mix of types
    no_rate_reason: str | None = None  # a sentence that says why that rate is None
    matrix_share: float | None = None  # the part of `step_s` in matrix products, convolutions and attention
    float32_matmul_share: float | None = None  # the part in those products that TF32 would speed up
    half_matmul_speedup: float | None = None  # what half precision would gain in that matrix work, on this GPU
    tf32_matmul_speedup: float | None = None  # what TF32 would gain in its part
    memory_bytes_per_s: float | None = None  # that this GPU reads and writes in an elementwise operation
    uncounted: tuple[str, ...] = ()  # operations that do matrix arithmetic, but have no formula
    notes: tuple[str, ...] = ()  # in plain sentences

    @property
    def models(self) -> tuple[Layer, ...]:
        """The layers that no other holds."""
        return tuple(layer for layer in self.layers if layer.parent is None)

    @property
    def flops_per_s(self) -> float | None:
        """The arithmetic achieved over the whole step, waiting included."""
        if self.flops is None or not self.step_s:
            return None
        return self.flops / self.step_s

    @property
    def share_of_matmul_rate(self) -> float | None:
        """The achieved arithmetic, as a share of what large matrix products reach on this device."""
        if self.flops_per_s is None or not self.matmul_flops_per_s:
            return None
        return self.flops_per_s / self.matmul_flops_per_s
