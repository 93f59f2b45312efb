import copy
import io
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import lowmem
from lowmem import CompressActivations
from tests import architectures
from tests.support import (
    assert_same_state,
    assert_trains_as_plain,
    classify,
    flat,
    labelled,
    mlp,
    seed,
    tiny_model,
    train,
)

LOSSLESS, EIGHT_BITS = CompressActivations(), CompressActivations(bits=8)
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x * 1) * 1  # The products keep nothing, and free both ends.


def input_gradient(function, x, strategies):
    seed()
    model, x = Function(function), x.detach().requires_grad_()
    with lowmem.apply(model, strategies):
        output = model(x)
    return torch.autograd.grad(output, x, torch.randn_like(output))[0]


def assert_same_bits(function, x):
    ours, plain = (input_gradient(function, x, strategies) for strategies in ([LOSSLESS], []))
    assert ours.stride() == plain.stride()
    assert torch.equal(*(each.contiguous().view(torch.uint8) for each in (ours, plain)))


class Scale(lowmem.Strategy):
    """Comes last in the chain, and adds up what reaches it."""

    moves = True

    def __init__(self):
        self.bytes = 0

    def hooks(self, context):
        return lowmem.Hooks(pack=self)

    def pack(self, tensor, uses, keep):
        self.bytes += tensor.nbytes
        return [keep(tensor)] * len(uses)


def bits_kept(function, x, strategy=LOSSLESS):
    """For each element of the input."""
    scale = Scale()
    input_gradient(function, x, [strategy, scale])
    return 8 * scale.bytes / x.numel()


def images(dtype=torch.float32):
    return torch.randn(4, 8, 24, 24, dtype=dtype)


GATES = {
    "relu": F.relu,
    "in place": F.relu_,
    "in place on a view": lambda x: x.flatten().relu_(),
    "transposed": lambda x: x.transpose(0, -1).relu(),
    "relu6": F.relu6,
    "relu6 in place": partial(F.relu6, inplace=True),
    "relu6 of a slice": lambda x: F.relu6(x[..., 1::2]),
    "hardtanh": partial(F.hardtanh, min_val=-0.1, max_val=0.3),
    "leaky": F.leaky_relu,
    "leaky in place": partial(F.leaky_relu_, negative_slope=0.3),
    "negative slope": partial(F.leaky_relu, negative_slope=-1.0),
    "threshold": partial(F.threshold, threshold=0.1, value=7.0),
    "hardsigmoid": F.hardsigmoid,
    "clamp": lambda x: x.clamp(0, 6),
    "clamp below": lambda x: x.clamp(min=0.1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(6),
}
MASKS = {
    "dropout": F.dropout,
    "dropout in place": partial(F.dropout, p=0.3, inplace=True),
    "alpha dropout": partial(F.alpha_dropout, training=True),
    "fused dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "dropout by hand": lambda x: x * (torch.rand_like(x) > 0.3).to(x.dtype),
    "masked_fill": lambda x: x.masked_fill(x > 0.5, 0),
    "where": lambda x: torch.where(x > 0, x, 0.2 * x),
}
CONV, NORM = nn.Conv2d(8, 8, 3).requires_grad_(False), nn.BatchNorm2d(8).requires_grad_(False).eval()
OTHERS = {
    "avg pool": (partial(F.avg_pool2d, kernel_size=3), 0),
    "avg pool 1d": (lambda x: F.avg_pool1d(x.flatten(2), 3), 0),
    "avg pool 3d": (lambda x: F.avg_pool3d(x[None], 2), 0),
    "adaptive avg pool": (partial(F.adaptive_avg_pool2d, output_size=5), 0),
    "reflect": (partial(F.pad, pad=(1, 2, 1, 2), mode="reflect"), 0),
    "replicate": (partial(F.pad, pad=(1, 2, 1, 2), mode="replicate"), 0),
    "gather": (lambda x: x.gather(3, torch.zeros(4, 8, 1, 1).long()), 0),
    "frozen conv": (CONV, 0),
    "frozen norm": (NORM, 0),
    "frozen block": (lambda x: NORM(CONV(x)).relu(), (22 / 24) ** 2),
    "max pool": (partial(F.max_pool2d, kernel_size=2), 2),
    "relu and max pool": (lambda x: F.max_pool2d(x.relu_(), 3, 2, 1), 3),
    "unpool": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), 2),
    "wide max pool": (partial(F.max_pool2d, kernel_size=17, stride=1), 16 / 9),
    "adaptive max pool": (partial(F.adaptive_max_pool2d, output_size=12), 4),
    "sort": (lambda x: x.sort(-1).values, 8),
    "max": (lambda x: x.max(1).values, 1),
    "two gates": (lambda x: F.relu6(x) + F.leaky_relu(x), 2),
    "relu that is read": (lambda x: x.relu().sin(), 32),
    "noise": (lambda x: x * torch.rand_like(x), 32),
    "tensor bounds": (lambda x: x.clamp(min=torch.zeros(1)), 32),
    "equal bounds": (lambda x: x.clamp(1, 1), 32),
}
CASES = {name: (function, 1) for name, function in (GATES | MASKS).items()} | OTHERS


