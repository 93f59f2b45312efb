"""A linear layer whose weight gradient can be formed a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from lowmem.base.devices import cpu_emulates_bf16
from lowmem.base.graph import Node, kind
from lowmem.base.tensors import is_plain, is_weight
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
        weight_gradient = factors.whole(weight) if for_weight and ctx.receiver is None else None
        return input_gradient, weight_gradient, flat.sum(0) if for_bias else None


def is_row_linear(node: Node) -> bool:
    return kind(node) == RowLinear.__name__


class _Intercept(TorchFunctionMode):
    """Swaps the one call of `F.linear`, so that a subclass's forward and other wrappers still run."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight_by_rows = weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or len(args) < 2 or args[1] is not self.weight_by_rows:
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
        and (weight := module._parameters.get("weight")) is not None
        and (is_plain(weight) or hasattr(weight, "fake_mode"))
        and (nn.parameter.is_lazy(weight) or weight.numel() > limit)
    ]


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
