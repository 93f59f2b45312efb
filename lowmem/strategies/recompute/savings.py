"""Counts what checkpointing really freed in one forward, to warn where that is next to nothing."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lowmem.core.strategy import Context
from lowmem.core.tensors import size_in_bytes, storage_of

_WORTHWHILE_SHARE = 0.05


class Savings:
    def __init__(self) -> None:
        self.frames: list[list[nn.Module]] = []
        self._dropped: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._kept: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._dropped_bytes = 0

    def drop(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is not None and storage not in self._dropped:
            self._dropped.add(storage)
            self._dropped_bytes += storage.nbytes()

    def keep(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is not None and tensor.grad_fn is not None:
            self._kept.add(storage)

    def complaint(self, context: Context) -> str | None:
        """Why nothing was saved, and what to do. Ask at the end of the forward."""
        if not self.frames:
            return (
                "no part of the model was checkpointed in this forward. Name blocks of several layers "
                "that do run, with CheckpointBlocks(...), or remove the strategy."
            )
        inside = {weight for module in self.frames[0] for weight in module.parameters()}
        if len(self.frames) == 1 and inside.issuperset(context.model.parameters()):
            return (
                "its one checkpoint spans the whole model, so backward recomputes everything at once. "
                "Name smaller blocks, or use CheckpointSequential()."
            )
        freed = self._dropped_bytes - sum(storage.nbytes() for storage in {*self._dropped, *self._kept})
        if freed <= 0:
            return (
                "the checkpointed blocks keep as much for their inputs as they drop, as happens around a "
                "single operation. Checkpoint runs of several layers, such as 'first..last'."
            )
        fixed = _weights_and_state(context.model.parameters(), context.optimizer)
        if freed < _WORTHWHILE_SHARE * (fixed + freed):
            return (
                f"it frees {_in_mib(freed)} of activations, while weights, gradients and optimizer state "
                f"take {_in_mib(fixed)}, so steps are only slower. Where weights dominate, use "
                "Half(torch.bfloat16) or an optimizer with less state; otherwise checkpoint larger blocks."
            )
        return None


def _weights_and_state(weights: Iterable[Tensor], optimizer: torch.optim.Optimizer | None) -> int:
    settings = optimizer.defaults if optimizer is not None else {}
    moments = 2 if "betas" in settings else int(bool(settings.get("momentum")))
    return sum(size_in_bytes(weight) * (2 + moments if weight.requires_grad else 1) for weight in weights)


def _in_mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:,.1f} KiB"
