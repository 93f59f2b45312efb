"""Puts a tiled call into the outer graph, as one node from its inputs and weights to its results."""

from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import backward_retains_graph
from lowmem._torch.compiling import never_compiled
from lowmem.base.graph import LayerFunction
from lowmem.errors import LowmemError
from lowmem.strategies.tiles.passes import Passes
from lowmem.strategies.tiles.program import Slot


class TiledCall(LayerFunction):
    """One node from a tiled call's inputs and weights to its results."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, wanted: list[Slot], *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = list(tensors[: len(passes.program.inputs)])
        outputs = passes.forward(inputs, wanted)
        ctx.passes, ctx.wanted = passes, wanted
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        pairs = zip(wanted, outputs, strict=True)
        ctx.mark_non_differentiable(*(each for slot, each in pairs if slot not in passes.differentiable))
        return tuple(outputs)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, passes = _saved_inputs(ctx), ctx.passes
        if torch.is_grad_enabled():
            raise LowmemError(
                f"{passes.program.name} is tiled, and its backward makes no graph, so create_graph=True "
                "cannot differentiate it again. Use CheckpointBlocks() or CheckpointSequential(), which can."
            )
        if not backward_retains_graph():
            ctx.passes = None  # While its snapshot lives, the block counts as one that may run again.
        given = {slot: each for slot, each in zip(ctx.wanted, gradients, strict=True) if each is not None}
        return (None, None, *passes.backward(inputs, given)) if given else (None,) * len(ctx.needs_input_grad)


def _saved_inputs(ctx: Any) -> list[Tensor]:
    try:
        return [each.detach() for each in ctx.saved_tensors]
    except RuntimeError as error:
        if "inplace operation" not in str(error):
            raise
        raise LowmemError(
            f"An input of {ctx.passes.program.name} was modified by an inplace operation after the block ran "
            "in tiles, so it cannot be recomputed. Write that operation out of place (x = x + y), or use "
            "CheckpointBlocks() for this block."
        ) from error


def compute(passes: Passes, inputs: list[Tensor], wanted: list[Slot]) -> dict[Slot, Tensor]:
    with torch.enable_grad():
        outputs = TiledCall.apply(passes, wanted, *inputs, *passes.sandbox.weights)
    return dict(zip(wanted, outputs, strict=True))
