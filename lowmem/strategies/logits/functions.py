"""The autograd Functions that ChunkedLoss leaves in the model's graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import in_backward, save_arguments
from lowmem._torch.modes import DisableTorchFunctionSubclass
from lowmem.base.graph import LayerFunction
from lowmem.core import deferred
from lowmem.strategies.logits.arithmetic import Arithmetic, at_least_fp32
from lowmem.strategies.logits.chunk_pass import ChunkPass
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
        items: How many numbers are added up, if this stands for a plain `sum`.
    """

    kind: str = "none"
    denominator: Tensor | None = None
    fused: Callable[[Sequence[Tensor], Sequence[bool]], tuple[Tensor, list[Any]]] | None = None
    items: int | None = None

    def divided(self, gradient: Tensor) -> Tensor:
        if self.denominator is None:
            return gradient
        # With every label masked the loss is 0/0, and torch's gradients are zeros.
        return gradient / self.denominator.masked_fill(self.denominator == 0, torch.inf)


@dataclass(eq=False)
class _Ready:
    """Gradients that were computed along with the loss, which spares backward a second product."""

    gradients: list[Any]


def in_chunks(formula: Formula, reduction: Reduction, check: Callable[[], None]) -> Tensor:
    """The formula's result for each row, or their total. `check` runs before backward computes it again."""
    arithmetic, tensors = formula.arithmetic, formula.matrices()
    eager = (
        reduction.kind != "none"
        and torch.is_grad_enabled()
        and not (arithmetic.through_fp16 or in_backward() or deferred.are_expected())
        # A model that takes many losses from one head must not hold a weight's gradient for each.
        and not any(id(tensors[inputs[1]]) in each.early_gradients for each, inputs in arithmetic.products)
    )
    if not torch.is_inference_mode_enabled():  # Autograd cannot save what a teacher made in that mode.
        tensors = [each.clone() if each.is_inference() else each for each in tensors]
    return _InChunks.apply(arithmetic, reduction, eager, check, *tensors)


class _InChunks(torch.autograd.Function):
    """Computes a row-wise function of logits chunk by chunk, in forward and in backward."""

    @staticmethod
    def forward(
        ctx: Any, arithmetic: Arithmetic, reduction: Reduction, eager: bool, check: Any, *tensors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.arithmetic, ctx.reduction, ctx.check, ctx.ready = arithmetic, reduction, check, None
        work, wanted = ChunkPass(arithmetic, tensors), arithmetic.wanted(ctx.needs_input_grad[4:])
        if reduction.kind == "none":
            return work.values()
        # As on torch's own loss nodes, which is where accumulation reads a denominator.
        code = _REDUCTION_CODES[reduction.kind]
        save_arguments(ctx, reduction=code, total_weight=reduction.denominator, items=reduction.items)
        values: Any
        if eager and any(wanted):
            if reduction.fused is not None:
                values, gradients = reduction.fused(tensors, wanted)
            else:
                values, gradients = work.gradients(wanted, tensors[0].new_ones(()))
            ctx.ready = _Ready(gradients)
            for product, inputs in arithmetic.products:
                if wanted[inputs[1]]:
                    product.early_gradients[id(tensors[inputs[1]])] = ctx.ready
        else:
            values = work.values()
        total = values.sum(dtype=at_least_fp32(values.dtype))
        return (total if reduction.denominator is None else total / reduction.denominator).to(values.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> Any:
        ready, ctx.ready = ctx.ready, None
        upstream = ctx.reduction.divided(upstream)
        if ready is not None and not torch.is_grad_enabled():
            gradients = [
                None if each is None else each.mul_(upstream.to(each.device)) for each in ready.gradients
            ]
            return None, None, None, None, *gradients
        del ready
        ctx.check()
        wanted = ctx.arithmetic.wanted(ctx.needs_input_grad[4:])
        return (
            None,
            None,
            None,
            None,
            *ChunkPass(ctx.arithmetic, ctx.saved_tensors).gradients(wanted, upstream)[1],
        )


def link_to_formula(stand_in: Tensor, formula: Formula, family: Family) -> Tensor:
    """Give a stand-in a node of its own.

    Python code goes around it, but an autograd.Function takes its edges from the tensors it is given.
    """
    with DisableTorchFunctionSubclass():
        return _ToFormula.apply(family, formula, stand_in, *formula.tensors)


def link_to_real(stand_in: Tensor, real: Tensor) -> None:
    with DisableTorchFunctionSubclass():
        _ToReal.apply(stand_in, real)


class _ToFormula(torch.autograd.Function):
    """A stand-in's own node, which computes its formula's gradients in chunks."""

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
        formula, arithmetic = ctx.formula, ctx.formula.arithmetic
        ctx.family.require_unchanged(by_value=False)
        if formula.stacked is None:
            upstream = formula.as_rows(upstream)
        else:
            upstream = torch.stack(list(map(formula.as_rows, upstream.unbind(formula.stacked.dim))), 1)
        wanted = arithmetic.wanted(ctx.needs_input_grad[3:])
        _, found = ChunkPass(arithmetic, formula.matrices()).gradients(wanted, upstream)
        for number in arithmetic.by_row:
            found[number] = None if found[number] is None else formula.from_rows(found[number])
        return None, None, None, *found


class _ToReal(torch.autograd.Function):
    """A stand-in's own node once it is materialized, which hands its gradient to the real logits."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, real: Tensor) -> Tensor:
        ctx.mark_dirty(stand_in)
        return stand_in

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return None, gradient
