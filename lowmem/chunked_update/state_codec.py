"""Keeps each parameter's optimizer state in its stored form, and converts it one row chunk at a time."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lowmem._torch.fsdp import divided_like
from lowmem._torch.modes import is_fake
from lowmem._torch.tensors import holders_of, is_sharded, is_streamed, local
from lowmem.base.gradients import HALF_DTYPES, parameters_of
from lowmem.base.tensors import is_plain, storage_of
from lowmem.chunked_update.known_optimizers import known_class, packs_own_state
from lowmem.chunked_update.offloaded_share import SMALLEST_PACKED, staying_moments
from lowmem.chunked_update.optimizer_traits import USUAL_MOMENTS, moments
from lowmem.storage import eight_bit
from lowmem.storage.optimizer_state import is_per_element
from lowmem.storage.rounding import StochasticRounder
from lowmem.storage.store import Store, drop_pages, is_offloaded
from lowmem.storage.streamed import on_device
from lowmem.storage.transfers import DIRECT, Transfers

# Its range holds the squares of small gradients, which fp16 would flush to zero.
_STATE_DTYPE = torch.bfloat16
_SETTLED_AT_ONCE = 2**20

Rows = slice | None  # None is all of them.
_State = dict[str, Any]


def rows_of(tensor: Tensor, rows: Rows) -> Tensor:
    return local(tensor) if rows is None else local(tensor)[rows]


def cut_rows(param: Tensor, elements: int, aligned: bool) -> list[Rows]:
    """Row chunks with about `elements` numbers each. Aligned ones begin where an 8-bit block does."""
    param = local(param)
    if param.numel() <= elements:
        return [None]
    length = param.numel() // len(param)
    multiple = eight_bit.BLOCK // math.gcd(length, eight_bit.BLOCK) if aligned else 1
    count = max(1, elements // length // multiple) * multiple
    return [slice(start, min(start + count, len(param))) for start in range(0, len(param), count)]


class StateCodec:
    """A converter between the stored form of optimizer state and the form that the optimizer works on.

    A moment is an entry of state with its parameter's shape. It may be stored in bf16 or 8 bits, and in a
    store. The arguments are those of `ChunkedUpdate`, for one optimizer of a list.

    Attributes:
        widened: The 16-bit parameters that hold fp32 values for the moment.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        half_rounder: StochasticRounder | None,
        quantizer: StochasticRounder | None,
        store: Store | None,
        offloaded_share: float,
    ) -> None:
        self._optimizer, self._store, self._share = optimizer, store, offloaded_share
        self._half_rounder, self._quantizer = half_rounder, quantizer
        self._is_known = known_class(optimizer) is not None
        self._moments = (moments(optimizer) or {}) if quantizer or store else {}
        self.widened: set[Tensor] = set()
        # The moments that are stored in 8 bits, and whether each can be negative.
        rounded = (self._moments if self._is_known else USUAL_MOMENTS) if quantizer else {}
        self.signs = {name: moment.signed for name, moment in rounded.items() if moment.roundable}
        self._staying: dict[Tensor, set[str]] = {}
        self._divided: list[tuple[int, int]] | None = None
        self._is_newly_divided = False

    def widens(self, param: Tensor) -> bool:
        return self._half_rounder is not None and (param.dtype in HALF_DTYPES or param in self.widened)

    def has_packed_nothing(self) -> bool:
        """Whether some parameter is large enough, and yet no state is offloaded or in 8 bits."""
        states = self._optimizer.state.items()
        large = [each for key, each in states if isinstance(key, Tensor) and key.numel() >= SMALLEST_PACKED]
        entries = (entry for each in large if isinstance(each, dict) for entry in each.items())
        return bool(large) and not any(eight_bit.is_scales(k) or is_offloaded(v) for k, v in entries)

    def offloaded_bytes(self) -> int:
        """What the store will hold once every trained parameter has its state."""
        self.divide()
        return sum(
            size
            for param in self._trained()
            for name, size in self._sizes(param).items()
            if self._offloads(name, param)
        )

    def divide(self) -> None:
        """Choose the moments that stay on the device, if the trained parameters have changed since."""
        if self._share == 1 or self._store is None:
            return
        params = self._trained()
        if (trained := [(id(param), param.numel()) for param in params]) == self._divided:
            return
        # Where the moments are unknown, each parameter counts by its own size.
        sizes = {param: self._sizes(param) or {"": param.nbytes} for param in params}
        self._divided, self._staying = trained, staying_moments(sizes, self._share)
        self._is_newly_divided = True

    def _trained(self) -> list[Tensor]:
        return [each for each in parameters_of(self._optimizer) if each.requires_grad and not is_lazy(each)]

    def _sizes(self, param: Tensor) -> dict[str, int]:
        """The bytes of each stored moment. Where those are unknown, "" stands for them all."""
        unpacked = param.element_size() if self._half_rounder is None else _STATE_DTYPE.itemsize
        each = {name: 1 + 4 / eight_bit.BLOCK if name in self.signs else unpacked for name in self._moments}
        if not self._moments and packs_own_state(self._optimizer):
            each = {"": 2}  # These are Adam's two moments in 8 bits.
        elif not self._is_known and "betas" in self._optimizer.defaults:
            each = {"": 2 if self.signs else 2 * unpacked}
        return {name: int(local(param).numel() * size) for name, size in each.items()}

    def _offloads(self, name: str, param: Tensor) -> bool:
        stays = not self._staying.get(param, set()).isdisjoint((name, ""))
        is_large = param.numel() >= SMALLEST_PACKED and local(param).numel() > 0
        return self._store is not None and is_large and not stays

    def settle(self, param: Tensor) -> None:
        """Bring the parameter's moments into the stored form, from whatever form they are in."""
        if self._divided is None:
            self.divide()
        if self._is_newly_divided:
            self._is_newly_divided = False
            # All that leaves the device goes before any comes back, or it would hold more than either form.
            for each in parameters_of(self._optimizer):
                self._settle(each, only_outward=True)
        self._settle(param, only_outward=False)

    def _settle(self, param: Tensor, only_outward: bool) -> None:
        state = self._optimizer.state.get(param, {})
        for key in _moment_keys(state, param):
            name, offloaded = eight_bit.plain_name(key), is_offloaded(state[key])
            if only_outward and not self._offloads(name, param):
                continue
            signed = eight_bit.signedness(state, name)
            dtype = state[key].dtype if signed is None else torch.promote_types(param.dtype, torch.float32)
            has_form = (state[key].dtype, signed, offloaded) == self._form(name, param, dtype)
            if has_form and (offloaded or state[key].device == param.device):
                continue
            if not (self._is_known or offloaded or signed is not None or _is_sole_holder(state, key)):
                continue
            entries = self._allocate(name, param, dtype)
            if key in entries and entries[key].dtype == state[key].dtype and not is_sharded(param):
                for each in entries:
                    _move(state[each], entries[each])
            else:
                for rows in cut_rows(param, _SETTLED_AT_ONCE, aligned=True):
                    value = self._decode(state, name, param, rows)
                    self._encode(entries, name, param, rows, value, exactly=True)
            for each in eight_bit.keys_of(state, name):
                del state[each]
            state.update(entries)

    @torch.no_grad()
    def unpack(self, param: Tensor, state: _State) -> dict[str, Tensor]:
        """Give the optimizer the parameter's moments in working form. Returns the entries they replace."""
        replaced: dict[str, Tensor] = {}
        for key in _moment_keys(state, param):
            name = eight_bit.plain_name(key)
            if (value := self._decode(state, name, param, None)) is not state[key]:
                replaced |= {each: state.pop(each) for each in eight_bit.keys_of(state, name)}
                state[name] = value
        return replaced

    @torch.no_grad()
    def pack(self, param: Tensor, state: _State, replaced: dict[str, Tensor]) -> bool:
        """Undo `unpack` for each moment that only the state refers to, and say whether that was all."""
        is_done = True
        for name in _moment_keys(state, param):
            if name != eight_bit.plain_name(name) or is_offloaded(state[name]):
                continue
            dtype, signed, offloaded = self._form(name, param, state[name].dtype)
            if dtype == state[name].dtype and not offloaded:
                continue
            if not _is_sole_holder(state, name):
                is_done = False
                continue
            keys = eight_bit.keys_for(name, signed)
            entries = {key: replaced.pop(key) for key in keys if key in replaced}
            if keys[0] not in entries or entries[keys[0]].dtype != dtype:
                entries = self._allocate(name, param, state[name].dtype)
            value = state[name]
            for rows in cut_rows(param, _SETTLED_AT_ONCE, aligned=True):
                self._encode(entries, name, param, rows, rows_of(value, rows))
            del state[name]
            state.update(entries)
        return is_done

    def prefetch(self, param: Tensor, rows: Rows, transfers: Transfers) -> None:
        """Begin to bring what `read` will need of these rows to the device."""
        state = self._optimizer.state.get(param, {})
        for key in _moment_keys(state, param):
            stored, *scales = (state[each] for each in eight_bit.keys_of(state, eight_bit.plain_name(key)))
            transfers.prefetch(stored, rows, param.device)
            for each in scales:
                transfers.prefetch(each, _blocks_of(param, rows), param.device)

    def read(self, param: Tensor, rows: Rows, transfers: Transfers) -> _State:
        """The state of these rows, for the optimizer. Each moment is (rows, *param.shape[1:])."""
        state, found = self._optimizer.state[param], {}
        if not self._converts(param, rows):
            return state
        for key, value in state.items():
            name = eight_bit.plain_name(key)
            if _is_moment(key, value, param):
                found[name] = self._decode(state, name, param, rows, transfers)
            elif not eight_bit.is_scales(name):
                # This is a copy, since each row chunk advances counters such as `step` for itself.
                found[name] = value.clone() if isinstance(value, Tensor) and rows is not None else value
        return found

    def write(self, param: Tensor, rows: Rows, stepped: _State, new: _State, transfers: Transfers) -> None:
        """Store the `stepped` state of these rows in `new`, which becomes the state after the last rows."""
        state = self._optimizer.state[param]
        if self._converts(param, rows):
            for name, value in stepped.items():
                if not _is_moment(name, value, rows_of(param, rows)):
                    new[name] = value
                    continue
                if eight_bit.keys_of(new, name)[0] not in new:
                    keys = eight_bit.keys_of(state, name)
                    old = {key: state[key] for key in keys if isinstance(state.get(key), Tensor)}
                    new.update(old or self._allocate(name, param, value.dtype))
                self._encode(new, name, param, rows, value, transfers)
            if rows is None or rows.stop == len(local(param)):
                state.clear()
                state.update(new)
                new.clear()
        else:
            state = self._optimizer.state[param] = stepped
        if not state:
            del self._optimizer.state[param]

    def _converts(self, param: Tensor, rows: Rows) -> bool:
        """False if the optimizer can work on the stored state itself."""
        packed = bool(self.signs or self._store) and param.numel() >= SMALLEST_PACKED
        half = self._half_rounder is not None and param.dtype in HALF_DTYPES
        return rows is not None or packed or half or is_sharded(param)

    def _form(self, name: str, param: Tensor, dtype: torch.dtype) -> tuple[torch.dtype, bool | None, bool]:
        """The stored dtype, the signedness if it is 8-bit, and whether it is offloaded."""
        is_large = param.numel() >= SMALLEST_PACKED
        signed = self.signs.get(name) if is_large and dtype.is_floating_point else None
        if signed is not None:
            dtype = torch.int8 if signed else torch.uint8
        elif self.widens(param) and dtype.is_floating_point and (self._is_known or name in USUAL_MOMENTS):
            dtype = _STATE_DTYPE
        return dtype, signed, self._offloads(name, param)

    def _allocate(self, name: str, param: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        """The empty entries of one moment. In 8 bits, those are its codes and its (blocks,) scales."""
        dtype, signed, offloaded = self._form(name, param, dtype)
        if is_sharded(param):
            like = local(param)
            layout = torch.empty_like(like, dtype=dtype, device="meta")
            own = (
                self._store.empty(layout, like)
                if offloaded and self._store
                else _empty_on_device(like, dtype)
            )
            return {name: divided_like(param, own)}
        if signed is None and not offloaded:
            return {name: _empty_on_device(param.detach(), dtype)}
        values = torch.empty_like(param.detach(), dtype=dtype, device="meta")
        scales = torch.empty(-(-param.numel() // eight_bit.BLOCK), dtype=torch.float32, device="meta")
        layouts = zip(eight_bit.keys_for(name, signed), (values, scales), strict=False)
        if offloaded and self._store is not None:
            return {key: self._store.empty(layout, param) for key, layout in layouts}
        return {key: torch.empty_like(layout, device=param.device) for key, layout in layouts}

    def _decode(
        self, state: _State, name: str, param: Tensor, rows: Rows, transfers: Transfers = DIRECT
    ) -> Tensor:
        """A moment's rows on the device. Where nothing needs converting, a view of the stored tensor."""
        stored, *scales = (state[key] for key in eight_bit.keys_of(state, name))
        value = on_device(transfers.fetch(stored, rows, param.device))
        if (signed := eight_bit.signedness(state, name)) is None:
            return value.float() if self.widens(param) and value.dtype in HALF_DTYPES else value
        block_scales = transfers.fetch(scales[0], _blocks_of(param, rows), param.device)
        value = eight_bit.decode(value, block_scales, signed)
        dtype, like = torch.float32 if self.widens(param) else param.dtype, rows_of(param.detach(), rows)
        return value.to(dtype) if like.is_contiguous() else _empty_on_device(like, dtype).copy_(value)

    def _encode(
        self,
        state: _State,
        name: str,
        param: Tensor,
        rows: Rows,
        value: Tensor,
        transfers: Transfers = DIRECT,
        exactly: bool = False,
    ) -> None:
        """With `exactly`, no random numbers are used up, which would shift a resumed run's."""
        stored, *scales = (state[key] for key in eight_bit.keys_of(state, name))
        if (signed := eight_bit.signedness(state, name)) is not None:
            noise = 0.5 if exactly or self._quantizer is None else self._quantizer.noise_for(value)
            value, block_scales = eight_bit.encode(value, signed, noise)
            value = value.to(stored.dtype)
            transfers.send(block_scales, scales[0], _blocks_of(param, rows))
        elif self._half_rounder is not None and value.dtype == torch.float32 != stored.dtype and not exactly:
            value = self._half_rounder.rounded(value, stored.dtype)
        if storage_of(value) is not storage_of(local(stored)):
            transfers.send(value, stored, rows)
        for each in (stored, *scales):
            drop_pages(each)


def _empty_on_device(like: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor that is made like a large streamed one would be streamed too."""
    if not is_streamed(like):
        return torch.empty_like(like, dtype=dtype)
    return torch.empty_like(torch.empty_like(like, device="meta"), dtype=dtype, device=like.device)


def _move(source: Tensor, target: Tensor) -> None:
    """Copy without a temporary, and in parts, so that few pages of a file are in this process at once."""
    for rows in cut_rows(source, _SETTLED_AT_ONCE, aligned=False) if source.is_contiguous() else [None]:
        rows_of(target, rows).copy_(rows_of(source.detach(), rows))
        drop_pages(source)
        drop_pages(target)


def _is_moment(key: str, value: Any, param: Tensor) -> bool:
    """False also for a tensor that packs its values itself, as torchao's state does."""
    readable = is_plain(value) or is_sharded(value) or is_fake(value) or is_streamed(value)
    return readable and is_per_element(value, param) and not eight_bit.is_scales(key)


def _moment_keys(state: Any, param: Tensor) -> list[str]:
    entries = state.items() if isinstance(state, dict) else ()
    return [key for key, value in entries if _is_moment(key, value, param)]


def _is_sole_holder(state: _State, key: str) -> bool:
    """Whether nothing else could write to this tensor, such as a buffer of which it is a view."""
    if sys.getrefcount(state[key]) > 2 or state[key].requires_grad:  # Those two are the state and this call.
        return False
    state[key] = state[key].detach()  # This frees a base that only the view kept.
    return holders_of(state[key].untyped_storage()) == 1


def _blocks_of(param: Tensor, rows: Rows) -> Rows:
    if rows is None:
        return None
    length = param.numel() // len(param)
    return slice(rows.start * length // eight_bit.BLOCK, -(-rows.stop * length // eight_bit.BLOCK))
