"""Counts the work of a step, so that its time can be modelled without a clock's noise."""

from dataclasses import dataclass
from typing import Any

import torch

from lowmem._torch.autograd import in_backward
from lowmem._torch.modes import TorchDispatchMode
from lowmem._torch.operators import flop_formulas
from lowmem.base.nested import tensors_in


@dataclass
class Work:
    operations: int = 0
    flops: int = 0
    bytes: int = 0  # Read and written.


class WorkCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.forward, self.backward, self.update = Work(), Work(), Work()
        self._formulas = flop_formulas()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func.namespace != "aten":
            return output
        work = self.backward if in_backward() else self.forward if torch.is_grad_enabled() else self.update
        work.operations += 1
        if not func.is_view:
            work.bytes += sum(each.numel() * each.element_size() for each in tensors_in((args, output)))
        if (formula := self._formulas.get(func.overloadpacket)) is not None:
            work.flops += formula(*args, **(kwargs or {}), out_val=output)
        return output
