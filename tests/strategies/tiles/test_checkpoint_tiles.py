import copy
import gc
import random
import runpy
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lowmem
from lowmem import (
    Autocast,
    CheckpointBlocks,
    CheckpointSequential,
    CheckpointTiles,
    GradientAccumulation,
    Half,
)
from tests import architectures
from tests.support import (
    assert_same_state,
    assert_trains_as_plain,
    classify,
    fingerprint,
    flat,
    peak_of,
    sgd,
    squared_output,
    tiny_model,
    train,
    training_peak,
)

pytestmark = tiny_model


def gradients(model):
    return [weight.grad for weight in model.parameters()]


def assert_as_plain(model, strategies, *inputs, forward=lambda model, *inputs: model(*inputs)):
    """In float64, over two calls: the same outputs, gradients of weights and inputs, and buffers."""
    model, results = model.double(), []
    for each, chosen in ((copy.deepcopy(model), []), (model, strategies)):
        leaves = [x.double().requires_grad_() if x.is_floating_point() else x for x in inputs]
        with lowmem.apply(each, chosen):
            for _ in range(2):
                output = forward(each, *(leaf.clone() for leaf in leaves))
                output.mul(torch.arange(output.numel()).view(output.shape).cos().to(output)).sum().backward()
        results.append((output, gradients(each), [leaf.grad for leaf in leaves], each.state_dict()))
    torch.testing.assert_close(results[1], results[0], rtol=1e-9, atol=1e-9)


