import copy
from itertools import combinations, pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential
from torchvision import models

import lowmem
from lowmem import CheckpointBlocks, CheckpointSequential
from lowmem.model.chain import Layer
from lowmem.model.trace import Activation, Call
from lowmem.strategies.checkpoint.cuts import SegmentCosts, choose_cuts
from tests import architectures
from tests.support import (
    assert_same_state,
    assert_trains_as_plain,
    fingerprint,
    labelled,
    mlp,
    peak_of,
    sgd,
    tiny_model,
    train,
    training_peak,
)


@tiny_model
@pytest.mark.parametrize("segments", range(2, 12))
def test_in_place_relu_may_start_any_segment(segments):
    assert_trains_as_plain(architectures.vgg(), [CheckpointSequential(segments)], [architectures.images()])


@tiny_model
@pytest.mark.parametrize("segments", [None, 7])
def test_every_resnet_parameter_gets_its_gradient(segments):
    model = models.resnet18(num_classes=5)
    assert_trains_as_plain(model, [CheckpointSequential(segments)], [architectures.images()])
    assert model.bn1.num_batches_tracked == 1


@tiny_model
def test_one_activation_object_used_many_times():
    shared = nn.Tanh()
    model = mlp(activation=lambda: shared)
    assert_trains_as_plain(model, [CheckpointSequential(3)], [labelled()] * 2)


@tiny_model
def test_sequential_subclass_keeps_its_own_forward():
    class Doubling(nn.Sequential):
        def forward(self, x):
            return 2 * super().forward(x.flip(1))

    assert_trains_as_plain(Doubling(*mlp()), [CheckpointSequential(3)], [labelled()] * 2)


def uneven():
    widths = [8, 400, 400, 400, 400, 400, 400, *[20] * 14]
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers), labelled(4096)


def stock(segments):
    def forward(model, batch):
        return F.cross_entropy(
            checkpoint_sequential(model, segments, batch[0], use_reentrant=False), batch[1]
        )

    return forward


def test_measured_cuts_beat_every_equal_split():
    best_equal = min(training_peak(uneven, [], stock(segments)) for segments in (2, 4, 7, 10))
    assert training_peak(uneven, [CheckpointSequential()]) < 0.95 * best_equal


def test_given_segments_are_balanced_by_bytes():
    def build():
        return mlp(depth=11, width=64, activation=nn.GELU), labelled(4096)  # 23 layers.

    assert training_peak(build, [CheckpointSequential(12)]) <= training_peak(build, [], stock(12))
    assert training_peak(uneven, [CheckpointSequential(3)]) < 0.8 * training_peak(uneven, [], stock(3))


