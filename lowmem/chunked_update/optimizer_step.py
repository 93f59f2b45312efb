"""Steps the user's own optimizer on one row chunk of the parameters at a time.

The optimizer is shown stand-ins for those rows and their state: on the device, unpacked, and in fp32 where
the parameters are 16-bit. The results are stored back, so no such copy outlives its row chunk. An
optimizer that is not known to allow this takes one whole step instead.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lowmem._torch.hooks import has_users_step_hooks
from lowmem._torch.modes import has_values
from lowmem._torch.optimizers import bare_step, run_as_step
from lowmem._torch.tensors import is_streamed, local
from lowmem.base.devices import kind_of
from lowmem.base.gradients import multiply, parameters_of
from lowmem.chunked_update.fusing import can_fuse, fused
from lowmem.chunked_update.known_optimizers import Granularity, granularity
from lowmem.chunked_update.state_codec import Rows, StateCodec, cut_rows, rows_of
from lowmem.chunked_update.whole_step import PagedState, in_fp32
from lowmem.errors import HALF_UPDATED, LowmemError
from lowmem.storage.optimizer_state import await_state
from lowmem.storage.streamed import on_device
from lowmem.storage.transfers import DIRECT, OverlappedTransfers

if TYPE_CHECKING:
    from lowmem.chunked_update.update import ChunkedUpdate

_CHUNKS_PER_UPDATE, _BARE_CHUNKS_ON_A_GPU = 64, 16
_SMALLEST_CHUNK = 2**15
_WINDOW_BYTES_PER_ELEMENT = 32  # A row chunk in fp32 takes an eighth of the window.


def chunk_limit(
    optimizer: Optimizer, device: torch.device, window: int | None = None, *, is_bare: bool = False
) -> int:
    """The elements of a row chunk. A CPU is fastest within its cache, and a GPU with few launches.

    Streamed weights come in chunks that suit their window. `window` is its size, if it is only planned.
    A chunk `is_bare` if it takes no memory but its gradient's, as its state is neither moved nor converted.
    """
    params = [param for param in parameters_of(optimizer) if not is_lazy(param)]
    chunks = _BARE_CHUNKS_ON_A_GPU if is_bare and kind_of(device) == "cuda" else _CHUNKS_PER_UPDATE
    share = sum(param.numel() for param in params) // chunks
    windows = (param.window.size for param in params if is_streamed(param) and param.requires_grad)
    window = min(windows, default=None) if window is None else window
    most = window // _WINDOW_BYTES_PER_ELEMENT if window else share
    return min(max(min(share, most), _SMALLEST_CHUNK), 2**21 if kind_of(device) == "cpu" else 2**24)


class _RowChunk(NamedTuple):
    """Some rows of a parameter, and their gradient, which is (rows, *param.shape[1:])."""

    param: Tensor
    rows: Rows
    gradient: Tensor


class ChunkedOptimizerStep:
    """One update, which is fed one row chunk at a time. Small ones share a step, as each has a fixed cost.

    With state in pinned memory, each step is held back until the next one's state is on its way. So one
    step's state arrives while the one before computes, and that of a third goes back.
    """

    def __init__(
        self, update: "ChunkedUpdate", factor: float | Tensor, keeps_gradients: bool = False
    ) -> None:
        self._update, self._factor, self._keeps_gradients = update, factor, keeps_gradients
        self._granularity = {optimizer: granularity(optimizer) for optimizer in update.codecs}
        self._fusing = {each for each in update.codecs if can_fuse(each, update.device)}
        is_bare = not (update.stores_state or update.half_rounder)
        self._limit = chunk_limit(update.optimizer, update.device, is_bare=is_bare)
        self._owners = {param: each for each in update.codecs for param in parameters_of(each)}
        self._groups = {param: group for group in update.optimizer.param_groups for param in group["params"]}
        # Each optimizer's groups as they were before its first row chunk, since some count steps there.
        self._settings: dict[Optimizer, list[dict[str, Any]]] = {}
        # Every row chunk must start from the old counters, so new state is gathered here until the last.
        self._new_state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self._waiting: list[_RowChunk] = []
        self._waiting_size = 0
        self._held_back: list[_RowChunk] = []
        self._has_begun = False
        store = update.store
        self._transfers = DIRECT if store is None or not store.is_pinned else OverlappedTransfers(store)

    def run(self, backward: Callable[[], None] = lambda: None) -> None:
        """Call `backward`, which may `add` row chunks, and then step whatever still has a gradient."""
        with self._running():
            backward()
            for optimizer, found in self._granularity.items():
                if found is Granularity.WHOLE:
                    self._finish_steps()
                    with self._whole(optimizer):
                        optimizer.step()
                else:
                    run_as_step(optimizer, partial(self._step_the_rest, optimizer))

    def run_in_place_of(self, optimizer: Optimizer) -> None:
        """Step one optimizer that allows row chunks, from inside its `step`, which runs the hooks."""
        with self._running():
            self._step_the_rest(optimizer)

    @contextmanager
    def around(self, optimizer: Optimizer) -> Iterator[None]:
        """Inside, the caller lets this optimizer take one whole step."""
        with self._running(), self._whole(optimizer):
            yield

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            for codec in self._update.codecs.values():
                codec.divide()
            yield
        except BaseException as error:
            # Once a parameter has changed, an error must not look like one that a retry could cure.
            if self._has_begun and isinstance(error, Exception):
                raise LowmemError(f"{HALF_UPDATED} The cause was {type(error).__name__}: {error}") from error
            if self._has_begun:
                error.add_note(HALF_UPDATED)
            raise
        finally:
            self._transfers.finish()
        for rounder in self._update.rounders:
            rounder.finish_round()

    def cut(self, param: Tensor) -> list[Rows]:
        if self._granularity[self._owners[param]] is not Granularity.ROWS:
            return [None]
        cuts = cut_rows(param, self._limit, aligned=bool(self._codec(param).signs))
        # In a dry run, those between only repeat what is held by then.
        telling = 2 if self._transfers is DIRECT else 4
        return [*cuts[:telling], cuts[-1]] if len(cuts) > telling + 1 and not has_values(param) else cuts

    def add(self, param: Tensor, rows: Rows, gradient: Tensor) -> None:
        if rows is None or not rows.start:
            self._codec(param).settle(param)
        if self._waiting_size + gradient.numel() > self._limit:
            self._flush()
        is_last = rows is not None and rows.stop == len(local(param))
        if is_streamed(gradient):
            gradient.prefetch()
        elif is_last and self._transfers is not DIRECT and not self._keeps_gradients:
            gradient = gradient.clone()  # A view would keep the whole gradient while it is held back.
        self._waiting.append(_RowChunk(param, rows, gradient))
        self._waiting_size += gradient.numel()
        if 2 * self._waiting_size > self._limit:
            self._flush()

    def _codec(self, param: Tensor) -> StateCodec:
        return self._update.codecs[self._owners[param]]

    def _step_the_rest(self, optimizer: Optimizer) -> None:
        with ExitStack() as put_back:
            for param in parameters_of(optimizer):
                if (gradient := param.grad) is not None:
                    param.grad = None
                    if self._keeps_gradients:
                        put_back.callback(setattr, param, "grad", gradient)
                    for rows in [None] if gradient.is_sparse else self.cut(param):
                        self.add(param, rows, rows_of(gradient, rows))
            self._finish_steps()
        if optimizer not in self._settings:  # It counts a step in which it has no gradient, too.
            self._step(optimizer, {}, defaultdict(dict))
        self._await_state(optimizer)

    def _finish_steps(self) -> None:
        self._flush()
        self._step_held_back()
        self._transfers.finish()

    @contextmanager
    def _whole(self, optimizer: Optimizer) -> Iterator[None]:
        update, params, name = self._update, parameters_of(optimizer), type(optimizer).__name__
        codec = update.codecs[optimizer]
        if update.half_rounder is not None:
            update.warn(
                f"{name} in fp32",
                f"As far as lowmem knows, {name} must see all weights in one step. So each update holds fp32 "
                "copies of all weights and gradients, and Half saves little but activations. Use an "
                "optimizer that lowmem can step in parts, such as AdamW, or use Autocast().",
            )
        state = PagedState(optimizer, codec, self._limit)
        with in_fp32(optimizer, codec, update.half_rounder, self._limit), state.in_place():
            multiply(params, self._factor)
            for param in params if update.observer else ():
                if param.grad is not None:
                    update.observer(param, None, param.grad)  # type: ignore[misc]
            self._has_begun = True
            yield
        for param in () if self._keeps_gradients else params:
            param.grad = None
        state.pack()
        if update.store is not None:
            await_state(optimizer)  # Its code is unknown, and may read the state on the host.
        if not update.stores_state:
            return
        sizes = [param.numel() for param in params if param in optimizer.state]
        if codec.has_packed_nothing():
            update.warn(
                f"{name}'s state",
                f"{name} keeps no state that lowmem can safely offload or quantize, so that saves nothing. "
                "Remove the strategy, or use an optimizer such as AdamW.",
            )
        elif state.most_held > max(sum(sizes) / 2, 2 * max(sizes, default=0), 4 * self._limit):
            update.warn(
                f"{name}'s state",
                f"{name} works on most of its state at once, so offloading or quantizing that saves memory "
                "only between updates. Build it with foreach=False, if it has that option.",
            )

    def _await_state(self, optimizer: Optimizer) -> None:
        """The user's hooks may read the state, and so may anyone where nothing guards a save."""
        update = self._update
        if update.store is not None and (not update.is_attached or has_users_step_hooks(optimizer)):
            await_state(optimizer)

    def _flush(self) -> None:
        if not self._waiting:
            return
        # Three sets of state are in transit, which is too much where a tensor cannot be cut to size.
        overlaps = self._transfers is not DIRECT and self._waiting_size <= 2 * self._limit
        for param, rows in [chunk[:2] for chunk in self._waiting if overlaps]:
            self._codec(param).prefetch(param, rows, self._transfers)
        self._step_held_back()
        self._held_back, self._waiting, self._waiting_size = self._waiting, [], 0
        if not overlaps:
            self._transfers.finish()
            self._step_held_back()
            self._transfers.finish()

    @torch.no_grad()
    def _step_held_back(self) -> None:
        chunks = {self._stand_in(*chunk): chunk for chunk in self._held_back}
        self._held_back = []
        if not chunks:
            return
        state: defaultdict[Tensor, Any] = defaultdict(dict)
        for stand_in, chunk in chunks.items():
            state[stand_in] = self._codec(chunk.param).read(chunk.param, chunk.rows, self._transfers)
        multiply(chunks, self._factor)
        for stand_in, chunk in chunks.items() if self._update.observer else ():
            self._update.observer(chunk.param, chunk.rows, stand_in.grad)  # type: ignore[misc, arg-type]
        self._has_begun = True
        for optimizer in dict.fromkeys(self._owners[chunk.param] for chunk in chunks.values()):
            self._step(optimizer, chunks, state)
        self._transfers.finish_sending()
        for stand_in, chunk in chunks.items():
            stand_in.grad = None
            self._codec(chunk.param).write(
                chunk.param, chunk.rows, state.pop(stand_in), self._new_state[chunk.param], self._transfers
            )
            self._copy_back(stand_in, chunk.param, chunk.rows)

    def _stand_in(self, param: Tensor, rows: Rows, gradient: Tensor) -> Tensor:
        gradient = on_device(gradient)
        if self._codec(param).widens(param):
            stand_in = on_device(rows_of(param.detach(), rows)).float().requires_grad_()
            gradient = gradient.float() if gradient.is_sparse else torch.empty_like(stand_in).copy_(gradient)
        elif rows is not None or local(param) is not param or is_streamed(param):
            stand_in = on_device(rows_of(param.detach(), rows)).detach().requires_grad_()
        else:
            stand_in = param
        stand_in.grad = gradient
        return stand_in

    def _step(self, optimizer: Optimizer, chunks: Mapping[Tensor, _RowChunk], state: Any) -> None:
        """Step the optimizer while it holds only its own among these stand-ins, and their state."""
        if optimizer not in self._settings:
            self._settings[optimizer] = [dict(group) for group in optimizer.param_groups]
        real_state, real_params = optimizer.state, [group["params"] for group in optimizer.param_groups]
        try:
            optimizer.state = state
            for group, settings in zip(optimizer.param_groups, self._settings[optimizer], strict=True):
                group.clear()
                group.update(settings, params=[])
            for stand_in, chunk in chunks.items():
                if self._owners[chunk.param] is optimizer:
                    self._groups[chunk.param]["params"].append(stand_in)
            with fused(optimizer, state) if optimizer in self._fusing else nullcontext():
                bare_step(optimizer)
        finally:
            optimizer.state = real_state
            for group, params in zip(optimizer.param_groups, real_params, strict=True):
                group["params"] = params

    def _copy_back(self, stand_in: Tensor, param: Tensor, rows: Rows) -> None:
        if (rounder := self._update.half_rounder) is not None and self._codec(param).widens(param):
            rows_of(param.detach(), rows).copy_(rounder.rounded(stand_in.detach(), param.dtype))
        elif is_streamed(target := rows_of(param.detach(), rows)):
            target.store(stand_in.detach())
        elif stand_in.untyped_storage() is not local(param).untyped_storage():  # It assigned to `.data`.
            target.copy_(stand_in)
        # Fused kernels and writes to `.data` leave the version alone, and a late reader must see the change.
        torch.autograd.graph.increment_version(param)
