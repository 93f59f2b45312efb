"""Trains under all that copies between host and device. A race raises, if TORCH_CUDA_SANITIZER=1."""

import warnings
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.cuda._sanitizer import CUDASanitizerDispatchMode, CUDASanitizerErrors

import lowmem
from lowmem.storage.streamed import Streamed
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


def with_streamed_weights(*strategies, **options):
    blocks = [nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64)) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(300, 64), *blocks, nn.Linear(64, 300))
    model[-1].weight = model[0].weight
    strategies = [lowmem.OffloadWeights(window="128KiB", **options), *strategies]
    batch = torch.randint(300, (2, 32)).unbind()
    lowmem.Trainer(model, strategies, forward_fn=classify, max_grad_norm=1.0).fit([batch] * 2)


def see_inside_streamed_tensors():
    """The sanitizer would see only the operator that a streamed tensor is given to, and not its copies."""
    check = CUDASanitizerDispatchMode.__torch_dispatch__

    def dispatch(self, func, types, args=(), kwargs=None):
        is_streamed = any(issubclass(each, Streamed) for each in types)
        return NotImplemented if is_streamed else check(self, func, types, args, kwargs)

    CUDASanitizerDispatchMode.__torch_dispatch__ = dispatch


if __name__ == "__main__":
    warnings.simplefilter("ignore", lowmem.LowmemWarning)
    for strategies in SETS:
        fit(strategies, 64 if OFFLOAD in strategies else 256)
    loop()
    with torch.cuda.stream(torch.cuda.Stream()):  # The user may compute on a stream of their own.
        fit([OFFLOAD])
    see_inside_streamed_tensors()
    with_streamed_weights(lowmem.CheckpointBlocks(), lowmem.StepInBackward(), lowmem.OffloadOptimizer())
    with_streamed_weights(lowmem.GradientAccumulation(micro_batch_size=16), lowmem.ChunkedLoss(4))
    with_streamed_weights(directory=".")
    for run in (partial(fit, [OFFLOAD]), loop, with_streamed_weights):
        try:
            with mock.patch("torch.cuda.Stream.wait_stream"):
                run()
        except (CUDASanitizerErrors, lowmem.LowmemError) as error:
            assert isinstance(error.__cause__ or error, CUDASanitizerErrors)  # noqa: PT017
            continue
        raise SystemExit("A planted race was not found.")
    print("The planted race was found.")
