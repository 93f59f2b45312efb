"""A linear layer whose weight gradient can be formed a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.autograd import Node, custom_function_of, in_function_transform
from lowmem._torch.cpu import cpu_emulates_bf16
from lowmem._torch.modes import is_fake
from lowmem._torch.modules import PARAMETERS
from lowmem._torch.tensors import base_of, is_weight
from lowmem.base.graph import LayerFunction
from lowmem.base.tensors import is_plain
from lowmem.chunked_update.state_codec import Rows, cut_rows, rows_of

LARGEST_EMULATED = 2**21  # A CPU that emulates bf16 sums a product in fp32, in scratch of twice its size.


@dataclass(frozen=True)
class Factors:
    """A weight gradient that has not been multiplied out."""

    inputs: Tensor
    output_gradient: Tensor
    dtype: torch.dtype

    def rows(self, rows: Rows) -> Tensor:
        return (rows_of(self.output_gradient.T, rows) @ self.inputs).to(self.dtype)

    def whole(self, weight: Tensor) -> Tensor:
        if not (weight.is_cpu and weight.dtype == torch.bfloat16 and cpu_emulates_bf16()):
            return self.rows(None)
        gradient = self.output_gradient.new_empty(weight.shape, dtype=self.dtype)
        for rows in cut_rows(weight, LARGEST_EMULATED, aligned=False):
            gradient[rows or ...] = self.rows(rows)
        return gradient


class RowLinear(LayerFunction):
    """Gives the whole weight gradient as usual, unless its node's `receiver` has been set."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.receiver, ctx.takes_weight = None, is_weight(inputs)
        output = F.linear(inputs, weight, bias)
        # A view made in here could not be changed in place afterwards.
        return output.detach() if base_of(output) is not output else output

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
        weight_gradient = factors.whole(weight) if for_weight and ctx.receiver is None else None
        return input_gradient, weight_gradient, flat.sum(0) if for_bias else None


def is_row_linear(node: Node) -> bool:
    return custom_function_of(node) is RowLinear


class _Intercept(TorchFunctionMode):
    """Swaps the one call of `F.linear`, so that a subclass's forward and other wrappers still run."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._weight = weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or len(args) < 2 or args[1] is not self._weight:
            return func(*args, **(kwargs or {}))
        inputs, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        is_dense = inputs.layout == torch.strided and not inputs.is_nested
        # Gradients are off inside RowLinear itself, which a second strategy's wrapper would meet.
        if not (is_dense and inputs.is_floating_point() and torch.is_grad_enabled()):
            return func(*args)
        if torch.is_autocast_enabled(inputs.device.type) and inputs.dtype != torch.float64:
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        return RowLinear.apply(inputs, weight, bias)


def large_layers(model: nn.Module, limit: int) -> list[nn.Linear]:
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear)
        and (weight := vars(module)[PARAMETERS].get("weight")) is not None
        and (is_plain(weight) or is_fake(weight))
        and (nn.parameter.is_lazy(weight) or weight.numel() > limit)
    ]


def weight_by_rows(layer: nn.Module) -> Tensor | None:
    """The layer's weight, if `by_rows` would form its gradient in this call."""
    weight = vars(layer)[PARAMETERS].get("weight")
    trains = weight is not None and weight.requires_grad and torch.is_grad_enabled()
    return weight if trains and weight.is_contiguous() and not in_function_transform() else None


def by_rows(layer: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (weight := weight_by_rows(layer)) is None:
        return call(*args, **kwargs)
    with _Intercept(weight):
        return call(*args, **kwargs)
