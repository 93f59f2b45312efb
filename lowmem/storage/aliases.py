"""Keeps the aliases of a weight, such as the entries of a `state_dict`, on its memory when that changes."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lowmem._torch.modes import DisableTorchFunction, has_values
from lowmem._torch.tensors import HOME, become, holders_of, is_streamed
from lowmem.base.tensors import is_plain
from lowmem.storage.streamed import Streamed


@contextmanager
def aliases_following(weights: Iterable[Tensor]) -> Iterator[None]:
    """Inside, these weights may be streamed or restored. One that changes its device loses its aliases."""
    shared = defaultdict(list)
    for weight in filter(_may_have_aliases, weights):
        shared[_memory_of(weight)].append(weight)
    pairs = _aliases_of(shared) if shared else []
    del shared
    yield
    for alias, weight, strides, offset in pairs:
        if (weight.device, weight.stride()) == (alias.device, strides) and _memory_of(
            alias
        ) is not _memory_of(weight):
            view = weight.detach().as_strided(alias.shape, alias.stride(), weight.storage_offset() + offset)
            become(alias, view, type(view), without="" if is_streamed(view) else HOME)


def _aliases_of(by_memory: dict[object, list[Tensor]]) -> list[tuple[Tensor, Tensor, tuple[int, ...], int]]:
    """Each alias, with its weight, that weight's strides, and how far into the weight it begins."""
    with DisableTorchFunction():
        return [
            (alias, weight, weight.stride(), int(alias.storage_offset() - weight.storage_offset()))
            for alias in filter(_is_detached, gc.get_objects())
            for weight in by_memory.get(_memory_of(alias), ())
            if alias is not weight and _lies_in(alias, weight)
        ]


def _may_have_aliases(weight: Tensor) -> bool:
    """The search walks all objects, so it is spared where nothing else holds the memory."""
    if not has_values(weight):
        return False
    return is_streamed(weight) or (is_plain(weight) and holders_of(weight.untyped_storage()) > 1)


def _is_detached(value: Any) -> bool:
    is_tensor = type(value) is Streamed or (type(value) is Tensor and is_plain(value))
    return is_tensor and not (value.requires_grad or value.is_inference())


def _memory_of(tensor: Any) -> object:
    return tensor.home if is_streamed(tensor) else tensor.untyped_storage()


def _lies_in(alias: Tensor, weight: Tensor) -> bool:
    start = alias.storage_offset() - weight.storage_offset()
    last = start + sum((size - 1) * step for size, step in zip(alias.shape, alias.stride(), strict=True))
    return alias.dtype == weight.dtype and bool(0 <= start <= last < weight.numel())
