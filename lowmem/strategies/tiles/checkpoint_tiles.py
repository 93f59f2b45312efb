"""CheckpointTiles, and how it routes calls to tiles: those that it chooses, or those that the user names."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import nn

from lowmem._torch.modules import NormWithStatistics
from lowmem.base.findings import NoSaving, warn
from lowmem.base.samples import count_rows
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy, as_code
from lowmem.errors import BlockRefused, ConfigError, require_count
from lowmem.model.blocks import (
    Block,
    BlockName,
    block_names,
    flat_runs,
    has_forward,
    require_blocks,
)
from lowmem.model.chain import CallKey
from lowmem.model.compiling import stops_compiling
from lowmem.model.patching import Wrapper
from lowmem.model.replay.snapshot import has_lazy_parameters
from lowmem.model.trace import Call
from lowmem.strategies.checkpoint.checkpointer import Checkpointer
from lowmem.strategies.checkpoint.cuts import Treatment
from lowmem.strategies.checkpoint.router import Route, Router, Routing, call_plainly, routes_for
from lowmem.strategies.checkpoint.scope import (
    Member,
    current_scope,
    in_tile,
    segments_by_member,
)
from lowmem.strategies.tiles.choice import TileChoice
from lowmem.strategies.tiles.program import Untileable
from lowmem.strategies.tiles.rehearsal import rehearse, rehearse_on_shapes
from lowmem.strategies.tiles.sandbox import has_inner_hooks
from lowmem.strategies.tiles.tileability import MOST_TILES
from lowmem.strategies.tiles.tiler import Tiler, computed


@dataclass(frozen=True, init=False, repr=False)
class CheckpointTiles(Strategy):
    """Runs blocks on a part of their input at a time, and hands on the whole output. Exact.

    A part is a few samples, or a slab of positions, pixels or voxels. Norms get the statistics of the
    whole, and so does the loss. Dropout draws other masks than the plain loop, from the same distribution.

    Args:
        blocks: Named as for `CheckpointBlocks`. With none given, the blocks that set the peak are tiled,
            and the rest of the model is checkpointed.
        dim: The dimension of a block's first input to cut. By default the samples, or else, where there
            are fewer than four, the longest dimension that can be cut.
        tile_size: The most samples in a tile, or positions along `dim`. By default, each block gets a size
            of its own.
        effort: With no blocks named, the share of what tiles could save beyond checkpoints to aim for.
            Less tiles fewer blocks, and is faster.
    """

    _nesting = Nesting.TILES
    blocks: tuple[BlockName, ...]
    tile_size: int | None
    effort: float
    dim: int | None = None

    def __init__(
        self,
        *blocks: BlockName | list[Any] | tuple[Any, ...],
        tile_size: int | None = None,
        effort: float = 1.0,
        dim: int | None = None,
    ) -> None:
        if dim is not None and (isinstance(dim, bool) or not isinstance(dim, Integral)):
            raise ConfigError(
                f"dim is {dim!r}. Give the number of one dimension, such as 2 for an image's rows."
            )
        object.__setattr__(self, "dim", None if dim is None else int(dim))
        require_count("tile_size", tile_size)
        if isinstance(effort, bool) or not isinstance(effort, int | float) or not 0 < effort <= 1:
            raise ConfigError(f"effort is {effort!r}, but it is a share. Give a number above 0 and up to 1.")
        if blocks and effort != 1:
            raise ConfigError(
                "effort guides the choice of blocks, but you have named them. Give one or the other."
            )
        object.__setattr__(self, "effort", float(effort))
        object.__setattr__(self, "blocks", block_names(type(self).__name__, blocks))
        object.__setattr__(self, "tile_size", None if tile_size is None else int(tile_size))

    def __repr__(self) -> str:
        size = [] if self.tile_size is None else [f"tile_size={self.tile_size}"]
        effort = [] if self.effort == 1 else [f"effort={self.effort}"]
        dim = [] if self.dim is None else [f"dim={self.dim}"]
        return f"{type(self).__name__}({', '.join([*map(as_code, self.blocks), *dim, *size, *effort])})"

    def hooks(self, context: Context) -> Hooks:
        model = context.model
        blocks = require_blocks(self, model, self.blocks) if self.blocks else []
        has_runs = any(len(block.modules) > 1 for block in blocks)
        tiler = Tiler(Checkpointer(self, context, with_glue=has_runs), self.tile_size, self.dim)
        wrappers: dict[Any, Wrapper]
        if blocks:
            named = _NamedBlocks(self, tiler, model, blocks)
            wrappers = {member: partial(named.call, member) for member in named.segments}
        else:
            router = _TileRouter(tiler, model, self.effort)
            wrappers = {each: partial(router.call, each) for each in model.modules() if has_forward(each)}
        return InternalHooks(
            around_forward=tiler.around_forward,
            on_exit=tiler.graph_breaks.reset,
            recompute=wrappers,
            runs=[block.modules for block in blocks or flat_runs(model)],
        )


class _Kind(NamedTuple):
    """What the routes of a call depend on."""

    has_graph: bool
    in_slabs: bool


class _TileRouter(Router):
    """The router that traces a few samples, and sends each call to tiles, to a checkpoint or to neither."""

    def __init__(self, tiler: Tiler, model: nn.Module, effort: float) -> None:
        super().__init__(tiler.checkpointer, model)
        self._tiler, self._effort = tiler, effort

    @stops_compiling
    def call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Inside a block that cannot be cut into slabs, such as one with attention, its parts may be."""
        scope = current_scope()
        is_inside = scope is not None and scope.in_frame and not (scope.in_tile or scope.rehearsal)
        if is_inside and _has_inner_activations(module) and self._tiler.cuts_slabs((args, kwargs)):
            return self._tile_in_checkpoint(module, forward, 0, *args, **kwargs)
        return super().call(module, forward, *args, **kwargs)

    def _acts_on(self, args: Any, kwargs: Any) -> bool:
        if self._running is not None:  # A part of a training forward that makes no graph was not traced.
            return torch.is_grad_enabled() == self._running.kind.has_graph
        return torch.is_grad_enabled() or self._tiler.cuts_slabs((args, kwargs))

    def _kind_of(self, args: Any, kwargs: Any) -> Hashable:
        return _Kind(torch.is_grad_enabled(), self._tiler.cuts_slabs((args, kwargs)))

    def _call_outermost(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._tiler.finishing(super()._call_outermost, module, forward, args, kwargs)

    def _trace(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Call | None:
        if self._tiler.cuts_slabs((args, kwargs)):
            return rehearse_on_shapes(module, forward, args, kwargs)
        return rehearse(module, forward, args, kwargs, count_rows((args, kwargs)))

    def _choose(self, routing: Routing) -> dict[CallKey, Route]:
        if routing.root is None:
            return {}
        in_slabs = routing.kind.in_slabs
        sizes = (MOST_TILES, None) if in_slabs else (routing.samples, self._tiler.tile_size)
        choice = TileChoice(routing.root, self._blocks, routing.untileable, *sizes, in_slabs=in_slabs)
        gradients = sum(layer.gradient_bytes for layer in choice.layers)
        fixed = self._checkpointer.check.fixed_bytes() - gradients + routing.input_bytes
        return routes_for(choice.layers, choice.choose(fixed, self._effort)) if choice.layers else {}

    def _follow(
        self, routing: Routing, key: CallKey, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        tiler, module, route = self._tiler, key[0], routing.routes.get(key)
        if route is None:
            if not isinstance(module, NormWithStatistics):
                return forward(*args, **kwargs)
            # In an open checkpoint, a BatchNorm call that was not traced would update its statistics twice.
            tiler.finish()
            return call_plainly(forward, args, kwargs)
        if route.treatment is not Treatment.TILED or key == route.segment.members[0]:
            tiler.finish()
            args, kwargs = computed((args, kwargs))
        splits = not tiler.fits_one_tile(args, kwargs)
        splits = splits and (
            torch.is_grad_enabled() or tiler.cuts_slabs((args, kwargs)) or tiler.carries_on(args, kwargs)
        )
        if splits and route.treatment is Treatment.TILED:
            last = key == route.segment.members[-1] and not route.takes_glue
            try:
                return tiler.call(
                    module, forward, args, kwargs, last=last, spare_bytes=route.spare_bytes, must_save=True
                )
            except Untileable:
                routing.untileable |= self._with_similar_blocks(module)
                routing.routes = self._choose(routing)
            return self._follow(routing, key, forward, args, kwargs)
        if splits and route.treatment is Treatment.NESTED:
            forward = partial(self._tile_in_checkpoint, module, forward, route.spare_bytes)
        args, kwargs = computed((args, kwargs))
        if not torch.is_grad_enabled():
            return call_plainly(forward, args, kwargs)
        return super()._follow(routing, key, forward, args, kwargs)

    def _checkpoint_block(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return call_plainly(forward, args, kwargs)
        return super()._checkpoint_block(block, forward, args, kwargs)

    def _tile_in_checkpoint(
        self, module: nn.Module, forward: Callable[..., Any], spare_bytes: int, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The checkpoint's recomputation must go the same way, so a refusal here changes no route."""
        with suppress(Untileable):
            return self._tiler.call(
                module, forward, args, kwargs, last=True, spare_bytes=spare_bytes, must_save=True
            )
        return forward(*args, **kwargs)

    def _with_similar_blocks(self, module: nn.Module) -> set[nn.Module]:
        """Repeated blocks of one class would fail alike, each at the cost of a new choice."""
        if module not in self._blocks or isinstance(module, nn.Sequential) or has_inner_hooks(module):
            return {module}
        return {block for block in self._blocks if type(block) is type(module)}


def _has_inner_activations(module: nn.Module) -> bool:
    """One of torch's own layers is one operator, so slabs would only repeat its work."""
    return next(module.children(), None) is not None or not type(module).__module__.startswith("torch.")


class _NamedBlocks:
    """Tiles the blocks that the user names, and refuses those that cannot be tiled."""

    def __init__(self, strategy: Strategy, tiler: Tiler, model: nn.Module, blocks: list[Block]) -> None:
        self._strategy, self._tiler, self._model = strategy, tiler, model
        self.graph_breaks = tiler.graph_breaks
        self.segments = segments_by_member(blocks)
        self._awaited: list[Any] = []
        self._judged = False

    @stops_compiling
    def call(self, member: Member, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The wrapper of each named module's method."""
        tiler, module, segments = self._tiler, member[0], self.segments[member]
        if in_tile() or (tiler.checkpointer.is_lazy and has_lazy_parameters(module)):
            return forward(*args, **kwargs)
        carries_on = member in self._awaited and tiler.carries_on(args, kwargs)
        if not (carries_on or torch.is_grad_enabled() or tiler.cuts_slabs((args, kwargs))):
            return forward(*args, **kwargs)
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
        del self._awaited[: self._awaited.index(member) + 1]
        try:
            output = tiler.call(module, forward, args, kwargs, last=not self._awaited)
        except Untileable as reason:
            args, kwargs = computed((args, kwargs))
            # The last batch of an epoch may have one sample, and that must not end the run.
            if tiler.dim is not None or (count_rows((args, kwargs)) > 1 and torch.is_grad_enabled()):
                raise self._refusal(member, reason) from reason.__cause__
            self._note_one_tile(f" Its one sample cannot be cut either, since {reason}.")
            return tiler.checkpointer.run(segments, member, module, forward, *args, **kwargs)
        self._judged |= torch.is_grad_enabled()
        return output

    def _refusal(self, member: Member, reason: Untileable) -> BlockRefused:
        whole, alike = ("input", "are local") if self._tiler.dim else ("batch", "treat each sample alone")
        return BlockRefused(
            f"{self._strategy!r} cannot tile {self._name_of(member)}: {reason}. Tiles would not compute "
            f"what the whole {whole} does. Name the blocks inside or around it that {alike}, use "
            "CheckpointBlocks() for this one, or let CheckpointTiles() choose.",
            member[0],
        )

    def _note_one_tile(self, more: str = "") -> None:
        if not self._judged and torch.is_grad_enabled():
            self._judged = True
            warn(
                NoSaving(
                    self._strategy,
                    "the first dimension of a block's input fits in one tile, so the block is only "
                    "checkpointed. Set tile_size below the batch size, and put the samples first, or give "
                    f"dim to cut inside each sample.{more}",
                )
            )

    def _name_of(self, member: Member) -> str:
        module, method = member
        path = next((name for name, each in self._model.named_modules() if each is module), "")
        name = ".".join(part for part in (path, method) if part and part != "forward")
        return f"{name!r} ({type(module).__name__})" if name else "the whole model"