class Loop(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.layers, self.step = nn.ModuleList(nn.Linear(32, 32) for _ in range(24)), step

    def forward(self, x):
        for layer in self.layers:
            x = self.step(layer, x)
        return x


@pytest.mark.parametrize("path", [None, "layers"])
@pytest.mark.parametrize("step", [lambda f, x: F.relu(f(x)), lambda f, x: x + F.gelu(f(x))])
def test_saves_in_a_loop_with_functional_activations(step, path):
    def build():
        return Loop(step), labelled(2048, 32)

    assert training_peak(build, [CheckpointSequential(path=path)]) < 0.55 * training_peak(build, [])


def test_covers_resnets_stem():
    def build():
        model = models.ResNet(models.resnet.BasicBlock, [2, 1, 1, 1], num_classes=5)
        model.layer3 = model.layer4 = nn.Identity()
        model.fc = nn.Linear(128, 5)
        return model, (torch.randn(16, 3, 96, 96), torch.randint(5, (16,)))

    assert training_peak(build, [CheckpointSequential()]) < 0.9 * training_peak(build, [CheckpointBlocks()])


def test_finding_the_cuts_needs_no_more_memory_than_a_later_step():
    model, batch = mlp(depth=24, width=32), labelled(4096)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with lowmem.apply(
        model, [CheckpointSequential()], optimizer=optimizer, loss_fn=F.cross_entropy
    ) as runner:
        first, second = (peak_of(lambda: runner.step(batch)) for _ in range(2))
    assert first <= 1.01 * second


def test_saves_when_only_a_part_of_the_model_is_called():
    def build():
        return nn.ModuleDict({"encoder": mlp(depth=24, width=32), "unused": nn.Linear(1, 1)}), labelled(2048)

    def encode(model, batch):
        return F.cross_entropy(model["encoder"](batch[0]), batch[1])

    assert training_peak(build, [CheckpointSequential()], encode) < 0.5 * training_peak(build, [], encode)


def test_falls_back_on_repeated_blocks_where_no_forward_holds_the_chain():
    def build():
        return nn.ModuleList(mlp(3, 32, 32, 32) for _ in range(8)), labelled(2048, 32)

    def loop(blocks, batch):
        x = batch[0]
        for block in blocks:
            x = block(x)
        return F.cross_entropy(x, batch[1])

    assert training_peak(build, [CheckpointSequential()], loop) < 0.5 * training_peak(build, [], loop)


@tiny_model
def test_layers_skipped_at_random():
    model = Loop(lambda layer, x: layer(x).tanh() if torch.rand(()) < 0.6 else x)
    assert_trains_as_plain(model, [CheckpointSequential(4)], [labelled(6, 32)] * 4)


@tiny_model
def test_paths_and_blocks_combine_on_different_parts():
    model = nn.Sequential(mlp(outputs=8), mlp(outputs=8), mlp())
    strategies = [CheckpointSequential(2, path="0"), CheckpointBlocks("1"), CheckpointSequential(path="2")]
    assert_trains_as_plain(model, strategies, [labelled()] * 2)


def chain_of(sizes):
    outputs = [Activation(size) for size in sizes]
    return [
        Layer((None, i), Call(None, outputs[max(0, i - 1) : i], [output]), [output])
        for i, output in enumerate(outputs)
    ]


def modelled_peak(layers, cuts):
    costs, kept, peak = SegmentCosts(layers), 0, 0
    for start, end in pairwise([*cuts, len(layers)]):
        cost = next(cost for cost in costs.of_segments_from(start) if cost.end == end)
        peak, kept = max(peak, kept + cost.peak), kept + cost.kept
    return peak


@given(st.lists(st.integers(1, 40), min_size=3, max_size=8), st.sampled_from([None, 1, 2, 3]))
def test_cuts_match_exhaustive_search(sizes, segments):
    layers = chain_of(sizes)
    counts = range(len(layers)) if segments is None else [segments - 1]
    every = [[0, *cuts] for count in counts for cuts in combinations(range(1, len(layers)), count)]
    chosen = [span.start for span in choose_cuts(layers, segments)]
    assert chosen in every
    assert modelled_peak(layers, chosen) == min(modelled_peak(layers, cuts) for cuts in every)


@pytest.mark.parametrize("segments", [0, -1, 2.5, "3", True])
def test_segments_must_be_a_count(segments):
    with pytest.raises(lowmem.ConfigError, match="whole number"):
        CheckpointSequential(segments)


@pytest.mark.parametrize("model", [mlp(inputs=32), Loop(lambda layer, x: layer(x))])
def test_too_many_segments(model):
    before, weights = fingerprint(model), copy.deepcopy(model)
    with pytest.raises(lowmem.ConfigError, match=r"at most (9|24) layers. Ask for fewer"):
        train(model, [CheckpointSequential(30)], [labelled(4, 32)])
    assert fingerprint(model) == before
    assert_same_state(model, weights)


def test_wrong_path_and_no_layers():
    with pytest.raises(lowmem.ConfigError, match=r"nearest names are \['layers'"):
        lowmem.apply(Loop(None), [CheckpointSequential(path="layrs")])
    with pytest.raises(lowmem.ConfigError, match="no chain"):
        lowmem.apply(nn.Linear(2, 2), [CheckpointSequential()])


@pytest.mark.parametrize(
    ("strategy", "samples"), [(CheckpointSequential(1), 2048), (CheckpointSequential(), 2)]
)
def test_warns_once_when_it_saves_nothing(strategy, samples):
    model = mlp(width=256)
    with pytest.warns(lowmem.LowmemWarning, match="saves next to nothing") as caught:
        train(model, [strategy], [labelled(samples)] * 3, optimizer=sgd(model))
    assert len(caught) == 1
    assert caught[0].filename.endswith("support.py")
