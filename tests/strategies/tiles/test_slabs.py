"""Tiles that cut inside a sample give the plain loop's results."""

import copy
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowmem
from lowmem.strategies.tiles.slabs.cut import Slabs
from tests import architectures
from tests.support import DEVICES, long_cases, peak_of, seed, tiny_model

pytestmark = tiny_model


def outcome(model, inputs, strategies):
    """The output, all gradients and the buffers after one forward and backward."""
    model, inputs = (
        copy.deepcopy(model),
        [each.clone().requires_grad_(each.is_floating_point()) for each in inputs],
    )
    if not strategies:  # torch's own InstanceNorm misreads some channels-last gradients on a CPU.
        for norm in (each for each in model.modules() if "InstanceNorm" in type(each).__name__):
            norm.register_forward_hook(lambda _, __, out: out.register_hook(torch.Tensor.contiguous) and None)
    seed()
    with lowmem.apply(model, strategies):
        output = model(*(each.clone() for each in inputs))
        output = output if torch.is_tensor(output) else output[0]
        (
            output * torch.arange(output.numel(), device=output.device).view(output.shape).sin()
        ).sum().backward()
    return output, [each.grad for each in (*inputs, *model.parameters())], dict(model.named_buffers())


def assert_same_as_plain(model, inputs, *strategies):
    model, inputs = model.double(), [each.double() if each.is_floating_point() else each for each in inputs]
    torch.testing.assert_close(
        outcome(model, inputs, strategies), outcome(model, inputs, []), rtol=1e-9, atol=1e-9
    )


def layer(kind, sides):
    return getattr(nn, f"{kind}{sides}d")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class WithSkip(nn.Module):
    """Goes down and up again, and meets its own input, as a U-Net does."""

    def __init__(self, sides, padding_mode):
        super().__init__()
        self.down = layer("Conv", sides)(4, 4, 3, 2, 1, padding_mode=padding_mode)
        self.mix = layer("Conv", sides)(8, 4, 1)

    def forward(self, x):
        up = F.interpolate(self.down(x), scale_factor=2.0)[(..., *map(slice, x.shape[2:]))]
        return self.mix(torch.cat([up, x], 1)).add_(x)


