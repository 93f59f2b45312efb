"""The nodes that chunked computations leave in the model's graph."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import in_backward, save_arguments
from lowmem.base.graph import LayerFunction
from lowmem.core import deferred
from lowmem.strategies.logits.passes import ChunkPass, Inputs

_REDUCTION_CODES = {"mean": 1, "sum": 2}


class DeferredLinear(LayerFunction):
    """Marks where the output layer was, so that the graph above it reads as the plain one does."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        return hidden.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, None, None


@dataclass(frozen=True)
class Reduction:
    """Attributes:
    kind: "none", "sum" or "mean".
    denominator: That of a mean.
    fused: A faster way to the sum and its gradients.
    """

    kind: str = "none"
    denominator: Tensor | None = None
    fused: Callable[[Inputs, Inputs], tuple[Tensor, Inputs]] | None = None

    def divided(self, gradient: Tensor) -> Tensor:
        if self.denominator is None:
            return gradient
        # With every label masked the loss is 0/0, and torch's gradients are zeros.
        return gradient / self.denominator.masked_fill(self.denominator == 0, torch.inf)


class _Ready:
    """Gradients that were computed along with the loss, which spares backward a second product."""

    def __init__(self, weight: Tensor, gradients: Inputs) -> None:
        self.gradients = gradients
        if gradients.weight is not None:
            _waiting[id(weight)] = self


# A model that takes many losses from one head must not hold a weight's gradient for each.
_waiting: "weakref.WeakValueDictionary[int, _Ready]" = weakref.WeakValueDictionary()


def in_chunks(work: ChunkPass, reduction: Reduction, inputs: Inputs) -> Tensor:
    eager = (
        reduction.kind != "none"
        and torch.is_grad_enabled()
        and not (work.arithmetic.through_fp16 or in_backward() or deferred.are_expected())
        and id(inputs.weight) not in _waiting
    )
    return _InChunks.apply(work, reduction, eager, *inputs.flat)


def wanted_gradients(work: ChunkPass, needed: tuple[bool, ...]) -> Inputs:
    return Inputs.of([needed[0] and work.arithmetic.hidden_learns, *needed[1:]])


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: ChunkPass, reduction: Reduction, eager: bool, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.work, ctx.reduction, ctx.ready = work, reduction, None
        inputs, wanted = Inputs.of(tensors), wanted_gradients(work, ctx.needs_input_grad[3:])
        if reduction.kind == "none":
            return work.values(inputs)
        # As on torch's own loss nodes, which is where accumulation reads a denominator.
        save_arguments(ctx, reduction=_REDUCTION_CODES[reduction.kind], total_weight=reduction.denominator)
        values: Any
        if eager and any(wanted.flat):
            if reduction.fused is not None:
                values, gradients = reduction.fused(inputs, wanted)
            else:
                values, gradients = work.gradients(inputs, wanted, inputs.hidden.new_ones(()))
            ctx.ready = _Ready(inputs.weight, gradients)
        else:
            values = work.values(inputs)
        total = values.sum(dtype=torch.promote_types(values.dtype, torch.float32))
        return (total if reduction.denominator is None else total / reduction.denominator).to(values.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> Any:
        ready, ctx.ready = ctx.ready, None
        upstream = ctx.reduction.divided(upstream)
        if ready is not None and not torch.is_grad_enabled():
            gradients = [None if each is None else _scaled(each, upstream) for each in ready.gradients.flat]
            return None, None, None, *gradients
        del ready
        wanted = wanted_gradients(ctx.work, ctx.needs_input_grad[3:])
        return None, None, None, *ctx.work.gradients(Inputs.of(ctx.saved_tensors), wanted, upstream)[1].flat


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    return gradient.mul_(factor.to(gradient.device))
