"""What a job keeps on the device: the modules beside its model, and the bytes of modules and batches."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.modes import DisableTorchFunction, is_fake
from lowmem._torch.modules import FORWARD_HOOKS, FORWARD_PRE_HOOKS, child_slots, tree_of
from lowmem._torch.tensors import is_streamed, own_attributes, sparse_parts, storage_id
from lowmem.base.devices import kind_of
from lowmem.base.nested import held_tensors
from lowmem.base.tensors import is_plain, size_in_bytes, storage_of
from lowmem.model.reach import is_followed, is_from_user, reach_of
from lowmem.model.replay.attributes import tensors_near

_CUDA_BLOCK = 512
_BOOKKEEPING, _HOOKS = frozenset(vars(nn.Module())), (FORWARD_HOOKS, FORWARD_PRE_HOOKS)
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
_COLLECTIONS = (dict, list, tuple, set, deque)


def other_modules(model: nn.Module, code: Iterable[Any]) -> list[nn.Module]:
    """The outermost modules outside the model that `code`, or the model itself, can reach.

    Those without tensors are left out. One that holds the model, as a wrapper does, gives its other children.
    """
    reached = _reached_modules([model, *code])
    own = set(tree_of(model))
    outside = {module: set(tree_of(module)) for module in reached if module not in own}
    apart = {module: tree for module, tree in outside.items() if model not in tree}
    inner = {each for module, tree in apart.items() for each in tree if each is not module}
    return [module for module in apart if module not in inner and tensors_of(module)]


def _reached_modules(roots: list[Any]) -> list[nn.Module]:
    found, seen = [], set()
    met = [(root, 0) for root in roots]
    for value, depth in met:  # It grows meanwhile, and keeps the ids in use.
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), nn.Module):
            found.append(value)
            references = _references_of_module(value)
        else:
            references, depth = _references(value, depth)
        met += [(each, depth) for each in references if type(each) not in _ATOMS and id(each) not in seen]
    return found


def _references_of_module(module: nn.Module) -> list[Any]:
    """This leaves out the empty tables that every module has, which `reach_of` would spend its time on."""
    own = [
        value
        for name, value in vars(module).items()
        if name not in _BOOKKEEPING or (name in _HOOKS and value)
    ]
    return [type(module), *child_slots(module).values(), *own]


def _references(value: Any, depth: int) -> tuple[list[Any], int]:
    kind = type(value)
    if issubclass(kind, Tensor | torch.optim.Optimizer) or (
        issubclass(kind, type) and not is_from_user(value)
    ):
        return [], depth
    if kind in _COLLECTIONS and not is_followed(value):
        return [], depth
    places, others, depth = reach_of(value, depth)
    contents = [value if issubclass(kind, tuple) else (), *(place.read() for place in places)]
    return [*others, *(each for items in contents if is_followed(items) for each in items)], depth


def bytes_on(device: torch.device, *holders: Any) -> int:
    """The bytes that modules, tensors and batches of any kind hold on the device, each memory once.

    A view counts only as what it shows, so a slice of a dataset is not charged for the dataset.
    """
    views: defaultdict[int, set[tuple[int, int, int]]] = defaultdict(set)
    opaque = []
    with DisableTorchFunction():
        for tensor in memory_of(*holders):
            if not _is_on(tensor, device) or not tensor.numel() or is_streamed(tensor):
                continue
            if (storage := storage_of(tensor)) is None:
                opaque.append(size_in_bytes(tensor))
            else:
                views[storage_id(storage)].add(_extent(tensor, storage))
    block = _CUDA_BLOCK if kind_of(device) == "cuda" else 1
    return sum(size + -size % block for size in (*opaque, *map(_covered, views.values())))


def streamed_for(model: nn.Module, *holders: Any) -> list[Any]:
    """Their streamed tensors, but for those that a strategy on another model is using."""
    return [each for each in memory_of(*holders) if is_streamed(each) and not is_anothers(each, model)]


def is_anothers(tensor: Tensor, model: nn.Module) -> bool:
    return is_streamed(tensor) and not any(tensor.window.used_for is each for each in (None, model))


def memory_of(*holders: Any) -> list[Tensor]:
    """The tensors in which they really keep their numbers, such as a quantized weight's codes and scales."""
    met = tensors_of(*holders)
    found, seen = [], set()
    for tensor in met:  # It grows meanwhile.
        if id(tensor) in seen or nn.parameter.is_lazy(tensor):
            continue
        seen.add(id(tensor))
        inner = _inner_tensors(tensor)
        met += inner
        if is_plain(tensor) or is_streamed(tensor) or is_fake(tensor) or not inner:
            found.append(tensor)
    return found


def tensors_of(*holders: Any) -> list[Tensor]:
    """The parameters, buffers and tensor attributes of modules, and all the tensors in anything else."""
    modules = [module for holder in holders if isinstance(holder, nn.Module) for module in tree_of(holder)]
    return [*(tensor for module in modules for tensor in tensors_near(module)), *held_tensors(holders)]


def _inner_tensors(tensor: Tensor) -> list[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):
        return held_tensors([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
    attributes = own_attributes(tensor)
    return sparse_parts(tensor) or (held_tensors(attributes) if attributes else [])


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    own = tensor.device
    if own.type != device.type:
        return False
    if device.index is None and device.type == "cuda":
        return own.index == torch.cuda.current_device()
    return None in (own.index, device.index) or own.index == device.index


def _extent(tensor: Tensor, storage: torch.UntypedStorage) -> tuple[int, int, int]:
    """Where it begins and ends in its storage, and how many of the bytes between are its own."""
    if tensor.is_nested or tensor.is_quantized:
        return 0, storage.nbytes(), storage.nbytes()
    item, steps = tensor.element_size(), list(zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * item
    end = start + item * (1 + sum((length - 1) * step for length, step in steps))
    # A storage can be emptied under its tensors, as FSDP does. What broadcasting repeats counts once.
    return start, min(end, storage.nbytes()), item * math.prod(length for length, step in steps if step)


def _covered(extents: set[tuple[int, int, int]]) -> int:
    """The bytes that some views of one storage show. Those that overlap count once."""
    spanned = reached = 0
    for start, end, _ in sorted(extents):
        spanned += max(0, end - max(start, reached))
        reached = max(reached, end)
    return min(spanned, sum(own for _, _, own in extents))