@tiny_model
@pytest.mark.parametrize("name", CASES)
def test_keeps_only_what_backward_reads(name):
    function, bits = CASES[name]
    if name == "in place on a view" and not hasattr(torch._C._functions.CopySlices, "_wrapped_node"):
        pytest.skip("this torch does not tell which operation changed a view")
    for x in (images(), images().contiguous(memory_format=torch.channels_last)):
        assert bits_kept(function, x) == pytest.approx(bits)
        assert_same_bits(function, x)


@tiny_model
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("nan", [False, True])
def test_bounds_infinities_and_nan_are_treated_as_torch_treats_them(dtype, nan):
    special = [0.0, -0.0, 6.0, 3.0, -3.0, 0.1, -0.1, 0.3, math.inf, -math.inf, torch.finfo(dtype).tiny / 4]
    values = torch.tensor(special + [math.nan] * nan, dtype=torch.float64).to(dtype)
    x = values[torch.randint(len(values), (37, 113))]
    x[-1, -len(values) :] = values  # Kernels treat the last few elements in other code.
    for function in (GATES | MASKS).values():
        assert_same_bits(function, x)


@tiny_model
@given(st.data(), st.integers(1, 3), st.sampled_from(FLOATS[:3]), st.booleans(), st.booleans())
def test_any_max_pool(data, dims, dtype, ceil_mode, channels_last):
    def each_dim(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(dims)]

    kernel, stride, dilation, size = each_dim(1, 4), each_dim(1, 3), each_dim(1, 3), each_dim(1, 12)
    padding = [data.draw(st.integers(0, each // 2)) for each in kernel]
    # Torch's own backward writes out of bounds for a window that holds only padding.
    assume(all(n >= d * k for n, d, k in zip(size, dilation, kernel, strict=True)))
    x = torch.randn(3, 200, *size).round().to(dtype)
    x[0, :9], x[1, 0], x[2, x[2] > 1] = -math.inf, math.nan, math.nan
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    x = x[0] if data.draw(st.booleans()) else x
    pool = getattr(F, f"max_pool{dims}d")
    function = partial(pool, kernel_size=kernel, stride=stride, padding=padding, dilation=dilation)
    function = partial(function, ceil_mode=ceil_mode)
    assert_same_bits(function, x)
    assert bits_kept(function, x) * x.numel() <= 8.001 * function(x).numel()


@tiny_model
@given(st.lists(st.sampled_from(sorted(GATES | MASKS)), min_size=1, max_size=4), st.integers(9, 40))
def test_any_chain_of_gates_and_masks(names, width):
    def function(x):
        for name in names:
            x = (GATES | MASKS)[name](x * 2).tanh() + 0
        return x

    assert_same_bits(function, torch.randn(131, width))


@tiny_model
def test_tensors_of_several_chunks():
    x = torch.randn(3, 5, 211, 213)
    assert_same_bits(lambda x: F.dropout(F.max_pool2d(x.relu(), 3, 1)), x)
    ours, plain = (input_gradient(torch.square, x, each) for each in ([EIGHT_BITS], []))
    assert (ours - plain).norm() < 0.02 * plain.norm()


@tiny_model
@pytest.mark.parametrize("name", ["mobilenet", "vgg", "lora"])
def test_real_architectures_with_frozen_layers_and_dropout(name):
    model, batch, forward_fn = architectures.build(name, dropout=True)
    if name != "lora":
        for layer in [each for each in model.modules() if isinstance(each, nn.Conv2d | nn.BatchNorm2d)][1:]:
            layer.eval().weight.requires_grad_(False)  # Their biases still learn.
        model.to(memory_format=torch.channels_last)
    assert_trains_as_plain(model, [LOSSLESS], [batch, batch], forward_fn)


@tiny_model
@pytest.mark.parametrize("name", ["relu", "relu6", "leaky", "clamp", "dropout", "max pool", "frozen block"])
def test_double_backward(name):
    def penalty_gradient(strategies):
        seed()
        model, x = Function(lambda x: CASES[name][0](x.sin()).square()), images().requires_grad_()
        with lowmem.apply(model, strategies):
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), x)[0]

    assert torch.equal(penalty_gradient([LOSSLESS]), penalty_gradient([]))


@tiny_model
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rounding_is_unbiased(bits, dtype):
    row = (torch.randn(256) + 1).to(dtype)
    x, strategy = row.repeat(4001)[:-3], CompressActivations(bits)
    model, weight = Function(lambda x: x * weight), torch.ones_like(x, requires_grad=True)
    with lowmem.apply(model, [strategy]):
        model(x).sum().backward()  # The weight's gradient is the restored input.
    errors, step = (weight.grad - x).double(), (row.max() - row.min()).item() / (2**bits - 2)
    step *= 2 if dtype.itemsize == 2 else 1
    assert 0 < errors.abs().max() <= step
    assert errors[: 4000 * 256].view(4000, 256).mean(0).abs().max() < 4.5 * step / 2 / math.sqrt(4000)
    assert bits_kept(torch.square, x, strategy) <= bits + 0.51


@tiny_model
def test_rounding_never_moves_a_gate():
    x, weight = images() * torch.logspace(-6, 0, 24), torch.randn(24, 24)
    for gate in (F.relu, F.leaky_relu_):

        def function(x, gate=gate):
            return gate(x) @ weight.requires_grad_()

        strategy = CompressActivations(bits=4)
        assert torch.equal(input_gradient(function, x, [strategy]), input_gradient(function, x, []))
        assert bits_kept(function, x, strategy) == 5.25


@tiny_model
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.log_softmax(-1),
        lambda x: x.abs().log(),
        lambda x: 1 / x,
        lambda x: x.amax(-1),
        lambda x: x.softmax(-1).log(),
        lambda x: F.gelu(x[..., :3]),
    ],
)
def test_values_that_rounding_would_ruin_stay_exact(function):
    x = images()
    assert torch.equal(input_gradient(function, x, [EIGHT_BITS]), input_gradient(function, x, []))


