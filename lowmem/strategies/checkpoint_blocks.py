from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from lowmem.core.errors import ConfigError
from lowmem.core.strategy import Context, Hooks, Strategy, as_code
from lowmem.strategies.layout.names import Block, BlockName, check_block_name, find_blocks
from lowmem.strategies.layout.repeated import repeated_blocks
from lowmem.strategies.recompute.checkpointer import Checkpointer
from lowmem.strategies.recompute.scope import Segment


@dataclass(frozen=True, init=False, repr=False)
class CheckpointBlocks(Strategy):
    """Keeps only each block's inputs, and recomputes the block in backward. Exact.

    A block is a module, a module class, a name or glob (`"layer1.*"`), a method's name (`"encode"`),
    or a run of siblings (`"conv1..maxpool"`). With none given, the model's repeated blocks are used.
    """

    blocks: tuple[BlockName, ...]

    def __init__(self, *blocks: BlockName | list[Any] | tuple[Any, ...]) -> None:
        names = [name for given in blocks for name in (given if isinstance(given, list | tuple) else [given])]
        if blocks and not names:
            raise ConfigError(
                "CheckpointBlocks got an empty list, so it would save nothing. "
                "Name some blocks, or write CheckpointBlocks() to have them found."
            )
        for name in names:
            check_block_name(name)
        object.__setattr__(self, "blocks", tuple(names))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(as_code, self.blocks))})"

    def hooks(self, context: Context) -> Hooks:
        blocks = self._find(context.model)
        checkpointer = Checkpointer(self, context, with_glue=any(len(block.modules) > 1 for block in blocks))
        segments: dict[tuple[nn.Module, str], list[Segment]] = {}
        for block in blocks:
            members = tuple((module, block.method) for module in block.modules)
            # A shared activation may be called outside the run too, and must not start it there.
            weighted = [member for member in members if next(member[0].parameters(), None) is not None]
            segment = Segment(members, frozenset([members[0], *weighted]))
            for member in dict.fromkeys(members):
                segments.setdefault(member, []).append(segment)
        return Hooks(
            around_forward=checkpointer.around_forward,
            recompute={
                member: partial(checkpointer.run, of_member, member, member[0])
                for member, of_member in segments.items()
            },
        )

    def _find(self, model: nn.Module) -> list[Block]:
        named = [block for name in self.blocks for block in find_blocks(model, name)]
        blocks = [block for block in (named if self.blocks else repeated_blocks(model)) if block.modules]
        if not blocks:
            children = [name for name, _ in model.named_children()][:8]
            raise ConfigError(
                f"{self!r} found no blocks in {type(model).__name__}, whose children are {children}. "
                "Name the modules or methods to recompute, or use CheckpointSequential()."
            )
        return list(dict.fromkeys(blocks))
