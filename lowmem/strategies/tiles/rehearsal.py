"""Traces a forward on a few samples, and scales what it saw to the batch."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.tensors import is_weight
from lowmem.base.devices import is_out_of_memory
from lowmem.base.nested import copy_structure, tensors_in
from lowmem.model.trace import Activation, Call, NeedsBackward, trace
from lowmem.strategies.checkpoint.scope import Scope, entered
from lowmem.strategies.tiles.slabs.cut import without_values
from lowmem.strategies.tiles.trial import BoundsCheck


def rehearse(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, samples: int
) -> Call | None:
    """None if the forward differentiates through itself."""

    def on(rows: int) -> Call:
        def cut(leaf: Any, _: bool) -> Any:
            divides = isinstance(leaf, Tensor) and not (leaf.is_nested or is_weight(leaf))
            return leaf[:rows] if divides and rows < samples and leaf.shape[:1] == (samples,) else leaf

        with entered(Scope(rehearsal=True)):
            return trace(module, forward, *copy_structure((args, kwargs), cut), with_operations=True)

    try:
        if samples > 3:
            try:
                with BoundsCheck():
                    return _scaled(on(2), on(3), samples)
            except Exception as error:  # Its first dimension is not the batch, so it must run whole.
                if isinstance(error, NeedsBackward) or is_out_of_memory(error):
                    raise
        return on(samples)
    except NeedsBackward:
        return None


def rehearse_on_shapes(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Call | None:
    """For an input that may be too large to run whole. None if that leaves no way to trace it."""
    first = next(tensors_in((args, kwargs)), None)
    if first is not None and first.is_floating_point():
        with suppress(Exception), without_values(list(module.modules())) as fake, torch.enable_grad():
            fakes = copy_structure(
                (args, kwargs), lambda leaf, _: fake(leaf) if isinstance(leaf, Tensor) else leaf
            )
            return rehearse(module, forward, fakes[0], fakes[1], samples=1)
    return rehearse(module, forward, args, kwargs, samples=1) if torch.is_grad_enabled() else None


def _scaled(two: Call, three: Call, samples: int) -> Call:
    """Two sizes tell what grows with the batch from what does not, like a weight that autocast has cast."""
    smaller, larger = (list(dict.fromkeys(_activations(call))) for call in (two, three))
    sizes = (
        [each.size for each in smaller]
        if len(smaller) == len(larger)
        else [each.size * 2 // 3 for each in larger]
    )
    for size, activation in zip(sizes, larger, strict=True):
        activation.size += max(0, activation.size - size) * (samples - 3)
    return three


def _activations(call: Call) -> Iterator[Activation]:
    yield from (*call.inputs, *call.outputs)
    for operations in call.operations.values():
        for operation in operations:
            yield from operation.outputs
    for event in call.body:
        yield from _activations(event) if isinstance(event, Call) else [event]
