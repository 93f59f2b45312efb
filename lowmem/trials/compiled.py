"""What torch.compile does to a strategy's saving, which a dry run cannot show."""

from torch import nn

from lowmem.core.strategy import Strategy
from lowmem.model.compiling import has_compiled_parts, is_one_graph
from lowmem.strategies.activations.compress_activations import CompressActivations
from lowmem.strategies.activations.offload_activations import OffloadActivations
from lowmem.strategies.checkpoint.checkpoint_blocks import CheckpointBlocks
from lowmem.strategies.checkpoint.checkpoint_sequential import CheckpointSequential
from lowmem.strategies.tiles.checkpoint_tiles import CheckpointTiles


class Compilation:
    """How a model is compiled, and which strategies that gets in the way of."""

    def __init__(self, model: nn.Module) -> None:
        self.is_used = has_compiled_parts(model)
        self._is_one_graph = is_one_graph(model)

    def is_stopped_by(self, *strategies: Strategy) -> bool:
        stopping = CheckpointSequential, CheckpointTiles, *[CheckpointBlocks] * self._is_one_graph
        return self.is_used and any(isinstance(each, stopping) for each in strategies)

    def defeats(self, *strategies: Strategy) -> bool:
        """One graph holds all its activations at once, however they are packed afterwards."""
        packs = any(isinstance(each, CompressActivations | OffloadActivations) for each in strategies)
        return self._is_one_graph and packs and not self.is_stopped_by(*strategies)
