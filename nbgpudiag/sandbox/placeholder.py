"""What stands in a copy for an object that it lacks. It does no harm unless the rerun uses it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from nbgpudiag.sandbox.effects.scope import inside, refuse
from nbgpudiag.sandbox.exceptions import NeedsKernel, Refused


class Placeholder:
    """Ends the rerun with its error when it is used."""

    def __init__(self, error: Refused) -> None:
        vars(self)["_error"] = error

    def _use(self, *_: Any, **__: Any) -> NoReturn:
        refuse(self._error)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not inside():
            raise AttributeError(name)
        self._use()

    @property
    def __array_interface__(self) -> NoReturn:
        self._use()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        from torch.utils._pytree import tree_leaves

        next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))._use()


_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "matmul", "pow", "mod")
_USES = (
    *("call", "setattr", "enter", "exit", "await", "array", "float", "index", "neg"),
    *("iter", "next", "aiter", "len", "contains", "getitem", "setitem", "lt", "gt", "le", "ge"),
    *_OPERATORS,
    *(f"r{name}" for name in _OPERATORS),
)
for _name in _USES:
    setattr(Placeholder, f"__{_name}__", Placeholder._use)
Placeholder.__bool__ = lambda _: True  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Missing:
    """Becomes a placeholder that refuses the rerun with `reason`."""

    reason: str

    def __reduce__(self) -> tuple[Any, ...]:
        return Placeholder, (Refused(self.reason),)


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def needs_kernel(variable: str, cls_name: str) -> NeedsKernel:
    return NeedsKernel(f"`{variable}` holds an object that cannot be copied ({cls_name.rpartition('.')[2]})", cls_name)
