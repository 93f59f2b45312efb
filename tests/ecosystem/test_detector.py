"""Lists of images of several sizes, targets as dictionaries, sampled proposals and a loss of four terms."""

from functools import cache

import pytest
import torch
from torch import nn
from torchvision.models import detection, resnet
from torchvision.ops import MultiScaleRoIAlign

import lowmem
from tests.ecosystem import hosts
from tests.ecosystem.hosts import AUTOCAST, BLOCKS, CHUNKED, COMPRESS, HALF, OFFLOAD, SEQUENTIAL, TILES
from tests.support import seed, sgd

pytestmark = pytest.mark.xdist_group("detector")  # The plain run is shared.


def faster_rcnn():
    blocks = [resnet.BasicBlock(16, 16) for _ in range(4)]
    backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.ReLU(), *blocks, nn.MaxPool2d(8))
    backbone.out_channels = 16
    return detection.FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),)),
        rpn_batch_size_per_image=8,
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(64, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
        box_batch_size_per_image=8,
    )


def trainer_for(strategies, **settings):
    seed()
    model, boxes = faster_rcnn(), torch.tensor([[2.0, 2, 16, 18], [8, 8, 22, 30]])
    images = [torch.rand(3, 32, 24 + index) for index in range(8)]
    targets = [{"boxes": boxes[:count], "labels": torch.tensor([1, 2])[:count]} for count in [1, 2] * 4]
    return lowmem.Trainer(
        model,
        strategies,
        train_data=[(images, targets)],
        forward_fn=lambda model, batch: sum(model(*batch).values()),
        optimizer=sgd(model),
        device="cpu",
        **settings,
    )


def fit(trainer, epochs=1):
    with hosts.recorded(trainer.model) as run:
        trainer.fit(epochs=epochs)
    return run


def train(strategies):
    return fit(trainer_for(strategies))


@cache
def plain():
    return train([])


@pytest.mark.parametrize("strategy", [BLOCKS, SEQUENTIAL, TILES, OFFLOAD, AUTOCAST, HALF], ids=repr)
def test_learns_the_same_in_less_memory(strategy):
    train([strategy]).assert_follows(plain(), strategy, peak_share=0.7)


def test_compression_is_exact():
    train([COMPRESS]).assert_follows(plain())


@pytest.mark.parametrize("strategy", [CHUNKED, *hosts.FOR_THE_UPDATE], ids=repr)
def test_what_cannot_lower_its_peak_warns(strategy):
    with pytest.warns(lowmem.LowmemWarning, match="saves next to nothing"):
        run = train([strategy])
    run.assert_follows(plain(), strategy)


def test_pieces_of_a_batch_are_known_to_be_inexact():
    with pytest.warns(lowmem.LowmemWarning) as caught:
        run = train([lowmem.GradientAccumulation(micro_batch_size=2)])
    assert any("BatchNorm" in str(each.message) for each in caught)
    assert run.peak < 0.5 * plain().peak


def test_a_budget_is_kept():
    budget = int(0.7 * plain().peak)
    trainer = trainer_for([], budget=budget)
    fit(trainer).assert_follows(plain())  # Planning tries steps that turn out to be too large.
    assert fit(trainer, epochs=2).peak <= budget
    (found,) = trainer.predict([[torch.rand(3, 32, 24)] * 2], forward_fn=lambda model, images: model(images))
    assert [set(each) for each in found] == [{"boxes", "labels", "scores"}] * 2
