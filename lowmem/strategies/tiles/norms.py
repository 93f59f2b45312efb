"""Takes over every BatchNorm that would use a tile's own statistics. Calls are told apart by their order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


@dataclass
class NormCall:
    """The arguments of F.batch_norm."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


_BUILTIN_ORDER = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")


class Norms(TorchFunctionMode):
    """Gives each such call, with its index, to `normalize`. Frozen BatchNorm is left alone."""

    def __init__(self, normalize: Callable[[int, NormCall], Tensor]) -> None:
        super().__init__()
        self._normalize = normalize
        self.calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, call = kwargs or {}, None
        if func is F.batch_norm:
            call = NormCall(*args, **kwargs)
        elif func is torch.batch_norm:
            given = dict(zip(_BUILTIN_ORDER, args, strict=False)) | kwargs
            call = NormCall(**{name: given[name] for name in _BUILTIN_ORDER})
        if call is None or not call.training:
            return func(*args, **kwargs)
        self.calls += 1
        return self._normalize(self.calls - 1, call)
