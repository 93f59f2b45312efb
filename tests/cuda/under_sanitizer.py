"""Trains under all that copies between host and device. A race raises, if TORCH_CUDA_SANITIZER=1."""

import warnings
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.cuda._sanitizer import CUDASanitizerErrors

import lowmem
from tests.support import classify, labelled, mlp, train_plainly

OFFLOAD = lowmem.OffloadActivations()
SETS = [
    [OFFLOAD],
    [OFFLOAD, lowmem.CompressActivations()],
    [OFFLOAD, lowmem.CheckpointBlocks()],
    [OFFLOAD, lowmem.CheckpointTiles(tile_size=64)],
    [OFFLOAD, lowmem.GradientAccumulation(micro_batch_size=64), lowmem.Autocast(torch.bfloat16)],
    [OFFLOAD, lowmem.StepInBackward(), lowmem.OffloadOptimizer(), lowmem.QuantizeOptimizer()],
    [lowmem.StepInBackward(), lowmem.OffloadOptimizer(share=0.6)],
]


def fit(strategies, width=64):
    model = mlp(3, width, activation=nn.ReLU)
    lowmem.Trainer(model, strategies, forward_fn=classify).fit([labelled(128), labelled(96)])


def loop():
    model = mlp(3, 256).cuda()
    with lowmem.apply(model, [lowmem.OffloadOptimizer()]):
        batches = [[each.cuda() for each in labelled()]] * 3
        train_plainly(model, batches, optimizer=torch.optim.Adam(model.parameters()))


if __name__ == "__main__":
    warnings.simplefilter("ignore", lowmem.LowmemWarning)
    for strategies in SETS:
        fit(strategies, 64 if OFFLOAD in strategies else 256)
    loop()
    with torch.cuda.stream(torch.cuda.Stream()):  # The user may compute on a stream of their own.
        fit([OFFLOAD])
    for run in (partial(fit, [OFFLOAD]), loop):
        try:
            with mock.patch("torch.cuda.Stream.wait_stream"):
                run()
        except (CUDASanitizerErrors, lowmem.LowmemError) as error:
            assert isinstance(error.__cause__ or error, CUDASanitizerErrors)  # noqa: PT017
            continue
        raise SystemExit("A planted race was not found.")
    print("The planted race was found.")
