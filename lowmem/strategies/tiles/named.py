"""Tiles the blocks that the user names, and refuses those that cannot be."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lowmem.base.findings import NoSaving, warn
from lowmem.core.strategy import Strategy
from lowmem.errors import ConfigError
from lowmem.model.blocks import Block
from lowmem.model.compiling import stops_compiling
from lowmem.model.patching import Wrapper
from lowmem.model.snapshot import has_lazy_parameters
from lowmem.strategies.checkpoint.scope import Member, in_tile, segments_by_member
from lowmem.strategies.tiles.deferred import computed
from lowmem.strategies.tiles.program import Untileable
from lowmem.strategies.tiles.tiler import Tiler


class NamedBlocks:
    def __init__(self, strategy: Strategy, tiler: Tiler, model: nn.Module, blocks: list[Block]) -> None:
        self._strategy, self._tiler, self._model = strategy, tiler, model
        self.graph_breaks = tiler.graph_breaks
        self._segments = segments_by_member(blocks)
        self._awaited: list[Any] = []
        self._judged = False

    def wrappers(self) -> dict[Member, Wrapper]:
        return {member: partial(self._call, member) for member in self._segments}

    @stops_compiling
    def _call(self, member: Member, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tiler, module, segments = self._tiler, member[0], self._segments[member]
        if (
            in_tile()
            or not torch.is_grad_enabled()
            or (tiler.checkpointer.is_lazy and has_lazy_parameters(module))
        ):
            return forward(*args, **kwargs)
        carries_on = member in self._awaited and tiler.carries_on(args, kwargs)
        if not carries_on:
            tiler.finish()
            args, kwargs = computed((args, kwargs))
            if tiler.fits_one_tile(args, kwargs):
                self._note_one_tile()
                return tiler.checkpointer.run(segments, member, module, forward, *args, **kwargs)
            segment = next((segment for segment in segments if member in segment.starts), None)
            if segment is None:
                return forward(*args, **kwargs)
            self._awaited = list(segment.members[segment.members.index(member) :])
        self._judged = True
        del self._awaited[: self._awaited.index(member) + 1]
        try:
            return tiler.call(module, forward, args, kwargs, last=not self._awaited)
        except Untileable as reason:
            raise ConfigError(
                f"{self._strategy!r} cannot tile {self._name_of(member)}: {reason}. Tiles would not compute "
                "what the whole batch does. Name the blocks inside or around it that treat each sample "
                "alone, use CheckpointBlocks() for this one, or let CheckpointTiles() choose."
            ) from reason.__cause__

    def _note_one_tile(self) -> None:
        if not self._judged:
            self._judged = True
            warn(
                NoSaving(
                    self._strategy,
                    "the first dimension of a block's input fits in one tile, so the block is only "
                    "checkpointed. Set tile_size below the batch size, and put the samples first.",
                )
            )

    def _name_of(self, member: Member) -> str:
        module, method = member
        path = next((name for name, each in self._model.named_modules() if each is module), "")
        name = ".".join(part for part in (path, method) if part and part != "forward")
        return f"{name!r} ({type(module).__name__})" if name else "the whole model"
