"""Where autocast on CUDA differs from that on a CPU. Every build of torch lists the operators of both."""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lowmem._torch.lookup import private

_registered_for = private(
    "torch._C:_dispatch_get_registrations_for_dispatch_key", "estimates for a GPU that is not there"
)


def _cast(dtype: torch.dtype, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(
        Tensor, lambda each: each.to(dtype) if _is_cast(each) else each, (args, kwargs)
    )
    return operator(*args, **kwargs)


def _is_cast(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _in_16_bits(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _cast(torch.get_autocast_dtype("cpu"), operator, args, kwargs)


def _in_fp32(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _cast(torch.float32, operator, args, kwargs)


def _in_the_widest(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    dtypes = [each.dtype for each in tree_leaves((args, kwargs)) if _is_cast(each)]
    return _cast(reduce(torch.promote_types, dtypes, torch.get_autocast_dtype("cpu")), operator, args, kwargs)


def _into_fp32(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The result is in fp32, unless the caller has named a dtype."""
    is_named = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
    if _is_cast(args[0]) and not is_named:
        kwargs["dtype"] = torch.float32
    return operator(*args, **kwargs)


_NAMES = {
    _in_16_bits: "convolution cudnn_convolution cudnn_convolution_transpose cudnn_rnn addmv addr mv einsum "
    "chain_matmul linalg_multi_dot gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell thnn_fused_gru_cell "
    "thnn_fused_lstm_cell scaled_dot_product_flash_attention",
    _in_the_widest: "addcdiv addcmul atan2 bilinear cross dot vdot index_put scatter_add tensordot",
    _into_fp32: "softmax log_softmax sum cumsum cumprod linalg_vector_norm linalg_matrix_norm",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


@cache
def autocast_differences() -> dict[Any, Callable[..., Any] | None]:
    """CUDA's rule for each operator that only one of the two casts. None stands for no cast."""
    on_cuda, on_cpu = _cast_on("CUDA"), _cast_on("CPU")
    rules = {each: _RULES.get(each.overloadpacket.__name__.strip("_"), _in_fp32) for each in on_cuda - on_cpu}
    return {**rules, **dict.fromkeys(on_cpu - on_cuda)}


def has_own_cpu_rule(operator: Any) -> bool:
    return operator in _cast_on("CPU")


@cache
def _cast_on(backend: str) -> frozenset[Any]:
    """It is first read before lowmem has registered anything."""
    names = [name for name in _registered_for(f"Autocast{backend}") if name.startswith("aten::")]
    parts = (name.removeprefix("aten::").partition(".") for name in names)
    return frozenset(
        getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts
    )
