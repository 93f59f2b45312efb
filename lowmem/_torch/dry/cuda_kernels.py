"""The kernels that CUDA chooses where a CPU takes others, on a card of compute capability 8.0 or later.

Each returns None where CUDA too falls back on the operator's general form.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
_WIDEST_FLASH_HEAD, _ALIGNMENT = 256, 8
_EFFICIENT_SHARES_HEADS = torch.__version__ >= "2.14"


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor | None:
    """It keeps a mask of one byte an element, where a CPU keeps one of the input's dtype."""
    return aten.native_dropout(tensor, p, train)[0] if train and 0 < p < 1 and tensor.numel() else None


def _rms_norm(tensor: Tensor, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    if tensor.is_complex() or (weight is not None and weight.dtype != tensor.dtype):
        return None
    # A CPU's dispatch would take this operator apart before autograd saw it.
    return aten._fused_rms_norm.default._op_dk(torch.DispatchKey.Autograd, tensor, shape, weight, eps)[0]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    p: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    inputs, settings = (query, key, value), torch.backends.cuda
    if any(each.is_nested or each.dtype != query.dtype for each in inputs):
        return None
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), query.new_full((), -torch.inf))
    if _suits_fused_kernels(query, key, value, enable_gqa):
        if settings.flash_sdp_enabled() and mask is None and _suits_flash(query, key, value, causal):
            width = query.shape[-1]
            padded = [
                F.pad(each, (0, -width % _ALIGNMENT)) if width % _ALIGNMENT else each for each in inputs
            ]
            return aten._scaled_dot_product_flash_attention(*padded, p, causal, scale=scale)[0][..., :width]
        if settings.mem_efficient_sdp_enabled() and _suits_efficient(query, key, value):
            bias = None if mask is None else _aligned(mask).expand(*query.shape[:3], key.shape[2])
            learns = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
            return aten._scaled_dot_product_efficient_attention(
                *inputs, bias, learns, p, causal, scale=scale
            )[0]
    general = aten._scaled_dot_product_attention_math
    return general(*inputs, mask, p, causal, scale=scale, enable_gqa=enable_gqa)[0]


def _suits_fused_kernels(query: Tensor, key: Tensor, value: Tensor, shares_heads: bool) -> bool:
    inputs = query, key, value
    if not all(each.ndim == 4 and each.numel() and each.stride(-1) == 1 for each in inputs):
        return False
    if key.shape[:2] != value.shape[:2] or len(query) != len(key) or query.shape[3] != key.shape[3]:
        return False
    return query.shape[1] % key.shape[1] == 0 if shares_heads else query.shape[1] == key.shape[1]


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> bool:
    if query.dtype not in (torch.float16, torch.bfloat16) or (causal and query.shape[2] != key.shape[2]):
        return False
    return query.shape[3] == value.shape[3] <= _WIDEST_FLASH_HEAD


def _suits_efficient(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if query.dtype == torch.float64 or (query.shape[1] != key.shape[1] and not _EFFICIENT_SHARES_HEADS):
        return False
    return all(each.shape[3] * each.element_size() % 16 == 0 for each in (query, value))


def _aligned(mask: Tensor) -> Tensor:
    if mask.stride(-1) == 1 and not any(step % _ALIGNMENT for step in mask.stride()[:-1]):
        return mask
    return F.pad(mask, (0, _ALIGNMENT - mask.shape[-1] % _ALIGNMENT))[..., : mask.shape[-1]]


KERNELS: dict[Any, Callable[..., Any]] = {
    aten.dropout.default: _dropout,
    aten.rms_norm.default: _rms_norm,
    aten.scaled_dot_product_attention.default: _attention,
}