@tiny_model
@pytest.mark.parametrize("shape", [(700, 8), (50, 8, 3, 3), (2, 8, 20, 20)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_batch_norm_with_channels_of_unlike_scales(shape, channels_last):
    x = (torch.randn(shape).movedim(1, -1) * torch.logspace(-2, 2, 8) + 5).movedim(-1, 1)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x.contiguous()
    function = partial(F.batch_norm, running_mean=None, running_var=None, training=True)
    ours, plain = (input_gradient(function, x, each) for each in ([EIGHT_BITS], []))
    assert 0 < (ours - plain).norm() < 0.005 * plain.norm()


@tiny_model
@pytest.mark.parametrize(
    ("width", "norm"),
    [
        (24, lambda x: F.layer_norm(x, [24])),
        (24, lambda x: F.layer_norm(x.t().contiguous().t(), [24])),
        (24, lambda x: F.layer_norm(x.view(-1, 2, 12), [2, 12])),
        (48, lambda x: F.group_norm(x.view(-1, 4, 12), 2)),
        (96, lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt()),
        (1000, lambda x: F.rms_norm(x, [1000])),
    ],
)
def test_norms_with_samples_of_unlike_scales(width, norm):
    x = torch.randn(64, width)
    x[::2] *= 1000
    ours, plain = (input_gradient(norm, x, each) for each in ([EIGHT_BITS], []))
    assert 0 < (ours - plain).norm() < 0.005 * plain.norm()


@tiny_model
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rounding_keeps_constants(dtype):
    x = torch.tensor([0.0, 3.0, -0.3, 1e4], dtype=dtype)[:, None].repeat(1, 512)
    assert torch.equal(*(input_gradient(torch.square, x, each) for each in ([EIGHT_BITS], [])))


@tiny_model
def test_a_nan_that_the_model_masks_out_does_not_spread():
    x, hidden = torch.randn(200, 10), torch.rand(200, 1) < 0.1

    def function(x):
        return x.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0)

    ours, plain = (input_gradient(function, x, each) for each in ([EIGHT_BITS], []))
    assert 0 < (ours - plain).norm() < 0.02 * plain.norm()


@tiny_model
def test_an_overflow_still_skips_the_update():
    model, (x, target) = mlp(depth=2, width=64, activation=nn.ReLU), labelled(64)
    before = copy.deepcopy(model)
    x[3] = 1e6
    train(model, [EIGHT_BITS, lowmem.Autocast(torch.float16)], [(x, target)])
    assert_same_state(model, before)


def dropout_mlp():
    return mlp(width=64, activation=lambda: nn.Sequential(nn.GELU(), nn.Dropout(0.2)))


def test_rounding_follows_the_plain_loop_and_leaves_its_random_numbers():
    start, batch, results = dropout_mlp(), labelled(256), []
    for strategies in ([], [EIGHT_BITS]):
        seed()
        losses = train(model := copy.deepcopy(start), strategies, [batch])
        results.append((losses, torch.rand(1), flat(model.parameters()) - flat(start.parameters())))
    (*plain, plain_move), (*ours, move) = results
    assert ours == plain
    assert 0 < (move - plain_move).norm() < 0.02 * plain_move.norm()


def test_rounding_resumes_exactly():
    model, batch, file = mlp(width=64), labelled(256), io.BytesIO()

    def applied(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return lowmem.apply(model, [EIGHT_BITS], optimizer=optimizer, forward_fn=classify)

    with applied(model) as runner:
        runner.step(batch)
        torch.save(runner.state_dict(), file)
        resumed, restarted = copy.deepcopy(model), copy.deepcopy(model)
        runner.step(batch)
    with applied(resumed) as runner:
        runner.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        runner.step(batch)
    with applied(restarted) as runner:
        runner.step(batch)
    assert_same_state(resumed, model)
    assert not torch.equal(flat(restarted.parameters()), flat(model.parameters()))


def test_checkpoints_recompute_from_exact_inputs():
    model, batch = mlp(depth=9, width=64), labelled(256)
    rounded = copy.deepcopy(model)
    blocks = lowmem.CheckpointBlocks("0..5", "6..11", "12..18")
    train(model, [], [batch])
    with pytest.warns(lowmem.LowmemWarning, match="inputs of checkpoints"):
        train(rounded, [blocks, CompressActivations(bits=4)], [batch])
    assert_same_state(rounded, model)


def test_warns_once_where_backward_reads_everything():
    with pytest.warns(lowmem.LowmemWarning, match=r"saves next to nothing.*bits=8") as caught:
        train(mlp(width=64), [LOSSLESS], [labelled(256)] * 3)
    assert len(caught) == 1


@pytest.mark.parametrize("bits", [0, 1, 16, 8.0, "8", True])
def test_other_bits_are_refused(bits):
    with pytest.raises(lowmem.ConfigError, match="8 or 4"):
        CompressActivations(bits)


@pytest.mark.cuda
@tiny_model
@pytest.mark.parametrize("name", [*GATES, *MASKS, "avg pool", "max pool", "relu and max pool", "sort"])
def test_same_bits_on_cuda(name):
    x = images().cuda()
    x[0, 0] = -math.inf
    for each in (x, x.contiguous(memory_format=torch.channels_last)):
        assert_same_bits(CASES[name][0], each)