class Block(nn.Module):
    """`function(self, *inputs)`, with a Linear, a BatchNorm and any other parts at hand."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.linear, self.norm = function, nn.Linear(4, 4), nn.BatchNorm1d(4)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def holding(block, function=lambda self, *inputs: self.block(*inputs)):
    return Block(function, block=block)


def unit(inputs, outputs, dims=2):
    conv, norm = getattr(nn, f"Conv{dims}d"), getattr(nn, f"BatchNorm{dims}d")
    return nn.Sequential(conv(inputs, outputs, 3, padding=1), norm(outputs), nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        pairs = [(3, width), (width, 2 * width), (3 * width, width)]
        self.down, self.middle, self.up = (nn.Sequential(*unit(a, b), *unit(b, b)) for a, b in pairs)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        x = F.interpolate(self.middle(F.max_pool2d(skip, 2)), scale_factor=2)
        return self.head(self.up(torch.cat([x, skip], 1)))


class Loose(nn.Module):
    """Layers as siblings, with functions between them."""

    def __init__(self, width=4, skip=False):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3), nn.BatchNorm2d(width)
        self.head, self.skip = nn.Linear(width, 5), skip

    def forward(self, x):
        middle = F.relu(self.bn1(self.conv1(x)), inplace=True)
        x = self.bn2(self.conv2(F.max_pool2d(middle, 2))).mean((2, 3))
        return self.head(x + middle.mean((2, 3)) if self.skip else x)


def norm_mlp(width=8, depth=4, **settings):
    layers = [(nn.Linear(width, width), nn.BatchNorm1d(width, **settings), nn.ReLU()) for _ in range(depth)]
    return nn.Sequential(*(layer for three in layers for layer in three))


# Agreement with the plain loop


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("resnet", CheckpointTiles("conv1..maxpool", "layer[123].*", tile_size=3)),
        ("mobilenet", CheckpointTiles("features.*", tile_size=3)),
        ("densenet", CheckpointTiles("features.conv0..pool0", "*.denselayer?", "transition1", tile_size=3)),
        ("densenet", CheckpointTiles()),
    ],
    ids=str,
)
def test_batchnorm_architectures_match_with_ragged_tiles_far_from_zero(name, strategy):
    model = architectures.build(name)[0]
    if name == "resnet":
        model.layer4, model.fc = nn.Identity(), nn.Linear(256, 5)
    assert_as_plain(model, [strategy], torch.randn(7, 3, 32, 32) + 100)


@pytest.mark.parametrize(
    ("build", "shape", "blocks"),
    [
        (UNet, (3, 8, 8), ()),
        (UNet, (3, 8, 8), ("down", "middle", "up")),
        (UNet, (3, 8, 8), (UNet,)),
        (Loose, (3, 8, 8), ()),
        (Loose, (3, 8, 8), ("conv1..bn2",)),
        (lambda: Loose(skip=True), (3, 8, 8), ()),
        (lambda: Loose(skip=True), (3, 8, 8), ("conv1..bn2",)),
        (lambda: nn.Sequential(unit(2, 3, dims=1)), (2, 5), ("0",)),
        (lambda: nn.Sequential(unit(2, 3, dims=3)), (2, 3, 3, 3), ("0",)),
        (norm_mlp, (8,), ()),
        (lambda: norm_mlp(momentum=None), (8,), ("0..5", "6..11")),
        (lambda: norm_mlp(affine=False, track_running_stats=False).eval(), (8,), ("0..5",)),
        (lambda: norm_mlp().eval(), (8,), ("0..11",)),
        (
            lambda: nn.Sequential(nn.Conv1d(2, 4, 1), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4)),
            (2, 5),
            ("0..2",),
        ),
    ],
)
def test_small_models_match(build, shape, blocks):
    assert_as_plain(build(), [CheckpointTiles(*blocks, tile_size=3)], torch.randn(8, *shape) + 10)


_LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.BatchNorm1d(4, momentum=None, affine=False),
    lambda: nn.BatchNorm1d(4).eval(),
    lambda: nn.Linear(4, 4).requires_grad_(False),
    lambda: nn.LayerNorm(4),
    lambda: nn.ELU(),
    lambda: nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1, inplace=True)),
    lambda: Block(lambda self, x: x + self.norm(self.linear(x))),
]


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from(_LAYERS), min_size=2, max_size=5),
    st.integers(5, 9),
    st.integers(1, 4),
    st.integers(0, 2),
)
def test_any_chain_matches(layers, samples, size, naming):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(*(build() for build in layers)), nn.Linear(4, 2))
    blocks = [(), ("0",), (f"0.0..{len(layers) - 1}",)][naming]
    assert_as_plain(model, [CheckpointTiles(*blocks, tile_size=size)], torch.randn(samples, 4))


def test_variance_holds_in_fp32_far_from_zero():
    model, x = nn.Sequential(nn.BatchNorm1d(4, momentum=1.0)), torch.randn(64, 4) + 1e4
    with lowmem.apply(model, [CheckpointTiles("0", tile_size=8)]):
        model(x)
    torch.testing.assert_close(model[0].running_var.double(), x.double().var(0), rtol=2e-3, atol=0)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def counting(self, x):
    self.calls += 1
    return self.norm(self.linear(x) * self.calls)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Block(lambda self, x: self.norm(self.linear(self.norm(x)).tanh())),
        lambda: Block(lambda self, x: self.norm(self.linear(x)) * self.other(x), other=nn.BatchNorm1d(4)),
        lambda: Block(
            lambda self, x: self.norm(self.linear(self.other(x).detach()) + x), other=nn.BatchNorm1d(4)
        ),
        lambda: Block(lambda self, x: self.norm(self.linear(x.relu_()))),
        lambda: Block(lambda self, x: x.mul_(2).add_(self.linear.bias)),
        lambda: Block(lambda self, x: self.norm(Doubled.apply(self.linear(x)))),
        lambda: Block(lambda self, x: self.norm(self.linear(x[:, :, None].squeeze()))),
        lambda: Block(lambda self, x: checkpoint(self.linear, x.sin(), use_reentrant=False)),
        lambda: Block(lambda self, x: checkpoint(self.linear, x.sin(), use_reentrant=True)),
        lambda: Block(lambda self, x: self.norm(self.w(x)), w=nn.utils.spectral_norm(nn.Linear(4, 4))),
        lambda: Block(lambda self, x: self.w(x), w=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
        lambda: Block(lambda self, x: self.w(x[:, None])[0][:, 0], w=nn.GRU(4, 4, batch_first=True)),
        lambda: Block(lambda self, x: torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-3, False)),
        lambda: Block(counting, calls=nn.Buffer(torch.zeros(()))),
        lambda: Block(counting, calls=0),
    ],
)
def test_unusual_blocks_match(build):
    # The input is read again, so a change in place must reach the caller.
    model = holding(build(), lambda self, x: self.block(x := self.linear(x)) + x)
    assert_as_plain(model, [CheckpointTiles("block", tile_size=1)], torch.randn(5, 4))


def test_a_block_called_twice_in_one_forward():
    model = holding(norm_mlp(4, 2), lambda self, a, b: self.block(a) @ self.block(b).T)
    for strategy in (CheckpointTiles("block", tile_size=3), CheckpointTiles()):
        assert_as_plain(copy.deepcopy(model), [strategy], torch.randn(8, 4), torch.randn(5, 4))


def test_a_deep_chain_of_blocks_gets_tiles_inside_checkpoints():
    def build():
        def residual(self, x):
            return x + self.inner(x)

        layers = [
            (nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4), nn.BatchNorm1d(4))
            for _ in range(12)
        ]
        return nn.Sequential(*(Block(residual, inner=nn.Sequential(*each)) for each in layers))

    assert_as_plain(build(), [CheckpointTiles(tile_size=80)], torch.randn(400, 4))


@pytest.mark.parametrize("blocks", [(), ("0..5",)])
def test_a_hook_may_keep_a_tensor_from_the_middle_of_a_run(blocks):
    model, kept = norm_mlp(depth=2).double(), {}
    model[1].register_forward_hook(lambda module, _, output: kept.update({module: output}))

    def forward_fn(model, batch):
        return squared_output(model, batch) + kept[model[1]].sin().mean()

    batches = [torch.randn(9, 8).double()] * 2
    reference = assert_trains_as_plain(model, [CheckpointTiles(*blocks)], batches, forward_fn, 1e-9)
    train(model, [CheckpointTiles(*blocks)], batches[:1], squared_output)
    reference(batches[0])
    torch.testing.assert_close(kept[model[1]] + 0, kept[reference[1]])  # Read after the update.


def test_an_input_that_is_changed_after_its_block():
    inner = nn.Sequential(nn.Tanh(), nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 4))
    model = holding(inner, lambda self, x: self.norm((x := self.linear(x)).add_(self.block(x))))
    with pytest.raises(lowmem.LowmemError, match="Write that operation out of place"):
        train(copy.deepcopy(model), [CheckpointTiles("block")], [torch.randn(6, 4)], squared_output)
    assert_as_plain(model, [CheckpointTiles(tile_size=16)], torch.randn(64, 4))


def test_a_method_is_a_block():
    class Encoder(Block):
        def encode(self, x):
            return self.norm(self.linear(x))

    model = Encoder(None)
    assert_as_plain(model, [CheckpointTiles("encode")], torch.randn(8, 4), forward=lambda m, x: m.encode(x))


@pytest.mark.parametrize("length", [5, 6])
def test_masks_and_shared_inputs_even_where_they_are_as_long_as_the_batch(length):
    def attend(self, x, bias, padding, by_head):
        x = x + self.attention(x, x, x, attn_mask=bias)[0]
        x = self.attention(x, x, x, key_padding_mask=padding, attn_mask=by_head)[0]
        return {"tokens": x, "rest": [bias, self.linear.bias * 2, padding.sum(1), None]}

    def combine(self, *inputs):
        output = self.block(*inputs)
        bias, shared, counts, _ = output["rest"]
        return output["tokens"] * shared + bias.sum() * counts[:, None, None]

    model = holding(Block(attend, attention=nn.MultiheadAttention(4, 2, batch_first=True)), combine)
    padding = torch.arange(length) > torch.randint(length, (6, 1))
    by_head = (torch.rand(12, length, length) > 0.5) & (torch.arange(length) > 0)
    inputs = torch.randn(6, length, 4), torch.randn(length, length), padding, by_head
    assert_as_plain(model, [CheckpointTiles("block", tile_size=2)], *inputs)


@pytest.mark.parametrize(("name", "blocks"), [("bert", "layer.*"), ("t5", "block.*"), ("llama", "layers.*")])
def test_transformer_blocks_with_padding(name, blocks):
    model, batch, forward_fn = architectures.build(name)
    batch |= {} if name == "bert" else {"use_cache": False}
    assert_trains_as_plain(model, [CheckpointTiles(blocks, tile_size=2)], [batch], forward_fn, 1e-5)


def test_frozen_weights_get_no_gradient_and_their_statistics_still_move():
    model = norm_mlp()
    model[:4].requires_grad_(False)
    batches = [torch.randn(9, 8).double()] * 2
    assert_trains_as_plain(model.double(), [CheckpointTiles("0..2", "3..8")], batches, squared_output, 1e-9)


def test_batches_of_changing_size_and_mode():
    model = nn.Sequential(unit(2, 3, dims=1), nn.Conv1d(3, 1, 1)).double()
    batches = [torch.randn(n, 2, length).double() for n, length in [(7, 4), (7, 6), (20, 4), (2, 4), (1, 4)]]

    def forward_fn(model, batch):
        model.train(batch.shape[-1] == 4)
        return squared_output(model, batch)

    for strategy in (CheckpointTiles("0", tile_size=2), CheckpointTiles("0.0..2"), CheckpointTiles()):
        assert_trains_as_plain(copy.deepcopy(model), [strategy], batches, forward_fn, 1e-9)


# Randomness


@pytest.mark.parametrize("own_generator", [False, True])
def test_every_pass_draws_the_same_masks(own_generator):
    def noisy(self, x):
        x = self.norm(F.dropout(self.linear(x), 0.3))
        return self.other(x * torch.rand(x.shape, generator=self.source, dtype=x.dtype))

    source = torch.Generator() if own_generator else None
    model = holding(Block(noisy, other=nn.BatchNorm1d(4), source=source)).double()

    def seeded(x):
        torch.manual_seed(0)
        if source is not None:
            source.manual_seed(0)
        return model(x)

    with lowmem.apply(model, [CheckpointTiles("block", tile_size=2)]):
        x = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(seeded, x, fast_mode=True)
        torch.testing.assert_close(seeded(x).mean(0), torch.zeros(4).double())


def test_tiles_and_steps_draw_masks_of_their_own():
    model = holding(Block(lambda self, x: F.dropout(self.norm(self.linear(x)), 0.5)))
    with lowmem.apply(model, [CheckpointTiles("block", tile_size=16)]):
        first, second = (model(torch.randn(64, 4)) for _ in range(2))
        state = torch.get_rng_state()
        first.sum().backward()
    assert torch.equal(state, torch.get_rng_state())
    masks = (torch.cat([first, second]) == 0).view(8, -1)
    assert len(masks.unique(dim=0)) == 8


# What cannot be tiled


def remembering(self, x):
    self.seen.lerp_(x.detach().mean(0), 0.1)
    return self.linear(x)


def hooked():
    block = Block(lambda self, x: self.linear(x))
    block.linear.register_forward_hook(lambda _, __, output: output - output.mean(0))
    return block


def in_groups(cut):
    return Block(lambda self, x: torch.cat([self.norm(group) for group in cut(self.linear(x))]))


def packed(self, x):
    lengths = torch.tensor([4, 4, 4, 2, 2, 1])[: len(x)]
    steps = nn.utils.rnn.pack_padded_sequence(x[..., None], lengths, batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(self.rnn(steps)[0], batch_first=True)[0].mean(1)


def normalizing_its_gradient(self, x):
    hidden = self.linear(x)
    hidden.register_hook(lambda gradient: gradient / gradient.norm())
    return hidden.tanh()


def by_frequency():
    table = nn.Embedding(4, 4, scale_grad_by_freq=True)
    return Block(lambda self, x: self.linear(x) + self.table(x.argmax(1)), table=table)


OUTSIDE = torch.ones(4, dtype=torch.float64, requires_grad=True)
EDGES = torch.tensor([5, 4, 3, 2, 1, 0])
MIXING = "mixes the samples"


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Block(lambda self, x: self.linear(x - x.mean(0))), MIXING),
        (lambda: Block(lambda self, x: self.linear(x / x.detach().abs().max())), MIXING),
        (lambda: Block(lambda self, x: self.linear(x).cumsum(0)), MIXING),
        (lambda: Block(lambda self, x: self.linear(x).flip(0)), MIXING),
        (lambda: Block(lambda self, x: self.linear(x) / len(x)), MIXING),
        (lambda: Block(lambda self, x: x + self.gate * x.mean(0), gate=nn.Parameter(torch.zeros(4))), MIXING),
        (lambda: Block(lambda self, x: self.w(x[:, None])[0][:, 0], w=nn.GRU(4, 4)), "batch_first=False"),
        (lambda: Block(lambda self, x: self.linear(x).T), "first dimension of its output"),
        (lambda: Block(lambda self, x: self.linear(x)[EDGES]), "fails on the first rows.*points outside"),
        (lambda: Block(lambda self, x: self.linear(x)[torch.randperm(len(x))]), "permutation"),
        (lambda: Block(lambda self, x: self.linear(x) * torch.rand(4)), "draw that all samples share"),
        (lambda: Block(lambda self, x: self.linear(x) * random.random()), "Python's or NumPy's"),
        (lambda: Block(remembering, seen=nn.Buffer(torch.zeros(4))), "keeps something of its samples"),
        (lambda: Block(lambda self, x: x * OUTSIDE), "needs a gradient"),
        (lambda: Block(lambda self, x: x @ self.norm(self.linear.weight)), "does not run over the samples"),
        (hooked, "has a hook"),
        (lambda: Block(normalizing_its_gradient), "a tensor inside it has a hook"),
        (by_frequency, "frequency in the whole batch"),
        (lambda: in_groups(lambda x: x.split(4)), "groups of samples"),
        (lambda: in_groups(lambda x: x.chunk(-(-len(x) // 4))), "groups of samples"),
        (lambda: in_groups(lambda x: [x[i : i + 4] for i in range(0, len(x), 4)]), "groups of samples"),
        (lambda: Block(packed, rnn=nn.GRU(1, 4, batch_first=True)), "pads sequences to the longest"),
    ],
)
def test_is_refused_if_named_and_checkpointed_if_not(build, reason):
    model = nn.Sequential(nn.Linear(4, 4), build(), nn.Tanh(), build() if reason == MIXING else nn.Tanh())
    model, batch = model.double(), torch.randn(6, 4).double()
    before = copy.deepcopy(model)
    with pytest.raises(lowmem.ConfigError, match=f"cannot tile '1' .*{reason}.*CheckpointBlocks"):
        train(model, [CheckpointTiles("1")], [batch], squared_output)
    assert_same_state(model, before)
    assert_trains_as_plain(model, [CheckpointTiles()], [batch] * 2, squared_output, 1e-9)


@pytest.mark.parametrize("reentrant", [False, True])
def test_batchnorm_under_the_blocks_own_checkpoint_is_refused(reentrant):
    model = holding(Block(lambda self, x: checkpoint(self.norm, self.linear(x), use_reentrant=reentrant)))
    with pytest.raises(lowmem.ConfigError, match="checkpoints its BatchNorm itself"):
        train(model, [CheckpointTiles("block")], [torch.randn(6, 4)], squared_output)


def test_a_block_that_fills_a_cache_is_refused():
    model = holding(Block(lambda self, x, cache: cache.append(x) or x * 2), lambda self, x: self.block(x, []))
    with pytest.raises(lowmem.ConfigError, match="writes into an argument"):
        train(model, [CheckpointTiles("block")], [torch.randn(6, 4)], squared_output)


def test_a_custom_function_in_the_middle_of_a_run():
    model = Block(lambda self, x: self.norm(Doubled.apply(self.linear(x))))
    with pytest.raises(lowmem.LowmemError, match="custom autograd Function"):
        train(model, [CheckpointTiles("linear..norm")], [torch.randn(6, 4)], squared_output)
    assert_as_plain(Block(model.function), [CheckpointTiles()], torch.randn(600, 4))


def test_changes_between_forward_and_backward_raise():
    outside = [1.0]
    model = holding(Block(lambda self, x: self.linear(x) * outside[0]))
    with lowmem.apply(model, [CheckpointTiles("block")]):
        output, outside[0] = model(torch.randn(6, 4)), 2.0
        with pytest.raises(lowmem.LowmemError, match="other values than the first run"):
            output.sum().backward()
        output = model(torch.randn(6, 4))
        model.block.linear.weight.detach().mul_(2)
        with pytest.raises(lowmem.LowmemError, match="modified by an inplace operation"):
            output.sum().backward()


def test_retained_graphs_work_and_double_backward_raises():
    model, x = norm_mlp(), torch.randn(8, 8, requires_grad=True)
    with lowmem.apply(model, [CheckpointTiles("0..5")]):
        loss = squared_output(model, x)
        first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
        with pytest.raises(lowmem.LowmemError, match=r"create_graph.*CheckpointBlocks"):
            torch.autograd.grad(loss, x, create_graph=True)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert all(gradient is None for gradient in gradients(model))


@pytest.mark.parametrize(("blocks", "effort"), [((), 0), ((), 1.5), ((), True), ((), "low"), (("0",), 0.5)])
def test_effort_is_a_share_and_excludes_named_blocks(blocks, effort):
    with pytest.raises(lowmem.ConfigError, match="effort"):
        CheckpointTiles(*blocks, effort=effort)


@pytest.mark.parametrize("arguments", [{"tile_size": 0}, {"tile_size": 1.5}, {"tile_size": True}])
def test_a_tile_size_is_a_count(arguments):
    with pytest.raises(lowmem.ConfigError, match="tile_size"):
        CheckpointTiles(**arguments)


def test_repr_builds_it():
    for strategy in (CheckpointTiles(["a..b", "c.*"], tile_size=4), CheckpointTiles(tile_size=2)):
        assert eval(repr(strategy)) == strategy != CheckpointTiles()


def test_warns_once_if_the_batch_fits_in_one_tile():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(
            norm_mlp(), [CheckpointTiles("0..5", tile_size=4096)], [torch.randn(4096, 8)] * 2, squared_output
        )
    assert ["tile_size below the batch size" in str(each.message) for each in caught] == [True]


# With the rest of a step


def test_weights_and_outer_hooks_see_one_call():
    model, x, arrivals, packed = holding(norm_mlp(4, 2)), torch.randn(12, 4), [], []
    for weight in model.block.parameters():
        weight.register_hook(arrivals.append)
        weight.register_post_accumulate_grad_hook(arrivals.append)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t)
    with lowmem.apply(model, [CheckpointTiles("block", tile_size=2)]), hooks:
        model(x).sum().backward()
    assert len(arrivals) == 2 * len(list(model.block.parameters()))
    assert [tensor.data_ptr() for tensor in packed] == [x.data_ptr()]


@pytest.mark.parametrize(
    "strategies",
    [
        [CheckpointTiles("down.0..2"), CheckpointBlocks("down", "up")],
        [CheckpointTiles("down"), CheckpointBlocks("down.0..2")],
        [CheckpointTiles("down", "down.0..2"), CheckpointSequential(2, path="up")],
    ],
    ids=repr,
)
def test_nests_with_checkpoints(strategies):
    assert_as_plain(UNet(), strategies, torch.randn(6, 3, 8, 8))


@pytest.mark.parametrize("precision", [Autocast(torch.bfloat16), Half(torch.bfloat16)], ids=repr)
def test_in_16_bits_it_is_as_close_to_float64_as_without_tiles(precision):
    start, batch = Loose(8).bfloat16().float(), (torch.randn(48, 3, 8, 8), torch.randint(5, (48,)))
    exact, errors = copy.deepcopy(start).double(), []
    classify(exact, (batch[0].double(), batch[1])).backward()
    for tiles in ([], [CheckpointTiles("conv1..bn2", tile_size=2)]):
        model, seen = copy.deepcopy(start), {}
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(lambda w, seen=seen: seen.update({w: w.grad.clone()}))
        train(model, [precision, *tiles], [batch])
        errors.append((flat(map(seen.get, model.parameters())) - flat(gradients(exact))).norm())
    assert errors[1] < 1.5 * errors[0]


def test_a_contrastive_loss_is_exact_and_accumulation_points_here():
    def contrastive(model, batch):
        return F.cross_entropy(model(batch[0]) @ model(batch[1]).T, torch.arange(len(batch[0])))

    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).double()
    batch = tuple(torch.randn(2, 12, 8).double())
    assert_trains_as_plain(model, [CheckpointTiles(tile_size=2)], [batch] * 2, contrastive, 1e-9)
    with pytest.warns(lowmem.LowmemWarning, match=r"contrastive.*CheckpointTiles"):
        train(model, [CheckpointTiles(model), GradientAccumulation(steps=2)], [batch] * 2, contrastive)


def test_channels_last_stays():
    model = nn.Sequential(unit(3, 4)).to(memory_format=torch.channels_last)
    with lowmem.apply(model, [CheckpointTiles("0")]):
        assert model(torch.randn(6, 3, 8, 8)).is_contiguous(memory_format=torch.channels_last)


# Memory and work


def loose_job():
    return Loose(16), (torch.randn(16, 3, 48, 48), torch.randint(5, (16,)))


def test_goes_below_what_checkpointing_can_reach():
    floor = training_peak(loose_job, [CheckpointSequential()])
    assert training_peak(loose_job, [CheckpointTiles()]) < 0.4 * floor
    assert training_peak(loose_job, [CheckpointTiles("conv1..bn2", tile_size=2)]) < 0.4 * floor


def test_reports_agree_and_leave_the_model_alone():
    (model, batch), strategies = loose_job(), [CheckpointTiles()]
    job = {"loss_fn": F.cross_entropy, "optimizer": sgd(model), "device": "cpu"}
    before, weights = fingerprint(model), copy.deepcopy(model)
    measured = lowmem.profile(model, batch, strategies, **job).peak_bytes
    assert lowmem.estimate(model, batch, strategies, **job).peak_bytes == pytest.approx(measured, rel=0.05)
    assert lowmem.verify(model, batch, strategies, **job).ok
    assert fingerprint(model) == before
    assert_same_state(model, weights)


def test_nothing_waits_for_the_garbage_collector():
    def steps(count):
        gc.disable()
        try:
            model, (x, y) = loose_job()
            train(model, [CheckpointTiles()], [(x[:4], y[:4])] * count)
        finally:
            gc.enable()

    assert peak_of(lambda: steps(3)) <= 1.01 * peak_of(lambda: steps(2))


def test_spare_memory_spares_a_convolution():
    model, x = nn.Sequential(unit(4, 4)), torch.randn(8, 4, 8, 8, requires_grad=True)

    def flops():
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        return counter.get_total_flops()

    plain = flops()
    with lowmem.apply(model, [CheckpointTiles("0", tile_size=2)]):
        flops()
        assert flops() == plain * 5 / 3  # Backward's two passes; forward's second recalls its output.


@pytest.mark.cuda
@pytest.mark.parametrize("blocks", [(), ("down", "up.0..5")])
def test_matches_on_cuda(blocks):
    assert_as_plain(UNet().cuda(), [CheckpointTiles(*blocks, tile_size=3)], torch.randn(8, 3, 8, 8).cuda())


def test_the_recipe_shows_coupled_losses_exact(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["exact_contrastive.py", "--small"])
    runpy.run_path(str(Path(__file__).parents[3] / "recipes/exact_contrastive.py"))
    rows = [[float(word) for word in line.split()[-2:]] for line in capsys.readouterr().out.splitlines()[1:]]
    for plain, micro_batches, tiles in (rows[:3], rows[3:]):
        assert tiles[0] < 0.5 * plain[0]
        assert tiles[1] < 1e-4 < 1e-2 < micro_batches[1]
