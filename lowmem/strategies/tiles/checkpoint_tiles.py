from dataclasses import dataclass
from typing import Any

from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy, as_code
from lowmem.errors import ConfigError, require_count
from lowmem.model.blocks import BlockName, block_names, find_blocks, require_blocks
from lowmem.strategies.checkpoint.checkpointer import CUT_BY_OWN_BATCH, Checkpointer
from lowmem.strategies.tiles.automatic import AutomaticBlocks
from lowmem.strategies.tiles.named import NamedBlocks
from lowmem.strategies.tiles.tiler import Tiler


@dataclass(frozen=True, init=False, repr=False)
class CheckpointTiles(Strategy):
    """Runs blocks on a few samples at a time, and hands on the whole batch's output. Exact.

    BatchNorm gets the whole batch's statistics, and the loss sees all samples at once. Dropout draws
    other masks than the plain loop, from the same distribution.

    Args:
        blocks: Named as for `CheckpointBlocks`. With none given, the blocks that set the peak are tiled,
            and the rest of the model is checkpointed.
        tile_size: The most samples in a tile. By default, each block gets a size of its own.
        effort: With no blocks named, the share of what tiles could save beyond checkpoints to aim for.
            Less tiles fewer blocks, and is faster.
    """

    _nesting = Nesting.TILES
    blocks: tuple[BlockName, ...]
    tile_size: int | None
    effort: float

    def __init__(
        self,
        *blocks: BlockName | list[Any] | tuple[Any, ...],
        tile_size: int | None = None,
        effort: float = 1.0,
    ) -> None:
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
        return f"{type(self).__name__}({', '.join([*map(as_code, self.blocks), *size, *effort])})"

    def hooks(self, context: Context) -> Hooks:
        model = context.model
        if not self.blocks:
            tiler = Tiler(Checkpointer(self, context), self.tile_size)
            return InternalHooks(
                around_forward=tiler.around_forward,
                on_exit=tiler.graph_breaks.mend,
                recompute=AutomaticBlocks(tiler, context, self.effort).wrappers(),
                excludes=CUT_BY_OWN_BATCH,
            )
        blocks = require_blocks(
            self, model, [block for name in self.blocks for block in find_blocks(model, name)]
        )
        has_runs = any(len(block.modules) > 1 for block in blocks)
        tiler = Tiler(Checkpointer(self, context, with_glue=has_runs), self.tile_size)
        return InternalHooks(
            around_forward=tiler.around_forward,
            on_exit=tiler.graph_breaks.mend,
            recompute=NamedBlocks(self, tiler, model, blocks).wrappers(),
            excludes=CUT_BY_OWN_BATCH,
        )
