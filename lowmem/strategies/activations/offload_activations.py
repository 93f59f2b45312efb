"""OffloadActivations: moves activations into a store until backward needs them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lowmem.base.devices import device_of
from lowmem.base.tensors import size_in_bytes
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy, as_code
from lowmem.errors import explains_positions
from lowmem.model.blocks import BlockName
from lowmem.saved_tensors.block_packer import BlockPacker, checked_names
from lowmem.saved_tensors.packing import Keep, Restore, Use
from lowmem.storage.files import Directory, check_directory
from lowmem.storage.store import open_store
from lowmem.strategies.savings_check import PackingCheck

_SMALLEST_BYTES = 2**12
_ADVICE = "The rest is in tensors too small to be worth moving. Use a larger batch, or remove the strategy."


@explains_positions
@dataclass(frozen=True, init=False, repr=False)
class OffloadActivations(Strategy):
    """Moves activations off the device until backward needs them. Exact.

    From a CUDA device they go to pinned host memory, and from any other to files.

    Args:
        directory: A folder on the disk to use, also for a CUDA device. By default, a temporary one.
        blocks: Named as for `CheckpointBlocks`, to move only what is saved inside them. By default, all.
    """

    _nesting = Nesting.ACTIVATIONS
    directory: Directory = None
    blocks: tuple[BlockName, ...] = ()

    def __init__(self, directory: Directory = None, *, blocks: BlockName | Sequence[BlockName] = ()) -> None:
        check_directory(directory)
        path = None if directory is None else os.fspath(directory)  # So that its repr is code.
        object.__setattr__(self, "directory", path)
        object.__setattr__(self, "blocks", checked_names(self, blocks))

    def __repr__(self) -> str:
        given = [] if self.directory is None else [f"directory={self.directory!r}"]
        blocks = [f"blocks=[{', '.join(map(as_code, self.blocks))}]"] if self.blocks else []
        return f"{type(self).__name__}({', '.join([*given, *blocks])})"

    def hooks(self, context: Context) -> Hooks:
        check = PackingCheck(self, context, _ADVICE, of_blocks=bool(self.blocks))
        offloader = _Offloader(self.directory, context, check)
        # Each store is released with the last activation in it.
        hooks = InternalHooks(
            pack=offloader, around_forward=check.around_forward, on_exit=offloader.stores.clear
        )
        if not self.blocks:
            return hooks
        packer = BlockPacker(offloader, self, context.model, self.blocks)

        def on_exit() -> None:
            offloader.stores.clear()
            packer.graph_breaks.reset()

        return replace(hooks, pack=packer, wrap=packer.wrappers, on_exit=on_exit)


class _Offloader:
    """The packer that puts each activation into the store of its device."""

    moves = True

    def __init__(self, directory: Directory, context: Context, check: PackingCheck) -> None:
        self._model, self._check = context.model, check
        self._open = lambda device: open_store(device, directory, "OffloadActivations")
        self.stores = {context.device: self._open(context.device)}  # This refuses a bad folder before a step.

    def pack(self, tensor: Tensor, uses: Sequence[Use], keep: Keep, /) -> list[Restore]:
        size = size_in_bytes(tensor)
        self._check.seen += size
        # The device is looked up each time, since another library's loop may move the model.
        if size < _SMALLEST_BYTES or (tensor.is_cpu and device_of(self._model).type != "cpu"):
            self._check.kept += size
            return [keep(tensor)] * len(uses)
        if tensor.device not in self.stores:
            self.stores[tensor.device] = self._open(tensor.device)
        return [self.stores[tensor.device].put(tensor, uses[-1].order)] * len(uses)
