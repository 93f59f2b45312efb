"""Chooses the weights that leave the device, and the size of the window through which they come back."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from lowmem._torch.modes import is_fake
from lowmem._torch.tensors import is_streamed
from lowmem.base.tensors import is_ordinary_parameter, is_plain, size_in_bytes, storage_of
from lowmem.chunked_update.offloaded_share import SMALLEST_PACKED
from lowmem.core.strategy import Context, InternalContext
from lowmem.model.blocks import BlockName, find_blocks, repeated_blocks
from lowmem.model.footprint import is_anothers, memory_of
from lowmem.storage.window import PARTS

SMALLEST_WINDOW, _LARGEST_WINDOW = 2**16, 2**30


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter that can leave the device.

    Attributes:
        name: Its name in the model, or in the module beside it that it belongs to.
        holders: The modules that have it as a parameter.
        block: The repeated block that it lies in, if any.
    """

    name: str
    parameter: Tensor
    holders: tuple[nn.Module, ...]
    block: nn.Module | None
    bytes: int

    @property
    def is_quantized(self) -> bool:
        return not is_ordinary_parameter(self.parameter)

    @property
    def is_table(self) -> bool:
        """Whether only some of its rows are ever looked up."""
        return not self.is_quantized and all(isinstance(each, nn.Embedding) for each in self.holders)

    @property
    def comes_by_rows(self) -> bool:
        return self.parameter.ndim == 2 and not self.is_quantized

    @property
    def has_gradient_by_rows(self) -> bool:
        layers = nn.Linear | nn.Embedding
        return self.comes_by_rows and all(isinstance(each, layers) for each in self.holders)


def tensors_to_move(parameter: Tensor) -> list[Tensor]:
    """The parameter itself, or the codes and scales of a quantized one. Small ones are not worth a copy."""
    if nn.parameter.is_lazy(parameter):
        return []
    return [
        each
        for each in ([parameter] if is_ordinary_parameter(parameter) else memory_of(parameter))
        if (is_plain(each) or is_streamed(each) or is_fake(each))
        and each.numel() >= SMALLEST_PACKED
        and each.is_leaf
        and not (each.is_complex() or each.is_inference())
    ]


def candidates(context: Context, blocks: Sequence[BlockName] = ()) -> list[Weight]:
    """The weights of these blocks, or of the whole job, with those first that cost the least time to move."""
    model = context.model
    if blocks:
        roots = [each for name in blocks for each in _modules_named(model, name)]
    else:
        beside = context.beside() if isinstance(context, InternalContext) else ()
        roots = [model, *(each for each in beside if _is_frozen_on(each, context.device))]
    names = {each: name for root in (*roots, model) for name, each in root.named_parameters()}
    holders: defaultdict[Tensor, list[nn.Module]] = defaultdict(list)
    for module in dict.fromkeys(module for root in (*roots, model) for module in root.modules()):
        for parameter in module.parameters(recurse=False):
            holders[parameter].append(module)
    repeated = (module for root in roots for block in repeated_blocks(root) for module in block.modules)
    block_of = {parameter: module for module in repeated for parameter in module.parameters()}
    staying, found = _overlapping(list(holders)), []
    for parameter in dict.fromkeys(each for root in roots for each in root.parameters()):
        tensors = tensors_to_move(parameter)
        # cuDNN reads a recurrent layer's weights from one block of device memory.
        stays = parameter in staying or any(isinstance(each, nn.RNNBase) for each in holders[parameter])
        if tensors and not stays and not any(is_anothers(each, model) for each in tensors):
            size = sum(map(size_in_bytes, tensors))
            found.append(
                Weight(names[parameter], parameter, tuple(holders[parameter]), block_of.get(parameter), size)
            )
    return _cheapest_first(found)


def first_share(weights: Sequence[Weight], share: float) -> list[Weight]:
    missing, chosen = share * sum(each.bytes for each in weights), []
    for weight in weights:
        if missing > 0:
            chosen.append(weight)
            missing -= weight.bytes
    return chosen


def largest_block_bytes(weights: Sequence[Weight]) -> int:
    sizes: Counter[nn.Module | None] = Counter()
    for weight in weights:
        sizes[weight.block] += weight.bytes * (weight.block is not None)
    return max(sizes.values(), default=0)


def usual_window(weights: Sequence[Weight]) -> int:
    """Room for a block that is recomputed and for the next, but at most a quarter of the weights."""
    largest = max((each.bytes for each in weights if each.block is not None), default=0)
    wanted = max(2 * largest_block_bytes(weights), PARTS * largest) or _LARGEST_WINDOW
    return max(SMALLEST_WINDOW, min(wanted, sum(each.bytes for each in weights) // 4, _LARGEST_WINDOW))


def _modules_named(model: nn.Module, name: BlockName) -> list[nn.Module]:
    """A module may also lie outside the model, as a teacher does."""
    if isinstance(name, nn.Module):
        return [name]
    return [module for block in find_blocks(model, name) for module in block.modules]


def _is_frozen_on(module: nn.Module, device: torch.device) -> bool:
    """One on another device is meant to compute there, and one that trains has an optimizer of its own."""
    is_trained = module.training and any(each.requires_grad for each in module.parameters())
    return not is_trained and all(each.device == device for each in module.parameters())


def _overlapping(parameters: list[Tensor]) -> set[Tensor]:
    """Two parameters over the same memory would no longer change each other."""
    sharing = defaultdict(list)
    for each in parameters:
        if not nn.parameter.is_lazy(each) and (is_plain(each) or is_fake(each)):
            sharing[storage_of(each)].append(each)
    in_order = (sorted(each, key=lambda one: int(one.storage_offset())) for each in sharing.values())
    return {
        one
        for each in in_order
        for first, second in pairwise(each)
        if first.storage_offset() + first.numel() > second.storage_offset()
        for one in (first, second)
    }


def _cheapest_first(weights: list[Weight]) -> list[Weight]:
    """Tables, then frozen weights, then trained ones.

    Within each, one kind of matrix leaves every block before a second leaves any. That spreads the copies
    over the whole step, where the kernels can hide them.
    """
    kinds: defaultdict[str, list[Weight]] = defaultdict(list)
    for weight in weights:
        kinds[re.sub(r"\d+", "", weight.name)].append(weight)

    def order(kind: int, index: int, weight: Weight, alike: list[Weight]) -> tuple[object, ...]:
        is_outside = weight.block is None and not weight.is_table
        evenly = f"{index:016b}"[::-1]  # It takes every eighth, then every fourth, and so on.
        trains = weight.parameter.requires_grad
        return trains, not weight.is_table, is_outside, -max(each.bytes for each in alike), kind, evenly

    places = {
        weight: order(kind, index, weight, alike)
        for kind, alike in enumerate(kinds.values())
        for index, weight in enumerate(alike)
    }
    return sorted(weights, key=places.__getitem__)
