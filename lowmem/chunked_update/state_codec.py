"""Keeps each weight's optimizer state in its stored form, and lends it out a few rows at a time."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.modes import is_fake
from lowmem._torch.tensors import is_sharded, local
from lowmem.base.gradients import HALF_DTYPES
from lowmem.base.tensors import is_plain
from lowmem.storage import eight_bit
from lowmem.storage.optimizer_state import is_per_element
from lowmem.storage.rounding import StochasticRounder
from lowmem.storage.store import Store, drop_pages, is_offloaded

# Its range holds the squares of small gradients, which fp16 would flush to zero.
STATE_DTYPE = torch.bfloat16
SMALLEST_PACKED = 4096  # Biases and norms take little, and are the most sensitive to rounding.
_SETTLED_AT_ONCE = 2**20

Rows = slice | None  # None is all of them.


def rows_of(tensor: Tensor, rows: Rows) -> Tensor:
    return local(tensor) if rows is None else local(tensor)[rows]


def cut_rows(weight: Tensor, elements: int, aligned: bool) -> list[Rows]:
    """Runs of rows with about `elements` numbers each. Aligned ones begin where an 8-bit block does."""
    weight = local(weight)
    if weight.numel() <= elements:
        return [None]
    length = weight.numel() // len(weight)
    multiple = eight_bit.BLOCK // math.gcd(length, eight_bit.BLOCK) if aligned else 1
    count = max(1, elements // length // multiple) * multiple
    return [slice(start, min(start + count, len(weight))) for start in range(0, len(weight), count)]


@dataclass
class StateCodec:
    """Attributes:
    narrower: Rounds the state of 16-bit weights to bf16.
    quantizer: Rounds the entries named in `signs` to 8 bits.
    signs: Whether each such entry can be negative.
    """

    narrower: StochasticRounder | None
    quantizer: StochasticRounder | None
    signs: dict[str, bool]
    store: Store | None
    _renewed: dict[Tensor, dict[str, Any]] = field(default_factory=dict)

    def widens(self, weight: Tensor) -> bool:
        return self.narrower is not None and weight.dtype in HALF_DTYPES

    def converts(self, weight: Tensor) -> bool:
        """False if the optimizer can work on the stored state itself."""
        packed = bool(self.signs or self.store) and weight.numel() >= SMALLEST_PACKED
        return packed or self.widens(weight) or (is_sharded(weight) and self.narrower is not None)

    def settle(self, state: dict[str, Any], weight: Tensor) -> None:
        for key in [key for key in state if self._is_moment(key, state[key], weight)]:
            name = eight_bit.plain_name(key)
            signed = eight_bit.signedness(state, name)
            dtype = state[key].dtype if signed is None else torch.promote_types(weight.dtype, torch.float32)
            if self._is_settled(state, name, weight, dtype):
                continue
            homes = self._new_homes(name, weight, dtype)
            for rows in cut_rows(weight, _SETTLED_AT_ONCE, aligned=True):
                self._write(homes, name, weight, rows, self._read(state, name, weight, rows), exactly=True)
            del state[key]
            if signed is not None:
                del state[eight_bit.scales_name(name, signed)]
            state.update(homes)

    def lend(self, state: dict[str, Any], weight: Tensor, rows: Rows) -> dict[str, Any]:
        lent = {}
        for key, value in state.items():
            name = eight_bit.plain_name(key)
            if self._is_moment(key, value, weight):
                lent[name] = self._read(state, name, weight, rows)
            elif not eight_bit.is_scales(name):
                # A copy, since each piece advances counters such as `step` for itself.
                lent[name] = value.clone() if isinstance(value, Tensor) and rows is not None else value
        return lent

    def take_back(self, state: dict[str, Any], weight: Tensor, rows: Rows, new: dict[str, Any]) -> None:
        # Every piece must start from the old counters, so the new state is gathered aside until the last.
        renewed = self._renewed.setdefault(weight, {})
        for name, value in new.items():
            if not (is_per_element(value, rows_of(weight, rows)) and _has_values(value)):
                renewed[name] = value
                continue
            if _key(renewed, name) not in renewed:
                names = [
                    _key(state, name),
                    *(eight_bit.scales_name(name, signed) for signed in (True, False)),
                ]
                old = {each: state[each] for each in names if isinstance(state.get(each), Tensor)}
                renewed.update(old or self._new_homes(name, weight, value.dtype))
            self._write(renewed, name, weight, rows, value)
        if rows is None or rows.stop == len(local(weight)):
            state.clear()
            state.update(self._renewed.pop(weight))

    def _is_moment(self, name: str, value: Any, weight: Tensor) -> bool:
        return is_per_element(value, weight) and _has_values(value) and not eight_bit.is_scales(name)

    def _form(self, name: str, weight: Tensor, dtype: torch.dtype) -> tuple[torch.dtype, bool | None, bool]:
        """The stored dtype, the signedness if it is 8-bit, and whether it is offloaded."""
        is_large = weight.numel() >= SMALLEST_PACKED
        signed = self.signs.get(name) if is_large and dtype.is_floating_point else None
        if signed is not None:
            dtype = eight_bit.code_dtype(signed)
        elif weight.dtype in HALF_DTYPES and dtype.is_floating_point:
            dtype = STATE_DTYPE if self.narrower is not None else dtype
        return dtype, signed, is_large and self.store is not None

    def _is_settled(self, state: dict[str, Any], name: str, weight: Tensor, dtype: torch.dtype) -> bool:
        value = state[_key(state, name)]
        present = value.dtype, eight_bit.signedness(state, name), is_offloaded(value)
        return present == self._form(name, weight, dtype) and (present[2] or value.device == weight.device)

    def _new_homes(self, name: str, weight: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        dtype, signed, offloaded = self._form(name, weight, dtype)
        if signed is None and not offloaded:
            return {name: torch.empty_like(weight.detach(), dtype=dtype)}
        key = name if signed is None else eight_bit.codes_name(name)
        layouts = {key: torch.empty_like(weight.detach(), dtype=dtype, device="meta")}
        if signed is not None:
            blocks = -(-weight.numel() // eight_bit.BLOCK)
            layouts[eight_bit.scales_name(name, signed)] = torch.empty(
                blocks, dtype=torch.float32, device="meta"
            )
        if offloaded and self.store is not None:
            return {key: self.store.empty(layout, weight) for key, layout in layouts.items()}
        return {key: torch.empty_like(layout, device=weight.device) for key, layout in layouts.items()}

    def _read(self, state: dict[str, Any], name: str, weight: Tensor, rows: Rows) -> Tensor:
        """On the device. Where nothing needs converting, a view of the stored tensor."""
        stored, signed = state[_key(state, name)], eight_bit.signedness(state, name)
        value = rows_of(stored, rows).to(
            weight.device, non_blocking=weight.is_cuda, copy=is_offloaded(stored)
        )
        if signed is None:
            return value.float() if self.widens(weight) and value.dtype in HALF_DTYPES else value
        scales = state[eight_bit.scales_name(name, signed)][_blocks_of(weight, rows)]
        value = eight_bit.decode(value, scales.to(weight.device, non_blocking=weight.is_cuda), signed)
        dtype, like = torch.float32 if self.widens(weight) else weight.dtype, rows_of(weight.detach(), rows)
        return value.to(dtype) if like.is_contiguous() else torch.empty_like(like, dtype=dtype).copy_(value)

    def _write(
        self,
        homes: dict[str, Any],
        name: str,
        weight: Tensor,
        rows: Rows,
        value: Tensor,
        exactly: bool = False,
    ) -> None:
        """With `exactly`, no random numbers are used up, which would shift a resumed run's."""
        target, signed = rows_of(homes[_key(homes, name)], rows), eight_bit.signedness(homes, name)
        if signed is not None:
            noise = 0.5 if exactly or self.quantizer is None else self.quantizer.noise_for(value)
            value, scales = eight_bit.encode(value, signed, noise)
            value = value.to(target.dtype)
            homes[eight_bit.scales_name(name, signed)][_blocks_of(weight, rows)].copy_(scales, weight.is_cuda)
        elif self.narrower is not None and value.dtype == torch.float32 != target.dtype and not exactly:
            value = self.narrower.rounded(value, target.dtype)
        if value.untyped_storage() is not target.untyped_storage():
            target.copy_(value, non_blocking=weight.is_cuda)
        drop_pages(homes[_key(homes, name)])


def _key(state: dict[str, Any], name: str) -> str:
    return name if eight_bit.signedness(state, name) is None else eight_bit.codes_name(name)


def _has_values(value: Tensor) -> bool:
    """False for a tensor that packs its values itself, as torchao's state does."""
    return is_plain(value) or is_sharded(value) or is_fake(value)


def _blocks_of(weight: Tensor, rows: Rows) -> slice:
    if rows is None:
        return slice(None)
    length = weight.numel() // len(weight)
    return slice(rows.start * length // eight_bit.BLOCK, -(-rows.stop * length // eight_bit.BLOCK))
