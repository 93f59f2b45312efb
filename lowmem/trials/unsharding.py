"""Lets one process try a job whose model is sharded already."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lowmem.base.optimizers import members_of
from lowmem.base.tensors import has_shards
from lowmem.base.units import on_scratch_attributes, unsharded
from lowmem.model.patching import remove_patches
from lowmem.step.setup import Setup


@contextmanager
def whole_on_meta(setup: Setup) -> Iterator[None]:
    """Inside, the model has no strategy on, and meta weights in place of shards. So has the optimizer."""
    if not has_shards(setup.model):
        yield
        return
    optimizers = members_of(setup.optimizer)
    with unsharded(setup.model, _on_meta) as made, on_scratch_attributes(optimizers):
        remove_patches(setup.model)
        for optimizer in optimizers:
            optimizer.state = defaultdict(dict)
            optimizer.param_groups = [
                group | {"params": [made.get(each, each) for each in group["params"]]}
                for group in optimizer.param_groups
            ]
        yield


def _on_meta(shard: Tensor) -> Tensor:
    return torch.empty(shard.shape, dtype=shard.dtype, device="meta")
