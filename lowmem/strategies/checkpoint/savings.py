"""Counts what checkpointing really freed in one forward, to warn where that is next to nothing."""

import weakref

import torch
from torch import Tensor, nn

from lowmem.base.tensors import storage_of
from lowmem.strategies.savings_check import SavingsCheck


class Savings:
    def __init__(self) -> None:
        self.frames: list[list[nn.Module]] = []
        self.tiled_bytes = 0  # What tiled calls, which need no frame, did not keep.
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

    def complaint(self, model: nn.Module, check: SavingsCheck) -> str | None:
        """Why nothing was saved, and what to do. Ask at the end of the forward."""
        if not (self.frames or self.tiled_bytes):
            return (
                "no part of the model was checkpointed in this forward. Name blocks of several layers "
                "that do run, with CheckpointBlocks(...), or remove the strategy."
            )
        inside = {weight for frame in self.frames[:1] for module in frame for weight in module.parameters()}
        if len(self.frames) == 1 and not self.tiled_bytes and inside.issuperset(model.parameters()):
            return (
                "its one checkpoint spans the whole model, so backward recomputes everything at once. "
                "Name smaller blocks, or use CheckpointSequential()."
            )
        freed = self._dropped_bytes - sum(storage.nbytes() for storage in {*self._dropped, *self._kept})
        freed += self.tiled_bytes
        if freed <= 0:
            return (
                "the checkpointed blocks keep as much for their inputs as they drop, as happens around a "
                "single operation, and around blocks that checkpoint themselves. Checkpoint runs of several "
                "layers, such as 'first..last', or turn off the model's own gradient_checkpointing."
            )
        return check.weights_dominate(freed)
