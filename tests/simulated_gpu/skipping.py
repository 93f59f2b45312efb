"""With SIM_GPU_SKIP_PRODUCTS=1, large products give zeros, so a benchmark of memory and time ends sooner."""

import os
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .clock import CONVOLUTIONS, MATMULS
from .memory import each_tensor, tensors_in

_IS_ON = os.environ.get("SIM_GPU_SKIP_PRODUCTS") == "1"
_FEWEST_ELEMENTS = 2**20


def skips(*factors: Any) -> bool:
    return _IS_ON and sum(each.numel() for each in tensors_in(factors)) >= _FEWEST_ELEMENTS


def zeros_for(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Results with the operator's shapes and strides, or None if it must be computed."""
    if not skips(args):
        return None
    if op._opname in MATMULS and (op._opname.endswith("_") or "out" in kwargs):
        return kwargs["out"].zero_() if "out" in kwargs else args[0]
    if op._opname in MATMULS | CONVOLUTIONS:
        return each_tensor(_zeros, op(*each_tensor(lambda each: each.to("meta"), args), **kwargs))
    return None


def _zeros(layout: Tensor) -> Tensor:
    return torch.zeros_like(layout, device="cpu")
