"""OffloadWeights: keeps weights in host memory or files, and brings them to the device as they are read."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from lowmem._torch.fsdp import divided_like, let_shards_move
from lowmem._torch.hooks import observer
from lowmem._torch.modes import has_values
from lowmem._torch.tensors import is_sharded, is_streamed, local
from lowmem.base.sizes import parse_size
from lowmem.base.tensors import size_in_bytes
from lowmem.chunked_update.known_optimizers import needs_closure
from lowmem.chunked_update.update import update_part
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy, as_code
from lowmem.errors import ConfigError, ConflictError, require_share
from lowmem.model.blocks import BlockName, block_names
from lowmem.storage.files import Directory, check_directory, scratch_folder
from lowmem.storage.streamed import parked, stream
from lowmem.storage.window import Window
from lowmem.strategies.savings_check import SavingsCheck
from lowmem.strategies.weights.selection import (
    SMALLEST_WINDOW,
    Weight,
    candidates,
    first_share,
    tensors_to_move,
    usual_window,
)
from lowmem.strategies.weights.table_gradient import with_gradient_on_host

_NOTHING_TO_MOVE = (
    "it found no weight that it can move. It leaves small ones and those of recurrent layers on the device. "
    "Name other blocks, or remove the strategy."
)


@dataclass(frozen=True, init=False, repr=False)
class OffloadWeights(Strategy):
    """Keeps weights off the device, and brings each one in just before it is used. Exact.

    Their gradients leave the device too. The weights stay offloaded on exit, and go on working.

    Args:
        blocks: The modules whose weights leave, named as for `CheckpointBlocks`. By default, the whole
            model, and any frozen model that the loss or `forward_fn` uses.
        directory: Keep them in files on this folder's disk. By default they are in pinned host memory for
            a CUDA device while the host has enough, and otherwise in temporary files.
        share: Offload at least this share of their bytes, and little more. Frozen weights go first.
        window: The device memory for the weights that are in use or on their way, such as "512MiB". A
            matrix that is larger than a quarter of it comes a few rows at a time. By default it holds two
            blocks, but at most a quarter of the weights and at most 1 GiB.
    """

    _nesting = Nesting.WEIGHTS
    blocks: tuple[BlockName, ...] = ()
    directory: Directory = None
    share: float = 1.0
    window: int | str | None = None

    def __init__(
        self,
        *blocks: BlockName | Sequence[BlockName],
        directory: Directory = None,
        share: float = 1.0,
        window: int | str | None = None,
    ) -> None:
        check_directory(directory)
        if window is not None and parse_size(window) < SMALLEST_WINDOW:
            raise ConfigError(f"window is {window!r}, which holds too little. Give at least '64KiB'.")
        vars(self).update(
            blocks=block_names("OffloadWeights", blocks),
            directory=None if directory is None else os.fspath(directory),  # So that its repr is code.
            share=require_share(share, "weights"),
            window=window,
        )

    def __repr__(self) -> str:
        options = {"directory": None, "share": 1.0, "window": None}
        given = [
            f"{name}={vars(self)[name]!r}" for name, usual in options.items() if vars(self)[name] != usual
        ]
        return f"{type(self).__name__}({', '.join([*map(as_code, self.blocks), *given])})"

    def hooks(self, context: Context) -> Hooks:
        if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in context.model.modules()):
            raise ConflictError(
                f"{self!r} cannot be used on a model inside DistributedDataParallel, which would miss its "
                "gradients. Give the bare model to Trainer, which sums them itself."
            )
        weights = first_share(candidates(context, self.blocks), self.share)
        if self.directory is not None:
            scratch_folder(self.directory)  # This refuses a bad folder before anything moves.
        window = Window(context.device, window_size(self, weights), self.directory)
        trained, optimizer = [each for each in weights if each.parameter.requires_grad], context.optimizer
        layers = [layer for each in trained if each.bytes > window.largest for layer in each.holders]
        updates = trained and not (optimizer is not None and needs_closure(optimizer))
        return InternalHooks(
            placement=_Streaming(context.model, weights, window),
            update=update_part(self, optimizer, context.device) if updates else None,
            row_layers=[layer for layer in layers if isinstance(layer, nn.Linear)],
            wrap={layer: with_gradient_on_host for layer in layers if isinstance(layer, nn.Embedding)},
            around_forward=None
            if weights
            else SavingsCheck(self, context).known_in_advance(_NOTHING_TO_MOVE),
        )


def window_size(strategy: OffloadWeights, weights: Sequence[Weight]) -> int:
    return usual_window(weights) if strategy.window is None else parse_size(strategy.window)


class _Streaming:
    """The placement of some weights behind one window."""

    def __init__(self, model: nn.Module, weights: list[Weight], window: Window) -> None:
        self._model, self._weights, self._window = model, weights, window
        self._moved: list[Any] = []
        self.moved_bytes = 0

    @property
    def visiting_bytes(self) -> int:
        return sum(each.held for each in self._window.siblings.values())

    @property
    def parameters(self) -> list[Tensor]:
        return [each.parameter for each in self._weights]

    def observe(self, observer: Callable[[Tensor, bool], None]) -> None:
        self._window.observer = observer

    def follow(self, shards: Mapping[Tensor, Tensor], keeps_gradients: bool) -> None:
        arrived = []
        for index, weight in enumerate(self._weights):
            if (shard := shards.get(weight.parameter)) is not None:
                self._weights[index] = replace(weight, parameter=shard, bytes=size_in_bytes(local(shard)))
                arrived.append(self._weights[index])
        self._move(arrived, keeps_gradients)

    def move_out(self, keeps_gradients: bool) -> set[Tensor]:
        self._moved = self._move(self._weights, keeps_gradients)
        self.moved_bytes = sum(map(size_in_bytes, self._moved))
        return set(self._moved)

    def _move(self, weights: Sequence[Weight], keeps_gradients: bool) -> list[Tensor]:
        window, moved = self._window, []
        if any(each.parameter.is_meta for each in weights):
            raise ConfigError(
                "The model is on the meta device, where it has no weights to move. "
                "Call lowmem.load_weights(model, folder) first."
            )
        moving = [one for each in weights for one in tensors_to_move(each.parameter) if not is_streamed(one)]
        trained = [each for each in weights if each.parameter.requires_grad]
        # A trained weight that lies in a read-only file is copied at its first update.
        later = sum(each.bytes * (keeps_gradients + _is_read_only(each.parameter)) for each in trained)
        freed = sum(size_in_bytes(each) for each in moving if each.is_cpu)
        if all(has_values(each.parameter) for each in weights):  # A dry run needs no room.
            window.expect(sum(map(size_in_bytes, moving)), later, freed)
        if shards := {each.parameter for each in weights if is_sharded(each.parameter)}:
            let_shards_move(self._model, shards)
        for weight in weights:
            parameter = weight.parameter
            if weight.is_quantized and parameter.device != window.device:
                weight.holders[0].to(window.device)  # Only the quantizer knows what else must move with it.
            gradient, parameter.grad = parameter.grad, None
            for tensor in tensors_to_move(parameter):
                stream(tensor, window)
                moved.append(tensor)
            if gradient is not None:
                parameter.grad = gradient.to(window.device)
                _park_gradient(parameter)
        return moved

    @contextmanager
    def attached(self, keeps_gradients: bool) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self._for_each_window, Window.close)
            self._for_each_window(lambda window: setattr(window, "used_for", self._model))
            shards = filter(is_sharded, self._model.parameters())
            for weight in [*self._moved, *shards] if keeps_gradients else ():
                if weight.is_floating_point() and isinstance(weight, nn.Parameter):
                    trains, weight.requires_grad = weight.requires_grad, True  # It may be unfrozen later.
                    undo.enter_context(weight.register_post_accumulate_grad_hook(_park_gradient))
                    weight.requires_grad = trains
            yield

    def _for_each_window(self, act: Callable[[Window], None]) -> None:
        for window in self._window.siblings.values():
            act(window)


@observer
def _park_gradient(weight: Tensor) -> None:
    if weight.grad is None:
        return
    if is_streamed(weight):
        weight.grad = parked(weight.grad, weight)
    elif is_sharded(weight):
        # FSDP cuts a unit's gradients from one tensor, which any that stayed as a view would keep.
        own, gradient = local(weight), local(weight.grad)
        weight.grad = divided_like(weight, parked(gradient, own) if is_streamed(own) else gradient.clone())


def _is_read_only(weight: Tensor) -> bool:
    return is_streamed(weight) and not weight.home.memory.is_writable
