"""The points inside `torch.utils.checkpoint` through which every checkpoint goes. Owns that module's private API.

Users import `checkpoint` by name, so it cannot be replaced itself. Each point is an owner and its attribute's name.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.utils.checkpoint

_module: Any = torch.utils.checkpoint
_native: Any = torch._C
_GENERATORS = ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")  # new, old

# A checkpoint is made. Both are given its function first, and its inputs among the other arguments.
NON_REENTRANT = (_module, next(name for name in _GENERATORS if hasattr(_module, name)))
REENTRANT = (_module.CheckpointFunction, "apply")

# A context manager is made and left around the recomputation of a non-reentrant checkpoint.
RECOMPUTATION_BEGINS = (_module._recomputation_hook, "__init__")
RECOMPUTATION_ENDS = (_module._recomputation_hook, "__exit__")
# This is given the autograd node of a reentrant checkpoint, whose `run_function` it calls again.
REENTRANT_BACKWARD = (_module.CheckpointFunction, "backward")
REENTRANT_NODE = "CheckpointFunctionBackward"  # the name of that node's class


def in_backward_pass() -> bool:
    """Whether autograd is running this thread's code, as it does when it recomputes."""
    return bool(_native._current_graph_task_id() != -1)


def recomputed_tensors(arguments: tuple[Any, ...]) -> list[torch.Tensor]:
    """What a finished recomputation has saved, given the arguments of `RECOMPUTATION_BEGINS` after `self`."""
    frame_reference, task = arguments
    return list(frame_reference().recomputed[task].values())
