"""Steps an optimizer once, on its real parameters, which is right whatever its code does.

Only its state is handled meanwhile. A parameter's state is unpacked when the optimizer asks for it, and is
packed again once the optimizer holds no reference to it.
"""

import sys
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lowmem.base.gradients import parameters_of
from lowmem.chunked_update.state_codec import StateCodec, cut_rows, rows_of
from lowmem.storage.rounding import StochasticRounder


class PagedState(MutableMapping[Any, Any]):
    """What the optimizer has as its `state` during the step.

    Attributes:
        most_held: The most elements of parameters whose state the optimizer held on to at one time.
    """

    def __init__(self, optimizer: Optimizer, codec: StateCodec, limit: int) -> None:
        self._optimizer, self._state, self._codec, self._limit = optimizer, optimizer.state, codec, limit
        self._params = set(parameters_of(optimizer))
        self._unpacked: dict[Tensor, dict[str, Tensor]] = {}  # The values are the packed entries, for reuse.
        self._since_packing = self.most_held = 0

    @contextmanager
    def in_place(self) -> Iterator[None]:
        attributes = vars(self._optimizer)
        attributes["state"] = self
        try:
            yield
        finally:
            if attributes.get("state") is self:
                attributes["state"] = self._state
            else:  # It has begun its state anew.
                self._unpacked.clear()

    def pack(self) -> None:
        """Pack the state that nothing else refers to. The rest stays as it is, so no write can be lost."""
        self._since_packing = 0
        for param in list(self._unpacked):
            # The two references are the state's and this call's.
            is_free = param in self._state and sys.getrefcount(self._state[param]) <= 2
            if is_free and self._codec.pack(param, self._state[param], self._unpacked[param]):
                del self._unpacked[param]
        self.most_held = max(self.most_held, sum(param.numel() for param in self._unpacked))

    def __getitem__(self, key: Any) -> Any:
        if key in self._params and key not in self._unpacked:
            if self._since_packing >= self._limit:
                self.pack()
            self._unpacked[key] = self._codec.unpack(key, self._state.get(key, {}))
            self._since_packing += 0 if is_lazy(key) else key.numel()
        return self._state[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if key in self._params:
            self._unpacked.setdefault(key, {})
        self._state[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._state[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._state

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self._state else default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self._state:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        self.get(key)
        return self._state.pop(key, *default)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)


@contextmanager
def in_fp32(
    optimizer: Optimizer, codec: StateCodec, rounder: StochasticRounder | None, limit: int
) -> Iterator[None]:
    """Inside, the 16-bit parameters are the same objects with fp32 values, which are then rounded back."""
    narrow: dict[Tensor, Tensor] = {}
    try:
        for param in parameters_of(optimizer):
            if not is_lazy(param) and param.requires_grad and codec.widens(param) and param not in narrow:
                narrow[param], gradient = param.data, param.grad
                param.grad, param.data = None, param.data.float()
                param.grad = None if gradient is None else gradient.float()
        codec.widened = set(narrow)
        yield
        for param, values in narrow.items() if rounder else ():
            for rows in cut_rows(values, limit, aligned=False):
                wide = rows_of(param.detach(), rows).clone()  # The optimizer may keep the original.
                rows_of(values, rows).copy_(rounder.rounded(wide, values.dtype))  # type: ignore[union-attr]
            torch.autograd.graph.increment_version(param)
    finally:
        codec.widened = set()
        for param, values in narrow.items():
            param.grad, param.data = None, values
