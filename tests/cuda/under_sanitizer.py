"""Trains under all that copies between host and device. A race raises, if TORCH_CUDA_SANITIZER=1."""

import warnings
from unittest import mock

import torch
from torch import nn
from torch.cuda._sanitizer import CUDASanitizerErrors

import lowmem
from tests.support import classify, labelled, mlp

OFFLOAD = lowmem.OffloadActivations()
SETS = [
    [OFFLOAD],
    [OFFLOAD, lowmem.CompressActivations()],
    [OFFLOAD, lowmem.CheckpointBlocks()],
    [OFFLOAD, lowmem.CheckpointTiles(tile_size=64)],
    [OFFLOAD, lowmem.GradientAccumulation(micro_batch_size=64), lowmem.Autocast(torch.bfloat16)],
    [OFFLOAD, lowmem.StepInBackward(), lowmem.OffloadOptimizer(), lowmem.QuantizeOptimizer()],
]


def fit(strategies):
    model = mlp(3, 64, activation=nn.ReLU)
    lowmem.Trainer(model, strategies, forward_fn=classify).fit([labelled(128), labelled(96)])


if __name__ == "__main__":
    warnings.simplefilter("ignore", lowmem.LowmemWarning)
    for strategies in SETS:
        fit(strategies)
    with torch.cuda.stream(torch.cuda.Stream()):  # The user may compute on a stream of their own.
        fit([OFFLOAD])
    try:
        with mock.patch("torch.cuda.Stream.wait_stream"):
            fit([OFFLOAD])
    except CUDASanitizerErrors:
        print("The planted race was found.")
