"""Chooses how to store an activation, from what all its uses need."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lowmem.base.tensors import size_in_bytes
from lowmem.saved_tensors.packing import Keep, Restore, Use
from lowmem.strategies.activations import masks, readers
from lowmem.strategies.activations.gates import clamps_that_include_bounds, gate_of
from lowmem.strategies.activations.grouping import grouping_for
from lowmem.strategies.activations.indices import pack_indices
from lowmem.strategies.activations.quantizer import Quantizer
from lowmem.strategies.activations.tally import PackedBytes

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Compressor:
    moves = False

    def __init__(self, quantizer: Quantizer | None, tally: PackedBytes) -> None:
        self._quantizer, self._tally = quantizer, tally
        clamps_that_include_bounds()  # Asked now, since autograd cannot run inside its own hooks.

    def pack(self, tensor: Tensor, uses: Sequence[Use], keep: Keep, /) -> list[Restore]:
        def counted(part: Tensor) -> Restore:
            self._tally.kept += size_in_bytes(part)
            return keep(part)

        self._tally.seen += size_in_bytes(tensor)
        gates = {use: gate for use in uses if (gate := gate_of(use, tensor.dtype)) and gate.fits(tensor)}
        shapes = [use for use in uses if readers.reads_only_shape(use)]
        reading = [use for use in uses if use not in gates and use not in shapes]
        values, exact = self._values(tensor, reading, counted) if reading else (None, False)
        # Exact values serve a gate too. Rounded ones may be on the wrong side of its bound.
        masked = {} if exact else {gate: gate.pack(tensor, counted) for gate in dict.fromkeys(gates.values())}
        zeros = partial(torch.zeros, dtype=tensor.dtype, device=tensor.device)
        length = len(tensor)

        def restore_for(use: Use) -> Restore:
            if use in shapes and readers.ignores_strides(use):
                return lambda: zeros(1).expand(length)
            return masked.get(gates.get(use)) or values or partial(zeros, length)  # type: ignore[arg-type]

        return [restore_for(use) for use in uses]

    def _values(self, tensor: Tensor, uses: list[Use], keep: Keep) -> tuple[Restore, bool]:
        """How to restore the values, and whether that is exact."""
        if restore := _without_loss(tensor, uses, keep):
            return restore, True
        roundable = tensor.dtype in _FLOATS and all(map(readers.bears_rounding, uses))
        grouping = grouping_for(uses, len(tensor)) if roundable and readers.cover(uses, len(tensor)) else None
        if self._quantizer is not None and grouping is not None:
            return self._quantizer.pack(tensor, grouping, keep), False
        return keep(tensor), True


def _without_loss(tensor: Tensor, uses: list[Use], keep: Keep) -> Restore | None:
    if tensor.dtype == torch.bool:
        return masks.of_booleans(tensor, keep)
    if tensor.dtype == torch.int64:
        return pack_indices(tensor, uses, keep)
    may_be_mask = any(use.operation.kind == "Mul" and not use.requires_grad for use in uses)
    return masks.of_two_values(tensor, keep) if may_be_mask and tensor.dtype in _FLOATS else None
