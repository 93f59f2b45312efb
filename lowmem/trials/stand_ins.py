"""Lends a model and its optimizer other tensors for a while, so that real steps leave no trace.

The modules stay the same objects, so blocks named by object and closures over them still work.
"""

import copy
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.optimizers import is_hook_table
from lowmem.base.nested import map_tensors
from lowmem.base.tensors import storage_of
from lowmem.model.snapshot import copy_attributes, swapped
from lowmem.storage.store import is_offloaded


class StandIns:
    """Makes one stand-in for each tensor, so that ties and aliases hold."""

    def __init__(self, make: Callable[[Tensor], Tensor]) -> None:
        self._make = make
        self._made: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._made:
            other = self._make(value)
            if type(value) is nn.Parameter or (
                isinstance(value, nn.Parameter) and not isinstance(other, nn.Parameter)
            ):
                other = nn.Parameter(other, value.requires_grad)
            self._made[id(value)] = value, other.requires_grad_(value.requires_grad)
        return self._made[id(value)][1]

    def exempt(self, tensor: Tensor) -> None:
        self._made[id(tensor)] = tensor, tensor

    def sharing_memory(self) -> list["weakref.ref[Tensor]"]:
        pairs = ((own, other) for own, other in self._made.values() if own is not other)
        return [
            weakref.ref(other) for own, other in pairs if storage_of(own) is storage_of(other) is not None
        ]

    def forget(self) -> None:
        """Let go, so that a stand-in which is replaced, as by a cast, is freed."""
        self._made.clear()


def real_copy(tensor: Tensor) -> Tensor:
    # A subclass, such as a quantized weight, knows best how to copy itself.
    return tensor.detach().clone() if type(tensor) in (Tensor, nn.Parameter) else copy.deepcopy(tensor)


@contextmanager
def lent(
    modules: Sequence[nn.Module], optimizer: torch.optim.Optimizer | None, stand_in: StandIns
) -> Iterator[None]:
    """Inside, every weight, buffer and optimizer state is a stand-in, and all writes are thrown away."""
    shared: dict[int, Any] = {}
    attributes: dict[Any, dict[str, Any]] = {
        each: copy_attributes(vars(each), stand_in, shared) for module in modules for each in module.modules()
    }
    shared.clear()
    if optimizer is not None:
        attributes[optimizer] = _optimizer_attributes(optimizer, stand_in)
    try:
        with swapped(attributes):
            yield
    except BaseException as error:
        # Its frames hold the step's tensors, which after running out of memory is all there is.
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        attributes.clear()


def _optimizer_attributes(optimizer: torch.optim.Optimizer, stand_in: StandIns) -> dict[str, Any]:
    attributes = copy_attributes(vars(optimizer), stand_in, {})
    for name, value in attributes.items():
        if is_hook_table(name):  # A step hook may update something real, such as an average.
            attributes[name] = type(value)()
    attributes["param_groups"] = [map_tensors(stand_in, dict(group)) for group in optimizer.param_groups]
    # Offloaded state may be larger than memory, so trial steps begin that weight's state anew.
    copied = {
        key: state for key, state in optimizer.state.items() if not any(map(is_offloaded, state.values()))
    }
    attributes["state"] = defaultdict(
        dict, {stand_in(weight): map_tensors(stand_in, dict(state)) for weight, state in copied.items()}
    )
    return attributes
