"""With SIM_GPU_SKIP_PRODUCTS=1, large products give zeros, so a benchmark of memory and time ends sooner."""

import os
from typing import Any

from torch._ops import OpOverload

from .clock import CONVOLUTIONS, MATMULS
from .memory import each_tensor, tensors_in

_IS_ON = os.environ.get("SIM_GPU_SKIP_PRODUCTS") == "1"
_FEWEST_ELEMENTS = 2**20


def skips(*factors: Any) -> bool:
    return _IS_ON and sum(each.numel() for each in tensors_in(factors)) >= _FEWEST_ELEMENTS


def zeros_for(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator's results, or None if they must be computed. New ones are meta tensors."""
    if not skips(args):
        return None
    if op._opname in MATMULS and (op._opname.endswith("_") or "out" in kwargs):
        return kwargs["out"].zero_() if "out" in kwargs else args[0]
    if op._opname in MATMULS | CONVOLUTIONS:
        return op(*each_tensor(lambda each: each.to("meta"), args), **kwargs)
    return None
