"""The autograd Functions that ChunkedLoss leaves in the model's graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import in_backward, save_arguments
from lowmem._torch.modes import DisableTorchFunctionSubclass
from lowmem.base.graph import LayerFunction
from lowmem.core import deferred
from lowmem.strategies.logits.chunk_pass import ChunkPass, PassTensors
from lowmem.strategies.logits.family import Family
from lowmem.strategies.logits.formula import Formula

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
    """How the rows' losses become the result.

    Attributes:
        kind: "none", "sum" or "mean".
        denominator: What a mean is divided by.
        fused: A faster way to the sum and its gradients.
    """

    kind: str = "none"
    denominator: Tensor | None = None
    fused: Callable[[PassTensors, PassTensors], tuple[Tensor, PassTensors]] | None = None

    def divided(self, gradient: Tensor) -> Tensor:
        if self.denominator is None:
            return gradient
        # With every label masked the loss is 0/0, and torch's gradients are zeros.
        return gradient / self.denominator.masked_fill(self.denominator == 0, torch.inf)


@dataclass(eq=False)
class _Ready:
    """Gradients that were computed along with the loss, which spares backward a second product."""

    gradients: PassTensors


def in_chunks(work: ChunkPass, reduction: Reduction, inputs: PassTensors) -> Tensor:
    eager = (
        reduction.kind != "none"
        and torch.is_grad_enabled()
        and not (work.arithmetic.through_fp16 or in_backward() or deferred.are_expected())
        # A model that takes many losses from one head must not hold a weight's gradient for each.
        and id(inputs.weight) not in work.arithmetic.early_gradients
    )
    return _InChunks.apply(work, reduction, eager, *inputs.flat)


def wanted_gradients(work: ChunkPass, needed: tuple[bool, ...]) -> PassTensors:
    return PassTensors.of([needed[0] and work.arithmetic.hidden_learns, *needed[1:]])


class _InChunks(torch.autograd.Function):
    """Computes a row-wise function of the logits chunk by chunk, in forward and in backward."""

    @staticmethod
    def forward(ctx: Any, work: ChunkPass, reduction: Reduction, eager: bool, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.work, ctx.reduction, ctx.ready = work, reduction, None
        inputs, wanted = PassTensors.of(tensors), wanted_gradients(work, ctx.needs_input_grad[3:])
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
            ctx.ready = _Ready(gradients)
            if gradients.weight is not None:
                work.arithmetic.early_gradients[id(inputs.weight)] = ctx.ready
        else:
            values = work.values(inputs)
        total = values.sum(dtype=torch.promote_types(values.dtype, torch.float32))
        return (total if reduction.denominator is None else total / reduction.denominator).to(values.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> Any:
        ready, ctx.ready = ctx.ready, None
        upstream = ctx.reduction.divided(upstream)
        if ready is not None and not torch.is_grad_enabled():
            gradients = [
                None if each is None else each.mul_(upstream.to(each.device)) for each in ready.gradients.flat
            ]
            return None, None, None, *gradients
        del ready
        wanted = wanted_gradients(ctx.work, ctx.needs_input_grad[3:])
        return (
            None,
            None,
            None,
            *ctx.work.gradients(PassTensors.of(ctx.saved_tensors), wanted, upstream)[1].flat,
        )


def link_to_formula(stand_in: Tensor, formula: Formula, family: Family) -> Tensor:
    """Give a stand-in a node of its own.

    Python code goes around it, but an autograd.Function takes its edges from the tensors it is given.
    """
    tensors = formula.hidden, formula.weight, formula.bias, *formula.operands
    with DisableTorchFunctionSubclass():
        return _ToFormula.apply(family, formula, stand_in, *tensors)


def link_to_real(stand_in: Tensor, real: Tensor) -> None:
    with DisableTorchFunctionSubclass():
        _ToReal.apply(stand_in, real)


class _ToFormula(torch.autograd.Function):
    """A stand-in's own node, which computes the output layer's gradients in chunks."""

    @staticmethod
    def forward(ctx: Any, family: Family, formula: Formula, stand_in: Tensor, *tensors: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.family, ctx.formula = family, formula
        ctx.mark_dirty(stand_in)
        return stand_in

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> Any:
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        formula, needed = ctx.formula, ctx.needs_input_grad[3:]
        ctx.family.require_unchanged(by_value=False)
        work = ChunkPass(formula.arithmetic, lambda logits, *_: logits)
        inputs = PassTensors(
            formula.as_rows(formula.hidden), formula.weight, formula.bias, None, formula.operands
        )
        wanted = wanted_gradients(work, (*needed[:3], False, *needed[3:]))
        _, found = work.gradients(inputs, wanted, formula.as_rows(upstream))
        hidden = None if found.hidden is None else formula.from_rows(found.hidden)
        return None, None, None, hidden, found.weight, found.bias, *found.operands


class _ToReal(torch.autograd.Function):
    """A stand-in's own node once it is materialized, which hands its gradient to the real logits."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, real: Tensor) -> Tensor:
        ctx.mark_dirty(stand_in)
        return stand_in

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return None, gradient
