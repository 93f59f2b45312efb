"""Lets a run of siblings be tiled as one, although the model's own forward calls them one by one.

Each call but the last returns a tensor that has a shape and no memory. Whatever reads it, other than
the run itself, has it computed first. So the choice of runs affects only memory, never the result.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from lowmem._torch.hooks import observer
from lowmem._torch.modes import DisableTorchFunction, DisableTorchFunctionSubclass
from lowmem._torch.tensors import make_wrapper_subclass
from lowmem.base.nested import map_tensors, tensors_in
from lowmem.errors import LowmemError
from lowmem.strategies.tiles.anatomy import Form
from lowmem.strategies.tiles.program import Slot

_PROPERTIES = "shape ndim dtype device layout requires_grad is_cuda is_nested is_sparse _base"
_READ_NO_VALUES = (
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, Tensor.element_size),
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
)
# Functions that may join a run between its modules. They take no argument that holds the batch's size.
_ACTIVATIONS = "relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardtanh hardsigmoid softplus"
_OTHERS = "sigmoid tanh dropout dropout1d dropout2d dropout3d interpolate flatten contiguous"
_POOLS = [f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for n in (1, 2, 3)]
_JOINING = frozenset([*_ACTIVATIONS.split(), *_OTHERS.split(), *_POOLS])


def may_join(function: Any) -> bool:
    return getattr(function, "__name__", "").rstrip("_") in _JOINING


class Source(Protocol):
    def value_of(self, slot: Slot) -> Tensor: ...

    def join(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The function's result as part of the run, or None if it cannot be."""


class PendingOutput(Tensor):
    source: Source
    slot: Slot

    @staticmethod
    def __new__(cls, source: Source, slot: Slot, shape: tuple[int, ...], form: Form) -> "PendingOutput":
        with DisableTorchFunction():
            made = make_wrapper_subclass(
                cls, shape, dtype=form.dtype, device=form.device, requires_grad=form.requires_grad
            )
            if form.requires_grad:
                made.register_hook(_refuse_gradient)
        made.source, made.slot = source, slot
        return made

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READ_NO_VALUES:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        first, *others = tensors_in((args, kwargs))
        joins = not others and isinstance(first, PendingOutput) and may_join(func) and torch.is_grad_enabled()
        if joins and (result := first.source.join(func, args, kwargs)) is not None:  # type: ignore[attr-defined]
            return result
        return func(*computed(args), **computed(kwargs))

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise _unseen()


def computed(value: Any) -> Any:
    """The same structure, with real tensors for deferred ones."""
    return map_tensors(
        lambda each: each.source.value_of(each.slot) if isinstance(each, PendingOutput) else each, value
    )


@observer
def _refuse_gradient(_: Tensor) -> None:
    raise _unseen()


def _unseen() -> LowmemError:
    return LowmemError(
        "A custom autograd Function or compiled code took a tensor from the middle of a tiled run of layers, "
        "where the whole batch's values never exist. Name blocks in CheckpointTiles(...) that end before "
        "it, or put it in a module of its own."
    )
