"""A stand-in's own place in the graph.

Operations in Python go around it, to the formula or to the real logits. But an autograd.Function takes
its edges from the very tensors that it is given, so its gradient arrives here.
"""

from typing import Any

import torch
from torch import Tensor

from lowmem._torch.modes import DisableTorchFunctionSubclass
from lowmem.strategies.logits.family import Family
from lowmem.strategies.logits.formula import Formula
from lowmem.strategies.logits.nodes import wanted_gradients
from lowmem.strategies.logits.passes import ChunkPass, Inputs


def link_to_formula(stand_in: Tensor, formula: Formula, family: Family) -> Tensor:
    tensors = formula.hidden, formula.weight, formula.bias, *formula.operands
    with DisableTorchFunctionSubclass():
        return _ToFormula.apply(family, formula, stand_in, *tensors)


def link_to_real(stand_in: Tensor, real: Tensor) -> None:
    with DisableTorchFunctionSubclass():
        _ToReal.apply(stand_in, real)


class _ToFormula(torch.autograd.Function):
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
        inputs = Inputs(formula.as_rows(formula.hidden), formula.weight, formula.bias, None, formula.operands)
        wanted = wanted_gradients(work, (*needed[:3], False, *needed[3:]))
        _, found = work.gradients(inputs, wanted, formula.as_rows(upstream))
        hidden = None if found.hidden is None else formula.from_rows(found.hidden)
        return None, None, None, hidden, found.weight, found.bias, *found.operands


class _ToReal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, real: Tensor) -> Tensor:
        ctx.mark_dirty(stand_in)
        return stand_in

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return None, gradient
