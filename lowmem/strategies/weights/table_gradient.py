"""A lookup in a streamed embedding, whose gradient is put together on the host."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowmem._torch.autograd import in_function_transform
from lowmem._torch.modes import has_values
from lowmem.base.graph import LayerFunction
from lowmem.storage.by_rows import is_large

_dense_gradient = torch.ops.aten.embedding_dense_backward


class _Lookup(LayerFunction):
    """Only the rows that were looked up have their gradient on the device."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor, padding: int, by_frequency: bool) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.table, ctx.padding, ctx.by_frequency = table.detach(), padding, by_frequency
        return F.embedding(indices, table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (indices,), table = ctx.saved_tensors, ctx.table
        if torch.is_grad_enabled():
            return (
                _dense_gradient(gradient, indices, len(table), ctx.padding, ctx.by_frequency),
                None,
                None,
                None,
            )
        if has_values(indices):
            rows, places = indices.unique(return_inverse=True)
        else:  # A dry run takes them all to differ.
            rows, places = indices.new_empty(min(indices.numel(), len(table))), torch.empty_like(indices)
        sums = _dense_gradient(gradient, places, len(rows), -1, ctx.by_frequency)
        return (
            table.zeros_but_for(rows, sums.masked_fill_((rows == ctx.padding)[:, None], 0)),
            None,
            None,
            None,
        )


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    trains = weight.requires_grad and torch.is_grad_enabled() and not in_function_transform()
    if not (trains and is_large(weight)) or sparse or max_norm is not None or input.is_nested:
        return F.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    padding = -1 if padding_idx is None else padding_idx % len(weight)
    return _Lookup.apply(weight, input, padding, scale_grad_by_freq)


class _InPlaceOfEmbedding(TorchFunctionMode):
    """A mode that sends `F.embedding` elsewhere, so that a subclass's forward still runs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_embedding if func is F.embedding else func)(*args, **(kwargs or {}))


def with_gradient_on_host(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for an embedding's forward."""
    with _InPlaceOfEmbedding():
        return call(*args, **kwargs)
