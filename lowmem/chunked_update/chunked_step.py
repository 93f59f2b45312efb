"""Steps the user's own optimizer on a few rows of the weights at a time.

The optimizer is shown stand-ins for those rows and their state: on the device, unpacked, and in fp32
where the weights are 16-bit. The results are stored back, so no such copy outlives its piece.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.modes import is_fake
from lowmem._torch.optimizers import bare_step
from lowmem._torch.tensors import local
from lowmem.base.gradients import multiply, parameters_of
from lowmem.chunked_update.optimizer_traits import Granularity
from lowmem.chunked_update.state_codec import Rows, StateCodec, cut_rows, rows_of
from lowmem.errors import HALF_UPDATED, LowmemError

_PIECES_PER_UPDATE = 64
_SMALLEST_PIECE = 2**15
_LARGEST_PIECE = {"cpu": 2**21}  # A CPU is fastest within its cache, and a GPU with few launches.
_LARGEST_ELSEWHERE = 2**24

Observer = Callable[[Tensor, Rows, Tensor], None]


def piece_limit(optimizer: torch.optim.Optimizer, device: torch.device) -> int:
    total = sum(
        weight.numel() for weight in parameters_of(optimizer) if not torch.nn.parameter.is_lazy(weight)
    )
    largest = _LARGEST_PIECE.get(device.type, _LARGEST_ELSEWHERE)
    return min(max(total // _PIECES_PER_UPDATE, _SMALLEST_PIECE), largest)


@dataclass
class _Piece:
    weight: Tensor
    rows: Rows
    gradient: Tensor


class ChunkedOptimizerStep:
    """One update, fed one gradient at a time. Small weights share a step, as each has a fixed cost."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        keeper: StateCodec,
        granularity: Granularity,
        limit: int,
        factor: float | Tensor,
        observer: Observer | None,
    ) -> None:
        self._optimizer, self._keeper, self._granularity = optimizer, keeper, granularity
        self._limit, self._factor, self._observer = limit, factor, observer
        self._groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}
        self._waiting: list[_Piece] = []
        self._waiting_size = 0
        self._has_begun = False

    def add_whole(self, weight: Tensor, gradient: Tensor) -> None:
        divisible = self._granularity is Granularity.ROWS and not gradient.is_sparse
        for rows in self.cut(weight) if divisible else [None]:
            self.add(weight, rows, rows_of(gradient, rows))

    def cut(self, weight: Tensor) -> list[Rows]:
        cuts = cut_rows(weight, self._limit, aligned=bool(self._keeper.signs))
        # In a dry run, those between only repeat the second.
        return [*cuts[:2], cuts[-1]] if len(cuts) > 3 and is_fake(weight) else cuts

    def add(self, weight: Tensor, rows: Rows, gradient: Tensor) -> None:
        if rows is None or not rows.start:
            self._keeper.settle(self._optimizer.state.get(weight, {}), weight)
        if self._granularity is not Granularity.WHOLE and self._waiting_size + gradient.numel() > self._limit:
            self.flush()
        self._waiting.append(_Piece(weight, rows, gradient))
        self._waiting_size += gradient.numel()
        if self._granularity is not Granularity.WHOLE and 2 * self._waiting_size > self._limit:
            self.flush()

    @torch.no_grad()
    def flush(self) -> None:
        pieces, self._waiting, self._waiting_size = self._waiting, [], 0
        if not pieces:
            return
        state = self._optimizer.state
        shown = [self._stand_in(piece) for piece in pieces]
        lent: defaultdict[Tensor, Any] = defaultdict(dict)
        for piece, stand_in in zip(pieces, shown, strict=True):
            own = state[piece.weight]
            lent[stand_in] = self._keeper.lend(own, piece.weight, piece.rows) if self._lends(piece) else own
        multiply(shown, self._factor)
        for piece, stand_in in zip(pieces, shown, strict=True) if self._observer else ():
            self._observer(piece.weight, piece.rows, stand_in.grad)  # type: ignore[misc, arg-type]
        self._has_begun = True
        with self._showing(pieces, shown, lent):
            bare_step(self._optimizer)
        for piece, stand_in in zip(pieces, shown, strict=True):
            self._store(piece, stand_in, lent.pop(stand_in))

    @contextmanager
    def all_or_reported(self) -> Iterator[None]:
        """Once a weight has changed, an error must not look like one that a retry could cure."""
        try:
            yield
        except BaseException as error:
            if not self._has_begun:
                raise
            if isinstance(error, Exception):
                raise LowmemError(f"{HALF_UPDATED} The cause was {type(error).__name__}: {error}") from error
            error.add_note(HALF_UPDATED)
            raise

    def _lends(self, piece: _Piece) -> bool:
        return piece.rows is not None or self._keeper.converts(piece.weight)

    def _stand_in(self, piece: _Piece) -> Tensor:
        weight, gradient = piece.weight, piece.gradient
        if self._keeper.widens(weight):
            stand_in = rows_of(weight.detach(), piece.rows).float().requires_grad_()
            gradient = gradient.float() if gradient.is_sparse else torch.empty_like(stand_in).copy_(gradient)
        elif piece.rows is not None or local(weight) is not weight:
            stand_in = rows_of(weight.detach(), piece.rows).detach().requires_grad_()
        else:
            stand_in = weight  # Some optimizers look a weight's settings up by its identity.
        stand_in.grad = gradient
        return stand_in

    def _store(self, piece: _Piece, stand_in: Tensor, new_state: dict[str, Any]) -> None:
        weight, narrower = piece.weight, self._keeper.narrower
        stand_in.grad = None
        if self._lends(piece):
            self._keeper.take_back(self._optimizer.state[weight], weight, piece.rows, new_state)
        else:
            self._optimizer.state[weight] = new_state
        if not self._optimizer.state[weight]:
            del self._optimizer.state[weight]
        if narrower is not None and self._keeper.widens(weight):
            rows_of(weight.detach(), piece.rows).copy_(narrower.rounded(stand_in.detach(), weight.dtype))
        elif stand_in.untyped_storage() is not local(weight).untyped_storage():  # It assigned to `.data`.
            rows_of(weight.detach(), piece.rows).copy_(stand_in)
        # Fused kernels and writes to `.data` leave it alone, and a late reader must see the change.
        torch.autograd.graph.increment_version(weight)

    @contextmanager
    def _showing(self, pieces: list[_Piece], shown: list[Tensor], lent: Any) -> Iterator[None]:
        optimizer = self._optimizer
        real_state, real_weights = optimizer.state, [group["params"] for group in optimizer.param_groups]
        try:
            optimizer.state = lent
            for group in optimizer.param_groups:
                group["params"] = []
            for piece, stand_in in zip(pieces, shown, strict=True):
                self._groups[piece.weight]["params"].append(stand_in)
            yield
        finally:
            optimizer.state = real_state
            for group, weights in zip(optimizer.param_groups, real_weights, strict=True):
                group["params"] = weights
