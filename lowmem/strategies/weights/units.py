"""Chooses the units of a model that is to be sharded, and keeps recomputation from reaching across them."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.hooks import observer
from lowmem._torch.tensors import base_of
from lowmem.base.tensors import size_in_bytes
from lowmem.base.units import Division, Unit, mark_units
from lowmem.core import deferred
from lowmem.model.blocks import repeated_blocks
from lowmem.strategies.checkpoint.scope import end_recomputation
from lowmem.strategies.logits.heads import find_heads

# The weights outside all units are there throughout, beside their gradients or a message.
_OUTER_COPIES = 2
# A unit has its weights and gradients, the next one's weights and the last one's gradients, and a message.
_UNIT_COPIES = 5


def choose_units(model: nn.Module, recomputed: set[nn.Module], runs: Sequence[Unit]) -> list[Unit]:
    """A module that is recomputed as a whole can hold no unit. A run of single layers becomes one."""
    inner = {module: set(module.modules()) - {module} for module in recomputed}
    inside_recomputed = {each for parts in inner.values() if recomputed.isdisjoint(parts) for each in parts}
    units = {each: (each,) for each in _candidates(model) if each not in inside_recomputed}
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    chains = [list(each.children()) for each in model.modules() if _calls_in_order(each)]
    joined: dict[nn.Module, Unit] = {}
    for run in map(set, runs):
        layers = next(([each for each in chain if each in run] for chain in chains if run <= set(chain)), [])
        members = tuple(
            each for each in layers if each in units or (places[each] == 1 and not list(each.parameters()))
        )
        # FSDP gives a unit views of its inputs, which a layer such as an in-place ReLU must not change.
        members = tuple(dropwhile(lambda each: each not in units, members))
        is_flat = not any(list(each.children()) for each in layers)
        if is_flat and run.isdisjoint(joined) and not run.isdisjoint(units):
            joined |= dict.fromkeys(members, members)
    return list(dict.fromkeys(joined.get(module, alone) for module, alone in units.items()))


def _calls_in_order(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def _candidates(model: nn.Module) -> list[nn.Module]:
    """Modules whose weights only their own forward uses: repeated blocks, and layers of a Sequential."""
    blocks = {block.modules[0] for block in repeated_blocks(model) if len(block.modules) == 1}
    uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))

    def search(parent: nn.Module) -> list[nn.Module]:
        found = []
        for child in parent.children():
            inner = [] if child in blocks else search(child)
            is_called = child in blocks or _calls_in_order(parent)
            own = Counter(param for _, param in child.named_parameters(remove_duplicate=False))
            alone = own and all(uses[param] == count for param, count in own.items())
            found += inner or ([child] if is_called and alone else [])
        return found

    # An output layer's backward comes right after its forward, and its loss may still need its weights.
    heads = set(find_heads(model))
    return [unit for unit in search(model) if unit not in heads]


def not_shardable(model: nn.Module) -> set[nn.Parameter]:
    """FSDP2 divides the first dimension, and wants one dtype. The rest are summed as without Shard."""
    sizes: Counter[torch.dtype] = Counter()
    for param in model.parameters():
        sizes[param.dtype] += size_in_bytes(param)
    usual = max(sizes, key=sizes.__getitem__, default=None)
    sparse = {module.weight for module in model.modules() if getattr(module, "sparse", None) is True}
    return {each for each in model.parameters() if not each.ndim or each.dtype != usual or each in sparse}


def division_of(model: nn.Module, units: Sequence[Unit], count: int) -> Division:
    replicated = not_shardable(model)
    # FSDP pads each weight to the same number of rows for every process.
    padded = {
        each: size_in_bytes(each) / max(1, len(each)) * (len(each) + -len(each) % count)
        for each in model.parameters()
        if each not in replicated
    }
    sizes = [sum(padded.get(each, 0) for member in unit for each in member.parameters()) for unit in units]
    divided, trained = sum(map(size_in_bytes, padded)), [p for p in model.parameters() if p.requires_grad]
    own = sum(padded[each] / count if each in padded else size_in_bytes(each) for each in trained)
    outer = set(padded).difference(*(member.parameters() for unit in units for member in unit))
    # A tied weight gets its gradient in two parts, each of them whole.
    second_part = max((padded[each] for each in outer if each.requires_grad), default=0)
    return Division(
        divided,
        sum(map(size_in_bytes, (*replicated, *model.buffers()))),
        sum(padded.values()) / count / max(1, divided),
        own / max(1, sum(map(size_in_bytes, trained))),
        _OUTER_COPIES * sum(map(padded.__getitem__, outer))
        + second_part
        + _UNIT_COPIES * max(sizes, default=0),
    )


def fence(model: nn.Module, units: Sequence[Unit]) -> None:
    """Each hook goes before FSDP's, so that it finds the weights that the calls so far have used."""
    mark_units(model, units)
    for unit in [*units, (model,)]:
        unit[0].register_forward_pre_hook(_before_unit, prepend=True, with_kwargs=True)
        unit[-1].register_forward_hook(_after_model if unit[-1] is model else _after_unit, prepend=True)
        for member in unit[:-1]:
            member.register_forward_hook(partial(_inside_unit, unit[0]))


@observer
def _before_unit(_: nn.Module, args: Any, kwargs: Any) -> Any:
    return end_recomputation((args, kwargs))


@observer
def _after_unit(_: nn.Module, __: Any, output: Any) -> Any:
    """A layer inside may have been taken for the output layer, and its weight is about to be freed."""
    # FSDP's hook on a view would be lost if the next layer changed that in place.
    output = deferred.computed(end_recomputation(output))
    is_view = type(output) is Tensor and output.requires_grad and base_of(output) is not output
    return output.clone() if is_view else output


@observer
def _inside_unit(first: Any, _: nn.Module, __: Any, output: Any) -> None:
    """FSDP gathers for backward only at a unit's last output, which a model with taps may leave unused."""
    if type(output) is Tensor and output.requires_grad and hasattr(first, "unshard"):
        output.register_hook(observer(lambda _: first.unshard()))


@observer
def _after_model(_: nn.Module, __: Any, output: Any) -> Any:
    return end_recomputation(output)
