"""OffloadOptimizer and QuantizeOptimizer: keep optimizer state off the device, or in 8 bits."""

from dataclasses import dataclass, field

from lowmem.base.optimizers import members_of
from lowmem.chunked_update.known_optimizers import packs_own_state
from lowmem.chunked_update.update import update_part
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy
from lowmem.errors import ConfigError, ConflictError, explains_positions, require_share
from lowmem.storage.files import Directory, check_directory
from lowmem.storage.rounding import StochasticRounder
from lowmem.storage.store import open_store
from lowmem.strategies.savings_check import SavingsCheck


@explains_positions
@dataclass(frozen=True, repr=False)
class OffloadOptimizer(Strategy):
    """Keeps optimizer state off the device, and brings it back a few rows at a time. Exact.

    The state stays offloaded on exit.

    Args:
        directory: Keep it in files on this folder's disk. By default it is in pinned host memory for a
            CUDA device, and otherwise in temporary files.
        share: Offload at least this share of the state's bytes, and little more. The rest stays on the
            device, which saves the time to copy it.
    """

    _nesting = Nesting.OPTIMIZER_STATE
    directory: Directory = None
    share: float = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        check_directory(self.directory)
        object.__setattr__(self, "share", require_share(self.share, "state"))

    def hooks(self, context: Context) -> Hooks:
        store = open_store(context.device, self.directory, "OffloadOptimizer")
        return InternalHooks(
            update=update_part(
                self, context.optimizer, context.device, store=store, offloaded_share=self.share
            ),
            around_forward=SavingsCheck(self, context).of_optimizer_state(),
            on_exit=store.arena.close,
        )


@explains_positions
@dataclass(frozen=True, repr=False)
class QuantizeOptimizer(Strategy):
    """Keeps optimizer state in 8 bits, with a scale for each block: about 2 bytes a weight for Adam. Lossy.

    Each update is computed in full precision by your own optimizer. The state stays in 8 bits on exit.

    Args:
        bits: Only 8.
    """

    _nesting = Nesting.OPTIMIZER_STATE
    exact = False
    bits: int = 8

    def __post_init__(self) -> None:
        if self.bits != 8:
            raise ConfigError(
                f"bits is {self.bits!r}, but optimizer state is only quantized to 8. Leave it out, and add "
                "OffloadOptimizer() to save the rest."
            )

    def hooks(self, context: Context) -> Hooks:
        optimizer, rounder = context.optimizer, StochasticRounder(stream=1)
        update = update_part(self, optimizer, context.device, quantizer=rounder)
        for member in filter(packs_own_state, members_of(update.optimizer)):
            raise ConflictError(
                f"{self!r} cannot read the state of {type(member).__name__}, which may pack it already. "
                "Use a plain optimizer such as torch.optim.AdamW, or remove the strategy."
            )
        if optimizer is not None and any(group.get("centered") for group in optimizer.param_groups):
            raise ConflictError(
                f"{self!r} cannot round centered RMSprop's state, whose two averages nearly cancel and would "
                "give a negative variance. Use centered=False, or OffloadOptimizer()."
            )
        return Hooks(
            update=update,
            state=rounder,
            around_forward=SavingsCheck(self, context).of_optimizer_state(),
            excludes={"shard": "blocks of 8-bit state cannot be divided among processes"},
        )
