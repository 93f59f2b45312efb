"""The plans that a run does not have to calculate: those that it was saved with, and its example batch's."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from lowmem.base.nested import tensors_in
from lowmem.base.samples import count_samples
from lowmem.core.options import OFFERS
from lowmem.core.strategy import Strategy
from lowmem.model.blocks import repeated_blocks
from lowmem.step.gradient_sync import NO_BATCH
from lowmem.strategies.accumulation import GradientAccumulation
from lowmem.strategies.activations.compress_activations import CompressActivations
from lowmem.strategies.activations.offload_activations import OffloadActivations
from lowmem.strategies.checkpoint.checkpoint_blocks import CheckpointBlocks
from lowmem.strategies.checkpoint.checkpoint_sequential import CheckpointSequential
from lowmem.strategies.logits.chunked_loss import ChunkedLoss
from lowmem.strategies.optimizer.state import OffloadOptimizer
from lowmem.strategies.optimizer.step_in_backward import StepInBackward
from lowmem.strategies.tiles.checkpoint_tiles import CheckpointTiles
from lowmem.training.saving.format import SavedChoice, SavedPlan, SavedStrategy


class BatchSize(NamedTuple):
    """How large a batch is, in the ways that memory grows with."""

    samples: int
    elements: int
    largest_tensor: int
    longest_side: int
    sides: tuple[int, ...] = ()  # These are each tensor's, unless the batch is a list of samples.

    @classmethod
    def of(cls, batch: Any) -> "BatchSize":
        tensors = [] if batch is NO_BATCH else list(tensors_in(batch))
        samples, sizes = count_samples(batch) if tensors else 0, [tensor.numel() for tensor in tensors]
        sides = [side for tensor in tensors if not tensor.is_nested for side in tensor.shape[1:]]
        stacked = [each for each in tensors if not each.is_nested and each.shape[:1] == (samples,)]
        each_side = tuple(side for tensor in stacked for side in tensor.shape[1:])
        return cls(samples, sum(sizes), max(sizes, default=0), max(sides, default=0), each_side)

    def growth_to(self, other: "BatchSize") -> float:
        pairs = list(zip(self[:-1], other[:-1], strict=True))
        if len(self.sides) == len(other.sides):
            pairs += zip(self.sides, other.sides, strict=True)
        return max(theirs / max(1, ours) for ours, theirs in pairs)


class KnownPlan(NamedTuple):
    """A plan, with the size of each process's batch that it was made for.

    Attributes:
        is_measured: Whether a real step confirmed it. It then also serves every smaller batch.
    """

    sizes: list[BatchSize]
    strategies: tuple[Strategy, ...]
    peak: int
    slowdown: float
    is_measured: bool

    def serves(self, sizes: list[BatchSize], limit: int | None) -> bool:
        if not self.is_measured:
            return sizes == self.sizes
        growth = max(min(each.growth_to(size) for each in self.sizes) for size in sizes)
        # Attention grows with the square of a side, and nothing usual grows faster.
        return growth <= 1 or (limit is not None and self.peak * growth**2 <= limit)

    def saved(self) -> SavedPlan:
        plan = [*map(saved_strategy, self.strategies)], self.is_measured
        return [size[:] for size in self.sizes], plan, self.peak, self.slowdown

    @classmethod
    def loaded(cls, saved: SavedPlan, model: nn.Module) -> "KnownPlan | None":
        """None if it has a strategy that this process does not know."""
        sizes, plan, peak, slowdown = saved
        strategies: tuple[Strategy, ...] | None
        if isinstance(plan, dict):
            strategies, is_measured = _of_release_0_1(plan, model), True
        else:
            strategies, is_measured = loaded_strategies(plan[0]), plan[1]
        if strategies is None:
            return None
        return cls([BatchSize(*size) for size in sizes], strategies, peak, slowdown, is_measured)


def saved_strategy(strategy: Any) -> SavedStrategy:
    fields = dataclasses.fields(strategy) if dataclasses.is_dataclass(strategy) else ()
    return type(strategy).__name__, {each.name: getattr(strategy, each.name) for each in fields}


def loaded_strategies(saved: Sequence[SavedStrategy]) -> tuple[Strategy, ...] | None:
    kinds = {offer.kind.__name__: offer.kind for offer in OFFERS} | {
        "CheckpointSequential": CheckpointSequential
    }
    if any(name not in kinds for name, _ in saved):
        return None
    strategies = tuple(object.__new__(kinds[name]) for name, _ in saved)
    for strategy, (_, fields) in zip(strategies, saved, strict=True):
        vars(strategy).update(fields)  # Their constructors take the same values in several forms.
    return strategies


def _of_release_0_1(saved: SavedChoice, model: nn.Module) -> tuple[Strategy, ...]:
    """A Trainer's plans were always exact, so the fields for rounding are never set."""
    names = {module: name for name, module in model.named_modules()}
    members = [[names[module] for module in block.modules] for block in repeated_blocks(model)]
    blocks = [each[0] + (f"..{each[-1].rpartition('.')[2]}" if each[1:] else "") for each in members]
    recomputing = {
        "blocks": CheckpointBlocks(*blocks[: saved["blocks"]]),
        "sequential": CheckpointSequential(),
        "tiles": CheckpointTiles(effort=saved["effort"]),
    }
    chosen = [
        GradientAccumulation(micro_batch_size=saved["piece"]) if saved["piece"] else None,
        recomputing.get(saved["recompute"]),
        ChunkedLoss() if saved["chunk"] else None,
        {"compress": CompressActivations(), "offload": OffloadActivations()}.get(saved["pack"]),
        StepInBackward() if saved["in_backward"] else None,
        OffloadOptimizer() if saved["state"] else None,
    ]
    return tuple(each for each in chosen if each is not None)
