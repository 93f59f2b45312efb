"""Updates 16-bit weights in fp32, a few at a time, through the user's own optimizer.

The optimizer is shown fp32 stand-ins for some rows of the weights and their state. The results are
rounded back, so no fp32 copy outlives its piece. State is stored in bf16, whose range holds the
squares of small gradients that fp16 would flush to zero.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lowmem.core.errors import warn
from lowmem.core.gradients import HALF_DTYPES, multiply, parameters_of, row_slices
from lowmem.strategies.updating.granularity import Granularity, bare_step, granularity
from lowmem.strategies.updating.rounding import StochasticRounder

STATE_DTYPE = torch.bfloat16
_PIECES_PER_UPDATE = 64
_PIECE_LIMITS = (2**15, 2**24)


@dataclass
class _Piece:
    group: int
    weight: Tensor
    rows: Any  # A slice of the first dimension, or ... for all of it.
    is_last: bool = True


class PiecewiseUpdate:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.rounder = StochasticRounder()

    def __call__(self, gradient_factor: float | Tensor) -> None:
        hooks = self._optimizer._optimizer_step_pre_hooks.values()
        if not all(getattr(hook, "__module__", "").startswith("lowmem.") for hook in hooks):
            # The user's hooks must see true gradients, although the smallest then underflow in fp16.
            multiply(parameters_of(self._optimizer), gradient_factor)
            gradient_factor = 1.0
        # The optimizer's step hooks run once, around all pieces, and see the real weights.
        torch.optim.Optimizer.profile_hook_step(lambda _: self._update(gradient_factor))(self._optimizer)
        self._optimizer._opt_called = True  # type: ignore[attr-defined]  # Schedulers look for this.
        self.rounder.finish_round()

    @cached_property
    def _granularity(self) -> Granularity:
        found = granularity(self._optimizer)
        if found is Granularity.WHOLE:
            warn(
                f"{type(self._optimizer).__name__} must see all weights in one step, so each update holds "
                "fp32 copies of all weights, gradients and state, and Half saves only activations. "
                "Use an optimizer that treats each tensor alone, such as AdamW, or use Autocast()."
            )
        return found

    @torch.no_grad()
    def _update(self, factor: float | Tensor) -> None:
        optimizer = self._optimizer
        real_state, real_weights = optimizer.state, [group["params"] for group in optimizer.param_groups]
        batches = list(self._batches())
        try:
            for batch in batches:
                self._step(batch, real_state, factor)
        finally:
            optimizer.state = real_state
            for group, weights in zip(optimizer.param_groups, real_weights, strict=True):
                group["params"] = weights

    def _batches(self) -> Iterator[list[_Piece]]:
        """Pieces that are stepped together. Small weights share a step, as each has a fixed cost."""
        total = sum(weight.numel() for weight in parameters_of(self._optimizer))
        limit = min(max(total // _PIECES_PER_UPDATE, _PIECE_LIMITS[0]), _PIECE_LIMITS[1])
        batch: list[_Piece] = []
        size = 0
        for piece in self._pieces(limit):
            elements = piece.weight[piece.rows].numel()
            if batch and size + elements > limit and self._granularity is not Granularity.WHOLE:
                yield batch
                batch, size = [], 0
            batch.append(piece)
            size += elements
        yield batch

    def _pieces(self, limit: int) -> Iterator[_Piece]:
        by_rows = self._granularity is Granularity.ROWS
        for index, group in enumerate(self._optimizer.param_groups):
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                divisible = by_rows and weight.dtype in HALF_DTYPES and not weight.grad.is_sparse
                slices: list[Any] = (
                    row_slices(weight, limit) if divisible and weight.numel() > limit else [...]
                )
                yield from (_Piece(index, weight, rows, rows is slices[-1]) for rows in slices)

    def _step(self, batch: list[_Piece], real_state: Any, factor: float | Tensor) -> None:
        optimizer = self._optimizer
        optimizer.state = defaultdict(dict)
        for group in optimizer.param_groups:
            group["params"] = []
        shown = []
        for piece in batch:
            weight, state = piece.weight, real_state[piece.weight]
            shown.append(_widen(piece) if weight.dtype in HALF_DTYPES else weight)
            optimizer.state[shown[-1]] = state if shown[-1] is weight else _widen_state(piece, state)
            optimizer.param_groups[piece.group]["params"].append(shown[-1])
        multiply(shown, factor)
        bare_step(optimizer)
        for piece, stand_in in zip(batch, shown, strict=True):
            if stand_in is not piece.weight:
                self._store(piece, stand_in, optimizer.state.pop(stand_in), real_state)

    def _store(self, piece: _Piece, stand_in: Tensor, new_state: dict[str, Any], real_state: Any) -> None:
        # Every piece must start from the old state, so a first step gathers its new one aside.
        old_state = real_state[piece.weight]
        gathered = old_state.setdefault(_GATHERED, {})
        for name, value in new_state.items():
            if _is_per_element(value, stand_in) and value.dtype == torch.float32:
                if name not in gathered:
                    old = old_state.get(name)
                    reusable = _is_per_element(old, piece.weight) and old.dtype == STATE_DTYPE
                    gathered[name] = old if reusable else torch.empty_like(piece.weight, dtype=STATE_DTYPE)
                self.rounder.write(gathered[name][piece.rows], value)
            elif _is_per_element(value, stand_in) and piece.rows is not ...:
                if name not in gathered:
                    gathered[name] = torch.empty_like(piece.weight, dtype=value.dtype)
                gathered[name][piece.rows] = value
            else:
                gathered[name] = value
        self.rounder.write(piece.weight[piece.rows], stand_in.detach())
        if piece.is_last:
            old_state.clear()
            old_state.update(gathered)
            piece.weight.grad = None


_GATHERED = "lowmem.gathered"


def _is_per_element(value: Any, weight: Tensor) -> bool:
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    return dense and value.ndim > 0 and value.shape == weight.shape


def _widen(piece: _Piece) -> Tensor:
    gradient = piece.weight.grad
    assert gradient is not None
    stand_in = piece.weight[piece.rows].float().requires_grad_()
    stand_in.grad = (
        gradient.float() if gradient.is_sparse else torch.empty_like(stand_in).copy_(gradient[piece.rows])
    )
    return stand_in


def _widen_state(piece: _Piece, state: dict[str, Any]) -> dict[str, Any]:
    widened = {}
    for name, value in state.items():
        if _is_per_element(value, piece.weight):
            value = value[piece.rows]
        if isinstance(value, Tensor):
            # A copy, since each piece advances counters such as `step` for itself.
            value = value.to(torch.float32 if value.dtype in HALF_DTYPES else value.dtype, copy=True)
        if name != _GATHERED:
            widened[name] = value
    return widened


def narrow_state(optimizer: torch.optim.Optimizer, weight: Tensor) -> None:
    """Convert the state that an optimizer already has for a weight."""
    state = optimizer.state.get(weight, {})
    for name, value in state.items():
        if _is_per_element(value, weight) and value.is_floating_point():
            state[name] = value.to(STATE_DTYPE)
