"""A linear layer whose weight gradient can be formed one row chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.autograd import in_function_transform
from lowmem._torch.cpu import cpu_emulates_bf16
from lowmem._torch.modes import is_fake
from lowmem._torch.modules import PARAMETERS
from lowmem._torch.tensors import base_of, is_streamed, is_weight
from lowmem.base.graph import LayerFunction
from lowmem.base.tensors import is_plain
from lowmem.chunked_update.state_codec import Rows, cut_rows, rows_of
from lowmem.storage.by_rows import is_large, row_chunks

LARGEST_EMULATED = 2**21  # A CPU that emulates bf16 sums a product in fp32, in scratch of twice its size.


@dataclass(frozen=True)
class Factors:
    """A weight gradient that is not multiplied out, as (samples, in) inputs and a (samples, out) gradient."""

    inputs: Tensor
    output_gradient: Tensor
    dtype: torch.dtype

    def rows(self, rows: Rows) -> Tensor:
        return (rows_of(self.output_gradient.T, rows) @ self.inputs).to(self.dtype)

    def whole(self, weight: Tensor) -> Tensor:
        if is_large(weight) and not torch.is_grad_enabled():
            return self._streamed(torch.empty_like(weight))
        if not (weight.is_cpu and weight.dtype == torch.bfloat16 and cpu_emulates_bf16()):
            return self.rows(None)
        gradient = self.output_gradient.new_empty(weight.shape, dtype=self.dtype)
        for rows in cut_rows(weight, LARGEST_EMULATED, aligned=False):
            gradient[rows or ...] = self.rows(rows)
        return gradient

    def _streamed(self, gradient: Any) -> Tensor:
        for rows in row_chunks(gradient, 0):
            gradient[rows].store(self.rows(rows))
        return gradient


class RowLinear(LayerFunction):
    """A linear layer that hands `Factors` to its node's `receiver`, if set, in place of a weight gradient."""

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
            # An input that is a parameter, such as learned queries, may be updated before these are used.
            ctx.receiver(replace(factors, inputs=factors.inputs.clone()) if ctx.takes_weight else factors)
        weight_gradient = factors.whole(weight) if for_weight and ctx.receiver is None else None
        return input_gradient, weight_gradient, flat.sum(0) if for_bias else None


class InPlaceOfLinear(TorchFunctionMode):
    """A mode that sends `F.linear` to another function, so that a subclass's forward still runs."""

    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self._linear = linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is F.linear else func)(*args, **(kwargs or {}))


def _linear_by_rows(weight: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    # Gradients are off inside RowLinear itself, which a second strategy's wrapper would meet.
    if kwargs or len(args) < 2 or args[1] is not weight or not torch.is_grad_enabled():
        return F.linear(*args, **kwargs)
    inputs, bias = args[0], args[2] if len(args) > 2 else None
    if inputs.layout != torch.strided or inputs.is_nested or not inputs.is_floating_point():
        return F.linear(*args)
    if torch.is_autocast_enabled(inputs.device.type) and inputs.dtype != torch.float64:
        inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
    return RowLinear.apply(inputs, weight, bias)


def large_layers(model: nn.Module, limit: int) -> list[nn.Linear]:
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear)
        and (weight := vars(module)[PARAMETERS].get("weight")) is not None
        and (is_plain(weight) or is_fake(weight) or is_streamed(weight))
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
    with InPlaceOfLinear(partial(_linear_by_rows, weight)):
        return call(*args, **kwargs)
