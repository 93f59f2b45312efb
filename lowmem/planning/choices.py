"""The choices that the planner has, and the strategies that each one stands for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from torch import nn

from lowmem.base.devices import fast_low_precision
from lowmem.base.samples import count_samples
from lowmem.core.strategy import Strategy
from lowmem.errors import LowmemError
from lowmem.model.blocks import repeated_blocks
from lowmem.strategies.accumulation import GradientAccumulation
from lowmem.strategies.activations.compress_activations import CompressActivations
from lowmem.strategies.activations.offload_activations import OffloadActivations
from lowmem.strategies.checkpoint.checkpoint_blocks import CheckpointBlocks
from lowmem.strategies.checkpoint.checkpoint_sequential import CheckpointSequential
from lowmem.strategies.logits.chunked_loss import ChunkedLoss
from lowmem.strategies.optimizer.state import OffloadOptimizer, QuantizeOptimizer
from lowmem.strategies.optimizer.step_in_backward import StepInBackward
from lowmem.strategies.precision import Autocast, Half
from lowmem.strategies.tiles.checkpoint_tiles import CheckpointTiles
from lowmem.trials.compiled import Compilation
from lowmem.trials.job import Job

_SHARES_OF_BLOCKS = 8
_LESSER_EFFORTS = (0.4, 0.7)
# Tiles and packed activations hold little, so other pairs add nothing.
_RECOMPUTE_AND_PACK = (
    *(("", ""), ("blocks", ""), ("sequential", ""), ("tiles", "")),
    *(("", "compress"), ("", "round"), ("", "offload"), ("blocks", "offload"), ("tiles", "offload")),
)


@dataclass(frozen=True)
class Choice:
    """One combination of strategies, as plain data. Its fields are saved with a run, so their names stay.

    Attributes:
        recompute: "blocks", "sequential", "tiles" or "".
        pack: How saved activations are kept: "compress", "round" to 8 bits, "offload" or "".
        chunk: Whether to add `ChunkedLoss`.
        precision: "autocast", "half" or "".
        blocks: How many of the first blocks are recomputed. 0 is all of them.
        piece: The size of a micro-batch. 0 is the whole batch.
        in_backward: Whether to add `StepInBackward`.
        state: How the optimizer's state is kept: "offload", "quantize" or "".
        effort: The `effort` of `CheckpointTiles`. Less is faster, and saves less.
    """

    recompute: str = ""
    pack: str = ""
    chunk: bool = False
    precision: str = ""
    blocks: int = 0
    piece: int = 0
    in_backward: bool = False
    state: str = ""
    effort: float = 1.0

    @property
    def in_use(self) -> list[str]:
        """The names of the fields that add a strategy, in the order of those strategies."""
        names = "piece", "recompute", "chunk", "pack", "in_backward", "state", "precision"
        return [field for field in names if getattr(self, field)]

    @property
    def base(self) -> "Choice":
        """This choice without the fields whose effect can be bounded by arithmetic."""
        return Choice(self.recompute, self.pack, self.chunk, self.precision)

    def without(self, field: str) -> "Choice":
        cleared = (field, "blocks", "effort") if field == "recompute" else (field,)
        return replace(self, **{name: getattr(Choice(), name) for name in cleared})

    def extends(self, other: "Choice") -> bool:
        smaller = not other.piece or 0 < self.piece <= other.piece
        same_blocks = self.base == other.base and other.blocks in (0, self.blocks)
        return (
            same_blocks
            and smaller
            and self.effort <= other.effort
            and self.in_backward >= other.in_backward
            and other.state in ("", self.state)
        )


class ChoiceSpace:
    """The choices that suit one job.

    Attributes:
        blocks: The repeated blocks, as `CheckpointBlocks` names them, each with its modules' names.
    """

    def __init__(self, job: Job, lossy: bool) -> None:
        self._job, self._lossy = job, lossy
        self.samples = count_samples(job.batch)
        self.micro_batch_sizes = _micro_batch_sizes(self.samples)
        self.blocks = _named_blocks(job.setup.model)
        self.compilation = Compilation(job.setup.model)

    def strategies(self, choice: Choice) -> list[Strategy]:
        """The strategies that the choice adds to the user's."""
        recomputing = {
            "blocks": CheckpointBlocks(*list(self.blocks)[: choice.blocks]),
            "sequential": CheckpointSequential(),
            "tiles": CheckpointTiles(effort=choice.effort),
        }
        packing = {
            "compress": CompressActivations(),
            "round": CompressActivations(8),
            "offload": OffloadActivations(),
        }
        precision = {"autocast": Autocast(), "half": Half(fast_low_precision(self._job.device))}
        chosen = [
            GradientAccumulation(micro_batch_size=choice.piece) if choice.piece else None,
            recomputing.get(choice.recompute),
            ChunkedLoss() if choice.chunk else None,
            packing.get(choice.pack),
            StepInBackward() if choice.in_backward else None,
            {"offload": OffloadOptimizer(), "quantize": QuantizeOptimizer()}.get(choice.state),
            precision.get(choice.precision),
        ]
        return [strategy for strategy in chosen if strategy is not None]

    def choices(self, chunk: bool) -> Iterator[Choice]:
        """With `chunk`, all but the simplest have ChunkedLoss, which costs next to no time."""
        some = {len(self.blocks) * share // _SHARES_OF_BLOCKS for share in range(_SHARES_OF_BLOCKS)}
        passes = [(size, False) for size in self._allowed("piece", self.micro_batch_sizes)]
        passes += [(0, True)] * self.allows(Choice(in_backward=True))
        pairs = [pair for pair in _RECOMPUTE_AND_PACK if self.allows(Choice(*pair))]
        settings = product(
            pairs,
            self._allowed("precision", ["autocast", "half"]),
            self._allowed("state", ["offload", "quantize"]),
            passes,
        )
        for (recompute, pack), precision, state, (size, in_backward) in settings:
            if recompute == "tiles" and size:
                continue
            for chunked in sorted({chunk, chunk and bool(recompute or pack)}):
                yield (whole := Choice(recompute, pack, chunked, precision, 0, size, in_backward, state))
                if (recompute, pack) == ("blocks", ""):
                    yield from (replace(whole, blocks=count) for count in sorted(some - {0}))
                if recompute == "tiles":
                    yield from (replace(whole, effort=effort) for effort in _LESSER_EFFORTS)

    def weaker(self, choice: Choice) -> Iterator[Choice]:
        """The choices that are one step weaker in one field."""
        if choice.piece:
            larger = (each for each in self.micro_batch_sizes if each > choice.piece)
            yield replace(choice, piece=min(larger, default=0))
        if choice.in_backward:
            yield replace(choice, in_backward=False)
        if choice.state:
            yield replace(choice, state="")

    def allows(self, choice: Choice) -> bool:
        added, given = self.strategies(choice), self._job.strategies
        if not {*map(type, added)}.isdisjoint(map(type, given)):
            return False
        if self.compilation.defeats(*given, *added) and not self.compilation.defeats(*given):
            return False
        try:
            self._job.under([*given, *added])
        except LowmemError:
            return False
        return self._lossy or all(strategy.exact for strategy in added)

    def _allowed(self, field: str, settings: list) -> list:
        if field == "piece":  # All sizes stand or fall together.
            return [0, *settings] if settings and self.allows(Choice(piece=settings[0])) else [0]
        return ["", *(each for each in settings if self.allows(Choice(**{field: each})))]


def _micro_batch_sizes(samples: int) -> list[int]:
    """The sizes that give 2, 3, 4, 6, 8, 12 and so on micro-batches."""
    counts = [factor * 2**power for power in range(samples.bit_length() + 1) for factor in (2, 3)]
    return sorted({-(-samples // count) for count in counts} - {samples}, reverse=True)


def _named_blocks(model: nn.Module) -> dict[str, list[str]]:
    names = {module: name for name, module in model.named_modules()}
    members = [[names[module] for module in block.modules] for block in repeated_blocks(model)]
    return {each[0] + (f"..{each[-1].rpartition('.')[2]}" if each[1:] else ""): each for each in members}
