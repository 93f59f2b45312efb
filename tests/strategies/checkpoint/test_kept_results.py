import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import lowmem
from lowmem import CheckpointBlocks
from tests import architectures
from tests.support import assert_trains_as_plain, squared_output, tiny_model, train, training_peak

WIDTH = 8


class DoubleUnseen(torch.autograd.Function):
    """Writes into its input as a Triton kernel would, without an operator and without a new version."""

    @staticmethod
    def forward(ctx, x):
        x.detach().numpy()[:] *= 2
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Layer(nn.Module):
    def __init__(self, function, bias=False):
        super().__init__()
        self.linear, self.function = nn.Linear(WIDTH, WIDTH, bias=bias), function

    def forward(self, x):
        return self.function(self.linear(x))


def attend(x, dropout=0.0):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout).transpose(1, 2).flatten(2)


AFTER_A_PRODUCT = [
    torch.tanh,
    torch.relu_,
    attend,
    lambda x: attend(x, 0.3),
    lambda x: x,
    lambda x: x.mul_(2).sin(),
    lambda x: (x.data.add_(1), x.sin())[1],
    lambda x: F.dropout(x, 0.3),
    lambda x: DoubleUnseen.apply(x).sin(),
    lambda x: (x.detach() @ torch.ones(WIDTH, WIDTH)) * (x.detach() @ torch.eye(WIDTH)).cos() + x,
]


@tiny_model
@pytest.mark.parametrize("seed", range(30))
def test_random_blocks_train_as_plain(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    layers = [Layer(choose.choice(AFTER_A_PRODUCT), choose.random() < 0.5) for _ in range(9)]
    model = nn.Sequential(*(nn.Sequential(*layers[start : start + 3]) for start in (0, 3, 6)))
    blocks = choose.choice([["0", "1", "2"], ["0..1"], ["0", "0.1", "1.0..2"]])
    strategy = CheckpointBlocks(*blocks, keep=choose.choice(["attention", "products", "products"]))
    assert_trains_as_plain(model, [strategy], [torch.randn(2, 5, WIDTH)] * 2, squared_output)


@tiny_model
@pytest.mark.parametrize("name", ["resnet", "gpt2", "lora"])
def test_real_architectures_train_as_plain(name):
    model, batch, forward_fn = architectures.build(name, dropout=True)
    strategies = [CheckpointBlocks(keep="products")]
    assert_trains_as_plain(model, strategies, [batch, batch], forward_fn)


def gated_blocks():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(Layer(attend), nn.LayerNorm(WIDTH), Layer(lambda x: x.sin().cos().exp()), Layer(F.gelu))
        for _ in range(6)
    ]
    return nn.Sequential(*blocks), torch.randn(64, 64, WIDTH)


def operations(strategies):
    model, batch = gated_blocks()
    with lowmem.apply(model, strategies), FlopCounterMode(display=False) as counter:
        squared_output(model, batch).backward()
    return counter.get_total_flops()


def test_kept_products_are_not_computed_again():
    assert (
        operations([CheckpointBlocks("*", keep="products")])
        == operations([])
        < operations([CheckpointBlocks("*")])
    )


def test_memory_lies_between_a_checkpoint_and_the_plain_loop():
    choices = [[CheckpointBlocks("*", keep=keep)] for keep in (None, "attention", "products")]
    peaks = [training_peak(gated_blocks, strategies, squared_output) for strategies in (*choices, [])]
    assert peaks == sorted(set(peaks))


def test_a_retained_graph_gives_the_same_gradients_twice():
    model, batch = gated_blocks()
    reference = copy.deepcopy(model)
    expected = torch.autograd.grad(squared_output(reference, batch), list(reference.parameters()))
    with lowmem.apply(model, [CheckpointBlocks("*", keep="products")]):
        loss = squared_output(model, batch)
        for _ in range(2):
            found = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_second_strategy_leaves_a_run_its_functions():
    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(16))
            self.last = nn.Sequential(Layer(torch.sin), Layer(torch.sin))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x).sin()
            return self.last(x)

    runs = [f"layers.{start}..{start + 3}" for start in (0, 4, 8, 12)]
    together, apart = (
        training_peak(lambda: (Chain(), torch.randn(8192, WIDTH)), strategies, squared_output)
        for strategies in (
            [CheckpointBlocks(*runs, "last")],
            [CheckpointBlocks(*runs), CheckpointBlocks("last")],
        )
    )
    assert apart == pytest.approx(together, rel=0.02)


def test_an_unknown_kind_is_refused():
    with pytest.raises(lowmem.ConfigError, match="Pass 'attention' or 'products'"):
        CheckpointBlocks(keep="matmul")


@tiny_model
@pytest.mark.cuda
def test_dropout_after_a_kept_attention_draws_the_same_masks():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(Layer(lambda x: attend(x, 0.3)), nn.Dropout(), Layer(torch.sin)) for _ in range(2)
    ]
    models = [copy.deepcopy(nn.Sequential(*blocks)).cuda() for _ in range(2)]
    batch = torch.randn(2, 5, WIDTH, device="cuda")
    for model, strategies in zip(models, ([], [CheckpointBlocks("*", keep="attention")]), strict=True):
        torch.manual_seed(1)
        train(model, strategies, [batch], squared_output)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def with_own_gradient(x):
    (slope,) = torch.autograd.grad(F.linear(x, x[0].detach()).sin().sum(), x, create_graph=True)
    return F.linear(slope, x[1].detach()).tanh()


@tiny_model
@pytest.mark.parametrize(
    "function",
    [
        torch.compile(lambda x: (x @ x.mT @ x).sin(), fullgraph=True, backend="aot_eager"),
        lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,)).tanh(),
        with_own_gradient,
    ],
    ids=["compiled", "cond", "own gradient"],
)
def test_a_block_may_run_graphs_of_its_own(function):
    model, batch = nn.Sequential(Layer(function), Layer(function)), torch.randn(2, WIDTH, WIDTH)
    assert_trains_as_plain(model, [CheckpointBlocks("*", keep="products")], [batch] * 2, squared_output)
