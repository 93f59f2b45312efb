"""Limits a packer to the activations that are saved inside some blocks of the model."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage, nn

from lowmem._torch.autograd import active_pack_hook, in_backward, in_custom_function
from lowmem._torch.compiling import COMPILED_CALL, is_compiled_in_place
from lowmem._torch.modes import DisableTorchFunction
from lowmem.base import graph
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import storage_of
from lowmem.model.blocks import Block, BlockName, block_names, require_blocks
from lowmem.model.compiling import GraphBreaks, stops_compiling
from lowmem.model.patching import Wrapper
from lowmem.saved_tensors.pack_chain import is_a_chains
from lowmem.saved_tensors.packing import Keep, Packer, Restore, SelectivePacker, Use

_TO_STAY_COMPILED = "To have both, call block.compile() on each named block, and compile nothing around them."


def checked_names(strategy: object, blocks: Any) -> tuple[BlockName, ...]:
    """A strategy's `blocks` argument, which may be one name or several, as a tuple."""
    is_empty = isinstance(blocks, list | tuple) and not blocks
    return () if is_empty else block_names(type(strategy).__name__, (blocks,))


class BlockPacker(SelectivePacker):
    """Hands `packer` only what the named blocks save. Its `wrappers` tell it when they run."""

    def __init__(
        self, packer: Packer, strategy: object, model: nn.Module, names: tuple[BlockName, ...]
    ) -> None:
        self._packer = packer
        self.graph_breaks = GraphBreaks(strategy, model, _TO_STAY_COMPILED)
        self._taken: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._calls = 0  # How many calls that belong to a block are running.
        self._awaited: dict[Block, Sequence[nn.Module]] = {}  # What is left of each run that has begun.
        holding: dict[tuple[nn.Module, str], list[Block]] = {}
        for block in require_blocks(strategy, model, names):
            for module in dict.fromkeys(block.modules):
                is_compiled = block.method == "forward" and is_compiled_in_place(module)
                holding.setdefault((module, COMPILED_CALL if is_compiled else block.method), []).append(block)
        self.wrappers: dict[tuple[nn.Module, str], Wrapper] = {
            target: partial(self._run, target[0], blocks) for target, blocks in holding.items()
        }

    @property
    def moves(self) -> bool:
        return self._packer.moves

    def pack(self, tensor: Tensor, uses: Sequence[Use], keep: Keep, /) -> Sequence[Restore]:
        restores = self._packer.pack(tensor, uses, keep)
        shared = {restore: partial(_restore_as_taken, restore, self._taken) for restore in restores}
        return [shared[restore] for restore in restores]

    def note_saved(self, storage: UntypedStorage) -> None:
        if self._calls or self._awaited:
            self._taken.add(storage)

    def takes(self, storage: UntypedStorage) -> bool:
        return storage in self._taken

    def begin_forward(self) -> None:
        self._awaited.clear()

    @stops_compiling
    def _run(
        self, module: nn.Module, blocks: list[Block], call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        hook = active_pack_hook()
        is_recomputed = hook is not None and (not is_a_chains(hook) or in_custom_function())
        if hook is None or (is_recomputed and in_backward()):
            return call(*args, **kwargs)
        blocks = [block for block in blocks if self._enter(block, module)]
        if not blocks:
            return call(*args, **kwargs)
        if is_recomputed:
            # A checkpoint saves the inputs just before this call, and tiles save them just after it.
            with DisableTorchFunction():
                self._taken.update(_storages_behind(args, kwargs))
        self._calls += 1
        try:
            return call(*args, **kwargs)
        except BaseException:
            for block in blocks:
                self._awaited.pop(block, None)
            raise
        finally:
            self._calls -= 1

    def _enter(self, block: Block, module: nn.Module) -> bool:
        """Whether this call of a member belongs to the block. A run stays open until its last member's."""
        members = self._awaited.get(block, ())
        if module not in members:
            # A shared activation may be called outside the run too, and must not start it there.
            if module is not block.modules[0] and next(module.parameters(), None) is None:
                return bool(members)
            members = block.modules
        self._awaited[block] = members[members.index(module) + 1 :]
        if not self._awaited[block]:
            del self._awaited[block]
        return True


def _restore_as_taken(restore: Restore, taken: "weakref.WeakSet[UntypedStorage]") -> Tensor:
    """A backward with create_graph=True saves what it reads, and would keep a copy for each such backward."""
    tensor = restore()
    taken.add(tensor.untyped_storage())
    return tensor


def _storages_behind(args: Any, kwargs: Any) -> Iterator[UntypedStorage]:
    """A tile is a view of the input that is saved, or a copy of such a view if the block writes to it."""
    for tensor in tensors_in((args, kwargs)):
        is_copy = tensor.grad_fn is not None and graph.kind(tensor.grad_fn) == "Clone"
        sources = graph.inputs(tensor.grad_fn) if is_copy else []
        for each in (tensor, *(node.variable for node in sources if hasattr(node, "variable"))):
            if (storage := storage_of(each)) is not None:
                yield storage
