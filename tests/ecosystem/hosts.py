"""What the tests of other libraries share: a model, the strategies by what they need, and a comparison."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

import lowmem
from tests.support import flat, labelled, seed

BLOCKS, SEQUENTIAL, TILES = lowmem.CheckpointBlocks(), lowmem.CheckpointSequential(), lowmem.CheckpointTiles()
COMPRESS, OFFLOAD, CHUNKED = lowmem.CompressActivations(), lowmem.OffloadActivations(), lowmem.ChunkedLoss(64)
AUTOCAST, HALF = lowmem.Autocast(torch.bfloat16), lowmem.Half(torch.bfloat16)
ACCUMULATION = lowmem.GradientAccumulation(micro_batch_size=256)
FOR_THE_UPDATE = [lowmem.StepInBackward(), lowmem.OffloadOptimizer(), lowmem.QuantizeOptimizer()]
NEEDING_THE_RUNNER = [ACCUMULATION, lowmem.StepInBackward(), lowmem.Autocast(torch.float16), HALF]


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(32, 32), norm(32), nn.Linear(32, 32)

    def forward(self, x):
        return x + self.second(self.norm(self.first(x)).tanh()).relu()


def network(outputs=100, norm=nn.BatchNorm1d, depth=6):
    return nn.Sequential(nn.Linear(8, 32), *(Block(norm) for _ in range(depth)), nn.Linear(32, outputs))


def batch():
    return labelled(1024, classes=100)


def state_of(model):
    return flat(model.state_dict().values())


def weights_of(model):
    return flat(model.parameters())


@dataclass
class Run:
    """What training did to a model's weights and buffers, and the memory that it took."""

    weights: torch.Tensor = None
    state: torch.Tensor = None
    peak: int = 0
    moved: float = 0.0

    def assert_follows(self, plain, strategy=None, *, peak_share=None, error=None):
        """The error is relative to how far the weights moved."""
        error = error or (1e-4 if strategy is None or strategy.exact else 0.2)
        distance = (self.weights - plain.weights).norm() / plain.moved
        assert distance < error, f"The weights differ by {distance:.2g} of their move."
        torch.testing.assert_close(self.state, plain.state, rtol=error, atol=error)
        share = self.peak / plain.peak
        assert peak_share is None or share < peak_share, f"The peak is {share:.2f} of the plain one."


@contextmanager
def recorded(model):
    run, start = Run(), weights_of(model)
    seed()
    with lowmem.measure("cpu") as memory:
        yield run
    run.weights, run.state, run.peak = weights_of(model), state_of(model), memory.peak_bytes
    run.moved = (run.weights - start).norm()
