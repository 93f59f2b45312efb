"""CheckpointBlocks: recomputes the blocks that the user names, or those that the model repeats."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from lowmem._torch.compiling import COMPILED_CALL, can_pin_graphs, is_compiled_in_place
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy, as_code
from lowmem.errors import ConfigError
from lowmem.model.blocks import BlockName, block_names, require_blocks
from lowmem.strategies.checkpoint.checkpointer import Checkpointer
from lowmem.strategies.checkpoint.kept_results import KEPT_KINDS, Keep
from lowmem.strategies.checkpoint.scope import segments_by_member


@dataclass(frozen=True, init=False, repr=False)
class CheckpointBlocks(Strategy):
    """Keeps only each block's inputs, and recomputes the block in backward. Exact.

    A block is a module, a module class, a name or glob (`"layer1.*"`), a method's name (`"encode"`),
    or a run of siblings (`"conv1..maxpool"`). With none given, the model's repeated blocks are used.

    Args:
        keep: Keep the results of "attention" too, or those of attention and of all matrix "products" and
            convolutions. Backward then recomputes only the cheaper operations between them.
    """

    _nesting = Nesting.CHECKPOINTS
    blocks: tuple[BlockName, ...]
    keep: Keep | None

    def __init__(self, *blocks: BlockName | list[Any] | tuple[Any, ...], keep: Keep | None = None) -> None:
        if keep not in (None, *KEPT_KINDS):
            raise ConfigError(
                f"keep is {keep!r}, which names no kind of operation. Pass 'attention' or 'products', or "
                "leave it out to recompute everything."
            )
        object.__setattr__(self, "blocks", block_names(type(self).__name__, blocks))
        object.__setattr__(self, "keep", keep)

    def __repr__(self) -> str:
        arguments = [*map(as_code, self.blocks), *[f"keep={self.keep!r}"] * bool(self.keep)]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def hooks(self, context: Context) -> Hooks:
        blocks = require_blocks(self, context.model, self.blocks)
        has_runs = any(len(block.modules) > 1 for block in blocks)
        checkpointer = Checkpointer(self, context, with_glue=has_runs, keep=self.keep)
        if can_pin_graphs():
            checkpointer.keep_compiled(blocks)
        return InternalHooks(
            around_forward=checkpointer.around_forward,
            on_exit=checkpointer.graph_breaks.reset,
            runs=[block.modules for block in blocks],
            recompute={
                _outside_compiled_code(*member): partial(checkpointer.run, of_member, member, member[0])
                for member, of_member in segments_by_member(blocks).items()
            },
        )


def _outside_compiled_code(module: nn.Module, method: str) -> tuple[nn.Module, str]:
    """A checkpoint around a compiled call leaves it compiled, and one around the forward inside would not."""
    return module, COMPILED_CALL if method == "forward" and is_compiled_in_place(module) else method
