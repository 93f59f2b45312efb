"""A linear layer whose weight gradient can be formed a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from lowmem.core.graph import Node, kind
from lowmem.core.tensors import is_weight
from lowmem.strategies.updating.keeper import Rows, rows_of


@dataclass(frozen=True)
class Factors:
    """A weight gradient that has not been multiplied out."""

    inputs: Tensor
    output_gradient: Tensor
    dtype: torch.dtype

    def rows(self, rows: Rows) -> Tensor:
        return (rows_of(self.output_gradient.T, rows) @ self.inputs).to(self.dtype)


class RowLinear(torch.autograd.Function):
    """Gives the whole weight gradient as usual, unless its node's `receiver` has been set."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.receiver, ctx.takes_weight = None, is_weight(inputs)
        output = F.linear(inputs, weight, bias)
        # A view made in here could not be changed in place afterwards.
        return output.detach() if output._is_view() else output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        flat = gradient.reshape(-1, gradient.shape[-1])
        input_gradient = gradient @ weight.to(gradient.dtype) if for_inputs else None
        factors = Factors(inputs.reshape(-1, inputs.shape[-1]), flat, weight.dtype)
        if ctx.receiver is not None:
            # An input that is a weight, such as learned queries, may be updated before these are used.
            ctx.receiver(replace(factors, inputs=factors.inputs.clone()) if ctx.takes_weight else factors)
        weight_gradient = factors.rows(None) if for_weight and ctx.receiver is None else None
        return input_gradient, weight_gradient, flat.sum(0) if for_bias else None


def is_row_linear(node: Node) -> bool:
    return kind(node) == RowLinear.__name__


class _Intercept(TorchFunctionMode):
    """Swaps the one call of `F.linear`, so that a subclass's forward and other wrappers still run."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._weight = weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or len(args) < 2 or args[1] is not self._weight:
            return func(*args, **(kwargs or {}))
        inputs, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        if inputs.is_nested or inputs.layout != torch.strided or not inputs.is_floating_point():
            return func(*args)
        if torch.is_autocast_enabled(inputs.device.type) and inputs.dtype != torch.float64:
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        return RowLinear.apply(inputs, weight, bias)


def by_rows(layer: nn.Linear, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    weight = layer._parameters.get("weight")
    if weight is None or not (weight.requires_grad and torch.is_grad_enabled() and weight.is_contiguous()):
        return call(*args, **kwargs)
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return call(*args, **kwargs)
    if getattr(_get_current_function_mode(), "chooses_first", False):
        with _pop_mode_temporarily() as first, _Intercept(weight), first:
            return call(*args, **kwargs)
    with _Intercept(weight):
        return call(*args, **kwargs)
