from dataclasses import dataclass
from functools import partial

from torch import nn

from lowmem.base.findings import WarnOnce
from lowmem.chunked_update.chunked_step import piece_limit
from lowmem.chunked_update.row_linear import large_layers
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy
from lowmem.errors import ConflictError
from lowmem.strategies.optimizer.checks import require_subsets, update_part
from lowmem.strategies.optimizer.sweep import BackwardSweep
from lowmem.strategies.savings_check import SavingsCheck

_NO_ACCUMULATION = (
    "accumulating must keep whole gradients, which it frees. To run a few samples at a time within one "
    "backward, use CheckpointTiles()"
)


@dataclass(frozen=True, repr=False)
class StepInBackward(Strategy):
    """Updates each weight as soon as its gradient is complete, and frees that gradient. Exact.

    A large Linear's weight gradient is never formed whole. With `max_grad_norm` or fp16, backward runs
    twice: the first pass only measures the gradients.
    """

    _nesting = Nesting.WEIGHTS

    def hooks(self, context: Context) -> Hooks:
        if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in context.model.modules()):
            raise ConflictError(
                f"{self!r} would update before DistributedDataParallel has summed the gradients, so the "
                "processes would drift apart. Give the bare model to Trainer, which sums each one first."
            )
        require_subsets(self, context)
        return InternalHooks(
            update=update_part(self, context, make_sweep=partial(BackwardSweep, self, WarnOnce())),
            row_layers=_large_layers(context),
            around_forward=SavingsCheck(self, context).of_weight_copies("gradients"),
            excludes={
                "split": _NO_ACCUMULATION,
                "batches_per_update": _NO_ACCUMULATION,
                "shard": "sharded gradients are only complete after backward, and are divided already",
            },
        )


def _large_layers(context: Context) -> list[nn.Linear]:
    if context.optimizer is None:
        return []
    return large_layers(context.model, piece_limit(context.optimizer, context.device))
