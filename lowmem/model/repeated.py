"""Finds the blocks that a model repeats, from its structure alone."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from torch import nn

from lowmem.model.blocks import Block, has_forward

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def repeated_blocks(model: nn.Module) -> list[Block]:
    """The outermost repeated modules that are not stages of smaller ones; else runs of flat layers."""
    counts = Counter(_kind(module) for _, module in model.named_modules(remove_duplicate=False))
    blocks = [Block((module,)) for module in dict.fromkeys(_search(model, counts))]
    return blocks or [run for module in model.modules() for run in _flat_runs(module)]


def _kind(module: nn.Module) -> object:
    """A plain Sequential is known by what it holds."""
    return tuple(map(type, module)) if type(module) is nn.Sequential else type(module)


def _parts(module: nn.Module) -> list[nn.Module]:
    return [child for name, child in module.named_children() if name != "parametrizations"]


def _search(parent: nn.Module, counts: Counter[object]) -> Iterator[nn.Module]:
    for module in _parts(parent):
        if _parts(module):
            repeated = counts[_kind(module)] > 1 or isinstance(parent, nn.ModuleList)
            only_a_shell = type(module) is nn.Sequential and len(module) == 1
            if repeated and has_forward(module) and not (only_a_shell or _is_stage(module)):
                yield module
            else:
                yield from _search(module, counts)
        elif isinstance(parent, _CONTAINERS) and counts[_kind(module)] > 1 and _is_custom_layer(module):
            yield module


def _is_custom_layer(module: nn.Module) -> bool:
    """A block written with bare parameters and functions."""
    stock = any(kind.__module__.startswith("torch.nn.modules.") for kind in type(module).__mro__[:-2])
    return not stock and any(weight.ndim > 1 for weight in module.parameters())


def _is_stage(module: nn.Module) -> bool:
    """Whether it holds a series of blocks itself. A mixture's experts run side by side, not in series."""
    for name, holder in module.named_modules():
        if isinstance(holder, _CONTAINERS) and "expert" not in name:
            parts = [part for part in _parts(holder) if _parts(part) and not isinstance(part, nn.Sequential)]
            if len(parts) > len(set(map(type, parts))):
                return True
    return False


def _flat_runs(module: nn.Module) -> list[Block]:
    """About √n runs of a list of n plain layers, each starting at one with a weight matrix."""
    if not isinstance(module, nn.Sequential | nn.ModuleList):
        return []
    layers = [layer for layer in module if layer is not None and has_forward(layer)]
    starts = [i for i, layer in enumerate(layers) if any(_is_matrix(w) for w in layer.parameters())]
    if len(starts) < 3 or any(isinstance(layer, _CONTAINERS) for layer in layers):
        return []
    cuts = [*starts[:: math.ceil(math.sqrt(len(starts)))], len(layers)]
    return [Block(tuple(layers[start:end])) for start, end in pairwise(cuts)]


def _is_matrix(weight: nn.Parameter) -> bool:
    return nn.parameter.is_lazy(weight) or weight.ndim > 1