def random_layer(draw, sides):
    size, mode = draw.randint(1, 4), draw.choice(["zeros", "reflect", "replicate"])
    stride, dilation, groups = draw.choice([1, 1, 2, 3]), draw.choice([1, 1, 2]), draw.choice([1, 2, 4])
    padding, smooth = (
        draw.randint(0, 2),
        ["linear", draw.choice(["bilinear", "bicubic"]), "trilinear"][sides - 1],
    )
    pooling = {"stride": stride, "padding": min(padding, size // 2), "ceil_mode": draw.random() < 0.5}
    choices = [
        lambda: layer("Conv", sides)(4, 4, size, stride, padding, dilation, groups, padding_mode=mode),
        lambda: layer("Conv", sides)(4, 4, size, padding="same", dilation=dilation, padding_mode=mode),
        lambda: layer("ConvTranspose", sides)(
            4, 4, size, stride, padding // 2, draw.randrange(stride), groups, dilation=dilation
        ),
        lambda: layer("MaxPool", sides)(size, dilation=dilation, **pooling),
        lambda: layer("AvgPool", sides)(size, count_include_pad=draw.random() < 0.5, **pooling),
        lambda: nn.Upsample(
            scale_factor=draw.choice([0.5, 2, 3]), mode=draw.choice(["nearest", "nearest-exact", smooth])
        ),
        lambda: layer("BatchNorm", sides)(4, momentum=draw.choice([0.1, None])),
        lambda: layer("InstanceNorm", sides)(4, affine=True, track_running_stats=draw.random() < 0.5),
        lambda: nn.GroupNorm(groups, 4),
        lambda: draw.choice([nn.PReLU(4), nn.SiLU(), nn.Softmax(1), layer("Dropout", sides)(0.3)]),
        lambda: Function(lambda x: F.pad(x, (padding, -1) * sides, value=0.5)),
        lambda: Function(lambda x: F.layer_norm(x.movedim(1, -1), [4]).movedim(-1, 1)),
        lambda: WithSkip(sides, mode),
        lambda: nn.Sequential(nn.Conv2d(4, 16, 1), nn.PixelShuffle(2)) if sides == 2 else nn.Tanh(),
    ]
    made = draw.choice(choices)()
    for weight in made.parameters():
        weight.data.normal_(0.3, 0.5)
    return made


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("first", [0, 20, *long_cases(*range(40, 600, 20))])
def test_random_stacks_of_local_operations(first):
    were_cut = 0
    for number in range(first, first + 20):
        torch.manual_seed(number)
        sides = (draw := random.Random(number)).choice([1, 1, 2, 2, 3])
        model = nn.Sequential(*(random_layer(draw, sides) for _ in range(draw.randint(1, 5))))
        shape, dim = [draw.randint(1, 2), 4, *[10] * sides], draw.randrange(2, 2 + sides)
        shape[dim] = length = draw.randint(50, 110)
        try:
            plain = copy.deepcopy(model)(inputs := torch.randn(shape))
        except (RuntimeError, ValueError):  # The other sides have become too short.
            continue
        lengths = []
        model.insert(0, Function(lambda x, seen=lengths.append, dim=dim: (seen(x.shape[dim]), x)[1]))
        strategy = lowmem.CheckpointTiles("forward", dim=dim, tile_size=draw.randint(5, 30))
        assert_same_as_plain(model, [inputs], strategy)
        were_cut += min(lengths) < length and plain.numel() > 0
    assert were_cut >= 12


@pytest.mark.parametrize("norm", [nn.GroupNorm(4, 4), nn.InstanceNorm2d(4, affine=True)], ids=repr)
def test_a_norm_of_one_sample_takes_a_channels_last_gradient(norm):
    over_channels = Function(lambda x: F.layer_norm(x.movedim(1, -1), [4]).movedim(-1, 1))
    strategy = lowmem.CheckpointTiles("forward", dim=3, tile_size=24)
    assert_same_as_plain(nn.Sequential(norm, over_channels), [torch.randn(1, 4, 10, 55)], strategy)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tile_size", [4, 14, 100])
def test_circular_padding_wraps_around_the_whole_input(tile_size, device):
    def convolution(stride):
        return nn.Conv2d(4, 4, 3, stride, 1, padding_mode="circular")

    model = nn.Sequential(convolution(1), nn.GroupNorm(2, 4), convolution(2), nn.Tanh(), convolution(1))
    strategy = lowmem.CheckpointTiles("forward", dim=2, tile_size=tile_size)
    assert_same_as_plain(model.to(device), [torch.randn(2, 4, 38, 6, device=device)], strategy)


def from_torchvision():
    return architectures.build_balanced("resnet")[0], torch.randn(1, 3, 203, 70)


def from_timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=3, **options), torch.randn(1, 3, 193, 64)


def from_monai():
    monai = pytest.importorskip("monai")

    return monai.networks.nets.UNet(3, 1, 2, (4, 8, 8), (2, 2), num_res_units=1), torch.randn(1, 1, 64, 8, 8)


def from_diffusers():
    import diffusers

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(**blocks, block_out_channels=(8, 8), norm_num_groups=4), torch.randn(
        1, 3, 128, 12
    )


def decoder():
    model = architectures.llama(hidden_size=16, intermediate_size=128, use_cache=False)
    for norm in (each for each in model.modules() if "RMSNorm" in type(each).__name__):
        norm.forward = partial(F.rms_norm, normalized_shape=[16])  # Its own rounds to fp32.
    return model, torch.randint(50, (1, 301))


@pytest.mark.parametrize(
    "build",
    [
        from_torchvision,
        decoder,
        from_diffusers,
        *long_cases(
            from_monai,
            lambda: from_timm("convnext_atto"),
            lambda: from_timm("tf_efficientnet_b0"),
            lambda: from_timm("regnety_002"),
        ),
    ],
)
def test_real_networks_are_cut_where_they_can_be(build, monkeypatch):
    (model, inputs), slabs = build(), []
    monkeypatch.setattr(
        Slabs, "gradient", lambda *args, real=Slabs.gradient: (slabs.append(args[0]), real(*args))[1]
    )
    assert_same_as_plain(model, [inputs], lowmem.CheckpointTiles())
    assert any(each.share < 0.5 for each in slabs)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def stage(inputs, outputs):
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, padding=1), nn.InstanceNorm2d(outputs), nn.ReLU(True)
            )

        self.down, self.grow = nn.ModuleList([stage(1, 16), stage(16, 16)]), nn.ConvTranspose2d(16, 16, 2, 2)
        self.up, self.head = stage(32, 16), nn.Conv2d(16, 1, 1)

    def forward(self, x):
        skip = self.down[0](x)
        return self.head(self.up(torch.cat([self.grow(self.down[1](F.max_pool2d(skip, 2))), skip], 1)))


def training_peak(model, inputs, strategies):
    def run():
        with lowmem.apply(model, strategies):
            model(inputs).square().mean().backward()

    return peak_of(run)


def test_a_run_may_join_modules_from_anywhere_and_a_skip_between_them():
    model, image = UNet(), torch.randn(1, 1, 256, 128)
    strategy = lowmem.CheckpointTiles("down.0", "down.1", "grow+up+head", dim=2, tile_size=16)
    assert training_peak(model, image, [strategy]) < 0.55 * training_peak(model, image, [])
    assert_same_as_plain(model, [image[..., :70, :8]], strategy)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "strategy", [lowmem.CheckpointTiles(), lowmem.CheckpointTiles("0..3", dim=-1)], ids=repr
)
def test_inference_has_no_seams_and_takes_less(strategy, mode):
    convolutions = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 1, 5, padding=2)
    model, image, outputs = (
        nn.Sequential(convolutions[0], nn.GroupNorm(4, 32), nn.ReLU(), convolutions[1]),
        torch.randn(1, 1, 256, 300),
        [],
    )

    def run(strategies):
        with lowmem.apply(model.eval(), strategies), mode():
            outputs.append(model(image))

    assert peak_of(lambda: run([strategy])) < 0.4 * peak_of(lambda: run([]))
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    assert not outputs[0].requires_grad


class WithTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(64))

    def forward(self, x):
        return x + self.table[: x.shape[2]]


def zero_the_edge(x):
    (x := x.clone())[..., 1:].mul_(2)
    return x


class ClipsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.1, 0.1)


@pytest.mark.parametrize(
    ("inner", "words"),
    [
        (Function(lambda x: x * x.mean(2, keepdim=True)), "`mean` runs along"),
        (Function(lambda x: (x @ x.mT).softmax(-1) @ x), "as attention's do"),
        (Function(lambda x: x / x.shape[2]), "depends on the length"),
        (Function(lambda x: x * torch.tensor(float(x.shape[2]))), "depends on the length"),
        (Function(lambda x: x.tanh() if x.shape[2] > 50 else x.sin()), "depends on the length"),
        (Function(lambda x: x[..., :40]), "depends on the length|does not run"),
        (Function(lambda x: x.flip(2)), "`flip` runs along"),
        (Function(lambda x: x.unflatten(2, (8, -1)).flatten(2)), "into several"),
        (Function(lambda x: x * x.max().item()), "`max` runs along"),
        (Function(zero_the_edge), "some of the positions"),
        (Function(lambda x: x.tanh() if torch.rand(()) < 0.5 else x.sin()), "a random draw decides"),
        (nn.Sequential(Function(ClipsGradient.apply), nn.AvgPool1d(3, 1)), "backward of its ClipsGradient"),
        (nn.Upsample(scale_factor=41), "resizes by 41"),
        (WithTable(), "from position to position"),
        (nn.Upsample(scale_factor=2, mode="linear", align_corners=True), "align_corners"),
        (nn.Sequential(nn.Dropout(), nn.AvgPool1d(3)), "random numbers"),
        (nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular"), "mixes circular padding"),
    ],
)
def test_what_is_not_local_is_refused_if_named_and_left_whole_if_not(inner, words):
    model, inputs = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), inner, nn.Tanh()), [torch.randn(1, 4, 64)]
    with pytest.raises(lowmem.ConfigError, match=f"cannot tile the whole model.*({words})"):
        outcome(model, inputs, [lowmem.CheckpointTiles("forward", dim=2, tile_size=8)])
    if words != "random numbers":  # Its dropout can be cut alone, with other masks.
        assert_same_as_plain(model, inputs, lowmem.CheckpointTiles(dim=2))


class Smoothing(nn.Module):
    """Each of its settings changes how far it reaches, and none changes a shape."""

    def __init__(self):
        super().__init__()
        self.convolution, self.options = nn.Conv1d(4, 4, 3, padding=1), SimpleNamespace(repeats=1)
        self.register_buffer("more", torch.tensor(0))

    def forward(self, x):
        for _ in range(self.options.repeats + int(self.more) if self.reads else self.options.repeats):
            x = self.convolution(x)
        return x


@pytest.mark.parametrize(
    ("change", "reads"),
    [
        (lambda block: vars(block.convolution).update(dilation=(4,), padding=(4,)), False),
        (lambda block: setattr(block.convolution, "padding_mode", "circular"), False),
        (lambda block: setattr(block.options, "repeats", 3), False),
        (lambda block: block.more.add_(2), True),
    ],
)
def test_the_overlap_follows_a_setting_that_changes_between_calls(change, reads):
    original, x, found = nn.Sequential(Smoothing()).double(), torch.randn(1, 4, 64).double(), []
    original[0].reads = reads
    for strategies in ([], [lowmem.CheckpointTiles("0", dim=2, tile_size=8)]):
        with lowmem.apply(model := copy.deepcopy(original), strategies):
            model(x).sum().backward()
            change(model[0])
            found.append(model(x))
    torch.testing.assert_close(*found)


def test_dropout_among_positions_draws_the_same_masks_in_backward():
    model, ones = nn.Sequential(nn.Dropout(), nn.Identity()), torch.ones(1, 100, 8, requires_grad=True)
    with lowmem.apply(model, [lowmem.CheckpointTiles("forward", dim=1, tile_size=30)]):
        (output := model(ones)).sum().backward()
    assert torch.equal(ones.grad, output)
    assert not torch.equal(output[:, :25], output[:, 25:50])


@pytest.mark.parametrize("dim", [1.5, True, "2"])
def test_a_dim_that_is_no_whole_number_is_explained(dim):
    with pytest.raises(lowmem.ConfigError, match="number of one dimension"):
        lowmem.CheckpointTiles(dim=dim)
