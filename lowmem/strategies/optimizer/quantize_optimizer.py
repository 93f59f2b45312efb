from dataclasses import dataclass

from lowmem.chunked_update.optimizer_traits import moments
from lowmem.core.strategy import Context, Hooks, Nesting, Strategy
from lowmem.errors import ConfigError, ConflictError
from lowmem.storage.rounding import StochasticRounder
from lowmem.strategies.optimizer.checks import require_subsets, update_part
from lowmem.strategies.savings_check import SavingsCheck


@dataclass(frozen=True, repr=False)
class QuantizeOptimizer(Strategy):
    """Keeps optimizer state in 8 bits, with a scale for each block: about 2 bytes a weight for Adam. Lossy.

    Each update is computed in full precision by your own optimizer. The state stays in 8 bits on exit.

    Args:
        bits: Only 8.
    """

    _nesting = Nesting.OPTIMIZER_STATE
    bits: int = 8

    def __post_init__(self) -> None:
        if self.bits != 8:
            raise ConfigError(
                f"bits is {self.bits!r}, but optimizer state is only quantized to 8. Leave it out, and add "
                "OffloadOptimizer() to save the rest."
            )

    @property
    def exact(self) -> bool:
        return False

    def hooks(self, context: Context) -> Hooks:
        require_subsets(self, context)
        optimizer, rounder = context.optimizer, StochasticRounder(stream=1)
        known = None if optimizer is None else moments(optimizer)
        if optimizer is not None and known is None:
            raise ConflictError(
                f"{self!r} cannot read the state of {type(optimizer).__name__}, which may pack it already. "
                "Use a plain optimizer such as torch.optim.AdamW, or remove the strategy."
            )
        if optimizer is not None and any(group.get("centered") for group in optimizer.param_groups):
            raise ConflictError(
                f"{self!r} cannot round centered RMSprop's state, whose two averages nearly cancel and would "
                "give a negative variance. Use centered=False, or OffloadOptimizer()."
            )
        return Hooks(
            update=update_part(self, context, quantizer=rounder),
            state=rounder,
            around_forward=SavingsCheck(self, context).of_optimizer_state(known),
            excludes={"shard": "blocks of 8-bit state cannot be divided among processes"},
        )
